//! Positions in the log, and the hash chain that ties each record to all before it.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

/// A record's position. The first record is 1, and 0 is the position before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub(crate) fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A SHA-256 value, written as 64 hex digits.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Hash(pub [u8; 32]);

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a hash is 64 hex digits")]
pub struct ParseHashError;

impl FromStr for Hash {
    type Err = ParseHashError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| ParseHashError)?;
        Ok(Self(bytes))
    }
}

/// A position with the chain's hash there. The default is the start of an empty journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// The last record that the hash covers.
    pub lsn: Lsn,
    /// The chain's hash after that record.
    pub hash: Hash,
}

impl Head {
    pub(crate) fn extend(self, payload: &[u8]) -> Self {
        let lsn = self.lsn.next();
        let digest = Sha256::new()
            .chain_update(self.hash.0)
            .chain_update(lsn.0.to_le_bytes())
            .chain_update(payload)
            .finalize();
        let hash = Hash(digest.into());
        Self { lsn, hash }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub lsn: Lsn,
    /// The chain's hash up to and including it.
    pub hash: Hash,
    pub payload: Vec<u8>,
}
