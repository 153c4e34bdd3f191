//! Whether every program in the guest is waiting, and for how long it will go on doing so.
//!
//! The threads are listed before and after the timers are read. If none has run in between, they and the timers
//! are of one moment. What is not understood counts as busy.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::{clock, timers};

/// A guest with more is hardly idle, and looking at them would take too long.
const MOST_THREADS: usize = 2000;
/// The calls that wait on the socket in their first argument, for as long as its own options say.
const SOCKET_CALLS: [libc::c_long; 13] = [
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
];

/// Each thread's directory in `/proc`, with its process and how often it has left a processor.
type Threads = BTreeMap<PathBuf, (Pid, u64)>;

/// The milliseconds until the next timer, or why the guest is not idle.
pub(super) fn look() -> Result<u64> {
    clock::use_kvm_clock().context("its clock would stand still")?;
    let threads = waiting_threads()?;
    let mut networks = BTreeMap::new();
    for (dir, (process, _)) in &threads {
        ensure!(!has_socket_timeout(dir, *process), "process {process} waits on a socket with a timeout");
        // A zombie has none.
        networks.extend(fs::read_link(dir.join("ns/net")).map(|network| (network, dir)));
    }
    let mut next = timers::next_of_programs(&fs::read_to_string("/proc/timer_list")?)?;
    for dir in networks.values() {
        let table = |name| aenv_fs::unless_missing(fs::read_to_string(dir.join("net").join(name)));
        for name in ["tcp", "tcp6"] {
            next = next.min(timers::next_of_connections(&table(name)?)?);
        }
        for name in ["udp", "udp6", "raw", "raw6", "icmp", "icmp6"] {
            // The packet that wakes a guest is lost, and only TCP sends it again.
            ensure!(!timers::expects_datagrams(&table(name)?), "a datagram may come for a socket in {name}");
        }
    }
    ensure!(kernel_rests()?, "the kernel is at work");
    ensure!(waiting_threads()? == threads, "a program has just run");
    Ok(next)
}

/// All but the kernel's, and this one.
fn waiting_threads() -> Result<Threads> {
    let (kernels, own) =
        (fs::read_to_string("/proc/2/task/2/children")?, rustix::thread::gettid().to_string());
    let mut threads = Threads::new();
    for entry in fs::read_dir("/proc")? {
        let (entry, name) = entry.map(|it| (it.path(), it.file_name().to_string_lossy().into_owned()))?;
        let Some(process) = name.parse().ok().and_then(Pid::from_raw) else { continue };
        if name == "2" || kernels.split(' ').any(|it| it == name) {
            continue;
        }
        for dir in fs::read_dir(entry.join("task"))? {
            let dir = dir?.path();
            if dir.ends_with(&own) {
                continue;
            }
            let status = String::from_utf8_lossy(&fs::read(dir.join("status"))?).into_owned();
            let field = |name| status.lines().find_map(|it| it.strip_prefix(name)).unwrap_or_default().trim();
            if !field("State:").starts_with(['S', 'T', 't', 'Z']) {
                bail!("{} (process {process}) is running", field("Name:"));
            }
            let switches = field("voluntary_ctxt_switches:").parse::<u64>()?
                + field("nonvoluntary_ctxt_switches:").parse::<u64>()?;
            threads.insert(dir, (process, switches));
            ensure!(threads.len() <= MOST_THREADS, "it has over {MOST_THREADS} threads");
        }
    }
    Ok(threads)
}

/// Such a timeout is in no list of the kernel's.
fn has_socket_timeout(thread: &Path, process: Pid) -> bool {
    let socket = || {
        let call = fs::read_to_string(thread.join("syscall")).ok()?;
        let mut words = call.split(' ');
        words.next()?.parse().ok().filter(|it| SOCKET_CALLS.contains(it))?;
        let descriptor = i32::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        pidfd_getfd(pidfd_open(process, PidfdFlags::empty()).ok()?, descriptor, PidfdGetfdFlags::empty()).ok()
    };
    let is_set = |socket: &OwnedFd, which| socket_timeout(socket, which).is_ok_and(|it| it.is_some());
    socket().is_some_and(|it| [Timeout::Recv, Timeout::Send].into_iter().any(|which| is_set(&it, which)))
}

/// Its threads carry what programs wait for: a disk's answer, a terminal's input, a packet on loopback.
fn kernel_rests() -> Result<bool> {
    let has_requests = |disk: &str| disk.split_whitespace().nth(11) != Some("0");
    if fs::read_to_string("/proc/diskstats")?.lines().any(has_requests) {
        return Ok(false);
    }
    // This very look gives them some tidying to do.
    for _ in 0..8 {
        if fs::read_to_string("/proc/stat")?.contains("\nprocs_running 1\nprocs_blocked 0\n") {
            return Ok(true);
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    Ok(false)
}
