//! The journal as decoded records, and the state at any point in it.

use std::{fmt, path::Path};

use aenv_journal::{Entries, Head, Lsn, ReadError, Reader};
use aenv_statemachine::{Decoded, Envelope, Move, SandboxId, State, Timestamp};
use serde_json::Value;

use crate::{
    Error,
    describe::{Plain, phase_name, rfc3339, to_json},
};

/// A node's history, read from its journal.
#[derive(Clone)]
pub struct History {
    pub(crate) reader: Reader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// After the last record.
    End,
    /// After this record.
    Position(Lsn),
    /// Before the first record that is later than this.
    Time(Timestamp),
}

/// Which records to show. The default lets all through.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only those about one of these sandboxes, if any are given.
    pub sandboxes: Vec<SandboxId>,
    /// Only those of one of these kinds, if any are given.
    pub kinds: Vec<String>,
    /// Only those at or after this time.
    pub since: Option<Timestamp>,
    /// Only those at or before this time.
    pub until: Option<Timestamp>,
}

impl Filter {
    pub fn matches(&self, Envelope { at, kind, sandboxes, .. }: &Envelope) -> bool {
        self.since.is_none_or(|since| *at >= since)
            && self.until.is_none_or(|until| *at <= until)
            && (self.kinds.is_empty() || self.kinds.contains(kind))
            && (self.sandboxes.is_empty() || sandboxes.iter().any(|id| self.sandboxes.contains(id)))
    }
}

/// Passes over an impossible record, as a node does when it starts. `verify` reports those.
pub(crate) fn apply(state: &mut State, record: &Decoded) {
    let _ = record.apply(state);
}

/// Decoded records, each with its position and hash. After `None`, asking again later gives what
/// a live node has appended since.
pub struct Records(Entries);

impl Iterator for Records {
    type Item = Result<(Head, Decoded), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map_err(Error::Read).and_then(|entry| {
            let record = Decoded::decode(&entry.payload).map_err(|error| Error::Record(entry.lsn, error))?;
            Ok((Head { lsn: entry.lsn, hash: entry.hash }, record))
        }))
    }
}

