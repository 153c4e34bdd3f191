//! Making system calls inside another process, with `ptrace`.
//!
//! The process's next call is replaced by ours, and is then made again. If the node dies in between,
//! the process goes on with the wrong registers. So this is only for a VMM whose launch has not been
//! journalled, which the next node removes anyway.

#![allow(unsafe_code)]

use std::{io, mem, ptr};

/// With `PTRACE_O_TRACESYSGOOD`, the status of a stop on the way into or out of a system call.
const AT_CALL: i32 = libc::SIGTRAP | 0x80;
const SYSCALL_INSTRUCTION_LEN: u64 = 2;

/// A thread that is held at the entry of a system call, unless it is dying.
pub(crate) struct Tracee(i32);

impl Tracee {
    /// Takes the main thread of `pid`.
    pub(crate) fn stop(pid: i32) -> io::Result<Self> {
        request(pid, libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD)?;
        let tracee = Self(pid);
        request(pid, libc::PTRACE_INTERRUPT, 0)?;
        // Only after a stop outside a call is the next one known to be an entry.
        while let Some(signal) = signal_of(tracee.wait()?) {
            request(pid, libc::PTRACE_INTERRUPT, 0)?;
            request(pid, libc::PTRACE_CONT, signal)?;
        }
        tracee.run_to_call().map(|()| tracee)
    }

    /// Has it make a call. Returns the result.
    pub(crate) fn call<const N: usize>(&self, number: libc::c_long, arguments: [u64; N]) -> io::Result<u64> {
        let (own, orig_rax) = (self.registers()?, number.cast_unsigned());
        let [rdi, rsi, rdx, r10, r8, r9] = std::array::from_fn(|it| arguments.get(it).copied().unwrap_or(0));
        self.set_registers(libc::user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, ..own })?;
        self.run_to_call()?;
        let result = self.registers()?.rax;
        let rip = own.rip - SYSCALL_INSTRUCTION_LEN;
        self.set_registers(libc::user_regs_struct { rip, rax: own.orig_rax, ..own })?;
        self.run_to_call()?;
        match i32::try_from(result.cast_signed()) {
            Ok(errno @ -4095..0) => Err(io::Error::from_raw_os_error(-errno)),
            _ => Ok(result),
        }
    }

    fn run_to_call(&self) -> io::Result<()> {
        let mut signal = 0;
        loop {
            request(self.0, libc::PTRACE_SYSCALL, signal)?;
            match self.wait()? {
                AT_CALL => return Ok(()),
                status => signal = signal_of(status).unwrap_or(0),
            }
        }
    }

    /// The status of its next stop. An exit is left for the process's owner to collect.
    fn wait(&self) -> io::Result<i32> {
        let options = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
        // SAFETY: zeros are a valid `siginfo_t`.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        // SAFETY: the kernel writes one `siginfo_t`.
        while unsafe { libc::waitid(libc::P_PID, self.0.cast_unsigned(), &raw mut info, options) } != 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        if info.si_code != libc::CLD_TRAPPED {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        // SAFETY: `waitid` has filled in the fields of a child's change of state.
        Ok(unsafe { info.si_status() })
    }

    fn registers(&self) -> io::Result<libc::user_regs_struct> {
        // SAFETY: the structure is all integers.
        let mut registers: libc::user_regs_struct = unsafe { mem::zeroed() };
        // SAFETY: the kernel writes one such structure.
        checked(unsafe { libc::ptrace(libc::PTRACE_GETREGS, self.0, UNUSED, &raw mut registers) })?;
        Ok(registers)
    }

    fn set_registers(&self, registers: libc::user_regs_struct) -> io::Result<()> {
        // SAFETY: the kernel reads one such structure.
        checked(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.0, UNUSED, &raw const registers) })
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // This fails only for a thread that is dying.
        let _ = request(self.0, libc::PTRACE_DETACH, 0);
    }
}

const UNUSED: *mut libc::c_void = ptr::null_mut();

/// The signal that a stop holds back, unless `ptrace` itself caused the stop.
fn signal_of(status: i32) -> Option<i32> {
    (status >> 8 == 0).then_some(status)
}

/// For the requests whose data is a number.
fn request(pid: i32, request: libc::c_uint, data: i32) -> io::Result<()> {
    // SAFETY: no pointer is passed, and this process's memory is not touched.
    checked(unsafe { libc::ptrace(request, pid, UNUSED, libc::c_long::from(data)) })
}

/// For a call of libc. It does not allocate.
pub(crate) fn checked(result: libc::c_long) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        process::{Command, Stdio},
    };

    use super::*;

    fn system_call(pid: i32, number: libc::c_long, argument: u64) -> io::Result<u64> {
        let tracee = Tracee::stop(pid)?;
        tracee.call(number, [argument]).and_then(|_| tracee.call(number, [argument]))
    }

    #[test]
    fn call_is_made_by_the_other_process_which_then_goes_on_unharmed() {
        let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pid = cat.id().cast_signed();
        // The first calls find it starting, and later ones waiting for input.
        for _ in 0..200 {
            assert_eq!(system_call(pid, libc::SYS_getpid, 0).unwrap(), u64::from(cat.id()));
        }
        let refused = system_call(pid, libc::SYS_close, 999).unwrap_err();
        assert_eq!(refused.raw_os_error(), Some(libc::EBADF));
        cat.stdin.take().unwrap().write_all(b"whole").unwrap();
        let output = cat.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"whole"[..]));
    }

    #[test]
    fn exit_status_is_left_for_the_owner() {
        let mut child = Command::new("false").spawn().unwrap();
        while system_call(child.id().cast_signed(), libc::SYS_getpid, 0).is_ok() {}
        assert_eq!(child.wait().unwrap().code(), Some(1));
    }
}
