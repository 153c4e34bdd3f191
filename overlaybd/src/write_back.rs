//! `sync_file_range`, which rustix does not wrap.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

/// Starts writing the file's dirty pages to the disk. It does not wait for them, so it does not
/// consume a write-back error either: the next fsync still reports that.
pub(crate) fn start(file: &File) {
    // SAFETY: the call takes no pointers, and the descriptor is open while `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
