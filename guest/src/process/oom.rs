//! Tells a process that the kernel killed for memory from one that anybody else killed.
//!
//! The kernel logs its victim before the victim can exit. Reading that log costs a command one
//! system call, where the cgroups' memory controller would add to the cost of every page and fork.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use parking_lot::Mutex;
use rustix::process::WaitIdStatus;

use crate::init::warn;

const REMEMBERED_VICTIMS: usize = 1024;
/// How a shell reports that the command it ran was killed.
const SHELL_KILLED: i32 = 128 + libc::SIGKILL;

/// How many victims there had been at some moment.
#[derive(Clone, Copy)]
pub(super) struct Mark(usize);

pub(super) struct OomLog(Mutex<Victims>);

struct Victims {
    log: Option<File>,
    count: usize,
    /// Newest first.
    pids: VecDeque<u32>,
}

impl OomLog {
    pub(super) fn open(path: Option<&Path>) -> Self {
        let log = path.and_then(|path| {
            let log = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            let at_end = log.and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log));
            warn(format_args!("read {}", path.display()), at_end)
        });
        Self(Mutex::new(Victims { log, count: 0, pids: VecDeque::new() }))
    }

    pub(super) fn mark(&self) -> Mark {
        let mut victims = self.0.lock();
        victims.catch_up();
        Mark(victims.count)
    }

    /// Whether a process started at `since` ended this way for lack of memory: it was a victim
    /// itself, or it reports a killed child and there was a victim in its lifetime.
    pub(super) fn explains(&self, since: Mark, pid: u32, status: WaitIdStatus) -> bool {
        let child_killed = status.exit_status() == Some(SHELL_KILLED);
        if !child_killed && status.terminating_signal() != Some(libc::SIGKILL) {
            return false;
        }
        let mut victims = self.0.lock();
        victims.catch_up();
        victims.pids.iter().take(victims.count - since.0).any(|victim| child_killed || *victim == pid)
    }
}

impl Victims {
    fn catch_up(&mut self) {
        let Some(log) = &mut self.log else { return };
        // Each read yields one record, and fails if the buffer is too small for it.
        let mut record = [0; 8192];
        loop {
            match log.read(&mut record) {
                Ok(len @ 1..) => {
                    for pid in String::from_utf8_lossy(&record[..len]).lines().filter_map(victim) {
                        self.count += 1;
                        self.pids.push_front(pid);
                    }
                    self.pids.truncate(REMEMBERED_VICTIMS);
                }
                // The log has wrapped, and reading goes on at its oldest record.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return,
            }
        }
    }
}

fn victim(record: &str) -> Option<u32> {
    record.split_once(": Killed process ")?.1.split(' ').next()?.parse().ok()
}
