//! Asking other nodes for pieces of blobs, before their origin.
//!
//! ```text
//! pull, block daemon --PeerClient--> the node's socket --aenv_peers--> the piece's Keeper --> origin
//! ```
//!
//! This side knows no network and trusts no peer. It asks only for what its own credentials can get
//! from the origin, checks every byte against a hash that came from there, and goes to the origin
//! for whatever does not arrive.

mod client;
mod download;

use std::{ops::Range, path::PathBuf, time::Duration};

use aenv_oci::{Digest, digest::CHUNK};
pub(crate) use client::PeerClient;
pub(crate) use download::download;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub use crate::lazy::Keeper;
use crate::pointer::Origin;

/// The version of a [`Request`]. The block daemon may be of another release than its node.
pub const VERSION: u32 = 1;
/// The longest [`Request`], in bytes.
pub const LONGEST_REQUEST: usize = 4096;
/// How many consecutive chunks have one keeper: 4 MiB. Nodes must agree on it.
const STRIPE: u64 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerSettings {
    /// Where it takes a [`Request`].
    pub socket: PathBuf,
    /// How long its answer may take.
    pub patience: Duration,
}

/// One line of JSON, on a connection of its own.
///
/// The answer is eight bytes that name the keeper, and then the piece. A connection that closes
/// before their end has no answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub piece: Piece,
    /// If set, nothing is asked for: the keeper of this name has sent other bytes than the piece's.
    pub wrong_from: Option<[u8; 8]>,
}

/// Consecutive chunks of a blob, within one stripe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub(crate) origin: Origin,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) chunks: Range<u64>,
}

impl Piece {
    /// As many of `chunks`, from the first, as lie in one stripe of the blob.
    pub(crate) fn first_of(origin: &Origin, digest: Digest, size: u64, chunks: Range<u64>) -> Self {
        let chunks = chunks.start..chunks.end.min((chunks.start / STRIPE + 1) * STRIPE);
        Self { origin: origin.clone(), digest, size, chunks }
    }

    /// Names its stripe, in the same way on every node.
    pub fn stripe(&self) -> [u8; 32] {
        Sha256::digest(format!("{} {}", self.digest, self.chunks.start / STRIPE)).into()
    }

    /// How many bytes it has: at most 4 MiB. Nothing, if it is not a piece of its blob.
    pub fn byte_count(&self) -> Option<usize> {
        let Range { start, end } = self.chunks;
        let fits =
            start < end && end <= self.size.div_ceil(CHUNK as u64) && start / STRIPE == (end - 1) / STRIPE;
        let bytes = fits.then(|| self.bytes())?;
        usize::try_from(bytes.end - bytes.start).ok()
    }

    fn bytes(&self) -> Range<u64> {
        self.chunks.start * CHUNK as u64..self.chunks.end.saturating_mul(CHUNK as u64).min(self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn piece_lies_within_its_blob_and_one_stripe() {
        let size = 20 * CHUNK as u64 + 1;
        let piece = |chunks| Piece { origin: Origin::Repository, digest: Digest::of(b""), size, chunks };
        assert_eq!(Piece::first_of(&Origin::Repository, Digest::of(b""), size, 14..21), piece(14..16));
        assert_eq!(piece(19..21).byte_count(), Some(CHUNK + 1));
        for chunks in [3..3, 15..17, 20..22, u64::MAX - 1..u64::MAX] {
            assert_eq!(piece(chunks).byte_count(), None);
        }
        assert_eq!(piece(0..1).stripe(), piece(15..16).stripe());
        assert_ne!(piece(0..1).stripe(), piece(16..17).stripe());
    }
}
