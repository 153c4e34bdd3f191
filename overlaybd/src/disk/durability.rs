//! Getting a disk's changes from the page cache to the host's disk.
//!
//! ```text
//! page cache --write-back--> the drive's cache --flush--> safe
//!  `backlog`                   `unflushed`
//! ```
//!
//! A drive's cache can hold gigabytes, as a virtual one's does. The next fsync of *any* file then
//! waits for all of that, so a long stream of writes is flushed as it goes. A short burst is not
//! slowed by that, and is flushed when it is over.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Disk;
use super::files::Paths;
use crate::{Error, write_back};

/// Less dirty data than this is not worth a trip to the disk.
const WRITE_BACK_THRESHOLD: u64 = 512 << 10;
/// More than this between two lulls or flushes is a stream.
const LONGEST_BURST: u64 = 64 << 20;
/// How much of a stream is flushed at a time.
const STREAM_STEP: u64 = 12 << 20;
/// Less than this is left for someone else's fsync.
const FLUSH_THRESHOLD: u64 = 4 << 20;

pub(super) struct Durability {
    /// Bytes written since write-back last started.
    pub(super) backlog: AtomicU64,
    /// Bytes whose write-back has started since the last flush.
    unflushed: AtomicU64,
    /// Held while waiting for write-back or flushing unasked. That may take an error that no later fsync of the
    /// file will see, so a seal must not overtake it.
    pub(super) waiting: Mutex<Flow>,
    /// Linux reports a failed write-back once and drops the data, so the next fsync would lie.
    failed: AtomicBool,
}

#[derive(Default)]
pub(super) struct Flow {
    is_stream: bool,
    /// Whether the backlog has reached a limit since the last look for a lull.
    was_busy: bool,
}

impl Durability {
    pub(super) fn of(paths: &Paths) -> Self {
        let failed = paths.failed().exists().into();
        Self { backlog: 0.into(), unflushed: 0.into(), waiting: Mutex::default(), failed }
    }

    /// For when all that was written is about to be flushed.
    pub(super) fn forget_writes(&self) {
        self.backlog.store(0, Ordering::Relaxed);
        self.unflushed.store(0, Ordering::Relaxed);
    }
}

impl Disk {
    /// Reports a write-back that has failed, and starts none. An upper layer does not outlive the host, and what is
    /// sealed becomes durable as a layer, so an fsync would only hold the guest up.
    pub fn flush(&self) -> Result<(), Error> {
        let _no_seal = self.durability.waiting.lock();
        let files = self.state.lock().files.clone();
        if write_back::wait(&files.data, 1).is_err() {
            self.note_failure();
        }
        self.check_flushes()
    }

    /// A later server learns of it from the marker, since its own descriptors will not.
    fn note_failure(&self) {
        self.durability.failed.store(true, Ordering::Relaxed);
        let _ = File::create(self.paths.failed());
    }

    /// Fails if the host has ever failed to write some of the data.
    pub fn check_flushes(&self) -> Result<(), Error> {
        if self.durability.failed.load(Ordering::Relaxed) {
            let cause = io::Error::other("an earlier flush failed, and its data may be lost");
            return Err(Error::Flush { path: self.paths.data.clone(), cause });
        }
        Ok(())
    }

    /// The bytes written since write-back last started.
    pub fn backlog(&self) -> u64 {
        self.durability.backlog.load(Ordering::Relaxed)
    }

    fn at_risk(&self) -> u64 {
        self.backlog() + self.durability.unflushed.load(Ordering::Relaxed)
    }

    /// Whether [`write_back`](Self::write_back) has anything to do.
    pub fn needs_write_back(&self) -> bool {
        self.backlog() >= WRITE_BACK_THRESHOLD
    }

    /// Whether [`flush_in_lull`](Self::flush_in_lull) has, now or once the writes end.
    pub fn needs_lull(&self) -> bool {
        self.durability.unflushed.load(Ordering::Relaxed) >= FLUSH_THRESHOLD
            || self.durability.waiting.try_lock().is_none_or(|flow| flow.was_busy || flow.is_stream)
    }

