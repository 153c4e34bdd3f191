//! Block groups: their layout and descriptors, and which blocks and inodes are in use.
//!
//! ```text
//! [superblock] [descriptors] block bitmap, inode bitmap, inode table, data
//! ```
//!
//! With `meta_bg`, every 64 groups keep their descriptors in the first of them, so adding a group
//! moves nothing. The places of backup superblocks and descriptors are reserved and left empty.

use std::ops::Range;

use super::blocks::Blocks;
use super::field::{Field, in_memory};
use super::superblock::UUID;
use super::{BLOCK, BLOCK_LEN, Block, FIRST_INODE, Ino, ZEROS, inode};
use crate::convert::error::{Result, damaged, refused};
use crate::convert::limits;

pub(super) const BLOCKS: u64 = 32768;
pub(super) const INODES: u64 = 8192;
pub(super) const MOST: u64 = limits::SIZE / (BLOCKS * BLOCK);
pub(super) const DESCRIPTOR_LEN: usize = 64;
const PER_META_GROUP: u64 = (BLOCK_LEN / DESCRIPTOR_LEN) as u64;
const INODES_PER_BLOCK: u64 = (BLOCK_LEN / inode::LEN) as u64;
/// Left free for a guest to boot with. Linux keeps up to 4096 blocks to itself.
const SPARE_BLOCKS: u64 = 8192;
const SPARE_INODES: u64 = 256;

const BLOCK_BITMAP: Field = Field(0x00, 4);
const INODE_BITMAP: Field = Field(0x04, 4);
const INODE_TABLE: Field = Field(0x08, 4);
const FREE_BLOCKS: Field = Field(0x0c, 2);
const FREE_INODES: Field = Field(0x0e, 2);
const DIRECTORIES: Field = Field(0x10, 2);
const FLAGS: Field = Field(0x12, 2);
const UNUSED_INODES: Field = Field(0x1c, 2);
const CHECKSUM: Field = Field(0x1e, 2);
const TABLE_ZEROED: u64 = 4;

struct Group {
    free_blocks: u64,
    free_inodes: u64,
    directories: u64,
    /// The inodes at the end of the table that were never used.
    unused_inodes: u64,
}

pub(super) struct Totals {
    pub(super) groups: u64,
    pub(super) free_blocks: u64,
    pub(super) free_inodes: u64,
}

pub(super) struct Groups {
    groups: Vec<Group>,
    next_block: u64,
    next_inode: Ino,
}

impl Groups {
    pub(super) fn format(blocks: &mut Blocks) -> Result<Self> {
        let mut groups = Self { groups: Vec::new(), next_block: 0, next_inode: 1 };
        for _ in 1..FIRST_INODE {
            groups.allocate_inode(blocks, false)?;
        }
        groups.groups[0].directories = 1;
        Ok(groups)
    }

    pub(super) fn read(blocks: &mut Blocks, count: u64) -> Result<Self> {
        let mut all = Self { groups: Vec::new(), next_block: 0, next_inode: FIRST_INODE };
        let mut last_with_data = 0;
        for number in 0..count {
            let (block, place) = descriptor_place(number);
            let bytes = &blocks.read(block)?[place];
            let group = Group {
                free_blocks: FREE_BLOCKS.get(bytes),
                free_inodes: FREE_INODES.get(bytes),
                directories: DIRECTORIES.get(bytes),
                unused_inodes: UNUSED_INODES.get(bytes),
            };
            if group.encode(number) != bytes || group.unused_inodes > INODES {
                return Err(damaged(format!("the descriptor of group {number} is damaged")));
            }
            if group.unused_inodes < INODES {
                all.next_inode = all.next_inode.max((number + 1) * INODES - group.unused_inodes + 1);
            }
            if group.free_blocks < (number + 1) * BLOCKS - first_data(number) {
                last_with_data = number;
            }
            all.groups.push(group);
        }
        let bitmap = blocks.read(block_bitmap(last_with_data))?;
        let used = bitmap.iter().rposition(|&byte| byte != 0);
        let used = used.map_or(0, |at| (at as u64 + 1) * 8 - u64::from(bitmap[at].leading_zeros()));
        all.next_block = last_with_data * BLOCKS + used;
        Ok(all)
    }

