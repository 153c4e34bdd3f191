//! Gives freed memory back to the host. glibc would keep what a burst of requests once needed.
#![allow(unsafe_code)]

use std::thread;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(2);

pub(crate) fn keep_trimmed() {
    loop {
        thread::sleep(INTERVAL);
        #[cfg(target_env = "gnu")]
        // SAFETY: it takes no pointer, and locks what it changes.
        let _ = unsafe { libc::malloc_trim(0) };
    }
}
