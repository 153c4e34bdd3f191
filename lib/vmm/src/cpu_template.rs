//! Firecracker's custom CPU templates, which hide features so that several models of processor look alike.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::features::{self, Register};

#[derive(Debug, thiserror::Error)]
pub enum CpuTemplateError {
    #[error(
        "cannot read [firecracker] cpu_template, {}: {cause}. It is a file such as T2-v1.16.1.json in Firecracker's archive",
        path.display()
    )]
    Read { path: PathBuf, cause: io::Error },
    #[error("[firecracker] cpu_template shows guests what this host lacks: {0}")]
    Lacking(String),
}

#[derive(Debug)]
pub(crate) struct CpuTemplate {
    /// What Firecracker is given.
    pub(crate) json: Value,
    /// The same however the file is laid out.
    pub(crate) hash: String,
    /// The features that it takes from a guest.
    pub(crate) hidden: u128,
}

/// As much of the file as says which features a guest has. Firecracker checks the rest.
#[derive(Deserialize)]
struct Modifiers {
    #[serde(default)]
    cpuid_modifiers: Vec<Leaf>,
}

#[derive(Deserialize)]
struct Leaf {
    leaf: String,
    subleaf: String,
    modifiers: Vec<Modifier>,
}

#[derive(Deserialize)]
struct Modifier {
    register: Register,
    /// As in `0bxx0_1x`, where `x` leaves a bit as it is.
    bitmap: String,
}

impl CpuTemplate {
    /// For a host that has `offered`.
    pub(crate) fn read(path: &Path, offered: u128) -> Result<Self, CpuTemplateError> {
        let (template, forced) = fs::read(path)
            .and_then(|bytes| Self::parse(&bytes))
            .map_err(|cause| CpuTemplateError::Read { path: path.into(), cause })?;
        match forced & !offered {
            0 => Ok(template),
            lacking => Err(CpuTemplateError::Lacking(features::names(lacking))),
        }
    }

    /// With the features that it turns on.
    fn parse(bytes: &[u8]) -> io::Result<(Self, u128)> {
        let mut json: Value = serde_json::from_slice(bytes)?;
        json.sort_all_objects();
        let (mut hidden, mut forced) = (0, 0);
        for Leaf { leaf, subleaf, modifiers } in Modifiers::deserialize(&json)?.cpuid_modifiers {
            for Modifier { register, bitmap } in modifiers {
                let word = (number(&leaf)?, number(&subleaf)?, register);
                hidden |= features::in_word(word, bits(&bitmap, '0'));
                forced |= features::in_word(word, bits(&bitmap, '1'));
            }
        }
        let hash = hex::encode(&Sha256::digest(json.to_string())[..6]);
        Ok((Self { json, hash, hidden }, forced))
    }
}

fn number(text: &str) -> io::Result<u32> {
    let in_base = |prefix, radix| u32::from_str_radix(text.strip_prefix(prefix)?, radix).ok();
    let number = in_base("0x", 16).or_else(|| in_base("0b", 2));
    number.ok_or_else(|| io::Error::other(format!("{text:?} is not a number that begins with 0x or 0b")))
}

/// The bits of a bitmap that are `digit`.
fn bits(bitmap: &str, digit: char) -> u32 {
    let digits = bitmap.strip_prefix("0b").unwrap_or(bitmap).chars().filter(|it| *it != '_');
    digits.fold(0, |bits, it| bits << 1 | u32::from(it == digit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, offered: &[&str]) -> Result<CpuTemplate, CpuTemplateError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        CpuTemplate::read(file.path(), features::named(offered))
    }

    #[test]
    fn template_hides_features_and_may_show_none_that_the_host_lacks() {
        let text = r#"{"msr_modifiers": [], "cpuid_modifiers": [{"leaf": "0x7", "subleaf": "0b0", "flags": 1,
            "modifiers": [{"register": "ebx", "bitmap": "0b0_xx0x_1xxx"}]}]}"#;
        let template = read(text, &["bmi1"]).unwrap();
        assert_eq!(features::names(template.hidden), "avx2, bmi2");
        assert_eq!(read(&template.json.to_string(), &["bmi1"]).unwrap().hash, template.hash);
        assert_ne!(read("{}", &[]).unwrap().hash, template.hash);
        assert!(read(text, &[]).unwrap_err().to_string().ends_with("lacks: bmi1"));
        assert!(read(&text.replace("0x7", "7"), &[]).unwrap_err().to_string().contains("begins with 0x"));
    }
}
