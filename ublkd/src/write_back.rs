//! Keeps what a device has written close to the host's disk, so that the fsync after a seal is
//! short however much was written.
//!
//! | A device's backlog | Who starts write-back                                  |
//! |--------------------|--------------------------------------------------------|
//! | below `STEP`       | the device's task, at its next round                   |
//! | from `STEP`        | the same, at once                                      |
//! | from `LIMIT`       | the writer, after waiting for the write-back under way |
//!
//! Each round also flushes a disk whose burst of writes is over, and tries its held writes again. A device
//! has a task only while there is such work, so an idle one costs nothing, and a slow one holds up no other.
//!
//! A capture never waits: its guest is stopped, and all of it is synced afterwards anyway.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use aenv_overlaybd::Disk;
use tokio::runtime::{self, Runtime};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::Role;
use crate::device::{Content, Device};

const INTERVAL: Duration = Duration::from_millis(100);
const STEP: u64 = 4 << 20;
const LIMIT: u64 = 12 << 20;
const MOST_THREADS: usize = 256;

static TASKS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = runtime::Builder::new_current_thread();
    builder
        .thread_name("write-back")
        .max_blocking_threads(MOST_THREADS)
        .thread_keep_alive(Duration::from_secs(2));
    builder.enable_time().build().expect("a runtime with only a clock needs nothing of the host")
});

/// What a device shares with its task.
#[derive(Default)]
pub(crate) struct Rounds {
    has_task: AtomicBool,
    is_urgent: Notify,
}

/// Runs the devices' tasks, for ever.
pub(crate) fn run() {
    TASKS.block_on(std::future::pending())
}

impl Device {
    /// Gives it a task, if it has work for one and has none.
    pub(crate) fn start_rounds(self: &Arc<Self>) {
        if !self.rounds.has_task.load(SeqCst)
            && self.needs_rounds()
            && !self.rounds.has_task.swap(true, SeqCst)
        {
            TASKS.spawn(make_rounds(Arc::downgrade(self), self.rounds.clone()));
        }
    }

    pub(crate) fn after_write(self: &Arc<Self>, disk: &Disk) {
        self.start_rounds();
        if self.spec.role == Role::Disk && disk.backlog() >= STEP {
            self.rounds.is_urgent.notify_one();
        }
    }

    fn needs_rounds(&self) -> bool {
        let Content::Writable(disk) = &self.content else { return false };
        disk.needs_write_back()
            || (self.spec.role == Role::Disk && (disk.needs_lull() || self.held.has_requests()))
    }

    /// Returns whether the task is to go on.
    fn write_back(self: &Arc<Self>, is_round: bool) -> bool {
        let Content::Writable(disk) = &self.content else { return false };
        if self.spec.role == Role::Disk {
            disk.keep_backlog_below(STEP);
            if !is_round {
                return true;
            }
            self.retry_held();
            disk.flush_in_lull();
        }
        disk.write_back();
        // In this order, so that a write which comes meanwhile is seen here, or starts another task.
        self.rounds.has_task.store(false, SeqCst);
        self.needs_rounds() && !self.rounds.has_task.swap(true, SeqCst)
    }
}

async fn make_rounds(device: Weak<Device>, rounds: Arc<Rounds>) {
    let mut due = Instant::now() + INTERVAL;
    loop {
        let _ = timeout_at(due, rounds.is_urgent.notified()).await;
        let (device, is_round) = (device.clone(), Instant::now() >= due);
        let work = move || device.upgrade().is_some_and(|it| it.write_back(is_round));
        if !matches!(tokio::task::spawn_blocking(work).await, Ok(true)) {
            return;
        }
        if is_round {
            due = Instant::now() + INTERVAL;
        }
    }
}

/// Whether [`before_write`] would wait.
pub(crate) fn is_behind(disk: &Disk) -> bool {
    disk.backlog() >= LIMIT
}

pub(crate) fn before_write(disk: &Disk) {
    disk.keep_backlog_below(LIMIT);
}
