//! The envelope of every JSON object: `{"version":1,"digest":"sha256:HEX","content":...}`.
//!
//! The digest is of the content's bytes. Without it, one changed digit in a pin or a manifest would
//! still parse, and a collection would free the layer that it used to name.

use aenv_oci::Digest;
use serde::{Serialize, de::DeserializeOwned};

use super::error::{RepositoryError, Result};
use crate::pointer::Versioned;

pub(super) const VERSION: u32 = 1;

fn opening(version: u32, digest: Digest) -> String {
    format!(r#"{{"version":{version},"digest":"{digest}","content":"#)
}

pub(super) fn encode(content: &impl Serialize) -> Vec<u8> {
    encode_as(VERSION, content)
}

pub(super) fn encode_as(version: u32, content: &impl Serialize) -> Vec<u8> {
    let content = serde_json::to_vec(content).expect("every key is a string");
    [opening(version, Digest::of(&content)).as_bytes(), &content, b"}\n"].concat()
}

pub(super) fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    decode_up_to(VERSION, key, bytes).map(|(_, content)| content)
}

/// Also returns the object's version.
pub(super) fn decode_up_to<T: DeserializeOwned>(newest: u32, key: &str, bytes: &[u8]) -> Result<(u32, T)> {
    let damaged = |error| RepositoryError::damaged(key, error);
    let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
    if version > newest {
        return Err(RepositoryError::Newer { object: key.into(), version });
    }
    let content = bytes
        .split_at_checked(opening(version, Digest::of(b"")).len())
        .and_then(|(start, rest)| Some((start, rest.trim_ascii_end().strip_suffix(b"}")?)))
        .filter(|(start, content)| *start == opening(version, Digest::of(content)).as_bytes());
    let (_, content) =
        content.ok_or_else(|| RepositoryError::damaged(key, "it does not match its digest"))?;
    Ok((version, serde_json::from_slice(content).map_err(damaged)?))
}
