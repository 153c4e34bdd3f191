//! The one writer.
//!
//! ```text
//! | header | batch | batch | zeros for the next batches | zeros held in reserve |
//!                          ^ end                                                ^ allocated
//! ```
//!
//! Batches overwrite zeros that are already durable, so their `fdatasync` commits no file-system
//! metadata. The zeros are laid down a step at a time, which keeps a fresh journal small. The last
//! of them are the reserve: blocks that the journal already owns when the disk fills up.

use std::sync::Arc;

use crate::batch::{Batch, MAX_BATCH_BYTES};
use crate::checkpoint::Shared;
use crate::files::{Files, Handle, Kind};
use crate::format::{Header, Place, SECTOR_BYTES, VERSION, footprint, frame};
use crate::recover::recover;
use crate::walk::Walk;
use crate::{
    Access, AppendError, Area, Checkpointer, Disk, Head, IoError, Lsn, OpenError, Recovered, Retention,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// A new segment starts once this size is reached. An eighth of it, but no less than 32 KiB
    /// and no more than 16 MiB, is held in reserve. The default is 16 MiB.
    pub segment_bytes: u64,
    pub retention: Retention,
}

impl Default for Options {
    fn default() -> Self {
        Self { segment_bytes: 16 << 20, retention: Retention::default() }
    }
}

impl Options {
    fn reserve(&self) -> u64 {
        let bytes = (self.segment_bytes / 8).clamp(32 << 10, 16 << 20);
        bytes.next_multiple_of(4096)
    }

    /// How far the zeros are laid ahead: the reserve, and a step beyond it.
    fn runway(&self) -> u64 {
        self.reserve() + self.reserve() / 4
    }
}

/// Which space a batch may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Refused when the disk is full and only the reserve is left.
    Ordinary,
    /// May use the reserve: for records that free space or finish what has begun.
    Reserve,
}

/// The segment being written.
struct Active<D: Disk> {
    file: Handle<D::File>,
    first: Lsn,
    /// Whether it has an earlier format, and so is to be followed at once.
    outdated: bool,
    end: u64,
    allocated: u64,
    /// A failed batch may lie from `end` up to here.
    soiled: Option<u64>,
    /// Whether the file's name is known to be durable.
    named: bool,
}

impl<D: Disk> Active<D> {
    fn create(files: &Files<D>, head: Head, options: &Options) -> Result<Self, IoError> {
        let (first, allocated) = (head.lsn.next(), SECTOR_BYTES + options.runway());
        let file = files.publish(Kind::Segment, first, |file| {
            file.write(0, &Header::encode(Kind::Segment, head, &[]))?;
            file.zero(SECTOR_BYTES, allocated)
        })?;
        Ok(Self { file, first, outdated: false, end: SECTOR_BYTES, allocated, soiled: None, named: false })
    }

    /// Takes over where a walk ended.
    ///
    /// After a failed sync Linux marks pages clean, so what the walk read may be in the page cache
    /// alone, and another sync would not write it. Only the last batch and what follows it can be
    /// in that state, so they are written again. That also cuts a torn batch.
    fn resume(files: &Files<D>, walk: &Walk<D>) -> Result<Self, IoError> {
        let (first, end) = (walk.segment.first, walk.offset);
        let file = files.open(Area::Live, &Kind::Segment.name(first), Access::Write)?;
        if let Some((start, _)) = walk.last_batch {
            let len = usize::try_from(end - start).expect("the batch was just in memory");
            file.write(start, &file.read(start, len)?)?;
        }
        let (outdated, allocated) = (walk.version < VERSION, file.size()?);
        Ok(Self { file, first, outdated, end, allocated, soiled: Some(allocated), named: false })
    }

    /// Restores what recovery relies on: a durable name, and durable zeros after `end`.
    fn settle(&mut self, files: &Files<D>) -> Result<(), IoError> {
        if let Some(soiled) = self.soiled {
            self.file.zero(self.end, soiled)?;
            self.file.sync()?;
            self.soiled = None;
        }
        if !self.named {
            files.sync_dir(Area::Live)?;
            self.named = true;
        }
        Ok(())
    }

    fn grow(&mut self, size: u64) -> Result<(), IoError> {
        self.file.zero(self.allocated, size)?;
        self.file.sync()?;
        self.allocated = size;
        Ok(())
    }
}

