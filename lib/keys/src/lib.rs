//! API keys: the default one, which a node or gateway is started with, and named ones in a file.
//!
//! Every key opens the whole API. Its name is what the journal, and so the audit log, records.
//! Only hashes are kept. A key is 160 random bits, so a slow hash would add nothing.

mod file;
mod ring;

use std::{io, path::PathBuf};

pub use file::{KeyFile, NamedKey};
pub use ring::{Digests, Keyring};

/// Names the file of named keys, in place of the usual one.
pub const PATH_VARIABLE: &str = "AENV_API_KEYS_PATH";
/// The name of the key that a node is started with.
const DEFAULT: &str = "default";

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the API key must be 1 to 256 printable ASCII characters, without spaces")]
    BadKey,
    #[error("a key's name is 1 to 64 letters, digits or `-_.@`, and {0:?} is not")]
    BadName(String),
    #[error("the name {0} is taken: the audit log has to tell keys apart, so a revoked one keeps its name")]
    Taken(String),
    #[error("there is no key named {0:?}")]
    Unknown(String),
    #[error("the default key is not in this file: change AENV_API_KEY or secrets/api-key, and restart")]
    IsDefault,
    #[error("there are {0} keys already, which is the most")]
    TooMany(usize),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} is damaged: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{} was written by a newer release: upgrade aenv", .0.display())]
    Newer(PathBuf),
}

/// A new key, in the form that E2B's SDKs accept.
pub fn generate() -> String {
    let mut bytes = [0; 20];
    let flags = rustix::rand::GetRandomFlags::empty();
    let filled = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags));
    assert_eq!(filled, Ok(bytes.len()), "the kernel always fills a request of up to 256 bytes");
    format!("e2b_{}", hex::encode(bytes))
}

#[cfg(test)]
mod tests;
