//! The file of named keys: JSON, replaced whole by one writer at a time.

use std::{
    fs::{DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, fchown},
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{DEFAULT, KeyError, generate};

const VERSION: u64 = 1;
const MOST_KEYS: usize = 10_000;
const LARGEST_FILE: u64 = 8 << 20;
/// The journal has the last two for other nodes' requests, and for a resume by traffic.
const RESERVED: [&str; 3] = [DEFAULT, "cluster", "traffic"];

/// What is known of a key. The key itself is not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamedKey {
    /// Its name in the audit log.
    pub name: String,
    /// Its last four characters, by which its holder can recognise it.
    pub ends_with: String,
    pub created_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
    pub(crate) sha256: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    keys: Vec<NamedKey>,
}

/// A file of named keys. One that is not there holds none.
#[derive(Debug)]
pub struct KeyFile(pub(crate) PathBuf);

impl KeyFile {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// Every key, revoked or not, oldest first.
    pub fn list(&self) -> Result<Vec<NamedKey>, KeyError> {
        let mut text = String::new();
        match File::open(&self.0).and_then(|file| file.take(LARGEST_FILE).read_to_string(&mut text)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.map_err(self.failed())?,
        };
        let damaged =
            |error: serde_json::Error| KeyError::Damaged { path: self.0.clone(), reason: error.to_string() };
        let json: serde_json::Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(damaged)?;
        if json["version"].as_u64() > Some(VERSION) {
            return Err(KeyError::Newer(self.0.clone()));
        }
        Ok(Stored::deserialize(json).map_err(damaged)?.keys)
    }

    /// Makes a key and returns it, this once.
    pub fn create(&self, name: &str) -> Result<String, KeyError> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
        if !(1..=64).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err(KeyError::BadName(name.into()));
        }
        self.change(|keys| {
            if keys.iter().map(|key| &*key.name).chain(RESERVED).any(|it| it.eq_ignore_ascii_case(name)) {
                return Err(KeyError::Taken(name.into()));
            }
            if keys.len() >= MOST_KEYS {
                return Err(KeyError::TooMany(MOST_KEYS));
            }
            let key = generate();
            let (ends_with, sha256) = (key[key.len() - 4..].into(), hex::encode(Sha256::digest(&key)));
            keys.push(NamedKey { name: name.into(), ends_with, created_at: now(), revoked_at: None, sha256 });
            Ok(key)
        })
    }

    /// Makes a key stop working. Doing so again changes nothing.
    pub fn revoke(&self, name: &str) -> Result<(), KeyError> {
        self.change(|keys| match keys.iter_mut().find(|key| key.name.eq_ignore_ascii_case(name)) {
            Some(key) => {
                key.revoked_at.get_or_insert_with(now);
                Ok(())
            }
            None if name == DEFAULT => Err(KeyError::IsDefault),
            None => Err(KeyError::Unknown(name.into())),
        })
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Vec<NamedKey>) -> Result<T, KeyError>) -> Result<T, KeyError> {
        let dir = self.0.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
        // The file is replaced, so a lock on it would be lost. Its directory stays.
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            File::open(dir).and_then(|dir| dir.lock().map(|()| dir))
        };
        let locked = lock().map_err(self.failed())?;
        let mut keys = self.list()?;
        let result = edit(&mut keys)?;
        let replace = || {
            let mut draft = tempfile::NamedTempFile::new_in(dir)?;
            draft.write_all(&serde_json::to_vec_pretty(&Stored { version: VERSION, keys })?)?;
            draft.write_all(b"\n")?;
            // A gateway that runs as another user has been given leave to read it.
            if let Ok(old) = self.0.metadata() {
                fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
                draft.as_file().set_permissions(old.permissions())?;
            }
            draft.as_file().sync_all()?;
            draft.persist(&self.0)?;
            locked.sync_all()
        };
        replace().map(|()| result).map_err(self.failed())
    }

    fn failed(&self) -> impl FnOnce(io::Error) -> KeyError {
        |cause| KeyError::File { path: self.0.clone(), cause }
    }
}

fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}
