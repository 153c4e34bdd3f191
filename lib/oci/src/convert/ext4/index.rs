//! The hash index of a directory of several blocks: a root, and at most one level of nodes.
//!
//! Both hide in the slack of a directory entry. Blocks are numbered within the directory here.

use super::field::{Field, in_memory};
use super::{BLOCK, BLOCK_LEN, Block, ZEROS, hash};
use crate::convert::error::{Result, damaged, refused};

const ROOT_TABLE: usize = 32;
const NODE_TABLE: usize = 8;
const SLOT: usize = 8;
const HASH_VERSION: Field = Field(28, 1);
const INFO_LEN: Field = Field(29, 1);
const LEVELS: Field = Field(30, 1);
// The first slot of a table has the capacity and the count in place of its hash.
const CAPACITY: Field = Field(0, 2);
const COUNT: Field = Field(2, 2);
const HASH: Field = Field(0, 4);
const TARGET: Field = Field(4, 4);

/// A block, and the lowest hash that belongs in it.
#[derive(Clone, Copy)]
pub(super) struct Branch {
    pub(super) hash: u64,
    pub(super) block: usize,
}

#[derive(Default)]
pub(super) struct Index {
    /// In the order of their hashes.
    pub(super) leaves: Vec<Branch>,
    nodes: Vec<usize>,
}

impl Index {
    /// Reads the index of a directory of `len` blocks, each of which it must use once.
    pub(super) fn read(len: usize, mut read: impl FnMut(usize) -> Result<Block>) -> Result<Self> {
        let broken = || damaged("a directory's index is damaged");
        let root = read(0)?;
        let top = read_table(&root[ROOT_TABLE..], 0, len).ok_or_else(broken)?;
        let mut index = Self::default();
        if LEVELS.get(&root) == 0 {
            index.leaves = top;
        } else {
            for node in top {
                let leaves = read_table(&read(node.block)?[NODE_TABLE..], node.hash, len);
                index.leaves.extend(leaves.ok_or_else(broken)?);
                index.nodes.push(node.block);
            }
        }
        let mut used: Vec<usize> = index.leaves.iter().map(|leaf| leaf.block).collect();
        used.extend(&index.nodes);
        used.sort_unstable();
        let sound = used.into_iter().eq(1..len)
            && index.leaves.is_sorted_by(|a, b| a.hash < b.hash)
            && index.nodes.len() == nodes_for(index.leaves.len());
        if sound { Ok(index) } else { Err(broken()) }
    }

    /// How many blocks the directory has.
    pub(super) fn blocks(&self) -> usize {
        1 + self.nodes.len() + self.leaves.len()
    }

    /// Writes the index into `blocks`, whose first holds `.` and `..`, and adds nodes as needed.
    pub(super) fn encode(mut self, blocks: &mut Vec<Block>) -> Result<()> {
        let needed = nodes_for(self.leaves.len());
        if needed > capacity(ROOT_TABLE) {
            return Err(refused("a directory has more entries than ext4 can index"));
        }
        while self.nodes.len() < needed {
            self.nodes.push(blocks.len());
            blocks.push(ZEROS);
        }
        let mut top = Vec::new();
        for (leaves, &block) in self.leaves.chunks(capacity(NODE_TABLE)).zip(&self.nodes) {
            // To a reader without the index, a node is one unused entry.
            Field(4, 2).set(&mut blocks[block], BLOCK);
            write_table(&mut blocks[block][NODE_TABLE..], leaves);
            top.push(Branch { hash: leaves[0].hash, block });
        }
        let root = &mut blocks[0];
        HASH_VERSION.set(root, hash::TEA);
        INFO_LEN.set(root, 8);
        LEVELS.set(root, (needed > 0).into());
        write_table(&mut root[ROOT_TABLE..], if needed > 0 { &top } else { &self.leaves });
        Ok(())
    }
}

fn capacity(table_start: usize) -> usize {
    (BLOCK_LEN - table_start) / SLOT
}

fn nodes_for(leaves: usize) -> usize {
    if leaves <= capacity(ROOT_TABLE) { 0 } else { leaves.div_ceil(capacity(NODE_TABLE)) }
}

fn read_table(table: &[u8], first_hash: u64, len: usize) -> Option<Vec<Branch>> {
    let slots = table.get(..in_memory(COUNT.get(table)) * SLOT)?.chunks(SLOT);
    let branch = |slot| Branch { hash: HASH.get(slot), block: in_memory(TARGET.get(slot)) };
    let mut branches: Vec<Branch> = slots.map(branch).collect();
    branches.first_mut()?.hash = first_hash;
    branches.iter().all(|branch| branch.block < len).then_some(branches)
}

fn write_table(table: &mut [u8], branches: &[Branch]) {
    for (slot, branch) in table.chunks_mut(SLOT).zip(branches) {
        HASH.set(slot, branch.hash);
        TARGET.set(slot, branch.block as u64);
    }
    CAPACITY.set(table, (table.len() / SLOT) as u64);
    COUNT.set(table, branches.len() as u64);
}
