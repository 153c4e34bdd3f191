//! From a thread of the node to a VMM's process.
//!
//! The child borrows the node's memory while the calling thread waits, so it must not allocate, lock or panic.

#![allow(unsafe_code)]

use std::{
    ffi::{CString, OsString},
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    ptr,
};

use rustix::{
    io::Errno,
    process::{Gid, Pid, Resource, Rlimit, Uid, WaitOptions},
    thread::{self, CapabilitySet, CapabilitySets},
};

use super::{Descriptor, Program, cgroup::Entrance};

const STACK_BYTES: usize = 128 << 10;
/// Above every number that a descriptor is to have in the child.
const OUT_OF_THE_WAY: i32 = 16;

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
    };
    let cgroup = match entrance {
        Entrance::Unified(directory) => Some(directory.as_fd()),
        Entrance::Tasks(_) => None,
    };
    let mut failure = None;
    // SAFETY: `exec` makes system calls and nothing else.
    let pid = unsafe { aenv_vfork::vfork(STACK_BYTES, cgroup, &mut || failure = child.exec().err()) }?;
    let Some((step, errno)) = failure else { return Ok(pid) };
    rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(pid), WaitOptions::empty()))?;
    Err(io::Error::new(errno.kind(), format!("cannot {step}: {errno}")))
}

/// A VMM's user and group, which no other process has.
pub(super) fn user_of(pid: Pid, first_uid: u32) -> u32 {
    first_uid.wrapping_add(pid.as_raw_pid().cast_unsigned())
}

impl Child<'_> {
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
    crate::inject::checked(result).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}