/// A journal open for writing.
///
/// Its lock is released when it and every [`Checkpointer`] made from it are dropped.
#[derive(derive_more::Debug)]
#[debug("Journal {{ head: {head:?}, .. }}")]
pub struct Journal<D: Disk> {
    shared: Arc<Shared<D>>,
    options: Options,
    active: Active<D>,
    head: Head,
}

impl<D: Disk> Journal<D> {
    /// Locks the journal, creating it if there is none, and reads back what it holds.
    ///
    /// A torn last batch is cut. Any other damage to what recovery needs is an error that changes
    /// nothing.
    pub fn open(disk: D, options: Options) -> Result<(Self, Recovered), OpenError> {
        let files = Files(disk);
        let lock = files.lock()?.ok_or(OpenError::Locked)?;
        let (mut active, head, recovered) = match recover(&files)? {
            Some((walk, recovered)) => (Active::resume(&files, &walk)?, walk.head, recovered),
            None => {
                let head = Head::default();
                let active = Active::create(&files, head, &options)?;
                (active, head, Recovered::default())
            }
        };
        for kind in [Kind::Segment, Kind::Checkpoint] {
            files.remove(Area::Live, kind.draft())?;
        }
        active.settle(&files)?;
        let shared = Shared { files, retention: options.retention, newest: Lsn(0).into(), _lock: lock };
        Ok((Self { shared: shared.into(), options, active, head }, recovered))
    }

    /// Appends the records as one atomic batch, and gives the position of the last. They are
    /// durable on return.
    ///
    /// On an error the batch is wiped, at once if the disk allows and in any case before another
    /// is written. Only a crash before that wipe can bring it back, and then whole.
    pub fn append(&mut self, records: &[impl AsRef<[u8]>], space: Space) -> Result<Lsn, AppendError> {
        if records.is_empty() {
            return Ok(self.head.lsn);
        }
        let size = Batch::size(records);
        if size > MAX_BATCH_BYTES {
            return Err(AppendError::TooLarge(size));
        }
        let (body, head) = Batch::encode(self.head, records);
        self.active.settle(&self.shared.files)?;
        self.make_room(footprint(&body), space)?;
        self.active.settle(&self.shared.files)?;

        let active = &mut self.active;
        let (segment, offset) = (active.first, active.end);
        let bytes = frame(&body, Place { segment, offset });
        let end = offset + bytes.len() as u64;
        let written = active.file.write(offset, &bytes);
        if let Err(error) = written.and_then(|()| active.file.sync()) {
            active.soiled = Some(end);
            // If the wipe fails too, `soiled` stays set and the next append begins with it.
            let _ = active.settle(&self.shared.files);
            return Err(error.into());
        }
        (active.end, self.head) = (end, head);
        Ok(head.lsn)
    }

    /// The position of the last record, or 0 if there is none.
    pub fn last(&self) -> Lsn {
        self.head.lsn
    }

    pub fn head(&self) -> Head {
        self.head
    }

    /// Prepares a checkpoint of the state after the present last record.
    pub fn checkpointer(&self) -> Checkpointer<D> {
        Checkpointer { shared: Arc::clone(&self.shared), head: self.head, segment: self.active.first }
    }

    fn make_room(&mut self, footprint: u64, space: Space) -> Result<(), IoError> {
        let has_records = self.active.end > SECTOR_BYTES;
        if self.active.outdated || has_records && self.active.end >= self.options.segment_bytes {
            match Active::create(&self.shared.files, self.head, &self.options) {
                Ok(next) => {
                    let sealed = std::mem::replace(&mut self.active, next);
                    // Only returns the unused zeros; a segment that keeps them reads the same.
                    let _ = sealed.file.truncate(sealed.end);
                }
                // The reserve is in the present segment, which may run over its size.
                Err(error) if error.is_full() || space == Space::Reserve => {}
                Err(error) => return Err(error),
            }
        }
        let end = self.active.end + footprint;
        if end + self.options.reserve() <= self.active.allocated {
            return Ok(());
        }
        match self.active.grow(end + self.options.runway()) {
            Err(_) if space == Space::Reserve && end <= self.active.allocated => Ok(()),
            result => result,
        }
    }
}
