//! Where each sandbox's events are in the journal.
//!
//! ```text
//! journal:  |------------ runs ------------|-- recent --|
//!            sorted files, cut as it grows   sled, filled when someone asks
//! ```
//!
//! sled keeps some memory for every key that it ever held, so it gets only the newest records, and
//! is replaced when they become a run. The index follows the journal and is never the truth: what is
//! missing, unreadable or from another journal is made again.

mod recent;
mod runs;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use aenv_fs::unless_missing;
use aenv_journal::{Entries, Entry, Lsn, ReadError, Reader};
use aenv_statemachine::{DecodeError, Record, SandboxId};
use parking_lot::Mutex;

use self::{recent::Recent, runs::Runs};
use crate::home::Home;

/// How many records make a run.
const RUN: u64 = if cfg!(test) { 20 } else { 20_000 };

/// A sandbox's ID, and the position of one of its events. They sort as bytes.
type Posting = [u8; 24];
/// The start of all postings of one sandbox.
type Prefix = [u8; 16];

#[derive(Debug, thiserror::Error)]
pub(crate) enum HistoryError {
    #[error("cannot read the journal: {0}")]
    Journal(#[from] ReadError),
    #[error("cannot read a record: {0}")]
    Record(#[from] DecodeError),
    #[error("the history index failed: {0}")]
    Index(#[from] sled::Error),
    #[error("cannot use the history index's files: {0}")]
    Files(#[from] io::Error),
    #[error("the node is stopping")]
    Closed,
}

pub(crate) struct History {
    journal: PathBuf,
    dir: PathBuf,
    slot: Mutex<Slot>,
}

enum Slot {
    Unopened,
    Open(Box<Index>),
    Closed,
}

struct Index {
    reader: Reader,
    runs: Runs,
    /// What follows the runs.
    recent: Option<Recent>,
}

impl History {
    pub(crate) fn new(home: &Home) -> Self {
        Self { journal: home.journal(), dir: home.history(), slot: Mutex::new(Slot::Unopened) }
    }

    /// The journal from position `from` on. It may run ahead of what is durable.
    pub(crate) fn follow(&self, from: Lsn) -> Result<Entries, ReadError> {
        Reader::open(&self.journal)?.seek(from)
    }

    /// Cuts the runs that are due by `durable`, and forgets what the journal's retention has dropped. Blocks.
    pub(crate) fn catch_up(&self, durable: Lsn) -> Result<(), HistoryError> {
        while self.with_index(|index| index.advance(&self.dir, durable))? {}
        Ok(())
    }

    /// A sandbox's events up to `durable`, oldest first. Blocks.
    pub(crate) fn of(&self, sandbox: SandboxId, durable: Lsn) -> Result<Vec<(Lsn, Record)>, HistoryError> {
        let find = || {
            // Without a new run, as on a full disk, more of the journal counts as recent.
            let _ = self.catch_up(durable);
            self.with_index(|index| Ok((index.find(&self.dir, sandbox, durable)?, index.reader.clone())))
        };
        // Damage has the index opened anew, which mends it.
        let (positions, reader) = find().or_else(|_| find())?;
        reader.pick(positions)?.iter().map(|entry| Ok((entry.lsn, Record::decode(&entry.payload)?))).collect()
    }

    /// Lets go of the index's lock, for the next node.
    pub(crate) fn close(&self) {
        *self.slot.lock() = Slot::Closed;
    }

    fn with_index<T>(
        &self,
        work: impl FnOnce(&mut Index) -> Result<T, HistoryError>,
    ) -> Result<T, HistoryError> {
        let mut slot = self.slot.lock();
        if matches!(*slot, Slot::Unopened) {
            *slot = Slot::Open(Box::new(self.open()?));
        }
        let Slot::Open(index) = &mut *slot else { return Err(HistoryError::Closed) };
        work(index).inspect_err(|error| {
            // Opening reads every run, and would not help against a full disk or a damaged journal.
            if matches!(error, HistoryError::Files(cause) if cause.kind() != io::ErrorKind::StorageFull) {
                *slot = Slot::Unopened;
            }
        })
    }

    fn open(&self) -> Result<Index, HistoryError> {
        let reader = Reader::open(&self.journal)?;
        fs::create_dir_all(&self.dir)?;
        let runs = Runs::open(&self.dir, &reader)?;
        let recent = Recent::path(&self.dir, runs.last());
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            if path != recent && !runs.has(&path) {
                remove(&path)?;
            }
        }
        Ok(Index { reader, runs, recent: None })
    }
}

impl Index {
    /// Cuts a run if one is due, and returns whether one was.
    fn advance(&mut self, dir: &Path, durable: Lsn) -> Result<bool, HistoryError> {
        let (oldest, indexed) = (self.reader.first()?, self.runs.last());
        self.runs.drop_before(oldest)?;
        let first = indexed.next().max(oldest);
        let last = Lsn(indexed.0 + RUN).max(first);
        if last > durable {
            return Ok(false);
        }
        let (postings, last) = read_postings(&self.reader, first, last)?;
        self.recent = None;
        remove(&Recent::path(dir, indexed))?;
        self.runs.add(first, &postings, &last)?;
        Ok(true)
    }

    fn find(&mut self, dir: &Path, sandbox: SandboxId, durable: Lsn) -> Result<Vec<Lsn>, HistoryError> {
        let prefix = prefix(sandbox);
        let old = self.runs.find(&prefix)?;
        let new =
            self.look_up_recent(dir, &prefix, durable).or_else(|_| self.scan_recent(&prefix, durable))?;
        Ok([old, new].concat())
    }

    fn look_up_recent(
        &mut self,
        dir: &Path,
        prefix: &Prefix,
        durable: Lsn,
    ) -> Result<Vec<Lsn>, HistoryError> {
        let open = || Recent::open(dir, self.runs.last(), &self.reader);
        let mut recent = self.recent.take().map_or_else(open, Ok)?;
        recent.advance(&self.reader, durable)?;
        let found = recent.find(prefix)?;
        self.recent = Some(recent);
        Ok(found)
    }

    /// Slower, and writes nothing.
    fn scan_recent(&self, prefix: &Prefix, durable: Lsn) -> Result<Vec<Lsn>, HistoryError> {
        let Some((postings, _)) = postings_after(&self.reader, self.runs.last(), durable)? else {
            return Ok(Vec::new());
        };
        Ok(postings.iter().filter(|it| it.starts_with(prefix)).filter_map(|it| position(it)).collect())
    }
}

/// As [`read_postings`], for what the journal still has after `after`, if anything.
fn postings_after(
    reader: &Reader,
    after: Lsn,
    last: Lsn,
) -> Result<Option<(Vec<Posting>, Entry)>, HistoryError> {
    let first = after.next().max(reader.first()?);
    (first <= last).then(|| read_postings(reader, first, last)).transpose()
}

/// The postings of the records from `first` to `last`, sorted, and the last record.
fn read_postings(reader: &Reader, first: Lsn, last: Lsn) -> Result<(Vec<Posting>, Entry), HistoryError> {
    let mut postings = Vec::new();
    for entry in reader.seek(first)? {
        let entry = entry?;
        for sandbox in Record::decode(&entry.payload)?.event.sandboxes() {
            let posting = [&prefix(sandbox)[..], &entry.lsn.0.to_be_bytes()].concat();
            postings.push(posting.try_into().expect("an ID and a position make a posting"));
        }
        if entry.lsn >= last {
            postings.sort_unstable();
            postings.dedup();
            return Ok((postings, entry));
        }
    }
    Err(ReadError::Missing(last).into())
}

/// Names a record, and with it the journal that has it.
fn mark_of(entry: &Entry) -> String {
    hex::encode(entry.hash.0)
}

fn journal_has(reader: &Reader, lsn: Lsn, mark: &str) -> bool {
    reader.pick([lsn]).is_ok_and(|found| found.first().is_some_and(|entry| mark_of(entry) == mark))
}

fn prefix(sandbox: SandboxId) -> Prefix {
    let mut prefix = Prefix::default();
    hex::decode_to_slice(sandbox.to_string(), &mut prefix).expect("an ID is 32 hex digits");
    prefix
}

/// The position at the end of a posting.
fn position(bytes: &[u8]) -> Option<Lsn> {
    bytes.last_chunk().map(|lsn| Lsn(u64::from_be_bytes(*lsn)))
}

fn remove(path: &Path) -> io::Result<()> {
    unless_missing(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) })
}

#[cfg(test)]
mod tests;
