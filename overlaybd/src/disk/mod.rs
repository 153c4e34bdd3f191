//! A writable upper layer over a stack.
//!
//! A request claims its blocks (`claims`), looks up or reserves its place under a short lock
//! (`layout`), and does its I/O with no lock held. Data is written before the record that names
//! it, and space is reused only after the record that frees it, so the files (`files`) are whole
//! wherever the process dies. The index in memory takes exactly the records that reached the log.

mod claims;
mod durability;
mod files;
mod layout;
mod log;

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use self::claims::{Access, Claims};
use self::durability::Durability;
use self::files::{Files, Paths};
use self::layout::Layout;
use crate::blob::{Blob, Wait};
use crate::extent::{Extent, SECTOR, in_memory};
use crate::lsmt::{self, LABEL_LEN, RECORD_LEN};
use crate::{Error, Layer, Stack, raw};

/// The log is compacted when it has grown by this many bytes and by the size of the live index.
const LOG_SLACK: u64 = 256 << 10;

/// A writable block device: a stack, and an upper layer that takes the changes.
///
/// A change that has returned survives the death of the process. Nothing is promised about an
/// unsealed upper layer after a power cut. A change that fails leaves its own range partly old
/// and partly new, and all else as it was.
#[derive(derive_more::Debug)]
#[debug("Disk({:?})", paths.data)]
pub struct Disk {
    paths: Paths,
    size: u64,
    /// How much data the file may come to hold by skipping to a round offset, or by setting room aside.
    aligned_below: u64,
    claims: Claims,
    state: Mutex<State>,
    durability: Durability,
}

/// `files`, and what `lowers` reads as, change only under a claim on the whole disk.
struct State {
    files: Arc<Files>,
    lowers: Arc<Stack>,
    layout: Layout,
    log_end: u64,
    /// The log's length after the last compaction, or the last attempt at one.
    log_base: u64,
}

impl State {
    fn new(files: Files, lowers: Arc<Stack>, layout: Layout, log_end: u64) -> Self {
        Self { files: Arc::new(files), lowers, layout, log_end, log_base: LABEL_LEN }
    }

    fn log_is_bloated(&self) -> bool {
        let live = (self.layout.extents.len() * RECORD_LEN) as u64;
        self.log_end > self.log_base + LOG_SLACK + 2 * live
    }
}

/// What a read leaves to the lower layers: all but `covered`.
struct Gaps {
    lowers: Arc<Stack>,
    covered: Vec<Extent>,
}

impl Gaps {
    fn fill(self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let (mut filled, end) = (0, buf.len()..buf.len());
        for place in self.covered.iter().map(|extent| extent.within(offset)).chain([end]) {
            if filled < place.start {
                self.lowers.read_layers(&mut buf[filled..place.start], offset + filled as u64, wait)?;
            }
            filled = place.end;
        }
        Ok(())
    }
}

impl Disk {
    /// Starts an empty upper layer for a disk of `size` bytes, a multiple of 512. It replaces any
    /// file at `upper`, and also uses that name followed by `.index`, `.next` and `.next.index`.
    pub fn create(lowers: Arc<Stack>, upper: &Path, size: u64) -> Result<Self, Error> {
        lsmt::check_size(upper, size)?;
        let paths = Paths::new(upper);
        let files = paths.create(size)?;
        Ok(Self::new(paths, State::new(files, lowers, Layout::new(), LABEL_LEN)))
    }

    /// Continues with the upper layer of a process that ended, however it did. If a seal was
    /// under way, `lowers` must include the new layer exactly if that file exists.
    pub fn reopen(lowers: Arc<Stack>, upper: &Path) -> Result<Self, Error> {
        let paths = Paths::new(upper);
        let (files, layout, log_end) = paths.reopen()?;
        Ok(Self::new(paths, State::new(files, lowers, layout, log_end)))
    }

    /// Removes whichever files of the upper layer at `upper` exist.
    pub fn remove(upper: &Path) -> Result<(), Error> {
        Paths::new(upper).remove()
    }

    fn new(paths: Paths, state: State) -> Self {
        let size = state.files.header.virtual_size;
        let durability = Durability::of(&paths);
        Self { paths, size, aligned_below: size, claims: Claims::default(), state: state.into(), durability }
    }

    /// Leaves no gaps before long writes, for a layer whose size matters more than their speed.
    #[must_use]
    pub fn dense(self) -> Self {
        Self { aligned_below: 0, ..self }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Fills `buf` from any offset within the disk.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        self.read(buf, offset, Wait::Yes)
    }

    /// Like [`Stack::try_read_at`]. Nor does it wait for a seal, or for a change to the same blocks.
    pub fn try_read_at(&self, buf: &mut [u8], offset: u64) -> bool {
        self.read(buf, offset, Wait::No).is_ok()
    }

