//! Starting a program as another user without copying the agent's address space.
//!
//! `std::process::Command` forks when asked to change user, and `posix_spawn` cannot change user.
//! A fork write-protects every page of the agent, and the faults that follow are slow under
//! emulation. So the child here borrows the agent's memory until it executes, as after `vfork`.
//! Until then it may make system calls and nothing else: no allocation, lock or panic.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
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
}

/// What the parent lends to the child.
struct Shared<'a> {
    launch: &'a Launch<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    failure: Option<(&'static str, Errno)>,
}

/// Starts a process in a session of its own, and returns once it has executed its program.
pub(crate) fn spawn(launch: &Launch<'_>) -> io::Result<Pid> {
    let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let mut shared =
        Shared { launch, argv: pointers(launch.args), envp: pointers(launch.env), failure: None };
    // `u128` gives the stack its 16-byte alignment.
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_LEN / size_of::<u128>());
    let top = stack.as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: CLONE_VFORK suspends this thread until the child has executed or exited, so the
    // stack and `shared` outlive its use of them and nothing else touches them meanwhile. The
    // agent handles no asynchronous signal, so no handler can run in the child.
    let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut shared).cast()) };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    let Some((step, errno)) = shared.failure else {
        return Ok(pid);
    };
    rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
    Err(io::Error::new(errno.kind(), format!("{step}: {errno}")))
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Shared`, and is suspended.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    let Err(failure) = execute(shared);
    shared.failure = Some(failure);
    127
}

fn execute(shared: &Shared<'_>) -> Result<Infallible, (&'static str, Errno)> {
    let at = |step| move |errno| (step, errno);
    let launch = shared.launch;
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
        libc::execve(launch.program.as_ptr(), shared.argv.as_ptr(), shared.envp.as_ptr());
    }
    let errno = Errno::from_io_error(&io::Error::last_os_error());
    Err(("executing it", errno.unwrap_or(Errno::NOEXEC)))
}