    /// Starts writing recent data to the host's disk, so that a later fsync is short.
    /// Call it now and then from a thread that may block; it costs nothing on an idle disk.
    pub fn write_back(&self) {
        if self.needs_write_back() {
            let started = self.durability.backlog.swap(0, Ordering::Relaxed);
            self.durability.unflushed.fetch_add(started, Ordering::Relaxed);
            let files = self.state.lock().files.clone();
            write_back::start(&files.data);
        }
    }

    /// If the backlog is `limit` or more, waits for the write-back under way and starts the next.
    /// Writers that call it before each write keep about twice `limit` off the host's disk at most,
    /// and a long stream of their writes is flushed too. A failure is reported by the next flush or seal.
    pub fn keep_backlog_below(&self, limit: u64) {
        if self.backlog() < limit {
            return;
        }
        let mut flow = self.durability.waiting.lock();
        if self.backlog() < limit {
            return;
        }
        flow.was_busy = true;
        flow.is_stream |= self.durability.unflushed.load(Ordering::Relaxed) >= LONGEST_BURST;
        let files = self.state.lock().files.clone();
        let waited = if flow.is_stream && self.at_risk() >= STREAM_STEP {
            self.durability.forget_writes();
            files.data.sync_data()
        } else {
            let waited = write_back::wait(&files.data, 0);
            self.write_back();
            waited
        };
        if waited.is_err() {
            self.note_failure();
        }
    }

    /// Flushes a burst of writes if it is over: if [`keep_backlog_below`](Self::keep_backlog_below) has had
    /// nothing to do since the last call. Call it at intervals, from a thread that may block.
    pub fn flush_in_lull(&self) {
        let Some(mut flow) = self.durability.waiting.try_lock() else { return };
        if std::mem::take(&mut flow.was_busy) {
            return;
        }
        flow.is_stream = false;
        drop(flow);
        if self.durability.unflushed.load(Ordering::Relaxed) >= FLUSH_THRESHOLD {
            self.durability.unflushed.store(0, Ordering::Relaxed);
            // Any file's sync empties the drive's cache. The log's takes no error of the data's,
            // so a seal need not wait for it.
            let files = self.state.lock().files.clone();
            if files.log.file.sync_data().is_err() {
                self.note_failure();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    const MIB: u64 = 1 << 20;
    const LIMIT: u64 = 4 * MIB;

    /// Rewrites the disk as a paced writer does, and returns the most that was ever at risk.
    fn write(disk: &Disk, bytes: u64) -> u64 {
        let data = vec![1; 1 << 20];
        let step = |step| {
            disk.keep_backlog_below(LIMIT);
            disk.write_at(&data, step * MIB % disk.size()).unwrap();
            disk.at_risk()
        };
        (0..bytes / MIB).map(step).max().unwrap()
    }

    fn disk(dir: &tempfile::TempDir) -> Disk {
        Disk::create(Arc::default(), &dir.path().join("upper"), 8 * MIB).unwrap()
    }

    #[test]
    fn a_burst_is_flushed_only_once_it_is_over() {
        let dir = tempfile::tempdir().unwrap();
        let disk = disk(&dir);
        write(&disk, 20 * MIB);
        disk.write_back();
        disk.flush_in_lull();
        assert_eq!(disk.at_risk(), 20 * MIB);
        disk.flush_in_lull();
        assert_eq!(disk.at_risk(), 0);
        write(&disk, MIB);
        disk.write_back();
        disk.flush_in_lull();
        assert_eq!(disk.at_risk(), MIB);
    }

    #[test]
    fn a_stream_is_flushed_as_it_goes_until_a_lull() {
        let dir = tempfile::tempdir().unwrap();
        let disk = disk(&dir);
        assert_eq!(write(&disk, LONGEST_BURST + 2 * LIMIT), LONGEST_BURST + LIMIT);
        disk.flush_in_lull();
        assert_eq!(write(&disk, 3 * STREAM_STEP), STREAM_STEP);
        disk.seal(&dir.path().join("layer")).unwrap();
        assert_eq!(write(&disk, 2 * STREAM_STEP), STREAM_STEP);
        disk.write_back();
        (0..2).for_each(|_| disk.flush_in_lull());
        assert_eq!(write(&disk, 2 * STREAM_STEP), 2 * STREAM_STEP);
    }
}