    /// Writes at any offset within the disk. Parts of sectors cost a read as well.
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<(), Error> {
        self.change(offset, data.len() as u64, |range| {
            if (range.start | range.end).is_multiple_of(SECTOR) {
                return self.write_sectors(data, offset);
            }
            let start = offset - offset % SECTOR;
            let mut sectors = vec![0; in_memory(range.end.next_multiple_of(SECTOR) - start)];
            self.read_upper(&mut sectors, start, Wait::Yes)?.fill(&mut sectors, start, Wait::Yes)?;
            sectors[in_memory(offset - start)..][..data.len()].copy_from_slice(data);
            self.write_sectors(&sectors, start)
        })
    }

    /// Writes if that takes no read, no wait for another request or a seal, and no compaction of the log.
    /// Returns whether it did. If not, [`write_at`](Self::write_at) does it, or has the error.
    pub fn try_write_at(&self, data: &[u8], offset: u64) -> bool {
        let Ok(Some(range)) = self.check(offset, data.len() as u64) else { return false };
        (range.start | range.end).is_multiple_of(SECTOR)
            && !self.state.lock().log_is_bloated()
            && self
                .claims
                .try_claim(&range, Access::Exclusive)
                .is_some_and(|_claim| self.write_sectors(data, offset).is_ok())
    }

    /// Like [`write_at`](Self::write_at), but 4 KiB blocks of zeros are recorded, not stored.
    pub fn write_sparse(&self, data: &[u8], offset: u64) -> Result<(), Error> {
        self.check(offset, data.len() as u64)?;
        raw::runs(data, offset).try_for_each(|run| match run.zeros {
            true => self.discard(run.offset, run.bytes.len() as u64),
            false => self.write_at(run.bytes, run.offset),
        })
    }

    /// Makes any range within the disk read as zeros, and gives its space back.
    pub fn discard(&self, offset: u64, len: u64) -> Result<(), Error> {
        let Some(range) = self.check(offset, len)? else {
            return Ok(());
        };
        let start = offset.next_multiple_of(SECTOR).min(range.end);
        let end = (range.end - range.end % SECTOR).max(start);
        for edge in [offset..start, end..range.end] {
            self.write_at(&[0; 512][..in_memory(edge.end - edge.start)], edge.start)?;
        }
        self.change(start, end - start, |sectors| self.discard_sectors(sectors))
    }

    /// Turns the upper layer into the finished file `layer`, and continues with an empty one.
    /// Returns the stack now beneath the disk, which has that layer on top.
    ///
    /// It waits for the requests that are using the upper layer, and copies no data. `layer` must be on the upper layer's
    /// file system and must not exist; it appears exactly when the seal takes effect. Making it
    /// durable is up to the caller.
    pub fn seal(&self, layer: &Path) -> Result<Arc<Stack>, Error> {
        let _waiting = self.durability.waiting.lock();
        let _claim = self.claims.claim_all();
        self.check_flushes()?;
        let state = self.state.lock();
        let (files, lowers) = (state.files.clone(), state.lowers.clone());
        let (extents, data_end) = (state.layout.extents.to_vec(), state.layout.end());
        drop(state);

        let (fresh, len) = self.paths.seal(&files, &extents, data_end, layer)?;
        let blob = Blob::sized(layer, files.data.clone(), len);
        let lowers = lowers.with_layers(&[Arc::new(Layer { blob, size: self.size, extents })]);
        let lowers = Arc::new(lowers);
        *self.state.lock() = State::new(fresh, lowers.clone(), Layout::new(), LABEL_LEN);
        self.durability.forget_writes();
        Ok(lowers)
    }

    /// Continues on `lowers`. Unless the disk has served nothing yet, they must read the same as the
    /// stack that they replace. It waits for no request, and must not run at the same time as a seal.
    pub fn rebase(&self, lowers: Arc<Stack>) {
        let replaced = std::mem::replace(&mut self.state.lock().lowers, lowers);
        // Closing a removed file frees its blocks, which is too slow to do under the lock.
        drop(replaced);
    }

    fn check(&self, offset: u64, len: u64) -> Result<Option<Range<u64>>, Error> {
        if offset.saturating_add(len) > self.size {
            let problem = "the range ends past the end of the disk";
            return Err(Error::Range { path: self.paths.data.clone(), offset, len, problem });
        }
        Ok((len > 0).then_some(offset..offset + len))
    }

    fn change(
        &self,
        offset: u64,
        len: u64,
        apply: impl FnOnce(Range<u64>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(range) = self.check(offset, len)? else {
            return Ok(());
        };
        let claim = self.claims.claim(&range, Access::Exclusive);
        apply(range)?;
        drop(claim);
        if self.state.lock().log_is_bloated() {
            self.compact_log();
        }
        Ok(())
    }

    /// Lower layers never change, so reading them takes no claim, and a slow one holds nothing up.
    fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let Some(range) = self.check(offset, buf.len() as u64)? else {
            return Ok(());
        };
        let state = self.state.lock();
        if state.layout.extents.overlapping(range.clone()).next().is_none() {
            let lowers = state.lowers.clone();
            drop(state);
            return lowers.read_layers(buf, offset, wait);
        }
        drop(state);
        let claim = match wait {
            Wait::Yes => self.claims.claim(&range, Access::Shared),
            Wait::No => self
                .claims
                .try_claim(&range, Access::Shared)
                .ok_or_else(|| Error::read(&self.paths.data, offset)(io::ErrorKind::WouldBlock.into()))?,
        };
        let gaps = self.read_upper(buf, offset, wait)?;
        drop(claim);
        gaps.fill(buf, offset, wait)
    }

