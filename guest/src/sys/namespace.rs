//! New namespaces for the calling thread.
#![allow(unsafe_code)]

use std::io;

use rustix::thread::UnshareFlags;

pub(crate) fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only a table of descriptors that is not shared could make one invalid in another thread.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags.difference(UnshareFlags::FILES)) }?)
}
