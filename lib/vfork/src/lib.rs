//! Starting a process without copying the caller's address space, straight into a cgroup.
//!
//! `std::process::Command` forks to do much before `exec`, which copies the page tables and then faults
//! on each page that the parent writes. Only `clone3` takes a cgroup, and libc has no wrapper for it.

#![allow(unsafe_code)]

use std::{
    arch::asm,
    os::fd::{AsRawFd, BorrowedFd},
};

use rustix::{io::Errno, process::Pid};

// The `libc` crate has these two as 32 bits, in which they do not fit.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Runs `child` in a new process, and returns once that has called `exec`, or has exited. If `child`
/// returns, the process exits with status 127. `cgroup` is a directory of cgroups version 2.
///
/// # Safety
///
/// The child borrows this process's memory, so it must not allocate, lock, panic or outgrow its stack.
pub unsafe fn vfork(
    stack_bytes: usize,
    cgroup: Option<BorrowedFd<'_>>,
    mut child: &mut dyn FnMut(),
) -> Result<Pid, Errno> {
    // `u128` gives the stack its 16-byte alignment.
    let mut stack = Box::<[u128]>::new_uninit_slice(stack_bytes / size_of::<u128>());
    let borrow_memory = u64::from((libc::CLONE_VM | libc::CLONE_VFORK).cast_unsigned());
    let request = libc::clone_args {
        flags: borrow_memory | CLONE_CLEAR_SIGHAND | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        exit_signal: libc::SIGCHLD.cast_unsigned().into(),
        stack: stack.as_mut_ptr().expose_provenance() as u64,
        stack_size: size_of_val(&*stack) as u64,
        cgroup: cgroup.map_or(0, |directory| directory.as_raw_fd().cast_unsigned().into()),
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    let result: i64;
    // SAFETY: the child runs on `stack`, with no signal handlers, and never returns from `run`.
    // This thread sleeps until the child has let go of the memory, so `child` is the child's alone.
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
            in("r12") &raw mut child,
            lateout("rcx") _,
            lateout("r11") _,
        );
    }
    let result = i32::try_from(result).map_err(|_| Errno::RANGE)?;
    Pid::from_raw(result.max(0)).ok_or_else(|| Errno::from_raw_os_error(-result))
}

extern "C" fn run(child: &mut &mut dyn FnMut()) -> ! {
    child();
    // SAFETY: it ends the child alone, and runs nothing of the parent's on the way.
    unsafe { libc::_exit(127) }
}
