//! The superblock, which follows from the groups' totals, and the empty journal.

use super::blocks::Blocks;
use super::extents::{self, Extent};
use super::field::Field;
use super::groups::{self, Totals};
use super::inode::{self, Attributes, Inode, Kind};
use super::{BLOCK, Block, FIRST_INODE, Filesystem, JOURNAL, ZEROS, hash};
use crate::convert::VERSION;
use crate::convert::error::{Result, damaged};

pub(super) const UUID: [u8; 16] = 0x6165_6e76_6f63_4969_8d3b_51c2_07e4_9af6_u128.to_be_bytes();
/// 64 MiB, of which only the first block is stored.
const JOURNAL_BLOCKS: u64 = 16384;
/// Linux grows a filesystem by 2^10 groups, 128 GiB, at a step, and rewrites all backups at each.
const LOG_GROUPS_PER_FLEX: u64 = 10;

/// `has_journal`, `ext_attr`, `dir_index`.
const COMPATIBLE: u64 = 0x4 | 0x8 | 0x20;
/// `filetype`, `meta_bg`, `extent`, `64bit`, `flex_bg`.
const INCOMPATIBLE: u64 = 0x2 | 0x10 | 0x40 | 0x80 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink`, `extra_isize`.
/// Linux does not grow a mounted filesystem that has `sparse_super2`.
const READ_ONLY_COMPATIBLE: u64 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

const START: usize = 1024;
const BLOCK_COUNT: Field = Field(0x04, 4);
const FREE_BLOCKS: Field = Field(0x0c, 4);
const FREE_INODES: Field = Field(0x10, 4);
/// The volume's label is this and the converter's version.
const LABEL_PREFIX: &str = "aenv-oci-";
const LABEL: usize = 0x78;

/// Block 0.
pub(super) fn encode(totals: &Totals) -> Block {
    let mut block = ZEROS;
    let bytes = &mut block[START..];
    for (field, value) in [
        (Field(0x00, 4), totals.groups * groups::INODES),
        (BLOCK_COUNT, totals.groups * groups::BLOCKS),
        (FREE_BLOCKS, totals.free_blocks),
        (FREE_INODES, totals.free_inodes),
        (Field(0x18, 4), 2), // Blocks are 2^2 KiB.
        (Field(0x1c, 4), 2), // So are clusters.
        (Field(0x20, 4), groups::BLOCKS),
        (Field(0x24, 4), groups::BLOCKS),
        (Field(0x28, 4), groups::INODES),
        (Field(0x36, 2), 0xffff), // No check is due after any number of mounts.
        (Field(0x38, 2), 0xef53), // The magic number.
        (Field(0x3a, 2), 1),      // Cleanly unmounted.
        (Field(0x3c, 2), 1),      // errors=continue
        (Field(0x4c, 4), 1),      // The revision that has features.
        (Field(0x54, 4), FIRST_INODE),
        (Field(0x58, 2), inode::LEN as u64),
        (Field(0x5c, 4), COMPATIBLE),
        (Field(0x60, 4), INCOMPATIBLE),
        (Field(0x64, 4), READ_ONLY_COMPATIBLE),
        (Field(0xe0, 4), JOURNAL),
        (Field(0xfc, 1), hash::TEA),
        (Field(0xfd, 1), 1), // The journal's extents and size are repeated at 0x10c.
        (Field(0xfe, 2), groups::DESCRIPTOR_LEN as u64),
        (Field(0x100, 4), 0xc), // user_xattr,acl
        (Field(0x14c, 4), JOURNAL_BLOCKS * BLOCK),
        (Field(0x15c, 2), inode::EXTRA_LEN),
        (Field(0x15e, 2), inode::EXTRA_LEN),
        (Field(0x160, 4), 2), // Names are hashed as unsigned bytes.
        (Field(0x174, 1), LOG_GROUPS_PER_FLEX),
    ] {
        field.set(bytes, value);
    }
    let mut put = |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
    put(0x68, &UUID);
    put(LABEL, format!("{LABEL_PREFIX}{VERSION}").as_bytes());
    put(0xec, hash::SEED.map(u32::to_le_bytes).as_flattened());
    extents::encode_node(&mut bytes[0x10c..][..inode::MAP_LEN], 0, &[journal_extent()]);
    block
}

/// Returns the number of groups, if the superblock is exactly one that [`encode`] makes.
pub(super) fn read(blocks: &mut Blocks) -> Result<u64> {
    let size = blocks.inherited_size;
    let block = blocks.read(0)?;
    let bytes = &block[START..];
    let label = String::from_utf8_lossy(&bytes[LABEL..LABEL + 16]);
    let version = label.trim_end_matches('\0').strip_prefix(LABEL_PREFIX).and_then(|it| it.parse().ok());
    if let Some(version) = version.filter(|&version: &u32| version != VERSION) {
        return Err(damaged(format!("they are from converter version {version}, and this is {VERSION}")));
    }
    let totals = Totals {
        groups: BLOCK_COUNT.get(bytes) / groups::BLOCKS,
        free_blocks: FREE_BLOCKS.get(bytes),
        free_inodes: FREE_INODES.get(bytes),
    };
    let sized = (1..=groups::MOST).contains(&totals.groups) && size == BLOCK_COUNT.get(bytes) * BLOCK;
    if !sized || *block != encode(&totals) {
        return Err(damaged("their superblock is damaged or is not the converter's"));
    }
    Ok(totals.groups)
}

/// Must be the first to allocate blocks.
pub(super) fn create_journal(fs: &mut Filesystem) -> Result<()> {
    for _ in 0..JOURNAL_BLOCKS {
        fs.groups.allocate_block(&mut fs.blocks)?;
    }
    let mut inode = Inode::new(Kind::File);
    inode.set_attributes(fs, &Attributes { permissions: 0o600, ..Attributes::default() })?;
    inode.set_size(JOURNAL_BLOCKS * BLOCK);
    extents::store(fs, &mut inode, vec![journal_extent()])?;
    inode.store(fs, JOURNAL)?;

    let mut block = ZEROS;
    // Magic, type, 0, block size, length, first block of the log, first sequence number.
    for (index, value) in [0xc03b_3998, 4, 0, BLOCK, JOURNAL_BLOCKS, 1, 1].into_iter().enumerate() {
        block[4 * index..][..4].copy_from_slice(&value.to_be_bytes()[4..]);
    }
    block[0x30..0x40].copy_from_slice(&UUID);
    block[0x43] = 1; // One filesystem uses it.
    fs.blocks.replace(journal_extent().start, block)
}

fn journal_extent() -> Extent {
    Extent { logical: 0, start: groups::first_data(0), len: JOURNAL_BLOCKS }
}
