//! Telling which key a request has shown.

use std::{collections::HashMap, os::unix::fs::MetadataExt, path::PathBuf};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{DEFAULT, KeyError, KeyFile};

/// The keys that open an API.
pub struct Keyring {
    default: [u8; 32],
    named: Option<(KeyFile, Mutex<Loaded>)>,
}

/// What another process needs in order to recognise the same keys.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Digests {
    default: [u8; 32],
    named: Option<PathBuf>,
}

impl From<Digests> for Keyring {
    fn from(Digests { default, named }: Digests) -> Self {
        Self { default, named: named.map(|path| (KeyFile::new(&path), Mutex::default())) }
    }
}

/// Changes whenever the file does. It is absent if the file is.
type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Default)]
struct Loaded {
    stamp: Stamp,
    /// By hash. How long a lookup takes says something of a hash, which says nothing of a key.
    names: HashMap<String, String>,
}

impl Keyring {
    /// The file has to be readable now. If it stops being so, its keys stop working until it is again.
    pub fn new(default: &str, named: Option<KeyFile>) -> Result<Self, KeyError> {
        if !(1..=256).contains(&default.len()) || !default.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(KeyError::BadKey);
        }
        named.iter().try_for_each(|file| names(file).map(drop))?;
        Ok(Self::from(Digests { default: Sha256::digest(default).into(), named: named.map(|file| file.0) }))
    }

    pub fn digests(&self) -> Digests {
        Digests { default: self.default, named: self.named.as_ref().map(|(file, _)| file.0.clone()) }
    }

    /// The name of a key that is good at this moment.
    pub fn name_of(&self, offered: &[u8]) -> Option<String> {
        // Comparing hashes keeps the time taken from revealing the key, or its length.
        let hash = Sha256::digest(offered);
        if hash.ct_eq(&self.default).into() {
            return Some(DEFAULT.into());
        }
        let (file, loaded) = self.named.as_ref()?;
        let (now, mut loaded) = (stamp(file), loaded.lock());
        if loaded.stamp != now {
            let names =
                names(file).inspect_err(|error| tracing::error!(%error, "named API keys are refused"));
            // A failure is not remembered, as it may be a passing lack of descriptors.
            *loaded = Loaded { stamp: now, names: names.ok()? };
        }
        loaded.names.get(&hex::encode(hash)).cloned()
    }
}

fn stamp(file: &KeyFile) -> Stamp {
    file.0.metadata().ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
}

fn names(file: &KeyFile) -> Result<HashMap<String, String>, KeyError> {
    let good = file.list()?.into_iter().filter(|key| key.revoked_at.is_none());
    Ok(good.map(|key| (key.sha256, key.name)).collect())
}
