//! Cuts a child process loose from its parent, between fork and exec.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Gives the child a session of its own, and none of the descriptors that the caller inherited:
/// one of those may be a pipe or a lock that someone is waiting on.
pub fn detach(command: &mut Command) {
    let in_child = || {
        rustix::process::setsid()?;
        // SAFETY: the call takes no pointers, and only marks descriptors to be closed at exec.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(in_child) };
}
