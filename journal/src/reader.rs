//! Reading without a lock, offline or beside a live writer.

use std::path::Path;

use crate::files::{Files, Kind};
use crate::walk::{Walk, holder};
use crate::{Area, Checkpoint, Disk, Entry, FsDisk, Head, Lsn, ReadError};

/// A read-only view of a journal, archive included.
#[derive(Clone)]
pub struct Reader<D: Disk = FsDisk> {
    pub(crate) files: Files<D>,
}

impl Reader {
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, ReadError> {
        Self::new(FsDisk::new(dir))
    }
}

impl<D: Disk> Reader<D> {
    pub fn new(disk: D) -> Result<Self, ReadError> {
        let files = Files(disk);
        for area in [Area::Live, Area::Archive] {
            for kind in [Kind::Segment, Kind::Checkpoint] {
                if !files.list(area, kind)?.is_empty() {
                    return Ok(Self { files });
                }
            }
        }
        Err(ReadError::NoJournal(files.0.path(Area::Live)))
    }

    /// The position of the oldest record kept: 1 until retention drops something.
    pub fn first(&self) -> Result<Lsn, ReadError> {
        let segments = self.files.list_all(Kind::Segment)?;
        segments.first().copied().ok_or(ReadError::Missing(Lsn(1)))
    }

    /// The records from position `from` on. `Lsn(0)` means from the oldest one kept; any other
    /// position that is no longer kept is [`ReadError::Missing`].
    pub fn entries(&self, from: Lsn) -> Result<Entries<D>, ReadError> {
        let first = match from {
            Lsn(0) => self.first()?,
            _ => holder(&self.files.list_all(Kind::Segment)?, from).ok_or(ReadError::Missing(from))?,
        };
        Ok(Entries::new(Walk::start(&self.files, first)?, from))
    }

    /// As [`Reader::entries`], but without reading, and so without checking, the records before `from`.
    pub fn seek(&self, from: Lsn) -> Result<Entries<D>, ReadError> {
        let mut walk = self.entries(from)?.walk;
        walk.seek(from)?;
        Ok(Entries::new(walk, from))
    }

    /// The records at these positions, which must ascend, but for those that are no longer kept.
    pub fn pick(&self, positions: impl IntoIterator<Item = Lsn>) -> Result<Vec<Entry>, ReadError> {
        let segments = self.files.list_all(Kind::Segment)?;
        let (mut picked, mut current) = (Vec::new(), None::<Entries<D>>);
        for lsn in positions {
            let Some(first) = holder(&segments, lsn) else { continue };
            let mut entries = match current.take().filter(|entries| entries.walk.segment.first == first) {
                Some(entries) => entries,
                None => match Walk::start(&self.files, first) {
                    Err(ReadError::Missing(_)) => continue,
                    walk => Entries::new(walk?, lsn),
                },
            };
            if lsn > entries.walk.head.lsn.next() {
                entries.walk.seek(lsn)?;
            }
            entries.from = lsn;
            picked
                .push(entries.next().transpose()?.filter(|it| it.lsn == lsn).ok_or(ReadError::Missing(lsn))?);
            current = Some(entries);
        }
        Ok(picked)
    }

    /// The positions of the checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Lsn>, ReadError> {
        Ok(self.files.list_all(Kind::Checkpoint)?)
    }

    /// The checkpoint at `lsn`, or `None` if there is none: the writer drops old ones at any time.
    pub fn checkpoint(&self, lsn: Lsn) -> Result<Option<Checkpoint>, ReadError> {
        Checkpoint::read(&self.files, lsn)
    }
}

/// Records in order, each checked against its checksums and the hash chain.
///
/// `None` means that there is nothing more for now: to follow a live journal, wait and ask again.
/// After an error it stays `None`.
pub struct Entries<D: Disk = FsDisk> {
    walk: Walk<D>,
    from: Lsn,
    head: Head,
    batch: std::vec::IntoIter<Entry>,
    failed: bool,
}

impl<D: Disk> Entries<D> {
    fn new(walk: Walk<D>, from: Lsn) -> Self {
        Self { head: walk.head, walk, from, batch: Vec::new().into_iter(), failed: false }
    }

    /// The chain after the last record given or skipped.
    pub fn head(&self) -> Head {
        self.head
    }

    /// Whether the last record given was the last of its batch, and so of its commit.
    pub fn ends_batch(&self) -> bool {
        self.batch.len() == 0
    }
}

impl<D: Disk> Iterator for Entries<D> {
    type Item = Result<Entry, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.failed {
            for entry in self.batch.by_ref() {
                (self.head.lsn, self.head.hash) = (entry.lsn, entry.hash);
                if entry.lsn >= self.from {
                    return Some(Ok(entry));
                }
            }
            match self.walk.next() {
                Ok(batch) => self.batch = batch?.entries.into_iter(),
                Err(error) => {
                    self.failed = true;
                    return Some(Err(error));
                }
            }
        }
        None
    }
}
