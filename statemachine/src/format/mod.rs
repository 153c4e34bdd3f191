//! Records and checkpoints as bytes: a two-byte version, then rkyv, validated on read.
//!
//! A record is [`Columns`] that hold an [`Envelope`] and then its event's fields. A checkpoint is a
//! list of sections. `tables` says how each type of the model is stored,
//! and how to change one. What this release does not know is refused as newer, never dropped.

mod columns;
mod tables;

use rkyv::{
    Archive, Serialize, api::high::HighSerializer, rancor, ser::allocator::ArenaHandle, util::AlignedVec,
    vec::ArchivedVec,
};

use self::columns::{Columns, Field, Reader};
use crate::{
    Actor, Destination, Event, Impossible, OpId, Owner, Record, SandboxId, State, Timestamp, released,
};

/// The version of records and checkpoints that this release writes.
const VERSION: u16 = 4;

/// Bytes that are not a record or checkpoint of this release.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it has {0}, which this release does not know: upgrade aenv")]
    Newer(String),
    #[error("it is malformed: {0}")]
    Malformed(String),
}

impl From<rancor::Error> for DecodeError {
    fn from(error: rancor::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

#[derive(Archive, Serialize)]
struct Section {
    name: String,
    version: u16,
    columns: Columns,
}

/// What every record has, whatever its kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub at: Timestamp,
    pub actor: Actor,
    /// As in [`Record`]. Before version 4, only the creation of a sandbox names any but the client.
    pub owner: Owner,
    pub sandboxes: Vec<SandboxId>,
    /// Its event's name.
    pub kind: String,
    /// The version of that kind's fields.
    version: u16,
}

/// A record as it is read back. It serializes as its event's audit JSON, which never changes.
#[derive(Clone, Debug)]
pub struct Decoded {
    /// What every record has.
    pub envelope: Envelope,
    /// What happened. Absent for an old record that only amends the request before it.
    pub event: Option<Event>,
    released: Option<Box<released::Event>>,
    amendment: Option<Amendment>,
}

/// The operation that an old record amends: it has these moves, or else it leaves memory out.
type Amendment = (SandboxId, OpId, Option<Vec<(SandboxId, Destination)>>);

impl Record {
    /// The record as the journal stores it.
    pub fn encode(&self) -> Vec<u8> {
        let Self { at, ref actor, owner, ref event } = *self;
        let (kind, version) = event.stored_as();
        let sandboxes = event.sandboxes().collect();
        let envelope = Envelope { at, actor: actor.clone(), owner, sandboxes, kind: kind.into(), version };
        let mut columns = Columns::new();
        envelope.write(&mut columns);
        event.write(&mut columns);
        seal(&columns)
    }
}

impl Envelope {
    /// Reads no more of a record than this.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        match open(bytes)? {
            (VERSION, body) => Self::read(&mut Reader::new(&body)?),
            (old, body) => Self::read(&mut Reader::from(&released::record(old, &body)?.transcode())),
        }
    }
}

impl Decoded {
    /// Reads a record of this or any earlier release.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let (version, body) = open(bytes)?;
        let old = (version < VERSION).then(|| released::record(version, &body)).transpose()?;
        let transcoded = old.as_ref().map(released::Record::transcode);
        let reader = &mut transcoded.as_ref().map_or_else(|| Reader::new(&body), |it| Ok(it.into()))?;
        let envelope = Envelope::read(reader)?;
        let (event, amendment) = match &*envelope.kind {
            kind @ ("memory_waived" | "spread_requested") if old.is_some() => {
                let (_tags, (sandbox, op)): (u32, _) = Field::read(reader)?;
                (
                    None,
                    Some((
                        sandbox,
                        op,
                        (kind == "spread_requested").then(|| Field::read(reader)).transpose()?,
                    )),
                )
            }
            kind => (Some(Event::read(kind, envelope.version, reader)?), None),
        };
        reader.finish().map(|()| Self {
            envelope,
            event,
            released: old.map(|it| Box::new(it.event)),
            amendment,
        })
    }

    /// Folds it into the state, as [`apply`](crate::apply) did when it was written.
    pub fn apply(&self, state: &mut State) -> Result<(), Impossible> {
        if let (Some((sandbox, op, moves)), Some(old)) = (&self.amendment, &self.released) {
            state.sandbox(*sandbox).filter(|it| it.phase.op() == Some(*op)).ok_or(Impossible(old.kind()))?;
            match moves {
                Some(moves) => moves.iter().for_each(|(child, to)| state.open_move(*child, *op, to)),
                None => _ = state.amend(*sandbox, |it| it.disk_only = true),
            }
        }
        // An earlier release's checkpoints have no answers, and must agree with a replay of its records.
        let is_called = self.envelope.actor.is_client() && self.released.is_none();
        self.event.iter().try_for_each(|event| event.apply(state, self.envelope.at, is_called).map(drop))
    }
}

impl serde::Serialize for Decoded {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.released {
            Some(old) => old.serialize(serializer),
            None => self.event.serialize(serializer),
        }
    }
}

impl State {
    /// The state as a checkpoint stores it.
    pub fn encode(&self) -> Vec<u8> {
        seal(&tables::write_sections(&self.stored))
    }

    /// Reads a checkpoint of this or any earlier release.
    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self::from(match open(bytes)? {
            (VERSION, body) => {
                let sections = rkyv::access::<ArchivedVec<ArchivedSection>, rancor::Error>(&body)?.iter();
                tables::read_sections(
                    sections.map(|it| (&*it.name, it.version.to_native(), it.columns.reader())),
                )?
            }
            (old, body) => {
                let sections = released::checkpoint(old, &body)?.transcode();
                tables::read_sections(sections.iter().map(|(name, columns)| (*name, 1, columns.into())))?
            }
        }))
    }

    /// Whether this, the result of a replay, is what a checkpoint holds. One of version 1 does not
    /// say when its sandboxes were paused, and one before version 4 has no snapshot's network policy.
    pub fn agrees_with(&self, checkpoint: &Self) -> bool {
        let mut stored = self.stored.clone();
        for sandbox in stored.sandboxes.values_mut() {
            if checkpoint.sandbox(sandbox.id).is_some_and(|saved| saved.paused_at.is_none()) {
                sandbox.paused_at = None;
            }
        }
        for snapshot in stored.snapshots.values_mut() {
            if checkpoint.snapshot(snapshot.id).is_some_and(|saved| crate::is_default(&saved.network)) {
                snapshot.network = Default::default();
            }
        }
        stored == checkpoint.stored
    }
}

fn seal(
    value: &impl for<'a> Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::Panic>>,
) -> Vec<u8> {
    let Ok(body) = rkyv::api::high::to_bytes_in(value, AlignedVec::with_capacity(512));
    [&VERSION.to_le_bytes(), body.as_slice()].concat()
}

/// The version, and the rest, aligned for rkyv.
fn open(bytes: &[u8]) -> Result<(u16, AlignedVec), DecodeError> {
    match bytes.split_first_chunk().map(|(version, body)| (u16::from_le_bytes(*version), body)) {
        None | Some((0, _)) => Err(DecodeError::Malformed("no version".into())),
        Some((version @ ..=VERSION, body)) => {
            let mut aligned = AlignedVec::with_capacity(body.len());
            aligned.extend_from_slice(body);
            Ok((version, aligned))
        }
        Some((newer, _)) => Err(DecodeError::Newer(format!("format version {newer}"))),
    }
}
