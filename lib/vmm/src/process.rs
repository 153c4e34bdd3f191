//! VMM processes, which outlive the node and are found again by identity, never by a bare PID.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};
use serde::{Deserialize, Serialize};
use tokio::io::{Interest, unix::AsyncFd};

/// Names one process for all time.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// It means this process only until that is waited for.
    pub pid: i32,
    /// In clock ticks since boot.
    started: u64,
    boot_id: String,
}

impl Identity {
    fn of(pid: i32) -> io::Result<Self> {
        let [started] = stat(pid, [22])?;
        Ok(Self { pid, started, boot_id: boot_id()? })
    }

    /// When it started, on the clock of the kernel's log.
    pub fn started_after_boot(&self) -> Duration {
        ticks(self.started)
    }

    /// How long ago it started.
    pub fn age(&self) -> Duration {
        let uptime = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime));
        uptime.unwrap_or_default().saturating_sub(self.started_after_boot())
    }

    pub fn is_of_this_boot(&self) -> io::Result<bool> {
        Ok(self.boot_id == boot_id()?)
    }
}

/// Fields of `/proc/PID/stat`, by their numbers in proc(5).
fn stat<const N: usize>(pid: i32, numbers: [usize; N]) -> io::Result<[u64; N]> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    // The command's name, in parentheses, may itself hold spaces and parentheses.
    let field = |number: usize| stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok();
    let fields: Option<Vec<u64>> = numbers.into_iter().map(field).collect();
    fields.and_then(|it| it.try_into().ok()).ok_or(io::ErrorKind::InvalidData.into())
}

/// `/proc` counts 100 ticks a second, whatever the kernel's own rate.
fn ticks(count: u64) -> Duration {
    Duration::from_millis(count.saturating_mul(10))
}

fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// A handle that never comes to mean another process.
pub struct Process {
    pub identity: Identity,
    pidfd: AsyncFd<OwnedFd>,
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Process {
    /// A child that has not been waited for. If it cannot be watched, it is ended.
    pub(crate) fn of_child(pid: Pid) -> io::Result<Self> {
        Self::open(pid.as_raw_pid()).inspect_err(|_| {
            let killed = rustix::process::kill_process(pid, Signal::KILL);
            let _ = killed.and_then(|()| rustix::process::waitpid(Some(pid), WaitOptions::empty()));
        })
    }

    fn open(pid: i32) -> io::Result<Self> {
        let raw = Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
        let pidfd = rustix::process::pidfd_open(raw, PidfdFlags::NONBLOCK)?;
        let identity = Identity::of(pid)?;
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing here closes or replaces it.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self { identity, pidfd })
    }

    /// The process with this identity, if it exists. An error means that we could not tell.
    pub fn find(identity: &Identity) -> io::Result<Option<Self>> {
        match Self::open(identity.pid) {
            Ok(process) => Ok(Some(process).filter(|process| process.identity == *identity)),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENOENT | libc::EINVAL)) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// The process that runs in `dir` with `argument`, for when its identity was never written down.
    pub fn search(dir: &Path, argument: &str) -> io::Result<Option<Self>> {
        // A confined process knows its directory by another path.
        let inode = |path: &Path| path.metadata().map(|found| (found.dev(), found.ino()));
        let wanted = inode(dir)?;
        let matches = |pid: i32| {
            let has_argument =
                |line: Vec<u8>| line.split(|byte| *byte == 0).any(|word| word == argument.as_bytes());
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(has_argument)
                && inode(format!("/proc/{pid}/cwd").as_ref()).is_ok_and(|cwd| cwd == wanted)
        };
        let mut pids =
            fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        // Looking again after the pidfd is open rules out a PID that was reused in between.
        Ok(pids.find(|pid| matches(*pid)).and_then(|pid| Self::open(pid).ok().filter(|_| matches(pid))))
    }

    /// Nothing, once it has exited: the namespace might then be that of another process with its PID.
    pub fn network(&self) -> io::Result<Option<aenv_network::Network>> {
        match File::open(format!("/proc/{}/ns/net", self.identity.pid)) {
            _ if self.has_exited() => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            namespace => Ok(Some(namespace?.into())),
        }
    }

    /// Its memory that is in no file.
    pub fn private_kib(&self) -> Option<u64> {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.identity.pid)).ok()?;
        let mut pages = statm.split(' ').skip(1).map(str::parse::<u64>);
        let (resident, shared) = (pages.next()?.ok()?, pages.next()?.ok()?);
        Some(resident.saturating_sub(shared) * (crate::mapping::PAGE as u64 >> 10))
    }

    /// How many packets have been read from the tap in its network.
    pub fn packets_taken(&self) -> Option<u64> {
        let devices = fs::read_to_string(format!("/proc/{}/net/dev", self.identity.pid)).ok()?;
        let (_, counts) = devices.split_once(&format!("{}:", aenv_network::TAP))?;
        counts.split_whitespace().nth(9)?.parse().ok()
    }

    /// How long its threads have run.
    pub fn cpu_time(&self) -> Option<Duration> {
        stat(self.identity.pid, [14, 15]).ok().map(|[user, system]| ticks(user + system))
    }

    pub fn has_exited(&self) -> bool {
        let mut fds = [rustix::event::PollFd::new(self.pidfd.get_ref(), rustix::event::PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Default::default())) == Ok(1)
    }

    /// Waits for the exit, and leaves its status to another.
    pub async fn ended(&self) {
        drop(self.pidfd.readable().await);
    }

    /// Waits for the exit. Only the first caller, and only in the node that spawned it, learns how it ended.
    pub async fn exited(&self) -> Option<String> {
        self.ended().await;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options).ok()??;
        let signal = status.terminating_signal().map(|signal| format!("was killed by signal {signal}"));
        signal.or(status.exit_status().map(|code| format!("exited with status {code}")))
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.signal(if frozen { Signal::STOP } else { Signal::CONT });
    }

    fn signal(&self, signal: Signal) {
        // This fails only when the process is gone already.
        let _ = rustix::process::pidfd_send_signal(self.pidfd.get_ref(), signal);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn process_is_found_by_its_identity_and_not_by_its_pid() {
        let dir = tempfile::tempdir().unwrap();
        let child = std::process::Command::new("sleep").arg("61").current_dir(&dir).spawn();
        let process = Process::of_child(Pid::from_child(&child.unwrap())).unwrap();
        assert!(Process::find(&process.identity).unwrap().is_some());
        let successor = Identity { started: process.identity.started + 1, ..process.identity.clone() };
        assert!(Process::find(&successor).unwrap().is_none());
        assert!(Process::search(dir.path(), "62").unwrap().is_none());

        process.kill();
        assert_eq!(process.exited().await.unwrap(), "was killed by signal 9");
        assert!(Process::find(&process.identity).unwrap().is_none());
    }
}
