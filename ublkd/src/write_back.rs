//! Keeps what a device has written close to the host's disk, so that the fsync after a seal is
//! short however much was written.
//!
//! | A device's backlog | Who starts write-back                                  |
//! |--------------------|--------------------------------------------------------|
//! | below `STEP`       | this module's thread, at its next round                |
//! | from `STEP`        | the same, at once                                      |
//! | from `LIMIT`       | the writer, after waiting for the write-back under way |
//!
//! Each round also flushes the disks whose burst of writes is over, and tries the held writes again.
//!
//! A capture never waits: its guest is stopped, and all of it is synced afterwards anyway.

use std::sync::OnceLock;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use aenv_overlaybd::Disk;

use crate::Role;
use crate::device::Content;
use crate::devices::Devices;

const INTERVAL: Duration = Duration::from_millis(100);
const STEP: u64 = 4 << 20;
const LIMIT: u64 = 12 << 20;

static THREAD: OnceLock<Thread> = OnceLock::new();

pub(crate) fn run(devices: &Devices) {
    THREAD.get_or_init(thread::current);
    let mut last_round = Instant::now();
    loop {
        thread::park_timeout(INTERVAL.saturating_sub(last_round.elapsed()));
        let is_round = last_round.elapsed() >= INTERVAL;
        for device in devices.all() {
            let Content::Writable(disk) = &device.content else { continue };
            if device.spec.role != Role::Disk {
                disk.write_back();
                continue;
            }
            disk.keep_backlog_below(STEP);
            if is_round {
                device.retry_held();
                disk.flush_in_lull();
                disk.write_back();
            }
        }
        if is_round {
            last_round = Instant::now();
        }
    }
}

/// Whether [`before_write`] would wait.
pub(crate) fn is_behind(disk: &Disk, role: Role) -> bool {
    role == Role::Disk && disk.backlog() >= LIMIT
}

pub(crate) fn before_write(disk: &Disk, role: Role) {
    if is_behind(disk, role) {
        disk.keep_backlog_below(LIMIT);
    } else if disk.backlog() >= STEP
        && let Some(thread) = THREAD.get()
    {
        thread.unpark();
    }
}
