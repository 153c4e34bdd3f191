//! Gives a long-lived process's freed memory back to the host.
//!
//! glibc has up to eight arenas for each core, and left alone each keeps the most that it ever held.
//! Large buffers pass through all of them in time, so a process that leaks nothing still grows for hours.
//! With another C library, these calls do nothing.
#![allow(unsafe_code)]

/// Limits what is kept at each arena's end, which [`trim`] does not reach. Call it once, early.
pub fn limit_spare() {
    // glibc would raise the first as far as 64 MiB. Setting it fixes the second too, so that is
    // put above the buffers of a proxied connection, which come and go with every read.
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_TRIM_THRESHOLD, 128 << 10), (libc::M_MMAP_THRESHOLD, 1 << 20)] {
        // SAFETY: it takes no pointer, and locks what it changes.
        let _ = unsafe { libc::mallopt(parameter, bytes) };
    }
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
