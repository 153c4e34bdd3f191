//! Growing a mounted ext4 filesystem, for which an image need not have `resize2fs`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

const EXT4_IOC_RESIZE_FS: Opcode = opcode::write::<u64>(b'f', 16);

/// Grows the filesystem that `file` is on to this many blocks.
pub(crate) fn resize(file: &File, blocks: u64) -> io::Result<()> {
    // SAFETY: this request reads one `u64`.
    Ok(unsafe { ioctl(file, Setter::<EXT4_IOC_RESIZE_FS, u64>::new(blocks)) }?)
}