impl History {
    /// The history in a journal directory.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self { reader: Reader::open(dir)? })
    }

    /// The records from position `from` on, or from the oldest kept if that is `Lsn(0)`.
    pub fn records(&self, from: Lsn) -> Result<Records, Error> {
        Ok(Records(self.reader.entries(from)?))
    }

    pub fn state_at(&self, point: Point) -> Result<Moment, Error> {
        let target = match point {
            Point::End => None,
            Point::Position(lsn) => Some(lsn),
            Point::Time(time) => Some(self.position_at(time)?),
        };
        let mut bases = self.bases()?;
        let oldest = bases.first().copied();
        bases.retain(|base| target.is_none_or(|target| *base <= target));
        let (mut lsn, mut state) =
            self.first_usable(bases.into_iter().rev())?.ok_or(Error::TooEarly(oldest))?;

        let mut records = self.records(lsn.next())?;
        while Some(lsn) != target {
            let Some((head, record)) = records.next().transpose()? else {
                match target {
                    Some(wanted) => return Err(Error::PastTheEnd { wanted, last: lsn }),
                    None => break,
                }
            };
            apply(&mut state, &record);
            lsn = head.lsn;
        }
        Ok(Moment { lsn, state })
    }

    /// The oldest state that can be rebuilt, and its position.
    pub(crate) fn origin(&self) -> Result<(Lsn, State), Error> {
        self.first_usable(self.bases()?)?.ok_or(Error::TooEarly(None))
    }

    /// Checks that the chain passes through `head`.
    pub(crate) fn confirm(&self, head: Head) -> Result<(), Error> {
        // Going by the record after it works even when retention has just dropped `head`'s own.
        let first = self.reader.first()?;
        let mut entries = self.reader.entries(if first == head.lsn.next() { first } else { head.lsn })?;
        if entries.head().lsn < head.lsn && entries.next().transpose()?.is_none() {
            return Err(Error::PastTheEnd { wanted: head.lsn, last: entries.head().lsn });
        }
        if entries.head() == head { Ok(()) } else { Err(Error::Diverged(head.lsn)) }
    }

    /// Clocks step backwards, so times are not sorted and there is no searching by halves.
    fn position_at(&self, time: Timestamp) -> Result<Lsn, Error> {
        let first = self.reader.first()?;
        let mut position = None;
        for item in self.records(first)? {
            let (head, record) = item?;
            if record.envelope.at > time {
                break;
            }
            position = Some(head.lsn);
        }
        match position {
            Some(lsn) => Ok(lsn),
            None if first == Lsn(1) => Ok(Lsn(0)),
            None => Err(Error::TooEarly(self.bases()?.first().copied())),
        }
    }

    /// The positions that replay can start from, oldest first. 0 stands for the empty state.
    fn bases(&self) -> Result<Vec<Lsn>, Error> {
        let first = self.reader.first()?;
        let mut bases = self.reader.checkpoints()?;
        bases.insert(0, Lsn(0));
        bases.retain(|base| base.next() >= first);
        Ok(bases)
    }

    fn first_usable(&self, bases: impl IntoIterator<Item = Lsn>) -> Result<Option<(Lsn, State)>, Error> {
        for base in bases {
            if base == Lsn(0) {
                return Ok(Some((base, State::default())));
            }
            if let Some(state) = self.saved(base)? {
                return Ok(Some((base, state)));
            }
        }
        Ok(None)
    }

    /// A checkpoint's state, unless it is damaged or a live node has dropped it.
    pub(crate) fn saved(&self, lsn: Lsn) -> Result<Option<State>, Error> {
        match self.reader.checkpoint(lsn) {
            Ok(Some(saved)) => State::decode(&saved.state).map(Some).map_err(|e| Error::Checkpoint(lsn, e)),
            Ok(None) | Err(ReadError::Damaged(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

/// The state at a point in history. Displays as tables of its sandboxes and snapshots.
#[derive(Debug)]
pub struct Moment {
    /// The last record that it includes.
    pub lsn: Lsn,
    pub state: State,
}

impl Moment {
    /// The whole state, with `lsn` beside its fields.
    pub fn to_json(&self) -> Value {
        let mut value = to_json(&self.state);
        value["lsn"] = self.lsn.0.into();
        value
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sandboxes, snapshots) = (self.state.sandboxes().count(), self.state.snapshots().count());
        writeln!(f, "position {}, sandboxes {sandboxes}, snapshots {snapshots}", self.lsn)?;
        if sandboxes > 0 {
            writeln!(
                f,
                "\n{:<32}  {:<12}  {:<24}  {:<24}  TEMPLATE",
                "SANDBOX", "STATE", "CREATED", "DEADLINE"
            )?;
        }
        for sandbox in self.state.sandboxes_by_age(..) {
            let phase = phase_name(&sandbox.phase);
            let created = rfc3339(sandbox.created_at);
            let deadline = if sandbox.phase.is_live() { rfc3339(sandbox.deadline) } else { "-".into() };
            let template = sandbox.template.as_ref().map_or("-".into(), |template| {
                template.name.as_ref().map_or(template.id.to_string(), ToString::to_string)
            });
            writeln!(f, "{}  {phase:<12}  {created}  {deadline:<24}  {}", sandbox.id, Plain(&template))?;
        }
        if self.state.moves().next().is_some() {
            writeln!(f, "\n{:<32}  {:<12}  TO", "MOVING", "RELEASED")?;
        }
        for Move { sandbox, to, departure, .. } in self.state.moves() {
            let released = if departure.is_some() { "yes" } else { "no" };
            writeln!(f, "{sandbox}  {released:<12}  {} at {}", Plain(&to.node), Plain(&to.url))?;
        }
        if snapshots > 0 {
            writeln!(f, "\n{:<32}  {:<32}  {:<24}  NAME", "SNAPSHOT", "SOURCE", "CREATED")?;
        }
        for snapshot in self.state.snapshots() {
            let name = snapshot.name.as_ref().map_or("-".into(), ToString::to_string);
            let created = rfc3339(snapshot.created_at);
            writeln!(f, "{}  {}  {created}  {}", snapshot.id, snapshot.source, Plain(&name))?;
        }
        Ok(())
    }
}
