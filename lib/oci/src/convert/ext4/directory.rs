//! A directory in memory, and its blocks.
//!
//! One that fits a block is a plain list. A larger one is indexed, and keeps its leaves from layer
//! to layer, splitting those that overflow, so that a new name changes only a few blocks.

use std::collections::BTreeMap;

use super::field::{Field, in_memory};
use super::index::{Branch, Index};
use super::inode::{self, Inode, Kind};
use super::tree::Child;
use super::{BLOCK, BLOCK_LEN, Block, FIRST_INODE, Filesystem, Ino, ZEROS, extents, hash};
use crate::convert::error::{Result, damaged, refused};
use crate::convert::limits;

const INO: Field = Field(0, 4);
const RECORD_LEN: Field = Field(4, 2);
const NAME_LEN: Field = Field(6, 1);
const KIND: Field = Field(7, 1);
const NAME: usize = 8;
/// What `.` and `..` take.
const DOTS_LEN: usize = 24;
/// A directory that fills less than one part in this many of its leaves is laid out anew.
const SPARSEST: usize = 8;

pub(super) struct Directory {
    pub(super) parent: Ino,
    pub(super) children: BTreeMap<Box<[u8]>, Child>,
    pub(super) changed: bool,
    /// Whether every name in it and beneath it is known to be claimed.
    pub(super) all_claimed: bool,
    index: Index,
}

struct Dirent<'a> {
    hash: u64,
    name: &'a [u8],
    ino: Ino,
    kind: Kind,
}

impl Dirent<'_> {
    fn len(&self) -> usize {
        (NAME + self.name.len()).next_multiple_of(4)
    }
}

impl Directory {
    pub(super) fn new(parent: Ino) -> Self {
        Self { parent, children: BTreeMap::new(), changed: true, all_claimed: true, index: Index::default() }
    }

    pub(super) fn read(fs: &mut Filesystem, ino: Ino) -> Result<Self> {
        let broken = || damaged(format!("the directory at inode {ino} is damaged"));
        let inode = Inode::read(fs, ino, Kind::Directory)?;
        let extents = extents::read(fs, &inode)?.extents;
        let len: u64 = extents.iter().map(|extent| extent.len).sum();
        let indexed = inode.get(inode::FLAGS) & inode::INDEXED != 0;
        if len == 0 || len * BLOCK != inode.size() || len > u32::MAX as u64 / BLOCK || indexed != (len > 1) {
            return Err(broken());
        }
        let places: Vec<u64> = extents.iter().flat_map(extents::Extent::blocks).collect();
        let mut directory = Self { changed: false, all_claimed: false, ..Self::new(0) };
        for &place in &places {
            directory.read_block(fs.blocks.read(place)?).ok_or_else(broken)?;
        }
        if indexed {
            directory.index = Index::read(places.len(), |block| fs.blocks.read(places[block]).copied())?;
        }
        Ok(directory)
    }

