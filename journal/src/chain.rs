//! Positions in the log, and the hash chain that ties each record to all before it.

use std::str::FromStr;

use derive_more::Display;
use sha2::{Digest, Sha256};

/// A record's position. The first record is 1, and 0 is the position before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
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

/// A SHA-256 value, written as 64 hex digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, derive_more::Debug, Display)]
#[debug("{self}")]
#[display("{}", hex::encode(_0))]
pub struct Hash(pub [u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("a hash is 64 hex digits")]
pub struct ParseHashError;

impl FromStr for Hash {
    type Err = ParseHashError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| ParseHashError)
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
