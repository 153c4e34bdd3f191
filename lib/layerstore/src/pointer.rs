//! A pointer: a small file that stands where a layer would, and says where its bytes are.
//!
//! It is [`MAGIC`] and then JSON, so whoever opens a layer's path can tell the two apart.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use aenv_oci::digest::{ChunkHashes, Digest};
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 13] = b"aenv-pointer\n";
const VERSION: u32 = 1;
/// Room for the chunk hashes of a layer of 700 GiB.
const LARGEST: u64 = 64 << 20;

/// The part of a stored JSON object that every version has.
#[derive(Deserialize)]
pub(crate) struct Versioned {
    pub(crate) version: u32,
}

/// Where a remote layer's bytes are.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// In a registry's repository, spelled `host[:port]/path`.
    Registry(String),
    Repository,
}

/// A layer whose bytes are elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointer {
    version: u32,
    pub digest: Digest,
    pub(crate) size: u64,
    pub(crate) origin: Origin,
    /// Absent for a layer that another implementation published.
    pub(crate) chunks: Option<ChunkHashes>,
}

impl Pointer {
    pub(crate) fn new(digest: Digest, size: u64, origin: Origin, chunks: Option<ChunkHashes>) -> Self {
        Self { version: VERSION, digest, size, origin, chunks }
    }

    /// Reads the file at `path`, if it is a pointer and not a layer.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        Self::from_reader(File::open(path)?)
    }

    /// Like [`Pointer::read`], for a file that is open.
    pub fn from_reader(mut file: impl Read) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        (&mut file).take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
        if bytes != MAGIC {
            return Ok(None);
        }
        bytes.clear();
        file.take(LARGEST).read_to_end(&mut bytes)?;
        let damaged = |problem: &dyn std::fmt::Display| {
            io::Error::new(io::ErrorKind::InvalidData, format!("it is a damaged pointer: {problem}"))
        };
        let Versioned { version } = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
        if version > VERSION {
            return Err(io::Error::other(format!("it is a pointer of version {version}: upgrade aenv")));
        }
        let pointer: Self = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
        if pointer.chunks.as_ref().is_some_and(|chunks| !chunks.fits(pointer.size)) {
            return Err(damaged(&"its chunk hashes do not fit its size"));
        }
        Ok(Some(pointer))
    }

    /// Writes a new file at `path` and syncs it. Syncing its directory is up to the caller.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let mut file = File::create_new(path)?;
        file.write_all(&[MAGIC.as_slice(), &serde_json::to_vec(self)?].concat())?;
        file.sync_all()
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether the layer is in the snapshot repository, and not in a registry.
    pub fn is_in_repository(&self) -> bool {
        self.origin == Origin::Repository
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../fixtures/pointer-v1");

    fn read(text: &str) -> io::Result<Option<Pointer>> {
        Pointer::from_reader(text.as_bytes())
    }

    #[test]
    fn version_1_is_read_and_a_newer_or_damaged_one_is_refused() {
        let blob = aenv_oci::digest::measure(&b"layer"[..]).unwrap();
        let origin = Origin::Registry("registry.test/team/image".into());
        assert_eq!(read(VERSION_1).unwrap(), Some(Pointer::new(blob.digest, 5, origin, Some(blob.chunks))));
        assert_eq!(read("LSMT").unwrap(), None);
        let error = |from, to| read(&VERSION_1.replace(from, to)).unwrap_err().to_string();
        assert!(error("\"version\":1", "\"version\":2").contains("upgrade aenv"));
        assert!(error("\"size\":5", "\"size\":999999").contains("do not fit"));
    }
}