    fn read_block(&mut self, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let record;
            (record, bytes) = bytes.split_at_checked(in_memory(RECORD_LEN.get(bytes.get(..NAME)?)))?;
            let name = record.get(NAME..)?.get(..in_memory(NAME_LEN.get(record)))?;
            match (INO.get(record), name) {
                (0, _) | (_, b".") => {}
                (ino, b"..") => self.parent = ino,
                (ino, _) => {
                    let child = Child { ino, kind: Kind::from_code(KIND.get(record))?, claimed: false };
                    if ino < FIRST_INODE
                        || name.is_empty()
                        || self.children.insert(name.into(), child).is_some()
                    {
                        return None;
                    }
                }
            }
        }
        Some(())
    }

    pub(super) fn store(mut self, fs: &mut Filesystem, ino: Ino) -> Result<()> {
        if !self.changed {
            return Ok(());
        }
        let blocks = self.encode(ino)?;
        let mut inode = Inode::read(fs, ino, Kind::Directory)?;
        for (place, block) in resize(fs, &mut inode, blocks.len())?.into_iter().zip(&blocks) {
            fs.blocks.replace(place, *block)?;
        }
        inode.set_flag(inode::INDEXED, blocks.len() > 1);
        let links = 2 + self.children.values().filter(|child| child.kind == Kind::Directory).count() as u64;
        // With `dir_nlink`, 1 stands for too many to count.
        inode.set(inode::LINKS, if links > limits::LINKS { 1 } else { links });
        inode.store(fs, ino)
    }

    fn encode(&mut self, ino: Ino) -> Result<Vec<Block>> {
        let dot = |name, ino| Dirent { hash: 0, name, ino, kind: Kind::Directory };
        let mut first = vec![dot(b".", ino), dot(b"..", self.parent)];
        let mut records: Vec<Dirent> = (self.children.iter())
            .map(|(name, child)| Dirent { hash: hash::of(name), name, ino: child.ino, kind: child.kind })
            .collect();
        let total = total_len(&records);
        if DOTS_LEN + total <= BLOCK_LEN {
            first.append(&mut records);
            return Ok(vec![encode_block(&first)]);
        }

        records.sort_by_key(|record| record.hash);
        let mut index = std::mem::take(&mut self.index);
        if index.leaves.is_empty() || total * SPARSEST < index.leaves.len() * BLOCK_LEN {
            index = Index::default();
            index.leaves.push(Branch { hash: 0, block: 1 });
        }
        let mut blocks = vec![ZEROS; index.blocks()];
        blocks[0] = encode_block(&first);
        let old = std::mem::take(&mut index.leaves);
        let mut rest = &records[..];
        for (position, &leaf) in old.iter().enumerate() {
            let end = old.get(position + 1).map_or(u64::MAX, |next| next.hash);
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|record| record.hash < end));
            let parts = split(own)?;
            blocks[leaf.block] = encode_block(parts[0]);
            index.leaves.push(leaf);
            for part in &parts[1..] {
                index.leaves.push(Branch { hash: part[0].hash, block: blocks.len() });
                blocks.push(encode_block(part));
            }
        }
        index.encode(&mut blocks)?;
        Ok(blocks)
    }
}

fn total_len(records: &[Dirent]) -> usize {
    records.iter().map(Dirent::len).sum()
}

/// Cuts sorted records into one or more even parts that each fit a block, keeping equal hashes together.
fn split<'a>(records: &'a [Dirent<'a>]) -> Result<Vec<&'a [Dirent<'a>]>> {
    let total = total_len(records);
    let share = total.div_ceil(total.div_ceil(BLOCK_LEN).max(1));
    let (mut parts, mut start, mut end, mut filled) = (Vec::new(), 0, 0, 0);
    for same in records.chunk_by(|a, b| a.hash == b.hash) {
        let len = total_len(same);
        if len > BLOCK_LEN {
            return Err(refused("a directory has more names with one hash than fit a block"));
        }
        if filled >= share || filled + len > BLOCK_LEN {
            parts.push(&records[start..end]);
            (start, filled) = (end, 0);
        }
        end += same.len();
        filled += len;
    }
    parts.push(&records[start..]);
    Ok(parts)
}

fn encode_block(records: &[Dirent]) -> Block {
    let (mut block, mut start, mut last) = (ZEROS, 0, 0);
    for record in records {
        let bytes = &mut block[start..];
        INO.set(bytes, record.ino);
        RECORD_LEN.set(bytes, record.len() as u64);
        NAME_LEN.set(bytes, record.name.len() as u64);
        KIND.set(bytes, record.kind as u64);
        bytes[NAME..][..record.name.len()].copy_from_slice(record.name);
        (last, start) = (start, start + record.len());
    }
    RECORD_LEN.set(&mut block[last..], (BLOCK_LEN - last) as u64);
    block
}

/// Gives a directory `len` blocks, keeping those that it has, and returns where they are.
fn resize(fs: &mut Filesystem, inode: &mut Inode, len: usize) -> Result<Vec<u64>> {
    let tree = extents::read(fs, inode)?;
    let mut places: Vec<u64> = tree.extents.iter().flat_map(extents::Extent::blocks).collect();
    if places.len() == len {
        return Ok(places);
    }
    inode.count_blocks(0, (places.len() + tree.nodes.len()) as u64);
    for block in places.split_off(len.min(places.len())).into_iter().chain(tree.nodes) {
        fs.groups.free_block(&mut fs.blocks, block)?;
    }
    while places.len() < len {
        places.push(fs.groups.allocate_block(&mut fs.blocks)?);
    }
    let mut list = Vec::new();
    (0..).zip(&places).for_each(|(logical, &place)| extents::push(&mut list, logical, place));
    extents::store(fs, inode, list)?;
    inode.set_size(len as u64 * BLOCK);
    Ok(places)
}
