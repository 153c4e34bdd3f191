//! From a thread of the node to a VMM's process.
//!
//! `std::process::Command` would `fork` to do this much before `exec`, which copies the node's page
//! tables and then faults on each page that the node writes. Here the child borrows the node's
//! memory while the calling thread waits, so it must not allocate, lock or panic.

#![allow(unsafe_code)]

use std::{
    arch::asm,
    cell::Cell,
    ffi::{CString, OsString},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    ptr,
};

use aenv_network::FORKING;
use rustix::{
    io::Errno,
    process::{Gid, Pid, Resource, Rlimit, Uid, WaitOptions},
    thread::{self, CapabilitySet, CapabilitySets},
};

use super::{Descriptor, Program, cgroup::Entrance};

const STACK_BYTES: usize = 128 << 10;
/// Above every number that a descriptor is to have in the child.
const OUT_OF_THE_WAY: i32 = 16;
// The `libc` crate has these two as 32 bits, in which they do not fit.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A core dump would be a guest's memory, in a place that we do not choose. Firecracker grows its
/// table of descriptors to the limit as it starts, which at the node's takes 8 MiB of the kernel's.
const LIMITS: [(Resource, u64); 2] = [(Resource::Core, 0), (Resource::Nofile, 2048)];

type Failure = (&'static str, Errno);

struct Child<'a> {
    path: CString,
    arguments: Vec<*const libc::c_char>,
    descriptors: Vec<OwnedFd>,
    entrance: &'a Entrance,
    first_uid: Option<u32>,
    filter: libc::sock_fprog,
    failure: Cell<Option<Failure>>,
}

/// Starts `program` in the calling thread's namespaces and directory, without an environment, and in
/// a session of its own.
pub(super) fn spawn(program: Program, entrance: &Entrance, first_uid: Option<u32>) -> io::Result<Pid> {
    let text = |word: OsString| CString::new(word.into_vec());
    let arguments = program.arguments.into_iter().map(text).collect::<Result<Vec<_>, _>>()?;
    let descriptors = program.descriptors.into_iter().map(|descriptor| {
        let open = match descriptor {
            Descriptor::Open(open) => open,
            Descriptor::Lent(name) => File::open(name)?.into(),
        };
        Ok(rustix::io::fcntl_dupfd_cloexec(open, OUT_OF_THE_WAY)?)
    });
    let mut filter = program.filter.assemble();
    let child = Child {
        path: text(program.path.into())?,
        arguments: arguments.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect(),
        descriptors: descriptors.collect::<io::Result<_>>()?,
        entrance,
        first_uid,
        filter: libc::sock_fprog {
            len: filter.len().try_into().map_err(io::Error::other)?,
            filter: filter.as_mut_ptr(),
        },
        failure: Cell::new(None),
    };
    let pid = {
        let _forking = FORKING.read();
        child.start()?
    };
    let Some((step, errno)) = child.failure.get() else { return Ok(pid) };
    rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(pid), WaitOptions::empty()))?;
    Err(io::Error::new(errno.kind(), format!("cannot {step}: {errno}")))
}

/// A VMM's user and group, which no other process has.
pub(super) fn user_of(pid: Pid, first_uid: u32) -> u32 {
    first_uid.wrapping_add(pid.as_raw_pid().cast_unsigned())
}

