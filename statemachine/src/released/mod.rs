//! Records and checkpoints of versions 1 to 3, and the JSON of their events. This module is sealed.
//!
//! Each version was one rkyv value, whose layout follows the order and types of its fields, and
//! audit exports that people have kept are checked against this JSON. So nothing here may change,
//! or name a type from outside. Versions 1 and 2 are read as version 3, which is given out
//! in the columns of version 4.

mod event;
mod ids;
mod state;
mod transcode;
mod v1;
mod v2;
mod values;

use rkyv::{from_bytes, rancor::Error};

pub(crate) use self::{event::*, ids::*, state::*, transcode::Columns, values::*};

/// `body` is aligned for rkyv.
pub(crate) fn record(version: u16, body: &[u8]) -> Result<Record, Error> {
    match version {
        1 => from_bytes::<v1::Record, _>(body).map(Into::into),
        _ => from_bytes(body),
    }
}

/// `body` is aligned for rkyv.
pub(crate) fn checkpoint(version: u16, body: &[u8]) -> Result<Stored, Error> {
    match version {
        1 => from_bytes::<v1::Stored, _>(body).map(Into::into),
        2 => from_bytes::<v2::Stored, _>(body).map(Into::into),
        _ => from_bytes(body),
    }
}