    /// Fills the parts of `buf` that the upper layer covers. The range must be claimed.
    fn read_upper(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<Gaps, Error> {
        let state = self.state.lock();
        let (files, lowers) = (state.files.clone(), state.lowers.clone());
        let covered: Vec<Extent> =
            state.layout.extents.overlapping(offset..offset + buf.len() as u64).collect();
        drop(state);

        for extent in &covered {
            let part = &mut buf[extent.within(offset)];
            if extent.is_zeroed() {
                part.fill(0);
            } else {
                let read = wait.read(&*files.data, part, extent.position);
                read.map_err(Error::read(&self.paths.data, extent.position))?;
            }
        }
        Ok(Gaps { lowers, covered })
    }

    fn write_sectors(&self, data: &[u8], offset: u64) -> Result<(), Error> {
        let mut state = self.state.lock();
        let files = state.files.clone();
        let placement = state.layout.place(&(offset..offset + data.len() as u64), self.aligned_below);
        drop(state);

        if let Some(room) = &placement.reserve {
            files.reserve(room);
        }
        let mut outcome = placement.pieces.iter().try_for_each(|piece| {
            let written = files.data.write_all_at(&data[piece.within(offset)], piece.position);
            written.map_err(Error::write(&self.paths.data, piece.position))
        });
        if outcome.is_ok() && !placement.in_place {
            outcome = self.record(&files, &placement.pieces);
        }
        if outcome.is_err() {
            self.reclaim(&files, &placement.fresh);
        }
        self.durability.backlog.fetch_add(data.len() as u64, Ordering::Relaxed);
        outcome
    }

    fn discard_sectors(&self, range: Range<u64>) -> Result<(), Error> {
        let zeroed = Extent::zeroed(range.clone());
        let state = self.state.lock();
        if state.layout.extents.overlapping(range.clone()).next() == Some(zeroed) {
            return Ok(());
        }
        let (files, homes) = (state.files.clone(), state.layout.homes(&range));
        drop(state);

        let outcome = self.record(&files, &[zeroed]);
        self.reclaim(&files, &homes);
        outcome
    }

    /// Appends `extents` to the log, and then to the index as many as got there.
    fn record(&self, files: &Files, extents: &[Extent]) -> Result<(), Error> {
        lsmt::encode_records(extents).as_chunks().0.iter().try_for_each(|record| {
            let extent = lsmt::decode_record(record, self.size, u64::MAX).expect("it was just encoded");
            let appended = files.log.append(record);
            let mut state = self.state.lock();
            appended.map_err(Error::write(&self.paths.log, state.log_end))?;
            state.log_end += RECORD_LEN as u64;
            state.layout.extents.insert(extent);
            Ok(())
        })
    }

    /// Frees those of `homes` that hold no data.
    fn reclaim(&self, files: &Files, homes: &[Extent]) {
        let vacant = self.state.lock().layout.vacant(homes);
        for space in vacant {
            // Where the host cannot punch holes, the space is still used again.
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&files.data, punch, space.start, space.end - space.start);
            self.state.lock().layout.release(space);
        }
    }

    /// A failure costs only space: the old log stays, and is tried again when it has grown more.
    fn compact_log(&self) {
        let _claim = self.claims.claim_all();
        let state = self.state.lock();
        if !state.log_is_bloated() {
            return;
        }
        let (files, extents) = (state.files.clone(), state.layout.extents.to_vec());
        drop(state);

        let compacted = self.paths.compact(&files, &extents);
        let mut state = self.state.lock();
        if let Ok((files, log_end)) = compacted {
            (state.files, state.log_end) = (Arc::new(files), log_end);
        }
        state.log_base = state.log_end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_declines_whatever_would_take_a_wait() {
        let dir = tempfile::tempdir().unwrap();
        let disk = Disk::create(Arc::default(), &dir.path().join("upper"), 1 << 20).unwrap();
        let mut found = [0; 4096];
        assert!(disk.try_write_at(&[1; 4096], 0) && !disk.try_write_at(&[2; 100], 0));
        let claim = disk.claims.claim(&(0..512), Access::Exclusive);
        assert!(!disk.try_write_at(&[2; 512], 512) && !disk.try_read_at(&mut found, 0));
        assert!(disk.try_write_at(&[2; 4096], 4096));
        drop(claim);
        disk.state.lock().log_end += 2 * LOG_SLACK;
        assert!(!disk.try_write_at(&[2; 4096], 0));
        disk.read_at(&mut found, 0).unwrap();
        assert_eq!(found, [1; 4096]);
    }
}
