//! Starting a program as another user without copying the agent's address space.
//!
//! `std::process::Command` forks when asked to change user, and `posix_spawn` cannot change user.
//! A fork write-protects every page of the agent, and the faults that follow are slow under
//! emulation. So the child here borrows the agent's memory until it executes, as after `vfork`.
//! Until then it may make system calls and nothing else: no allocation, lock or panic.
#![allow(unsafe_code)]

use std::arch::asm;
use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid, WaitOptions};

const STACK_LEN: usize = 64 << 10;
const BORROW_MEMORY: c_int = libc::CLONE_VM | libc::CLONE_VFORK;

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

/// What the parent lends to the child.
struct Shared<'a> {
    launch: &'a Launch<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    failure: Option<(&'static str, Errno)>,
}

/// Starts a process in a session of its own, and returns once it has executed its program.
pub(crate) fn spawn(launch: &Launch<'_>) -> io::Result<Spawned> {
    let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let mut shared =
        Shared { launch, argv: pointers(launch.args), envp: pointers(launch.env), failure: None };
    // `u128` gives the stack its 16-byte alignment.
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_LEN / size_of::<u128>());
    let lent = (&raw mut shared).cast();
    // SAFETY: CLONE_VFORK suspends this thread until the child has executed or exited, so the
    // stack and `shared` outlive its use of them and nothing else touches them meanwhile. The
    // agent handles no asynchronous signal, so no handler can run in the child.
    let (pid, is_in_cgroup) = unsafe {
        match launch.cgroup.map(|cgroup| clone_into(cgroup, &mut stack, lent)) {
            Some(Ok(pid)) => (pid, true),
            // The limit on processes is not to be got around.
            Some(Err(Errno::AGAIN)) => return Err(Errno::AGAIN.into()),
            None | Some(Err(_)) => {
                let top = stack.as_mut_ptr_range().end;
                let pid = libc::clone(child, top.cast(), BORROW_MEMORY | libc::SIGCHLD, lent);
                (Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?, false)
            }
        }
    };
    let Some((step, errno)) = shared.failure else {
        return Ok(Spawned { pid, is_in_cgroup });
    };
    rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
    Err(io::Error::new(errno.kind(), format!("{step}: {errno}")))
}

/// libc's `clone` with `CLONE_INTO_CGROUP`, which only `clone3` takes, and for which libc has no wrapper.
///
/// # Safety
///
/// `shared` points to a `Shared` that nothing else uses until this returns.
unsafe fn clone_into(
    cgroup: BorrowedFd<'_>,
    stack: &mut [MaybeUninit<u128>],
    shared: *mut c_void,
) -> Result<Pid, Errno> {
    let args = libc::clone_args {
        flags: u64::from(BORROW_MEMORY.cast_unsigned()) | libc::CLONE_INTO_CGROUP,
        exit_signal: libc::SIGCHLD.cast_unsigned().into(),
        stack: stack.as_mut_ptr().expose_provenance() as u64,
        stack_size: size_of_val(stack) as u64,
        cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    let result: i64;
    // SAFETY: to the parent this is one system call. The child starts on `stack` with the parent's
    // registers, and never leaves this block.
    unsafe {
        asm!(
            "syscall",
            "test eax, eax",
            "jnz 2f",
            "mov rdi, r8",
            "call rdx",
            "mov edi, eax",
            "mov eax, {exit}",
            "syscall",
            "2:",
            exit = const libc::SYS_exit,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const args,
            in("rsi") size_of_val(&args),
            in("rdx") child as extern "C" fn(*mut c_void) -> c_int,
            in("r8") shared,
            out("rcx") _,
            out("r11") _,
        );
    }
    let result = i32::try_from(result).map_err(|_| Errno::RANGE)?;
    Pid::from_raw(result.max(0)).ok_or_else(|| Errno::from_raw_os_error(-result))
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
