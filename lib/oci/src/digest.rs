//! What identifies a blob, and what checks a piece of it without the rest.

use std::{io, str::FromStr};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use sha2::{Digest as _, Sha256};

/// Blobs are hashed, fetched and cached in pieces of this many bytes. Stored formats rely on it.
pub const CHUNK: usize = 256 << 10;
const CHUNK_HASH_LEN: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error("a digest is sha256: and 64 lower-case hexadecimal digits")]
pub struct BadDigest;

/// The SHA-256 of a blob, spelled `sha256:HEX`.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    derive_more::Debug,
    derive_more::Display,
    SerializeDisplay,
    DeserializeFromStr,
)]
#[debug("{self}")]
#[display("sha256:{}", self.hex())]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    /// The digits, without `sha256:`.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl FromStr for Digest {
    type Err = BadDigest;

    fn from_str(text: &str) -> Result<Self, BadDigest> {
        let digits = text.strip_prefix("sha256:").filter(|it| !it.contains(char::is_uppercase));
        digits.and_then(|digits| hex::FromHex::from_hex(digits).ok()).map(Self).ok_or(BadDigest)
    }
}

/// The first half of the SHA-256 of each chunk of a blob. In JSON, base64 of them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ChunkHashes(Vec<[u8; CHUNK_HASH_LEN]>);

/// What [`ChunkHashes`] holds for `chunk`.
pub fn chunk_hash(chunk: &[u8]) -> [u8; CHUNK_HASH_LEN] {
    *Sha256::digest(chunk).first_chunk().expect("SHA-256 is longer")
}

impl ChunkHashes {
    /// Whether there is one hash for each chunk of a blob of `size` bytes.
    pub fn fits(&self, size: u64) -> bool {
        self.0.len() as u64 == size.div_ceil(CHUNK as u64)
    }

    /// The hash of the chunk at `index`.
    pub fn get(&self, index: u64) -> Option<[u8; CHUNK_HASH_LEN]> {
        self.0.get(usize::try_from(index).ok()?).copied()
    }
}

impl TryFrom<String> for ChunkHashes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match STANDARD.decode(text).map_err(|_| "chunk hashes are not base64")?.as_chunks() {
            (hashes, []) => Ok(Self(hashes.to_vec())),
            _ => Err("chunk hashes are not 16 bytes each"),
        }
    }
}

impl From<ChunkHashes> for String {
    fn from(hashes: ChunkHashes) -> Self {
        STANDARD.encode(hashes.0.as_flattened())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Measured {
    pub digest: Digest,
    pub size: u64,
    pub chunks: ChunkHashes,
}

/// Reads a blob to its end.
pub fn measure(mut blob: impl io::Read) -> io::Result<Measured> {
    let (mut whole, mut size, mut hashes) = (Sha256::new(), 0, Vec::new());
    let mut chunk = Vec::with_capacity(CHUNK);
    while io::Read::read_to_end(&mut io::Read::take(&mut blob, CHUNK as u64), &mut chunk)? > 0 {
        whole.update(&chunk);
        hashes.push(chunk_hash(&chunk));
        size += chunk.len() as u64;
        chunk.clear();
    }
    Ok(Measured { digest: whole.into(), size, chunks: ChunkHashes(hashes) })
}
