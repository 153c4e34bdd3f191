//! Extent trees, which say where an inode's blocks are. A tree is always written whole.

use std::ops::Range;

use super::field::{Field, in_memory};
use super::inode::{self, Inode};
use super::{BLOCK_LEN, Filesystem, ZEROS};
use crate::convert::error::{Result, damaged};

/// The length of a node's header, and of each of its entries.
const SLOT: usize = 12;
const MAGIC: (Field, u64) = (Field(0, 2), 0xf30a);
const COUNT: Field = Field(2, 2);
const CAPACITY: Field = Field(4, 2);
const DEPTH: Field = Field(6, 2);
const DEEPEST: u64 = 5;

// The high halves of block numbers stay zero, as the filesystem is limited to 2^28 blocks.
const LOGICAL: Field = Field(0, 4);
const LEN: Field = Field(4, 2);
const START: Field = Field(8, 4);
const CHILD: Field = Field(4, 4);

/// Consecutive blocks of a file. None spans groups, so none is too long for ext4.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) logical: u64,
    pub(super) start: u64,
    pub(super) len: u64,
}

impl Extent {
    pub(super) fn blocks(&self) -> Range<u64> {
        self.start..self.start + self.len
    }
}

#[derive(Default)]
pub(super) struct Tree {
    pub(super) extents: Vec<Extent>,
    /// The blocks of the tree itself.
    pub(super) nodes: Vec<u64>,
}

/// Records that a file's block `logical` is at `block`.
pub(super) fn push(extents: &mut Vec<Extent>, logical: u64, block: u64) {
    match extents.last_mut() {
        Some(last) if last.logical + last.len == logical && last.start + last.len == block => last.len += 1,
        _ => extents.push(Extent { logical, start: block, len: 1 }),
    }
}

/// Gives `inode` these extents, and counts their blocks and the tree's as its own.
pub(super) fn store(fs: &mut Filesystem, inode: &mut Inode, extents: Vec<Extent>) -> Result<()> {
    inode.count_blocks(extents.iter().map(|extent| extent.len).sum(), 0);
    let (mut level, mut depth) = (extents, 0);
    while level.len() > capacity(inode::MAP_LEN) {
        let mut above = Vec::new();
        for entries in level.chunks(capacity(BLOCK_LEN)) {
            let (start, mut node) = (fs.groups.allocate_block(&mut fs.blocks)?, ZEROS);
            encode_node(&mut node, depth, entries);
            fs.blocks.replace(start, node)?;
            above.push(Extent { logical: entries[0].logical, start, len: 1 });
        }
        inode.count_blocks(above.len() as u64, 0);
        (level, depth) = (above, depth + 1);
    }
    encode_node(&mut inode.bytes[inode::MAP], depth, &level);
    inode.set_flag(inode::HAS_EXTENTS, true);
    Ok(())
}

pub(super) fn encode_node(node: &mut [u8], depth: u64, entries: &[Extent]) {
    node.fill(0);
    MAGIC.0.set(node, MAGIC.1);
    COUNT.set(node, entries.len() as u64);
    CAPACITY.set(node, capacity(node.len()) as u64);
    DEPTH.set(node, depth);
    for (slot, entry) in node[SLOT..].chunks_mut(SLOT).zip(entries) {
        LOGICAL.set(slot, entry.logical);
        if depth == 0 {
            LEN.set(slot, entry.len);
            START.set(slot, entry.start);
        } else {
            CHILD.set(slot, entry.start);
        }
    }
}

/// The tree is empty for an inode that has none.
pub(super) fn read(fs: &mut Filesystem, inode: &Inode) -> Result<Tree> {
    let mut tree = Tree::default();
    if inode.get(inode::FLAGS) & inode::HAS_EXTENTS != 0 {
        let root = &inode.bytes[inode::MAP];
        read_node(fs, root, DEPTH.get(root).min(DEEPEST), &mut tree)?;
    }
    Ok(tree)
}

/// Extents must ascend and only the root may be empty, so no damage makes this visit a node twice.
fn read_node(fs: &mut Filesystem, node: &[u8], depth: u64, tree: &mut Tree) -> Result<()> {
    let broken = || damaged("an extent tree is damaged");
    let count = in_memory(COUNT.get(node));
    let fewest = usize::from(node.len() == BLOCK_LEN);
    let counted = (fewest..=capacity(node.len())).contains(&count);
    if MAGIC.0.get(node) != MAGIC.1 || DEPTH.get(node) != depth || !counted {
        return Err(broken());
    }
    for slot in node[SLOT..].chunks(SLOT).take(count) {
        if depth == 0 {
            let extent = Extent { logical: LOGICAL.get(slot), start: START.get(slot), len: LEN.get(slot) };
            fs.groups.check_data(&extent.blocks())?;
            if tree.extents.last().is_some_and(|last| last.logical + last.len > extent.logical) {
                return Err(broken());
            }
            tree.extents.push(extent);
        } else {
            let block = CHILD.get(slot);
            fs.groups.check_data(&(block..block + 1))?;
            tree.nodes.push(block);
            let child = *fs.blocks.read(block)?;
            read_node(fs, &child, depth - 1, tree)?;
        }
    }
    Ok(())
}

fn capacity(node_len: usize) -> usize {
    node_len / SLOT - 1
}