    pub(super) fn allocate_block(&mut self, blocks: &mut Blocks) -> Result<u64> {
        let number = self.next_block / BLOCKS;
        let block = self.next_block.max(first_data(number));
        let group = self.reach(blocks, number)?;
        flip(blocks.edit(block_bitmap(number))?, block % BLOCKS, true, &mut group.free_blocks)?;
        self.next_block = block + 1;
        Ok(block)
    }

    pub(super) fn free_block(&mut self, blocks: &mut Blocks, block: u64) -> Result<()> {
        self.check_data(&(block..block + 1))?;
        let group = &mut self.groups[in_memory(block / BLOCKS)];
        flip(blocks.edit(block_bitmap(block / BLOCKS))?, block % BLOCKS, false, &mut group.free_blocks)
    }

    pub(super) fn allocate_inode(&mut self, blocks: &mut Blocks, directory: bool) -> Result<Ino> {
        let ino = self.next_inode;
        let (number, slot) = ((ino - 1) / INODES, (ino - 1) % INODES);
        let group = self.reach(blocks, number)?;
        flip(blocks.edit(block_bitmap(number) + 1)?, slot, true, &mut group.free_inodes)?;
        group.directories += u64::from(directory);
        group.unused_inodes = INODES - slot - 1;
        self.next_inode += 1;
        Ok(ino)
    }

    pub(super) fn free_inode(&mut self, blocks: &mut Blocks, ino: Ino, directory: bool) -> Result<()> {
        let (block, place) = self.inode_place(ino)?;
        blocks.edit(block)?[place].fill(0);
        let (number, slot) = ((ino - 1) / INODES, (ino - 1) % INODES);
        let group = &mut self.groups[in_memory(number)];
        group.directories = group.directories.saturating_sub(directory.into());
        flip(blocks.edit(block_bitmap(number) + 1)?, slot, false, &mut group.free_inodes)
    }

    /// The block that holds an inode, and its bytes in that block.
    pub(super) fn inode_place(&self, ino: Ino) -> Result<(u64, Range<usize>)> {
        if !(1..self.next_inode).contains(&ino) {
            return Err(damaged(format!("inode {ino} is referred to and was never used")));
        }
        let (number, slot) = ((ino - 1) / INODES, (ino - 1) % INODES);
        let start = in_memory(slot % INODES_PER_BLOCK) * inode::LEN;
        Ok((block_bitmap(number) + 2 + slot / INODES_PER_BLOCK, start..start + inode::LEN))
    }

    /// Checks that blocks which an inode refers to are data of one group, and were handed out.
    pub(super) fn check_data(&self, run: &Range<u64>) -> Result<()> {
        let number = run.start / BLOCKS;
        let end = self.next_block.min((number + 1) * BLOCKS);
        if run.is_empty() || run.start < first_data(number) || run.end > end {
            return Err(damaged(format!("an inode refers to blocks {run:?}, which cannot hold its data")));
        }
        Ok(())
    }

    /// Adds a group if little is free, and writes the descriptors.
    pub(super) fn store(&mut self, blocks: &mut Blocks) -> Result<Totals> {
        let totals = self.totals();
        if totals.free_blocks < SPARE_BLOCKS || totals.free_inodes < SPARE_INODES {
            self.reach(blocks, totals.groups)?;
        }
        for (number, group) in (0..).zip(&self.groups) {
            let (block, place) = descriptor_place(number);
            blocks.edit(block)?[place].copy_from_slice(&group.encode(number));
        }
        Ok(self.totals())
    }

