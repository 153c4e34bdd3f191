//! Starting a program as another user without copying the agent's address space.
//!
//! `std::process::Command` forks when asked to change user, and `posix_spawn` cannot change user.
//! A fork write-protects every page of the agent, and the faults that follow are slow under
//! emulation. So the child here borrows the agent's memory until it executes, as after `vfork`.
//! Until then it may make system calls and nothing else: no allocation, lock or panic.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::os::fd::BorrowedFd;
use std::{io, ptr};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid, WaitOptions};

const STACK_LEN: usize = 64 << 10;

/// Everything about a new process, prepared so that the child need compute nothing.
pub(crate) struct Launch<'a> {
    pub(crate) program: &'a CStr,
    pub(crate) args: &'a [CString],
    pub(crate) env: &'a [CString],
    pub(crate) cwd: &'a CStr,
    /// Standard input, output and error. None may be 0, 1 or 2 already.
    pub(crate) stdio: [BorrowedFd<'a>; 3],
    /// Whether standard input becomes the controlling terminal.
    pub(crate) terminal: bool,
    /// Absent to stay who the agent is.
    pub(crate) credentials: Option<(Uid, Gid, &'a [Gid])>,
    /// The directory of the cgroup to start in. Moving there later would take milliseconds.
    pub(crate) cgroup: Option<BorrowedFd<'a>>,
}

pub(crate) struct Spawned {
    pub(crate) pid: Pid,
    /// A process starts even if its cgroup does not take it, since only a command can mend that.
    pub(crate) is_in_cgroup: bool,
}

/// Starts a process in a session of its own, and returns once it has executed its program.
pub(crate) fn spawn(launch: &Launch<'_>) -> io::Result<Spawned> {
    let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let (argv, envp): (Vec<_>, Vec<_>) = (pointers(launch.args), pointers(launch.env));
    let mut failure = None;
    // SAFETY: `execute` makes system calls and nothing else.
    let mut start = |cgroup| unsafe {
        aenv_vfork::vfork(STACK_LEN, cgroup, &mut || failure = execute(launch, &argv, &envp).err())
    };
    let (pid, is_in_cgroup) = match start(launch.cgroup) {
        // The limit on processes is not to be got around.
        Err(errno) if launch.cgroup.is_some() && errno != Errno::AGAIN => (start(None)?, false),
        started => (started?, launch.cgroup.is_some()),
    };
    let Some((step, errno)) = failure else {
        return Ok(Spawned { pid, is_in_cgroup });
    };
    rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
    Err(io::Error::new(errno.kind(), format!("{step}: {errno}")))
}

fn execute(
    launch: &Launch<'_>,
    argv: &[*const c_char],
    envp: &[*const c_char],
) -> Result<Infallible, (&'static str, Errno)> {
    let at = |step| move |errno| (step, errno);
    let [stdin, stdout, stderr] = launch.stdio;

    rustix::process::setsid().map_err(at("creating its session"))?;
    rustix::stdio::dup2_stdin(stdin)
        .and_then(|()| rustix::stdio::dup2_stdout(stdout))
        .and_then(|()| rustix::stdio::dup2_stderr(stderr))
        .map_err(at("connecting its input and output"))?;
    if launch.terminal {
        rustix::process::ioctl_tiocsctty(stdin).map_err(at("taking its terminal"))?;
    }
    // Commands must not inherit the agent's immunity from the OOM killer. The kernel keeps a
    // vfork child's score apart from its parent's. Without /proc, a command must still start,
    // since only a command can mount it again.
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(score) = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
        let _ = rustix::io::write(score, b"0");
    }
    if let Some((uid, gid, groups)) = launch.credentials {
        // The bare system calls: libc's would change every thread of the agent too.
        rustix::thread::set_thread_groups(groups)
            .and_then(|()| rustix::thread::set_thread_gid(gid))
            .and_then(|()| rustix::thread::set_thread_uid(uid))
            .map_err(at("changing user"))?;
    }
    rustix::process::chdir(launch.cwd).map_err(at("entering its working directory"))?;
    // SAFETY: the child has its own table of signal actions.
    // Both arrays end in null, and point to strings that `launch` keeps alive.
    unsafe {
        // Ignored signals survive an exec. Rust ignores SIGPIPE, and whoever started us may ignore more.
        for signal in 1..=libc::SIGSYS {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::execve(launch.program.as_ptr(), argv.as_ptr(), envp.as_ptr());
    }
    let errno = Errno::from_io_error(&io::Error::last_os_error());
    Err(("executing it", errno.unwrap_or(Errno::NOEXEC)))
}
