//! The envelope of every JSON object: `{"version":1,"digest":"sha256:HEX","content":...}`.
//!
//! The digest is of the content's bytes. Without it, one changed digit in a pin or a manifest would
//! still parse, and a collection would free the layer that it used to name.

use aenv_oci::Digest;
use serde::{Serialize, de::DeserializeOwned};

use super::error::{RepositoryError, Result};
use crate::pointer::Versioned;

const VERSION: u32 = 1;

fn opening(version: u32, digest: Digest) -> String {
    format!(r#"{{"version":{version},"digest":"{digest}","content":"#)
}

pub(super) fn encode(content: &impl Serialize) -> Vec<u8> {
    let content = serde_json::to_vec(content).expect("every key is a string");
    [opening(VERSION, Digest::of(&content)).as_bytes(), &content, b"}\n"].concat()
}

pub(super) fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    let damaged = |error| RepositoryError::damaged(key, error);
    let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
    if version > VERSION {
        return Err(RepositoryError::Newer { object: key.into(), version });
    }
    let content = bytes
        .split_at_checked(opening(version, Digest::of(b"")).len())
        .and_then(|(start, rest)| Some((start, rest.trim_ascii_end().strip_suffix(b"}")?)))
        .filter(|(start, content)| *start == opening(version, Digest::of(content)).as_bytes());
    let (_, content) =
        content.ok_or_else(|| RepositoryError::damaged(key, "it does not match its digest"))?;
    serde_json::from_slice(content).map_err(damaged)
}