impl Child<'_> {
    /// Returns when the child has called `exec`, or has exited.
    fn start(&self) -> io::Result<Pid> {
        let mut stack = Vec::<u128>::with_capacity(STACK_BYTES / size_of::<u128>());
        let (into, cgroup) = match self.entrance {
            Entrance::Unified(directory) => (CLONE_INTO_CGROUP, directory.as_raw_fd()),
            Entrance::Tasks(_) => (0, 0),
        };
        let request = libc::clone_args {
            flags: u64::from((libc::CLONE_VM | libc::CLONE_VFORK).cast_unsigned())
                | CLONE_CLEAR_SIGHAND
                | into,
            exit_signal: libc::SIGCHLD.cast_unsigned().into(),
            stack: stack.as_mut_ptr().expose_provenance() as u64,
            stack_size: STACK_BYTES as u64,
            cgroup: cgroup.cast_unsigned().into(),
            pidfd: 0,
            child_tid: 0,
            parent_tid: 0,
            tls: 0,
            set_tid: 0,
            set_tid_size: 0,
        };
        let result: i64;
        // SAFETY: the child runs on `stack`, with no signal handlers, and never returns from `run`.
        // This thread sleeps until the child has let go of the memory, so `self` is the child's alone.
        unsafe {
            asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, r12",
                "call {run}",
                "2:",
                run = sym run,
                inlateout("rax") libc::SYS_clone3 => result,
                in("rdi") &raw const request,
                in("rsi") size_of_val(&request),
                in("r12") ptr::from_ref(self),
                lateout("rcx") _,
                lateout("r11") _,
            );
        }
        match i32::try_from(result).map_err(io::Error::other)? {
            errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
            pid => Ok(Pid::from_raw(pid).expect("only the child is given 0")),
        }
    }

    fn exec(&self) -> Result<(), Failure> {
        let at = |step| move |errno| (step, errno);
        rustix::process::setsid().map_err(at("start a session"))?;
        if let Entrance::Tasks(files) = self.entrance {
            for tasks in files {
                rustix::io::write(tasks, b"0").map_err(at("join a cgroup"))?;
            }
        }
        let mut next = 0;
        for descriptor in &self.descriptors {
            // SAFETY: the child has a table of its own, and uses none of the descriptors replaced.
            checked(unsafe { libc::syscall(libc::SYS_dup2, descriptor.as_raw_fd(), next) })
                .map_err(at("pass a descriptor"))?;
            next += 1;
        }
        // SAFETY: no descriptor is used, or closed again, from here on.
        checked(unsafe { libc::syscall(libc::SYS_close_range, next, u32::MAX, 0) })
            .map_err(at("close the node's descriptors"))?;
        for (resource, most) in LIMITS {
            let most = Some(rustix::process::getrlimit(resource).maximum.unwrap_or(most).min(most));
            rustix::process::setrlimit(resource, Rlimit { current: most, maximum: most })
                .map_err(at("lower a limit"))?;
        }
        self.first_uid.map_or(Ok(()), drop_privileges).map_err(at("become a user of its own"))?;
        thread::set_no_new_privs(true).map_err(at("give up new privileges"))?;
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
        // SAFETY: the kernel reads the program, which outlives the call.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const self.filter) })
            .map_err(at("install the seccomp filter"))?;
        // The node's environment holds the API key.
        let environment = [ptr::null::<libc::c_char>()];
        // SAFETY: both arrays end in a null pointer, and all else in them is a C string that is alive.
        let result = unsafe {
            libc::syscall(libc::SYS_execve, self.path.as_ptr(), self.arguments.as_ptr(), environment.as_ptr())
        };
        checked(result).map_err(at("run the VMM"))
    }
}

extern "C" fn run(child: &Child) -> ! {
    child.failure.set(child.exec().err());
    // SAFETY: it ends the child alone, and runs nothing of the node's on the way.
    unsafe { libc::_exit(127) }
}

/// The kernel then takes the memory that the child has borrowed for secret, so the node dumps no core.
fn drop_privileges(first_uid: u32) -> Result<(), Errno> {
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel has no more.
            Err(Errno::INVAL) => break,
            removed => removed?,
        }
    }
    let id = user_of(rustix::process::getpid(), first_uid);
    let (user, group, none) = (Uid::from_raw(id), Gid::from_raw(id), CapabilitySet::empty());
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}

fn checked(result: libc::c_long) -> Result<(), Errno> {
    if result < 0 {
        Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    } else {
        Ok(())
    }
}
