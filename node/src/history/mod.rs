//! A sandbox's events, read from the journal a page at a time.
//!
//! An index says where they are. It follows the journal and is never the truth: if it is missing,
//! unreadable or from another journal it is made again, and until then the journal is searched.

mod index;

use std::{
    fs, iter,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use aenv_fs::unless_missing;
use aenv_journal::{Entries, Entry, Lsn, ReadError, Reader};
use aenv_statemachine::{DecodeError, Decoded, Envelope, SandboxId};
use parking_lot::Mutex;

use self::index::{Index, SPAN};
use crate::home::Home;

/// How many events are read at once.
const PAGE: usize = if cfg!(test) { 4 } else { 64 };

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

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Forward,
    Backward,
}

pub(crate) struct History {
    journal: PathBuf,
    dir: PathBuf,
    slot: Mutex<Slot>,
}

enum Slot {
    Unopened,
    Open(Index),
    Closed,
}

impl History {
    pub(crate) fn new(home: &Home) -> Self {
        Self { journal: home.journal(), dir: home.history(), slot: Mutex::new(Slot::Unopened) }
    }

    /// The journal from position `from` on. It may run ahead of what is durable.
    pub(crate) fn follow(&self, from: Lsn) -> Result<Entries, ReadError> {
        Reader::open(&self.journal)?.seek(from)
    }

    /// Indexes the whole spans up to `durable`, so that a request has less than one left to do. A
    /// node with a short history is spared sled's memory until someone asks. Blocks.
    pub(crate) fn catch_up(&self, durable: Lsn) -> Result<(), HistoryError> {
        (durable.0 / SPAN * SPAN).checked_sub(1).map_or(Ok(()), |last| self.index_to(Lsn(last)))
    }

    /// A sandbox's events up to `durable`. It blocks, and reads only the pages that are reached.
    pub(crate) fn of(
        &self,
        sandbox: SandboxId,
        durable: Lsn,
        direction: Direction,
    ) -> impl Iterator<Item = Result<(Lsn, Decoded), HistoryError>> {
        let mut unread = Some(Lsn(1)..=durable);
        let pages = iter::from_fn(move || {
            let range = unread.take().filter(|range| !range.is_empty())?;
            Some(self.positions(sandbox, &range, direction).and_then(|mut positions| {
                let rest = positions.get(PAGE - 1).map(|last| match direction {
                    Direction::Forward => last.next()..=*range.end(),
                    Direction::Backward => *range.start()..=Lsn(last.0 - 1),
                });
                positions.sort_unstable();
                let entries = Reader::open(&self.journal)?.pick(positions)?;
                unread = rest;
                Ok(direction.order(entries.into_iter()))
            }))
        });
        let decode = |entry: Entry| Ok((entry.lsn, Decoded::decode(&entry.payload)?));
        pages
            .flat_map(move |page| page.map_or_else(|error| vec![Err(error)], |it| it.map(decode).collect()))
            // An index that was cut short may name positions that a repair has since given to others.
            .filter(move |event| {
                event.as_ref().map_or(true, |(_, it)| it.envelope.sandboxes.contains(&sandbox))
            })
    }

    /// Lets go of the index's lock, for the next node.
    pub(crate) fn close(&self) {
        *self.slot.lock() = Slot::Closed;
    }

    /// The positions of the first page of a sandbox's events in `range`.
    fn positions(
        &self,
        sandbox: SandboxId,
        range: &RangeInclusive<Lsn>,
        direction: Direction,
    ) -> Result<Vec<Lsn>, HistoryError> {
        let look_up = || loop {
            self.index_to(*range.end())?;
            if let Some(found) = self.with_index(|index| index.find(sandbox, range, direction))? {
                return Ok(found);
            }
        };
        // The second try has a new index. Where none can be written, as on a full disk, that fails too.
        look_up().or_else(|_: HistoryError| look_up()).or_else(|_| {
            let mut found = Vec::new();
            scan(&Reader::open(&self.journal)?, range, |id, lsn| {
                found.extend((id == sandbox).then_some(lsn))
            })?;
            Ok(direction.order(found.into_iter()).take(PAGE).collect())
        })
    }

    fn index_to(&self, last: Lsn) -> Result<(), HistoryError> {
        while self.with_index(|index| index.advance(last))? {}
        Ok(())
    }

    fn with_index<T>(
        &self,
        work: impl FnOnce(&mut Index) -> Result<T, HistoryError>,
    ) -> Result<T, HistoryError> {
        let mut slot = self.slot.lock();
        let result = (|| {
            if matches!(*slot, Slot::Unopened) {
                *slot = Slot::Open(Index::open(&self.dir, Reader::open(&self.journal)?)?);
            }
            if let Slot::Open(index) = &mut *slot { work(index) } else { Err(HistoryError::Closed) }
        })();
        if let Err(HistoryError::Index(error)) = &result {
            *slot = Slot::Unopened;
            if !matches!(error, sled::Error::Io(cause) if aenv_fs::is_full(cause.kind())) {
                remove(&self.dir)?;
            }
        }
        result
    }
}

impl Direction {
    fn order<T>(self, mut items: impl DoubleEndedIterator<Item = T>) -> impl Iterator<Item = T> {
        iter::from_fn(move || if self == Self::Forward { items.next() } else { items.next_back() })
    }
}

/// Visits each sandbox of each record that the journal keeps in `range`, and gives the last record.
fn scan(
    reader: &Reader,
    range: &RangeInclusive<Lsn>,
    mut visit: impl FnMut(SandboxId, Lsn),
) -> Result<Option<Entry>, HistoryError> {
    let first = reader.first()?.max(*range.start());
    if first > *range.end() {
        return Ok(None);
    }
    for entry in reader.seek(first)? {
        let entry = entry?;
        Envelope::decode(&entry.payload)?.sandboxes.into_iter().for_each(|id| visit(id, entry.lsn));
        if entry.lsn >= *range.end() {
            return Ok(Some(entry));
        }
    }
    Err(ReadError::Missing(*range.end()).into())
}

fn remove(path: &Path) -> sled::Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    Ok(unless_missing(removed)?)
}

#[cfg(test)]
mod tests;
