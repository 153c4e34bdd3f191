//! An ext4 filesystem that is changed in place, over the layers that earlier conversions wrote.
//!
//! `mke2fs -d` and the ext4 crates build a filesystem of a known size from nothing. A layer needs
//! one that grows while an archive streams in, and that leaves every other block as it was.
//!
//! Blocks and inodes are handed out in ascending order, past the highest in use. File data goes
//! straight to the layer. Directories stay in memory once read, and are written at the end.

mod acl;
mod blocks;
mod create;
mod directory;
mod extents;
mod field;
mod groups;
mod hash;
mod index;
mod inode;
mod superblock;
mod tree;
mod xattr;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::blocks::Blocks;
use self::directory::Directory;
use self::groups::Groups;
pub(super) use self::inode::{Attributes, Kind, Time};
pub(super) use self::tree::{Child, Dir};
use super::error::Result;

const BLOCK: u64 = 4096;
const BLOCK_LEN: usize = 4096;
type Block = [u8; BLOCK_LEN];
const ZEROS: Block = [0; BLOCK_LEN];

/// An inode's number.
type Ino = u64;
const ROOT: Ino = 2;
const JOURNAL: Ino = 8;
/// Those before it are reserved.
const FIRST_INODE: Ino = 11;

pub(super) struct Filesystem {
    blocks: Blocks,
    groups: Groups,
    directories: BTreeMap<Ino, Directory>,
    /// How many names this layer has created.
    names: u64,
    /// How many of those are directories.
    new_directories: usize,
}

impl Filesystem {
    /// Continues with the filesystem in `parents`, or starts an empty one if there are none.
    pub(super) fn open(parents: &[PathBuf], output: &Path) -> Result<Self> {
        let mut blocks = Blocks::open(parents, output)?;
        let groups = match parents {
            [] => Groups::format(&mut blocks)?,
            _ => {
                let count = superblock::read(&mut blocks)?;
                Groups::read(&mut blocks, count)?
            }
        };
        let mut filesystem =
            Self { blocks, groups, directories: BTreeMap::new(), names: 0, new_directories: 0 };
        if parents.is_empty() {
            superblock::create_journal(&mut filesystem)?;
            filesystem.create_root()?;
        }
        Ok(filesystem)
    }

    /// Writes what is still in memory, and gives the layer its name.
    pub(super) fn finish(mut self) -> Result<()> {
        for (ino, directory) in std::mem::take(&mut self.directories) {
            directory.store(&mut self, ino)?;
        }
        let totals = self.groups.store(&mut self.blocks)?;
        self.blocks.replace(0, superblock::encode(&totals))?;
        self.blocks.publish(totals.groups * groups::BLOCKS * BLOCK)
    }
}
