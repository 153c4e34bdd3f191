//! The part of the kernel's FUSE protocol (`linux/fuse.h`) that a flat directory of files needs.

use rustix::io::Errno;

pub(super) const ROOT_INODE: u64 = 1;
pub(super) const REPLY_HEADER_LEN: usize = 16;
pub(super) const NOTIFY_RESEND: i32 = 7;
const REQUEST_HEADER_LEN: usize = 40;

pub(super) mod opcode {
    pub(crate) const LOOKUP: u32 = 1;
    pub(crate) const FORGET: u32 = 2;
    pub(crate) const GETATTR: u32 = 3;
    pub(crate) const SETATTR: u32 = 4;
    pub(crate) const OPEN: u32 = 14;
    pub(crate) const READ: u32 = 15;
    pub(crate) const WRITE: u32 = 16;
    pub(crate) const STATFS: u32 = 17;
    pub(crate) const RELEASE: u32 = 18;
    pub(crate) const FSYNC: u32 = 20;
    pub(crate) const INIT: u32 = 26;
    pub(crate) const OPENDIR: u32 = 27;
    pub(crate) const READDIR: u32 = 28;
    pub(crate) const RELEASEDIR: u32 = 29;
    pub(crate) const CREATE: u32 = 35;
    pub(crate) const BATCH_FORGET: u32 = 42;
    pub(crate) const FALLOCATE: u32 = 43;
    pub(crate) const LSEEK: u32 = 46;
}

pub(super) mod init {
    pub(crate) const ASYNC_READ: u32 = 1 << 0;
    pub(crate) const BIG_WRITES: u32 = 1 << 5;
    pub(crate) const ASYNC_DIO: u32 = 1 << 15;
    pub(crate) const PARALLEL_DIROPS: u32 = 1 << 18;
    pub(crate) const MAX_PAGES: u32 = 1 << 22;
    /// In the second word of flags.
    pub(crate) const HAS_RESEND: u32 = 1 << (39 - 32);
}

pub(super) mod open {
    pub(crate) const DIRECT_IO: u32 = 1 << 0;
    pub(crate) const KEEP_CACHE: u32 = 1 << 1;
    pub(crate) const NO_FLUSH: u32 = 1 << 5;
    pub(crate) const PARALLEL_DIRECT_WRITES: u32 = 1 << 6;
}

pub(super) mod setattr {
    pub(crate) const MODE_OR_OWNER: u32 = 0b111;
    pub(crate) const SIZE: u32 = 1 << 3;
}

pub(super) struct Request<'a> {
    pub(super) opcode: u32,
    pub(super) unique: u64,
    pub(super) inode: u64,
    pub(super) body: Fields<'a>,
}

impl<'a> Request<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Errno> {
        let header = Fields(bytes);
        Ok(Self {
            opcode: header.u32(4)?,
            unique: header.u64(8)?,
            inode: header.u64(16)?,
            body: Fields(header.rest(REQUEST_HEADER_LEN)?),
        })
    }
}

/// Reads a kernel structure's fields by their offsets.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub(super) fn rest(self, at: usize) -> Result<&'a [u8], Errno> {
        self.0.get(at..).ok_or(Errno::INVAL)
    }

    pub(super) fn u32(self, at: usize) -> Result<u32, Errno> {
        Ok(u32::from_ne_bytes(*self.rest(at)?.first_chunk().ok_or(Errno::INVAL)?))
    }

    pub(super) fn u64(self, at: usize) -> Result<u64, Errno> {
        Ok(u64::from_ne_bytes(*self.rest(at)?.first_chunk().ok_or(Errno::INVAL)?))
    }
}

/// Builds a kernel structure field by field.
#[derive(Default)]
pub(super) struct Encoder(pub(super) Vec<u8>);

impl Encoder {
    pub(super) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub(super) fn zeros(mut self, len: usize) -> Self {
        self.0.resize(self.0.len() + len, 0);
        self
    }

    pub(super) fn u16(self, value: u16) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub(super) fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub(super) fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_ne_bytes())
    }
}

/// `fuse_out_header`. With `unique` 0 the message is a notification, and `status` its code.
pub(super) fn reply_header(unique: u64, status: i32, body_len: usize) -> [u8; REPLY_HEADER_LEN] {
    let len = u32::try_from(REPLY_HEADER_LEN + body_len).expect("a reply fits its buffer");
    let mut header = [0; REPLY_HEADER_LEN];
    header[..4].copy_from_slice(&len.to_ne_bytes());
    header[4..8].copy_from_slice(&status.to_ne_bytes());
    header[8..].copy_from_slice(&unique.to_ne_bytes());
    header
}

/// A file's attributes, which never change.
pub(super) struct Attributes {
    pub(super) inode: u64,
    pub(super) size: u64,
    pub(super) mode: u32,
}

impl Attributes {
    const VALID_SECONDS: u64 = 365 * 86400;

    /// `fuse_entry_out`. The name is not cached, since a later device may take it.
    pub(super) fn entry(&self) -> Encoder {
        let (generation, name_valid) = (0, 0);
        let head = Encoder::default().u64(self.inode).u64(generation).u64(name_valid);
        self.append(head.u64(Self::VALID_SECONDS).zeros(8))
    }

    /// `fuse_attr_out`.
    pub(super) fn reply(&self) -> Encoder {
        self.append(Encoder::default().u64(Self::VALID_SECONDS).zeros(8))
    }

    /// `fuse_attr`, with all times at the epoch and root as the owner.
    fn append(&self, to: Encoder) -> Encoder {
        let (links, block_size) = (1, 4096);
        let sizes = to.u64(self.inode).u64(self.size).u64(self.size / 512);
        sizes.zeros(36).u32(self.mode).u32(links).zeros(12).u32(block_size).zeros(4)
    }
}

/// `fuse_dirent` for a regular file. `next` is the offset at which a listing goes on after it.
pub(super) fn directory_entry(inode: u64, next: u64, name: &str) -> Vec<u8> {
    let len = u32::try_from(name.len()).expect("names are short");
    let head = Encoder::default().u64(inode).u64(next).u32(len).u32(libc::DT_REG.into());
    head.bytes(name.as_bytes()).zeros(name.len().next_multiple_of(8) - name.len()).0
}
