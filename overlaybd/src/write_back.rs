//! `sync_file_range`, which rustix does not wrap.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Starts writing the file's dirty pages to the disk. It does not wait for them, so it does not
/// consume a write-back error either: the next fsync still reports that.
pub(crate) fn start(file: &File) {
    // SAFETY: the call takes no pointers, and the descriptor is open while `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Waits for the pages that are being written, among the first `len` bytes or with 0 in all. An error is a failed
/// write-back anywhere in the file, of which an fsync may now never hear.
pub(crate) fn wait(file: &File, len: i64) -> io::Result<()> {
    // SAFETY: as above.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), 0, len, libc::SYNC_FILE_RANGE_WAIT_BEFORE) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    // Some sandboxes lack the call.
    if error.kind() == io::ErrorKind::Unsupported { Ok(()) } else { Err(error) }
}
