//! The 256 bytes of an inode.

use std::collections::BTreeMap;
use std::ops::Range;

use super::field::Field;
use super::{BLOCK, Filesystem, Ino, xattr};
use crate::convert::error::{Result, damaged, refused};

pub(super) const LEN: usize = 256;
/// How much of the second half holds fields. Extended attributes have the rest.
pub(super) const EXTRA_LEN: u64 = 32;
pub(super) const MAP_LEN: usize = 60;
/// The root of the extent tree, a short link's target, or a device's numbers.
pub(super) const MAP: Range<usize> = 0x28..0x28 + MAP_LEN;
pub(super) const XATTRS: Range<usize> = 0xa0..LEN;

pub(super) const MODE: Field = Field(0x00, 2);
pub(super) const LINKS: Field = Field(0x1a, 2);
pub(super) const FLAGS: Field = Field(0x20, 4);
pub(super) const XATTR_BLOCK: Field = Field(0x68, 4);
const SECTORS: Field = Field(0x1c, 4);
const EXTRA_SIZE: Field = Field(0x80, 2);
// These are split into a low and a high part.
const SIZE: [Field; 2] = [Field(0x04, 4), Field(0x6c, 4)];
const OWNER: [Field; 2] = [Field(0x02, 2), Field(0x78, 2)];
const GROUP: [Field; 2] = [Field(0x18, 2), Field(0x7a, 2)];
const ACCESSED: [Field; 2] = [Field(0x08, 4), Field(0x8c, 4)];
const CHANGED: [Field; 2] = [Field(0x0c, 4), Field(0x84, 4)];
const MODIFIED: [Field; 2] = [Field(0x10, 4), Field(0x88, 4)];
const CREATED: [Field; 2] = [Field(0x90, 4), Field(0x94, 4)];

pub(super) const INDEXED: u64 = 0x1000;
pub(super) const HAS_EXTENTS: u64 = 0x8_0000;
const TYPE_MASK: u64 = 0o170_000;

/// A file's type, numbered as in a directory entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::convert) enum Kind {
    File = 1,
    Directory = 2,
    Char = 3,
    Block = 4,
    Fifo = 5,
    Symlink = 7,
}

impl Kind {
    pub(super) fn from_code(code: u64) -> Option<Self> {
        let all = [Self::File, Self::Directory, Self::Char, Self::Block, Self::Fifo, Self::Symlink];
        all.into_iter().find(|&kind| kind as u64 == code)
    }

    fn mode(self) -> u64 {
        match self {
            Self::Fifo => 0o010_000,
            Self::Char => 0o020_000,
            Self::Directory => 0o040_000,
            Self::Block => 0o060_000,
            Self::File => 0o100_000,
            Self::Symlink => 0o120_000,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(in crate::convert) struct Time {
    pub(in crate::convert) seconds: i64,
    pub(in crate::convert) nanoseconds: u32,
}

impl Time {
    /// 32 signed bits of seconds, 2 that count wraps, and nanoseconds. Clamped as Linux does.
    fn encode(self) -> u64 {
        let earliest = i64::from(i32::MIN);
        let latest = earliest + (1 << 34) - 1;
        let seconds = self.seconds.clamp(earliest, latest);
        let nanoseconds = if seconds == earliest || seconds == latest { 0 } else { self.nanoseconds };
        let wraps = (seconds - earliest).cast_unsigned() >> 32;
        (seconds.cast_unsigned() & 0xffff_ffff) | (wraps << 32) | (u64::from(nanoseconds) << 34)
    }
}

/// What an archive says about a file besides its content.
#[derive(Default)]
pub(in crate::convert) struct Attributes {
    pub(in crate::convert) permissions: u64,
    pub(in crate::convert) owner: u64,
    pub(in crate::convert) group: u64,
    pub(in crate::convert) modified: Time,
    pub(in crate::convert) accessed: Time,
    /// Names and values as `setxattr` takes them.
    pub(in crate::convert) extended: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub(super) struct Inode {
    pub(super) kind: Kind,
    pub(super) bytes: [u8; LEN],
}

impl Inode {
    pub(super) fn new(kind: Kind) -> Self {
        let mut inode = Self { kind, bytes: [0; LEN] };
        inode.set(EXTRA_SIZE, EXTRA_LEN);
        inode.set(LINKS, 1);
        inode
    }

    /// Reads an inode that a directory says is of type `kind`.
    pub(super) fn read(fs: &mut Filesystem, ino: Ino, kind: Kind) -> Result<Self> {
        let (block, place) = fs.groups.inode_place(ino)?;
        let mut inode = Self { kind, bytes: [0; LEN] };
        inode.bytes.copy_from_slice(&fs.blocks.read(block)?[place]);
        if inode.get(MODE) & TYPE_MASK != kind.mode() || inode.get(LINKS) == 0 {
            return Err(damaged(format!("inode {ino} is not what its directory says")));
        }
        Ok(inode)
    }

    pub(super) fn store(&self, fs: &mut Filesystem, ino: Ino) -> Result<()> {
        let (block, place) = fs.groups.inode_place(ino)?;
        fs.blocks.edit(block)?[place].copy_from_slice(&self.bytes);
        Ok(())
    }

    pub(super) fn get(&self, field: Field) -> u64 {
        field.get(&self.bytes)
    }

    pub(super) fn set(&mut self, field: Field, value: u64) {
        field.set(&mut self.bytes, value);
    }

    pub(super) fn set_flag(&mut self, flag: u64, on: bool) {
        self.set(FLAGS, self.get(FLAGS) & !flag | if on { flag } else { 0 });
    }

    pub(super) fn size(&self) -> u64 {
        self.get_split(SIZE)
    }

    pub(super) fn set_size(&mut self, size: u64) {
        self.set_split(SIZE, size);
    }

    pub(super) fn group(&self) -> u64 {
        self.get_split(GROUP)
    }

    /// Records that the inode has gained and lost so many blocks.
    pub(super) fn count_blocks(&mut self, gained: u64, lost: u64) {
        let sectors = |blocks| blocks * (BLOCK / 512);
        self.set(SECTORS, (self.get(SECTORS) + sectors(gained)).saturating_sub(sectors(lost)));
    }

    /// Replaces all attributes, extended ones included.
    pub(super) fn set_attributes(&mut self, fs: &mut Filesystem, attributes: &Attributes) -> Result<()> {
        for (field, id) in [(OWNER, attributes.owner), (GROUP, attributes.group)] {
            if id >= u32::MAX.into() {
                return Err(refused(format!("its owner or group {id} is out of Linux's range")));
            }
            self.set_split(field, id);
        }
        self.set_split(ACCESSED, attributes.accessed.encode());
        for field in [MODIFIED, CHANGED, CREATED] {
            self.set_split(field, attributes.modified.encode());
        }
        let mut permissions = if self.kind == Kind::Symlink { 0o777 } else { attributes.permissions };
        let extended = xattr::translate(&attributes.extended, self.kind, &mut permissions)?;
        self.set(MODE, self.kind.mode() | permissions);
        xattr::store(fs, self, extended)
    }

    fn get_split(&self, [low, high]: [Field; 2]) -> u64 {
        self.get(low) | self.get(high) << (8 * low.1)
    }

    fn set_split(&mut self, [low, high]: [Field; 2], value: u64) {
        self.set(low, value);
        self.set(high, value >> (8 * low.1));
    }
}
