//! The system calls that no VMM may make, whatever its own filter allows, and before it has one.
//!
//! It is a list of refusals, as VMMs and their libraries differ from host to host. It is assembled
//! here because the crates for this give one answer a filter, and let x32's numbers through.

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const X86_64: u32 = 0xc000_003e;
const X32: u32 = 1 << 30;
const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const REFUSE: u32 = answer(libc::EPERM);

const REFUSED: [c_long; 27] = [
    libc::SYS_fork,
    libc::SYS_vfork,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_io_uring_setup,
    libc::SYS_syslog,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    // These are shared by the whole host, and outlive their maker.
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_semget,
    libc::SYS_semctl,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Filter {
    #[default]
    Plain,
    /// Opening a file with `O_RDWR` alone gives standard input, and `fallocate` on that does nothing.
    ///
    /// QEMU opens its memory file so, although it maps it privately, and punches holes in it. With a
    /// descriptor that writes, it could change the pages that its guest's siblings share.
    MemoryOnStdin,
}

impl Filter {
    pub(super) fn assemble(self) -> Vec<sock_filter> {
        let mut code = vec![load(ARCHITECTURE), jump(BPF_JEQ, X86_64, 1, 0), give(REFUSE)];
        code.extend([load(NUMBER), jump(BPF_JGE, X32, 0, 1), give(REFUSE)]);
        let mut on = |call: c_long, steps: &[sock_filter]| {
            let skip = steps.len().try_into().expect("rules are short");
            code.push(jump(BPF_JEQ, call.try_into().expect("calls' numbers are small"), 0, skip));
            code.extend(steps);
        };
        // The lower half of an argument, a test of it, and the answers if it holds and if not.
        let either = |argument: u32, test, value: i32, yes, no| {
            [load(16 + 8 * argument), jump(test, value.cast_unsigned(), 0, 1), give(yes), give(no)]
        };
        REFUSED.into_iter().for_each(|call| on(call, &[give(REFUSE)]));
        // A filter cannot read this one's flags. The C library falls back on `clone`.
        on(libc::SYS_clone3, &[give(answer(libc::ENOSYS))]);
        on(libc::SYS_clone, &either(0, BPF_JSET, libc::CLONE_THREAD, ALLOW, REFUSE));
        for call in [libc::SYS_socket, libc::SYS_socketpair] {
            on(call, &either(0, BPF_JEQ, libc::AF_UNIX, ALLOW, REFUSE));
        }
        if self == Self::MemoryOnStdin {
            on(libc::SYS_openat, &either(2, BPF_JEQ, libc::O_RDWR, answer(0), ALLOW));
            on(libc::SYS_fallocate, &either(0, BPF_JEQ, libc::STDIN_FILENO, answer(0), ALLOW));
        }
        code.push(give(ALLOW));
        code
    }
}

/// Has a call fail with `errno` without being made, or with 0, return that.
const fn answer(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code.try_into().expect("operations have 8 bits"), jt, jf, k }
}

fn load(offset: u32) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0)
}

fn jump(test: u32, value: u32, skip_if_so: u8, skip_if_not: u8) -> sock_filter {
    step(BPF_JMP | test, value, skip_if_so, skip_if_not)
}

fn give(answer: u32) -> sock_filter {
    step(BPF_RET, answer, 0, 0)
}