    fn totals(&self) -> Totals {
        Totals {
            groups: self.groups.len() as u64,
            free_blocks: self.groups.iter().map(|group| group.free_blocks).sum(),
            free_inodes: self.groups.iter().map(|group| group.free_inodes).sum(),
        }
    }

    /// Returns group `number`, adding it if it is the next.
    fn reach(&mut self, blocks: &mut Blocks, number: u64) -> Result<&mut Group> {
        if number == MOST {
            return Err(refused(format!("the image needs a filesystem of over {} bytes", limits::SIZE)));
        }
        if number == self.groups.len() as u64 {
            let (mut bitmap, mut free_blocks) = (ZEROS, BLOCKS);
            for bit in 0..first_data(number) % BLOCKS {
                flip(&mut bitmap, bit, true, &mut free_blocks)?;
            }
            blocks.replace(block_bitmap(number), bitmap)?;
            // The bits past the group's last inode are set.
            let mut bitmap = ZEROS;
            bitmap[in_memory(INODES / 8)..].fill(0xff);
            blocks.replace(block_bitmap(number) + 1, bitmap)?;
            self.groups.push(Group {
                free_blocks,
                free_inodes: INODES,
                directories: 0,
                unused_inodes: INODES,
            });
        }
        Ok(&mut self.groups[in_memory(number)])
    }
}

impl Group {
    fn encode(&self, number: u64) -> [u8; DESCRIPTOR_LEN] {
        let mut bytes = [0; DESCRIPTOR_LEN];
        BLOCK_BITMAP.set(&mut bytes, block_bitmap(number));
        INODE_BITMAP.set(&mut bytes, block_bitmap(number) + 1);
        INODE_TABLE.set(&mut bytes, block_bitmap(number) + 2);
        FREE_BLOCKS.set(&mut bytes, self.free_blocks);
        FREE_INODES.set(&mut bytes, self.free_inodes);
        DIRECTORIES.set(&mut bytes, self.directories);
        FLAGS.set(&mut bytes, TABLE_ZEROED);
        UNUSED_INODES.set(&mut bytes, self.unused_inodes);
        let covered = [&UUID, &number.to_le_bytes()[..4], &bytes[..CHECKSUM.0], &bytes[CHECKSUM.0 + 2..]];
        let checksum = crc16(&covered.concat());
        CHECKSUM.set(&mut bytes, checksum.into());
        bytes
    }
}

fn flip(bitmap: &mut Block, bit: u64, used: bool, free: &mut u64) -> Result<()> {
    let (byte, mask) = (&mut bitmap[in_memory(bit / 8)], 1 << (bit % 8));
    if (*byte & mask != 0) == used || (used && *free == 0) {
        return Err(damaged("a bitmap disagrees with the inodes"));
    }
    *byte ^= mask;
    *free = if used { *free - 1 } else { *free + 1 };
    Ok(())
}

fn has_superblock(number: u64) -> bool {
    number <= 1 || [3_u64, 5, 7].iter().any(|&base| base.pow(number.ilog(base)) == number)
}

fn descriptor_place(number: u64) -> (u64, Range<usize>) {
    let first = number - number % PER_META_GROUP;
    let start = in_memory(number - first) * DESCRIPTOR_LEN;
    (first * BLOCKS + u64::from(has_superblock(first)), start..start + DESCRIPTOR_LEN)
}

fn block_bitmap(number: u64) -> u64 {
    let has_descriptors = [0, 1, PER_META_GROUP - 1].contains(&(number % PER_META_GROUP));
    number * BLOCKS + u64::from(has_superblock(number)) + u64::from(has_descriptors)
}

pub(super) fn first_data(number: u64) -> u64 {
    block_bitmap(number) + 2 + INODES / INODES_PER_BLOCK
}

fn crc16(bytes: &[u8]) -> u16 {
    let step = |crc: u16, _| (crc >> 1) ^ ((crc & 1) * 0xa001);
    bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), step))
}
