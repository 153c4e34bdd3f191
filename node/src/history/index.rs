//! Where each sandbox's events are in the journal, in sled.
//!
//! sled's memory grows with its keys, so one key holds all of a sandbox's positions in a span of
//! the journal. It grows far faster with `apply_batch`, so keys are written one by one, then the
//! head. sled recovers writes in their order, and writing a span again does no harm.

use std::{
    collections::BTreeMap,
    fs,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use aenv_journal::{Entry, Lsn, Reader};
use aenv_statemachine::SandboxId;

use super::{Direction, HistoryError, PAGE, remove, scan};

/// In records.
pub(super) const SPAN: u64 = if cfg!(test) { 20 } else { 20_000 };
/// Holds the position and the hash of the last record indexed.
const HEAD: &str = "head";
/// The version of the index. Its directory is named by this and the position that it starts from.
const PREFIX: &str = "v4-";
const CACHE_BYTES: u64 = 1 << 20;

pub(super) struct Index {
    dir: PathBuf,
    reader: Reader,
    db: sled::Db,
    first: Lsn,
    last: Lsn,
}

impl Index {
    /// Goes on with the index in `dir` if it is of this journal. Otherwise replaces all that is there.
    pub(super) fn open(dir: &Path, reader: Reader) -> Result<Self, HistoryError> {
        let start = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok();
        if let Some(first) = fs::read_dir(dir).into_iter().flatten().flatten().find_map(start) {
            let index = Self::at(dir, reader.clone(), Lsn(first))?;
            if let Some(saved) = index.db.get(HEAD)?
                && let Some(last) = positions(&saved).next()
                && reader.pick([last]).is_ok_and(|found| found.iter().any(|it| saved == head(it)))
            {
                return Ok(Self { last, ..index });
            }
        }
        Self::create(dir, reader)
    }

    fn create(dir: &Path, reader: Reader) -> Result<Self, HistoryError> {
        remove(dir)?;
        let first = reader.first()?;
        Ok(Self::at(dir, reader, first)?)
    }

    fn at(dir: &Path, reader: Reader, first: Lsn) -> sled::Result<Self> {
        let path = dir.join(format!("{PREFIX}{first}"));
        let db = sled::Config::new().path(path).cache_capacity(CACHE_BYTES).open()?;
        Ok(Self { dir: dir.into(), reader, db, first, last: Lsn(first.0.saturating_sub(1)) })
    }

    /// Indexes up to `goal` or the end of a span, and returns whether there was anything to do.
    pub(super) fn advance(&mut self, goal: Lsn) -> Result<bool, HistoryError> {
        if self.last >= goal {
            return Ok(false);
        }
        // Starting again once retention has dropped most of what is indexed keeps both in proportion.
        let oldest = self.reader.first()?;
        if oldest.0.saturating_sub(self.first.0) > goal.0.saturating_sub(oldest.0).max(SPAN) {
            *self = Self::create(&self.dir, self.reader.clone())?;
        }
        let first = self.last.next().max(oldest);
        let last = goal.min(Lsn((first.0 / SPAN + 1) * SPAN - 1));
        let mut found = BTreeMap::<_, Vec<_>>::new();
        let end = scan(&self.reader, &(first..=last), |id, lsn| found.entry(id).or_default().push(lsn))?;
        for (sandbox, new) in found {
            let key = key(sandbox, first);
            let old = self.db.get(&key)?.unwrap_or_default();
            let all = positions(&old).filter(|lsn| *lsn < first).chain(new);
            self.db.insert(key, Vec::from_iter(all.flat_map(|lsn| lsn.0.to_be_bytes())))?;
        }
        end.map(|entry| self.db.insert(HEAD, head(&entry))).transpose()?;
        self.last = self.last.max(last);
        Ok(true)
    }

    /// The positions of the first page of a sandbox's events in `range`, if all of that is indexed.
    pub(super) fn find(
        &self,
        sandbox: SandboxId,
        range: &RangeInclusive<Lsn>,
        direction: Direction,
    ) -> Result<Option<Vec<Lsn>>, HistoryError> {
        let mut found = Vec::new();
        let keys = key(sandbox, *range.start())..=key(sandbox, *range.end());
        let mut spans = direction.order(self.db.range(keys).values());
        while found.len() < PAGE
            && let Some(span) = spans.next().transpose()?
        {
            let wanted = direction.order(positions(&span)).filter(|lsn| range.contains(lsn));
            found.extend(wanted.take(PAGE - found.len()));
        }
        Ok((self.last >= *range.end()).then_some(found))
    }
}

fn key(sandbox: SandboxId, lsn: Lsn) -> Vec<u8> {
    let id = hex::decode(sandbox.to_string()).expect("an ID is hexadecimal");
    [id.as_slice(), &(lsn.0 / SPAN).to_be_bytes()].concat()
}

fn head(entry: &Entry) -> Vec<u8> {
    [entry.lsn.0.to_be_bytes().as_slice(), &entry.hash.0].concat()
}

fn positions(value: &[u8]) -> impl DoubleEndedIterator<Item = Lsn> {
    value.as_chunks().0.iter().map(|bytes| Lsn(u64::from_be_bytes(*bytes)))
}
