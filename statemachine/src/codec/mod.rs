//! Records and checkpoints as bytes: a two-byte version, then rkyv, validated on read.
//!
//! rkyv has no schema evolution. To change a stored type, raise [`FORMAT_VERSION`], keep a frozen
//! copy of the old types with a function that upgrades them, and add fixtures for the new version.
//! The fixtures of every older version must go on decoding.

mod v1;
mod v2;

use rkyv::{
    Archive, Deserialize, Serialize,
    api::high::{HighDeserializer, HighSerializer, HighValidator},
    bytecheck::CheckBytes,
    rancor,
    ser::allocator::ArenaHandle,
    util::AlignedVec,
};

use crate::{Record, State, state::Stored};

/// The version of records and checkpoints that this release writes.
pub const FORMAT_VERSION: u16 = 3;

/// Bytes that are not a record or checkpoint of this release.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// A later release wrote them.
    #[error("it has format version {0}, and this release reads up to {FORMAT_VERSION}: upgrade aenv")]
    Newer(u16),
    /// They fail validation.
    #[error("it is malformed: {0}")]
    Malformed(String),
}

impl Record {
    /// The record as the journal stores it.
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Reads a record of this or any earlier release.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode::<v1::Record, Self, _>(bytes)
    }
}

impl State {
    /// The state as a checkpoint stores it.
    pub fn encode(&self) -> Vec<u8> {
        encode(&self.stored)
    }

    /// Reads a checkpoint of this or any earlier release.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode::<v1::Stored, v2::Stored, Stored>(bytes).map(Self::from)
    }

    /// Whether this, the result of a replay, is what a checkpoint holds. One of version 1 does not
    /// say when its sandboxes were paused.
    pub fn agrees_with(&self, checkpoint: &Self) -> bool {
        let mut stored = self.stored.clone();
        for sandbox in stored.sandboxes.values_mut() {
            if checkpoint.sandbox(sandbox.id).is_some_and(|saved| saved.paused_at.is_none()) {
                sandbox.paused_at = None;
            }
        }
        stored == checkpoint.stored
    }
}

fn encode(
    value: &impl for<'a> Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::Panic>>,
) -> Vec<u8> {
    let Ok(body) = rkyv::to_bytes::<rancor::Panic>(value);
    [&FORMAT_VERSION.to_le_bytes(), body.as_slice()].concat()
}

trait Readable: Sized {
    fn read(body: &[u8]) -> Result<Self, DecodeError>;
}

impl<T: Archive> Readable for T
where
    T::Archived: for<'a> CheckBytes<HighValidator<'a, rancor::Error>>
        + Deserialize<T, HighDeserializer<rancor::Error>>,
{
    fn read(body: &[u8]) -> Result<Self, DecodeError> {
        let mut aligned = AlignedVec::<16>::with_capacity(body.len());
        aligned.extend_from_slice(body);
        rkyv::from_bytes::<T, rancor::Error>(&aligned)
            .map_err(|error| DecodeError::Malformed(error.to_string()))
    }
}

fn decode<V1: Readable + Into<T>, V2: Readable + Into<T>, T: Readable>(
    bytes: &[u8],
) -> Result<T, DecodeError> {
    let (version, body) =
        bytes.split_first_chunk().ok_or_else(|| DecodeError::Malformed("no version".into()))?;
    match u16::from_le_bytes(*version) {
        0 => Err(DecodeError::Malformed("version 0".into())),
        1 => V1::read(body).map(V1::into),
        2 => V2::read(body).map(V2::into),
        FORMAT_VERSION => T::read(body),
        newer => Err(DecodeError::Newer(newer)),
    }
}
