//! Getting a disk's changes from the page cache to the host's disk.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Disk;
use super::files::Paths;
use crate::{Error, write_back};

/// Less dirty data than this is not worth a trip to the disk.
const WRITE_BACK_THRESHOLD: u64 = 512 << 10;

pub(super) struct Durability {
    /// Bytes written since write-back last started.
    pub(super) backlog: AtomicU64,
    /// Held while waiting for write-back. The wait may take an error that no later fsync of the
    /// file will see, so a seal must not overtake it.
    pub(super) waiting: Mutex<()>,
    /// Linux reports a failed write-back once and drops the data, so the next fsync would lie.
    failed: AtomicBool,
}

impl Durability {
    pub(super) fn of(paths: &Paths) -> Self {
        Self { backlog: 0.into(), waiting: Mutex::default(), failed: paths.failed().exists().into() }
    }
}

impl Disk {
    /// Waits until what was written is on the host's disk, and reports it if that ever failed.
    pub fn flush(&self) -> Result<(), Error> {
        let files = self.state.lock().files.clone();
        self.durability.backlog.store(0, Ordering::Relaxed);
        for (file, path) in [(&*files.data, &self.paths.data), (&files.log.file, &self.paths.log)] {
            if let Err(cause) = file.sync_data() {
                self.note_failure();
                return Err(Error::Flush { path: path.clone(), cause });
            }
        }
        // A wait that has taken the error from under these syncs has noted it by its end.
        drop(self.durability.waiting.lock());
        self.check_flushes()
    }

    /// A later server learns of it from the marker, since its own descriptors will not.
    fn note_failure(&self) {
        self.durability.failed.store(true, Ordering::Relaxed);
        let _ = File::create(self.paths.failed());
    }

    pub(super) fn check_flushes(&self) -> Result<(), Error> {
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

    /// Starts writing recent data to the host's disk, so that a later fsync is short.
    /// Call it now and then from a thread that may block; it costs nothing on an idle disk.
    pub fn write_back(&self) {
        if self.backlog() >= WRITE_BACK_THRESHOLD {
            self.durability.backlog.store(0, Ordering::Relaxed);
            let files = self.state.lock().files.clone();
            write_back::start(&files.data);
        }
    }

    /// If the backlog is `limit` or more, waits for the write-back under way and starts the next.
    /// Writers that call it before each write keep about twice `limit` off the host's disk at most.
    /// A failure is reported by the next flush or seal.
    pub fn keep_backlog_below(&self, limit: u64) {
        if self.backlog() < limit {
            return;
        }
        let _waiting = self.durability.waiting.lock();
        if self.backlog() >= limit {
            let files = self.state.lock().files.clone();
            if write_back::wait(&files.data).is_err() {
                self.note_failure();
            }
            self.write_back();
        }
    }
}
