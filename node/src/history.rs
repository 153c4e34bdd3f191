//! Each sandbox's events, indexed in sled.
//!
//! The index follows the journal and is never the truth: one that is missing, unreadable or from
//! another journal is rebuilt. Keys are a sandbox's ID and a position; values are the records.

use std::{fs, path::PathBuf};

use aenv_journal::{Entries, Entry, Lsn, ReadError, Reader};
use aenv_statemachine::{DecodeError, Record, SandboxId};
use parking_lot::Mutex;

use crate::home::{Home, unless_missing};

/// Holds the last position indexed and its hash. Its name is the version of the index.
const HEAD: &str = "head/1";
const CACHE_BYTES: u64 = 4 << 20;
const BATCH: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum HistoryError {
    #[error("cannot read the journal: {0}")]
    Journal(#[from] ReadError),
    #[error("cannot read a record: {0}")]
    Record(#[from] DecodeError),
    #[error("the history index failed: {0}")]
    Index(#[from] sled::Error),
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
    db: sled::Db,
    reader: Reader,
    entries: Entries,
    last: Lsn,
    /// The journal's oldest record when the index was last cut back to it.
    pruned_to: Lsn,
}

impl History {
    pub(crate) fn new(home: &Home) -> Self {
        Self { journal: home.journal(), dir: home.history(), slot: Mutex::new(Slot::Unopened) }
    }

    /// The journal from position `from` on. It may run ahead of what is durable.
    pub(crate) fn follow(&self, from: Lsn) -> Result<Entries, ReadError> {
        Reader::open(&self.journal)?.entries(from)
    }

    /// Indexes the journal up to `durable`, and forgets what its retention has dropped. Blocks.
    pub(crate) fn catch_up(&self, durable: Lsn) -> Result<(), HistoryError> {
        while self.with_index(|index| index.advance(durable))? {}
        self.with_index(Index::prune)
    }

    /// A sandbox's events up to `durable`, oldest first. Blocks.
    pub(crate) fn of(&self, sandbox: SandboxId, durable: Lsn) -> Result<Vec<(Lsn, Record)>, HistoryError> {
        self.catch_up(durable)?;
        self.with_index(|index| {
            let events = index.db.scan_prefix(sandbox.to_string()).map(|pair| {
                let (key, record) = pair?;
                Ok((position(&key).unwrap_or_default(), Record::decode(&record)?))
            });
            events.collect()
        })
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
        work(index).inspect_err(|_| *slot = Slot::Unopened)
    }

    fn open(&self) -> Result<Index, HistoryError> {
        let reader = Reader::open(&self.journal)?;
        let open = || sled::Config::new().path(&self.dir).cache_capacity(CACHE_BYTES).open();
        let resume = |db: sled::Db| {
            let head = db.get(HEAD).ok()??;
            let mut entries = reader.entries(position(&head)?).ok()?;
            let entry = entries.next()?.ok().filter(|entry| head == head_of(entry))?;
            Some((db, entries, entry.lsn))
        };
        let (db, entries, last) = match open().ok().and_then(resume) {
            Some(resumed) => resumed,
            None => {
                unless_missing(fs::remove_dir_all(&self.dir)).map_err(sled::Error::Io)?;
                (open()?, reader.entries(Lsn(0))?, Lsn(0))
            }
        };
        Ok(Index { db, reader, entries, last, pruned_to: Lsn(1) })
    }
}

impl Index {
    /// Indexes one batch of records, and returns whether there were any.
    fn advance(&mut self, durable: Lsn) -> Result<bool, HistoryError> {
        let (mut batch, before) = (sled::Batch::default(), self.last);
        for _ in 0..BATCH {
            let Some(entry) = (self.last < durable).then(|| self.entries.next()).flatten().transpose()?
            else {
                break;
            };
            for sandbox in Record::decode(&entry.payload)?.event.sandboxes() {
                let key = [sandbox.to_string().as_bytes(), &entry.lsn.0.to_be_bytes()].concat();
                batch.insert(key, entry.payload.as_slice());
            }
            batch.insert(HEAD, head_of(&entry));
            self.last = entry.lsn;
        }
        if self.last != before {
            self.db.apply_batch(batch)?;
        }
        Ok(self.last != before)
    }

    fn prune(&mut self) -> Result<(), HistoryError> {
        let first = self.reader.first()?;
        if first > self.pruned_to {
            for key in self.db.iter().keys() {
                let key = key?;
                if position(&key).is_some_and(|lsn| lsn < first) {
                    self.db.remove(key)?;
                }
            }
            self.pruned_to = first;
        }
        Ok(())
    }
}

fn head_of(entry: &Entry) -> Vec<u8> {
    [entry.hash.0.as_slice(), &entry.lsn.0.to_be_bytes()].concat()
}

/// The position at the end of an event's key, or of the head's value.
fn position(bytes: &[u8]) -> Option<Lsn> {
    bytes.last_chunk().map(|lsn| Lsn(u64::from_be_bytes(*lsn)))
}
