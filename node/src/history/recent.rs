//! The postings that follow the last run, in sled.

use std::path::{Path, PathBuf};

use aenv_journal::{Lsn, Reader};

use super::{HistoryError, Prefix, journal_has, mark_of, position, postings_after, remove};

/// Holds the mark and the position of the last record indexed. Its name is the version of the index.
const HEAD: &str = "head/3";
const CACHE_BYTES: u64 = 1 << 20;

pub(super) struct Recent {
    db: sled::Db,
    last: Lsn,
}

impl Recent {
    /// Each has a directory of its own, since sled lets go of its lock some time after it is dropped.
    pub(super) fn path(dir: &Path, after: Lsn) -> PathBuf {
        dir.join(format!("after-{}", after.0))
    }

    pub(super) fn open(dir: &Path, after: Lsn, reader: &Reader) -> Result<Self, HistoryError> {
        let path = Self::path(dir, after);
        let open = || sled::Config::new().path(&path).cache_capacity(CACHE_BYTES).open();
        let resume = |db: sled::Db| {
            let Some(head) = db.get(HEAD).ok()? else {
                return db.is_empty().then_some(Self { db, last: after });
            };
            let (mark, last) = (head.get(..head.len().checked_sub(size_of::<Lsn>())?)?, position(&head)?);
            journal_has(reader, last, str::from_utf8(mark).ok()?).then_some(Self { db, last })
        };
        if let Some(resumed) = open().ok().and_then(resume) {
            return Ok(resumed);
        }
        remove(&path)?;
        Ok(Self { db: open()?, last: after })
    }

    pub(super) fn advance(&mut self, reader: &Reader, durable: Lsn) -> Result<(), HistoryError> {
        let Some((postings, last)) = postings_after(reader, self.last, durable)? else { return Ok(()) };
        let mut batch = sled::Batch::default();
        // One key for all of a sandbox's new events: its first posting, which holds every position.
        for own in postings.chunk_by(|one, next| one.starts_with(&next[..size_of::<Prefix>()])) {
            let positions = own.iter().flat_map(|posting| &posting[size_of::<Prefix>()..]);
            batch.insert(&own[0][..], positions.copied().collect::<Vec<_>>());
        }
        batch.insert(HEAD, [mark_of(&last).as_bytes(), &last.lsn.0.to_be_bytes()].concat());
        self.db.apply_batch(batch)?;
        self.last = last.lsn;
        Ok(())
    }

    pub(super) fn find(&self, prefix: &Prefix) -> Result<Vec<Lsn>, HistoryError> {
        let values = self.db.scan_prefix(prefix).values().collect::<Result<Vec<_>, _>>()?;
        Ok(values.iter().flat_map(|value| value.chunks(size_of::<Lsn>())).filter_map(position).collect())
    }
}
