//! Checkpoints, and the archiving and retention that follow each one.
//!
//! Every step here leaves a journal that recovers, so a crash or an error may stop it anywhere
//! and the next checkpoint finishes the work.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::files::{Files, Kind};
use crate::format::{Header, SECTOR_BYTES};
use crate::walk::holder;
use crate::{Access, Area, CheckpointError, Disk, Head, IoError, Lsn, ReadError};

/// The newest checkpoint, and one to fall back on.
const LIVE_CHECKPOINTS: usize = 2;

/// How much history the archive keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Retention {
    #[default]
    Everything,
    /// The newest history that fits in this many bytes of segments and checkpoints.
    Bytes(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    /// The last record that the state includes.
    pub head: Head,
    /// The bytes that were given to [`Checkpointer::write`].
    pub state: Vec<u8>,
}

impl Checkpoint {
    pub(crate) fn publish<D: Disk>(files: &Files<D>, head: Head, state: &[u8]) -> Result<(), IoError> {
        files.publish(Kind::Checkpoint, head.lsn, |file| {
            file.write(0, &Header::encode(Kind::Checkpoint, head, state))?;
            file.write(SECTOR_BYTES, state)
        })?;
        Ok(())
    }

    pub(crate) fn read<D: Disk>(files: &Files<D>, lsn: Lsn) -> Result<Option<Self>, ReadError> {
        let Some(file) = files.find(Kind::Checkpoint, lsn)? else {
            return Ok(None);
        };
        let header = Header::read(&file, Kind::Checkpoint)?;
        if header.head.lsn != lsn {
            return Err(file.damage(0, "its header does not match its name").into());
        }
        let stored = file.size()?.saturating_sub(SECTOR_BYTES);
        let Some(length) = usize::try_from(stored).ok().filter(|_| stored == header.length) else {
            let reason = "its state has the wrong length";
            return Err(file.damage(SECTOR_BYTES, reason).into());
        };
        let state = file.read(SECTOR_BYTES, length)?;
        if crc32c::crc32c(&state) != header.body_crc {
            let reason = "its state fails its checksum";
            return Err(file.damage(SECTOR_BYTES, reason).into());
        }
        let head = header.head;
        Ok(Some(Self { head, state }))
    }
}

/// What a journal shares with its checkpointers.
pub(crate) struct Shared<D: Disk> {
    pub(crate) files: Files<D>,
    pub(crate) retention: Retention,
    /// The newest checkpoint written so far. Holding it keeps checkpointers apart.
    pub(crate) newest: Mutex<Lsn>,
    pub(crate) _lock: D::Lock,
}

/// Writes one checkpoint, on any thread, while appends go on.
pub struct Checkpointer<D: Disk> {
    pub(crate) shared: Arc<Shared<D>>,
    pub(crate) head: Head,
    /// The segment that was being written at `head`. The checkpoint covers all before it.
    pub(crate) segment: Lsn,
}

impl<D: Disk> Checkpointer<D> {
    /// The last record that the state must include.
    pub fn lsn(&self) -> Lsn {
        self.head.lsn
    }

    /// Saves the state atomically, archives what it covers and applies retention. Does nothing if
    /// a later checkpoint got there first.
    pub fn write(self, state: &[u8]) -> Result<(), CheckpointError> {
        let mut newest = self.shared.newest.lock();
        if self.head.lsn < *newest {
            return Ok(());
        }
        *newest = self.head.lsn;
        self.save(state).map_err(CheckpointError::Write)?;
        self.archive().map_err(CheckpointError::Archive)?;
        match self.shared.retention {
            Retention::Everything => Ok(()),
            Retention::Bytes(limit) => self.trim(limit).map_err(CheckpointError::Retention),
        }
    }

    fn save(&self, state: &[u8]) -> Result<(), IoError> {
        Checkpoint::publish(&self.shared.files, self.head, state)?;
        self.shared.files.sync_dir(Area::Live)
    }

    /// Moves covered segments to the archive, with one old checkpoint per segment: those are where
    /// retention may later cut, and where time travel starts. Other old checkpoints are dropped.
    fn archive(&self) -> Result<(), IoError> {
        let files = &self.shared.files;
        let mut covered = files.list(Area::Live, Kind::Segment)?;
        covered.retain(|first| *first < self.segment);
        let mut old = files.list(Area::Live, Kind::Checkpoint)?;
        old.retain(|lsn| *lsn <= self.head.lsn);
        old.truncate(old.len().saturating_sub(LIVE_CHECKPOINTS));
        if covered.is_empty() && old.is_empty() {
            return Ok(());
        }

        for first in covered {
            let name = Kind::Segment.name(first);
            files.rename(&name, Area::Archive, &name)?;
        }
        let segments = files.list_all(Kind::Segment)?;
        let segment_of = |checkpoint: Lsn| holder(&segments, checkpoint.next());
        let archived = files.list(Area::Archive, Kind::Checkpoint)?;
        let mut served: BTreeSet<_> = archived.into_iter().map(segment_of).collect();
        for lsn in old {
            let name = Kind::Checkpoint.name(lsn);
            if served.insert(segment_of(lsn)) {
                files.rename(&name, Area::Archive, &name)?;
            } else {
                files.remove(Area::Live, &name)?;
            }
        }
        files.sync_dir(Area::Archive)?;
        files.sync_dir(Area::Live)
    }

    /// Cuts history at the oldest intact checkpoint that brings the archive within `limit`.
    fn trim(&self, limit: u64) -> Result<(), ReadError> {
        let files = &self.shared.files;
        let sizes = |kind: Kind| -> Result<Vec<(Lsn, u64)>, IoError> {
            let size = |lsn| files.open(Area::Archive, &kind.name(lsn), Access::Read)?.size();
            let listed = files.list(Area::Archive, kind)?.into_iter();
            listed.map(|lsn| Ok((lsn, size(lsn)?))).collect()
        };
        let (old_segments, old_checkpoints) = (sizes(Kind::Segment)?, sizes(Kind::Checkpoint)?);
        let bytes_from = |files: &[(Lsn, u64)], from: Lsn| -> u64 {
            let kept = files.iter().filter(|(lsn, _)| *lsn >= from);
            kept.map(|(_, size)| size).sum()
        };
        let fits = |segment, checkpoint| {
            bytes_from(&old_segments, segment) + bytes_from(&old_checkpoints, checkpoint) <= limit
        };
        if fits(Lsn(0), Lsn(0)) {
            return Ok(());
        }

        let segments = files.list_all(Kind::Segment)?;
        let checkpoints = files.list_all(Kind::Checkpoint)?;
        for (index, &base) in checkpoints.iter().enumerate() {
            let Some(first) = holder(&segments, base.next()).filter(|first| fits(*first, base)) else {
                continue;
            };
            match Checkpoint::read(files, base) {
                Ok(Some(_)) => {}
                Ok(None) | Err(ReadError::Damaged(_)) => continue,
                Err(error) => return Err(error),
            }
            // In this order, and durably one by one, so that a crash leaves neither a gap in the
            // log nor a checkpoint without the records that follow it.
            for area in [Area::Live, Area::Archive] {
                for &lsn in &checkpoints[..index] {
                    files.remove(area, &Kind::Checkpoint.name(lsn))?;
                }
                files.sync_dir(area)?;
            }
            for (lsn, _) in old_segments.iter().take_while(|(lsn, _)| *lsn < first) {
                files.remove(Area::Archive, &Kind::Segment.name(*lsn))?;
                files.sync_dir(Area::Archive)?;
            }
            break;
        }
        Ok(())
    }
}
