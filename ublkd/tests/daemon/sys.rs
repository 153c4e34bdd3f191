//! The two unsafe things that the tests do.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::{ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Moves this thread, and what it starts, into a mount namespace that ends with them.
pub(crate) fn isolate_mounts() {
    // SAFETY: only unsharing the descriptor table is unsound, and that stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("these tests need root");
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
}

/// A private, writable mapping, as a VMM makes of its memory file.
pub(crate) struct Mapping(*mut c_void, usize);

impl Mapping {
    pub(crate) fn new(file: &File, len: usize) -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::PRIVATE, file, 0) };
        Self(start.unwrap(), len)
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped until `self` drops, and a memory file never changes.
        unsafe { slice::from_raw_parts_mut(self.0.cast(), self.1) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no slice of the mapping outlives `self`.
        unsafe { munmap(self.0, self.1) }.unwrap();
    }
}
