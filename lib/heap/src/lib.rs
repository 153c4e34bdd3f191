//! Gives a long-lived process's freed memory back to the host.
//!
//! glibc has up to eight arenas for each core, and left alone each keeps the most that it ever held.
//! Large buffers pass through all of them in time, so a process that leaks nothing still grows for hours.
//! With another C library, these calls do nothing.
#![allow(unsafe_code)]

/// Limits the arenas, and what is kept at the end of each, which [`trim`] does not reach.
/// Call it before starting threads.
pub fn limit_spare() {
    #[cfg(target_env = "gnu")]
    for (parameter, value) in [
        (libc::M_ARENA_MAX, arenas()),
        // glibc would raise this as far as 64 MiB.
        (libc::M_TRIM_THRESHOLD, 128 << 10),
        // Setting that fixes this too. It is above a proxied connection's buffers, which come and go with every read.
        (libc::M_MMAP_THRESHOLD, 1 << 20),
    ] {
        // SAFETY: it takes no pointer, and locks what it changes.
        let _ = unsafe { libc::mallopt(parameter, value) };
    }
}

/// Enough that running threads seldom share one.
#[cfg(target_env = "gnu")]
fn arenas() -> i32 {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    i32::try_from(2 * cores).unwrap_or(i32::MAX)
}

/// Frees the whole pages between allocations. It holds up other threads' allocations meanwhile.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks what it changes.
    let _ = unsafe { libc::malloc_trim(0) };
}

#[cfg(test)]
mod tests {
    use std::{fs, hint::black_box, sync::Barrier, thread};

    const THREADS: usize = 4;

    fn private_kib() -> usize {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1).unwrap().parse().unwrap()
    }

    #[test]
    fn freed_buffers_go_back_from_the_ends_of_arenas_and_from_between_what_stays() {
        super::limit_spare();
        let (before, together) = (private_kib(), Barrier::new(THREADS));
        let buffer = |kib: usize| black_box(vec![1_u8; kib << 10]);
        let work = || {
            let freed: Vec<_> = (0..8).map(|_| buffer(512)).collect();
            let kept = buffer(4);
            // The first raises glibc's own thresholds, and the second then stays in the arena.
            (0..2).for_each(|_| drop(buffer(8 << 10)));
            drop(freed);
            together.wait();
            kept
        };
        let kept =
            thread::scope(|scope| [(); THREADS].map(|()| scope.spawn(work)).map(|it| it.join().unwrap()));
        super::trim();
        let grown = private_kib().saturating_sub(before);
        assert!(grown < 2 << 10, "{grown} KiB stay, for {} small buffers", kept.len());
    }
}
