//! Requests to a mounted ext4 filesystem, for which an image need not have e2fsprogs.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

const EXT4_IOC_RESIZE_FS: Opcode = opcode::write::<u64>(b'f', 16);
const EXT4_IOC_CHECKPOINT: Opcode = opcode::write::<u32>(b'f', 43);
const CHECKPOINT_DISCARD: u32 = 1;

/// Grows the filesystem that `file` is on to this many blocks.
pub(crate) fn resize(file: &File, blocks: u64) -> io::Result<()> {
    // SAFETY: this request reads one `u64`.
    Ok(unsafe { ioctl(file, Setter::<EXT4_IOC_RESIZE_FS, u64>::new(blocks)) }?)
}

/// Writes what the journal holds to its place, and discards the journal's blocks.
pub(crate) fn empty_journal(file: &File) -> io::Result<()> {
    // SAFETY: this request reads one `u32`.
    Ok(unsafe { ioctl(file, Setter::<EXT4_IOC_CHECKPOINT, u32>::new(CHECKPOINT_DISCARD)) }?)
}
