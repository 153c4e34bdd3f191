//! How this server reads layers that are pointers.
//!
//! The node's settings are kept in `DIR/access.json`, so that a new server needs no node. It opens
//! the cache at its first pointer.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_layerstore::{Access, lazy::Lazy};
use aenv_oci::Digest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::protocol::Versioned;
use crate::{Error, dir};

const VERSION: u32 = 1;
/// Between two tries at an origin that is out of reach.
pub(crate) const ORIGIN_PAUSE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    access: Access,
}

pub(crate) struct Remote {
    file: PathBuf,
    lazy: Mutex<Option<Lazy>>,
    /// The devices that are opening remote layers, once for each caller.
    waiting: Mutex<Vec<String>>,
}

impl Remote {
    pub(crate) fn new(file: PathBuf) -> Self {
        Self { file, lazy: Mutex::default(), waiting: Mutex::default() }
    }

    pub(crate) fn configure(&self, access: Access) -> Result<(), Error> {
        let saved = Saved { version: VERSION, access: access.clone() };
        let saved = serde_json::to_vec(&saved).map_err(Error::file("encode", &self.file))?;
        let mut lazy = self.lazy.lock();
        match &*lazy {
            Some(lazy) => lazy.reconfigure(access).map_err(Error::Cache)?,
            None => *lazy = Some(Lazy::caching(access).map_err(Error::Cache)?),
        }
        // Saying the same again works on a full disk.
        if fs::read(&self.file).is_ok_and(|present| present == saved) {
            return Ok(());
        }
        dir::replace(&self.file, saved)
    }

    /// What reads the layer that `pointer` stands for.
    pub(crate) fn lazy(&self, pointer: &Path) -> Result<Lazy, Error> {
        let mut slot = self.lazy.lock();
        let lazy = match slot.take() {
            Some(lazy) => lazy,
            None => Lazy::caching(self.saved(pointer)?).map_err(Error::Cache)?,
        };
        Ok(slot.insert(lazy).clone())
    }

    /// Settings that cannot be read are reported at the first pointer.
    pub(crate) fn saved_reserve(&self) -> u64 {
        self.saved(&self.file).map_or(0, |access| access.reserved_bytes)
    }

    pub(crate) fn failed_digests(&self) -> Vec<(Digest, Instant)> {
        let lazy = self.lazy.lock().clone();
        lazy.map(|lazy| lazy.failed_digests()).unwrap_or_default()
    }

    fn saved(&self, pointer: &Path) -> Result<Access, Error> {
        let bytes = match fs::read(&self.file) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(Error::NoAccess(pointer.into())),
            other => other.map_err(Error::file("read", &self.file)),
        }?;
        // The parser's own message may quote a key of the bucket.
        let damaged =
            |_| Error::file("read", &self.file)(io::Error::other("it is damaged: restart the node"));
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Versioned { version: ..=VERSION } => {
                Ok(serde_json::from_slice::<Saved>(&bytes).map_err(damaged)?.access)
            }
            Versioned { version } => Err(Error::NewerRecord { path: self.file.clone(), version }),
        }
    }

    /// Counts the device among [`Remote::waiting`] for as long as the result lives.
    pub(crate) fn wait_as(&self, name: &str) -> impl Drop {
        self.waiting.lock().push(name.into());
        scopeguard::guard(&self.waiting, move |waiting| {
            let mut names = waiting.lock();
            if let Some(place) = names.iter().position(|it| it == name) {
                names.swap_remove(place);
            }
        })
    }

    pub(crate) fn waiting(&self) -> Vec<String> {
        self.waiting.lock().clone()
    }
}
