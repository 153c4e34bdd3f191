//! Each sandbox's events, indexed in sled.
//!
//! The index follows the journal and is never the truth: one that is missing, unreadable or from
//! another journal is rebuilt. It holds positions only, under a sandbox's ID and the last of them,
//! since sled's memory, and the time that it takes to open, grow with its keys and its bytes.

use std::{collections::BTreeMap, fs, path::PathBuf};

use aenv_journal::{Entries, Entry, Lsn, ReadError, Reader};
use aenv_statemachine::{DecodeError, Record, SandboxId};
use parking_lot::Mutex;

use crate::home::{Home, unless_missing};

/// Holds the last position indexed and its hash. Its name is the version of the index.
const HEAD: &str = "head/2";
const CACHE_BYTES: u64 = 4 << 20;
/// A sandbox's events within this many records share a key.
const BATCH: usize = 20_000;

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
        Reader::open(&self.journal)?.seek(from)
    }

    /// Indexes the journal up to `durable`, and forgets what its retention has dropped. Blocks.
    pub(crate) fn catch_up(&self, durable: Lsn) -> Result<(), HistoryError> {
        while self.with_index(|index| index.advance(durable))? {}
        self.with_index(Index::prune)
    }

    /// A sandbox's events up to `durable`, oldest first. Blocks.
    pub(crate) fn of(&self, sandbox: SandboxId, durable: Lsn) -> Result<Vec<(Lsn, Record)>, HistoryError> {
        self.catch_up(durable)?;
        let (runs, reader) = self.with_index(|index| {
            let runs: Result<Vec<_>, _> = index.db.scan_prefix(prefix(sandbox)).values().collect();
            Ok((runs?, index.reader.clone()))
        })?;
        let entries =
            reader.pick(runs.iter().flat_map(|run| run.chunks(size_of::<Lsn>())).filter_map(position))?;
        entries.iter().map(|entry| Ok((entry.lsn, Record::decode(&entry.payload)?))).collect()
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
            let mut entries = reader.seek(position(&head)?).ok()?;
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
        let (mut runs, mut last) = (BTreeMap::<_, Vec<u8>>::new(), None);
        for _ in 0..BATCH {
            let Some(entry) = (self.last < durable).then(|| self.entries.next()).flatten().transpose()?
            else {
                break;
            };
            for sandbox in Record::decode(&entry.payload)?.event.sandboxes() {
                runs.entry(sandbox).or_default().extend(entry.lsn.0.to_be_bytes());
            }
            (self.last, last) = (entry.lsn, Some(entry));
        }
        let Some(last) = last else { return Ok(false) };
        let mut batch = sled::Batch::default();
        for (sandbox, run) in runs {
            batch.insert([&prefix(sandbox), &run[run.len() - size_of::<Lsn>()..]].concat(), run);
        }
        batch.insert(HEAD, head_of(&last));
        self.db.apply_batch(batch)?;
        Ok(true)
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

fn prefix(sandbox: SandboxId) -> Vec<u8> {
    hex::decode(sandbox.to_string()).expect("an ID is hexadecimal")
}

fn head_of(entry: &Entry) -> Vec<u8> {
    [entry.hash.0.as_slice(), &entry.lsn.0.to_be_bytes()].concat()
}

/// The position at the end of a key, or of the head's value.
fn position(bytes: &[u8]) -> Option<Lsn> {
    bytes.last_chunk().map(|lsn| Lsn(u64::from_be_bytes(*lsn)))
}

#[cfg(test)]
mod tests {
    use aenv_journal::{FsDisk, Journal, Options, Retention, Space};
    use aenv_statemachine::{Actor, Event, Timestamp};

    use super::*;

    /// Appends a batch in which sandboxes 0, 1 and 2 have events in turn, by position.
    fn append(journal: &mut Journal<FsDisk>, count: u64) {
        let records = (journal.last().next().0..).take(count.try_into().unwrap()).map(|lsn| {
            let event = Event::TimeoutSet { sandbox: u128::from(lsn % 3).into(), deadline: Timestamp(lsn) };
            Record { at: Timestamp(lsn), actor: Actor::Node, event }.encode()
        });
        journal.append(&records.collect::<Vec<_>>(), Space::Ordinary).unwrap();
    }

    fn times(history: &History, journal: &Journal<FsDisk>) -> Vec<u64> {
        history.of(0.into(), journal.last()).unwrap().iter().map(|(_, record)| record.at.0).collect()
    }

    fn open(dir: &tempfile::TempDir, retention: Retention) -> (Home, Journal<FsDisk>) {
        let (home, options) = (Home::create(dir.path()).unwrap(), Options { segment_bytes: 4096, retention });
        let (journal, _) = Journal::open(FsDisk::new(home.journal()), options).unwrap();
        (home, journal)
    }

    #[test]
    fn index_has_a_key_for_a_run_of_events_and_shrinks_with_the_journal() {
        let dir = tempfile::tempdir().unwrap();
        let (home, mut journal) = open(&dir, Retention::Bytes(0));
        let history = History::new(&home);
        let keys = || history.with_index(|index| Ok(index.db.len() - 1)).unwrap();
        for round in 1..=4 {
            append(&mut journal, 30);
            assert_eq!(times(&history, &journal), Vec::from_iter((3..=round * 30).step_by(3)));
        }
        assert_eq!(keys(), 4 * 3);
        journal.checkpointer().write(b"").unwrap();
        assert_eq!(times(&history, &journal), Vec::from_iter((93..=120).step_by(3)));
        assert_eq!(keys(), 3);
    }

    #[test]
    fn index_of_version_1_is_rebuilt() {
        let dir = tempfile::tempdir().unwrap();
        let (home, mut journal) = open(&dir, Retention::Everything);
        append(&mut journal, 6);
        let last = Reader::open(home.journal()).unwrap().pick([Lsn(6)]).unwrap().remove(0);
        let old = sled::open(home.history()).unwrap();
        old.insert("head/1", head_of(&last)).unwrap();
        old.insert([SandboxId::from(0).to_string().as_bytes(), &6_u64.to_be_bytes()].concat(), last.payload)
            .unwrap();
        drop(old);
        assert_eq!(times(&History::new(&home), &journal), [3, 6]);
    }
}
