//! Waiting on a descriptor through the runtime.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;

pub(crate) fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped, and the agent never
    // replaces one through `get_mut`.
    Ok(unsafe { AsyncFd::register(fd) }?)
}
