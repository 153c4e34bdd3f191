//! Which pages a stopped guest's kernel holds free. What they have in them is nobody's, and need not be saved.
//!
//! The kernel describes its structures for crash dumps, in a note called VMCOREINFO. That leads to its array of
//! page descriptors, where the first page of each free block is marked. The guest may lie in all of this: nothing
//! outside its own memory is read, and it can lose only its own pages.

use std::{collections::HashMap, io, path::Path};

use crate::{
    MEMORY,
    mapping::{Mapping, PAGE, REGION_STARTS, Run, length},
};

const PAGE_BYTES: u64 = PAGE as u64;
/// The pages in the largest free block, which is aligned to its size as all are.
const BLOCK_PAGES: usize = 1024;
const BLOCK_BYTES: u64 = (BLOCK_PAGES * PAGE) as u64;
const DESCRIPTOR: usize = 64;
/// The array is mapped in huge pages, each of which describes this much memory.
const HUGE_PAGE: u64 = 2 << 20;
const SECTION_BYTES: u64 = HUGE_PAGE / DESCRIPTOR as u64 * PAGE_BYTES;
/// Memory beyond the first 3 GiB lies above this gap in the guest's addresses.
const GAP: Run = REGION_STARTS[1]..(4 << 30);
const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;
const NOTE_NAME: &[u8] = b"VMCOREINFO\0\0";
const PRESENT: u64 = 1;
const HUGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;

/// Where a guest's page descriptors are, and how to read one.
#[derive(Debug)]
pub struct Descriptors {
    /// For each section of memory, the offset of its descriptors.
    sections: Vec<Option<u64>>,
    /// A field's place in a descriptor.
    kind: usize,
    order: usize,
    users: usize,
    /// The kind of a free block's first page.
    free: i64,
}

impl Descriptors {
    /// For a guest that still runs, since a page that is read may have to be fetched. Blocks.
    pub fn find(pid: i32, dir: &Path, memory_bytes: u64, vmcoreinfo: u64) -> Option<Self> {
        // Firecracker has a second gap there, and QEMU has none.
        (memory_bytes <= REGION_STARTS[2]).then_some(())?;
        Self::in_mapping(&Mapping::find(pid, &dir.join(MEMORY), memory_bytes).ok()?, vmcoreinfo)
    }

    fn in_mapping(memory: &Mapping, vmcoreinfo: u64) -> Option<Self> {
        let note = read::<PAGE>(memory, vmcoreinfo)?;
        let text = String::from_utf8_lossy(note[12..].strip_prefix(NOTE_NAME)?);
        let facts = HashMap::<_, _>::from_iter(text.lines().filter_map(|line| line.split_once('=')));
        let number = |name: &str| facts.get(name)?.parse::<i64>().ok();
        let symbol = |name: &str| u64::from_str_radix(facts.get(name)?, 16).ok();
        let field = |name| usize::try_from(number(name)?).ok().filter(|it| *it <= DESCRIPTOR - 4);

        number("SIZE(page)").filter(|it| usize::try_from(*it) == Ok(DESCRIPTOR))?;
        let top = symbol("SYMBOL(init_top_pgt)")?.wrapping_sub(KERNEL_MAP);
        let top = top.wrapping_add_signed(number("NUMBER(phys_base)")?);
        let (array, levels) =
            (symbol("SYMBOL(vmemmap)")?, 4 + u32::from(number("NUMBER(pgtable_l5_enabled)")? == 1));
        let section = |offset: u64| {
            let address = if offset < GAP.start { offset } else { offset + (GAP.end - GAP.start) };
            let mapped =
                array.checked_add(address / SECTION_BYTES * HUGE_PAGE).filter(|it| it % HUGE_PAGE == 0)?;
            offset_of(memory, huge_page(memory, top, levels, mapped)?, HUGE_PAGE)
        };
        Some(Self {
            sections: (0..memory.bytes.div_ceil(SECTION_BYTES)).map(|n| section(n * SECTION_BYTES)).collect(),
            kind: field("OFFSET(page._mapcount)")?,
            order: field("OFFSET(page.private)")?,
            users: field("OFFSET(page._refcount)")?,
            free: number("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")?,
        })
    }

    /// The free blocks near `runs`, in order.
    pub(crate) fn free_near(&self, memory: &Mapping, runs: &[Run]) -> io::Result<Vec<Run>> {
        let mut blocks =
            Vec::from_iter(runs.iter().flat_map(|it| it.start / BLOCK_BYTES..it.end.div_ceil(BLOCK_BYTES)));
        blocks.dedup();
        let (pagemap, mut bytes, mut free) =
            (memory.pagemap()?, vec![0; BLOCK_PAGES * DESCRIPTOR], Vec::new());
        for start in blocks.into_iter().map(|it| it * BLOCK_BYTES) {
            let Some(section) = self.sections[length(&(0..start / SECTION_BYTES))] else { continue };
            let first = section + start % SECTION_BYTES / PAGE_BYTES * DESCRIPTOR as u64;
            bytes.fill(0);
            // Freeing a page writes to its block's first descriptor. The others may be far away, and are not waited for.
            for run in memory.private_in(&pagemap, first..first + bytes.len() as u64)? {
                let into = &mut bytes[length(&(first..run.start))..][..length(&run)];
                memory.read(&[run], into)?;
            }
            let pages = self.free_in(bytes.as_chunks().0).into_iter();
            free.extend(
                pages.map(|(page, count)| {
                    start + (page * PAGE) as u64..start + ((page + count) * PAGE) as u64
                }),
            );
        }
        Ok(free)
    }

    /// Each free block's first page and length.
    fn free_in(&self, descriptors: &[[u8; DESCRIPTOR]]) -> Vec<(usize, usize)> {
        let word = |of: &[u8; DESCRIPTOR], at: usize| {
            i32::from_le_bytes([of[at], of[at + 1], of[at + 2], of[at + 3]])
        };
        let block_at = |page: usize| {
            let first = Some(&descriptors[page]).filter(|it| i64::from(word(it, self.kind)) == self.free)?;
            let count = 1usize.checked_shl(word(first, self.order).try_into().ok()?)?;
            let is_unused =
                descriptors.get(page..page.checked_add(count)?)?.iter().all(|it| word(it, self.users) == 0);
            (page.is_multiple_of(count) && is_unused).then_some(count)
        };
        let (mut page, mut blocks) = (0, Vec::new());
        while page < descriptors.len() {
            let count = block_at(page);
            blocks.extend(count.map(|count| (page, count)));
            page += count.unwrap_or(1);
        }
        blocks
    }
}

/// Where `bytes` at a physical address are in the guest's memory, if they are.
fn offset_of(memory: &Mapping, address: u64, bytes: u64) -> Option<u64> {
    let offset = if address < GAP.end { address } else { address - (GAP.end - GAP.start) };
    (!GAP.contains(&address) && offset.checked_add(bytes)? <= memory.bytes).then_some(offset)
}

fn read<const N: usize>(memory: &Mapping, address: u64) -> Option<[u8; N]> {
    let (offset, mut bytes) = (offset_of(memory, address, N as u64)?, [0; N]);
    memory.read(&[Run { start: offset, end: offset + N as u64 }], &mut bytes).ok().map(|()| bytes)
}

/// The physical address of the huge page that the page tables below `top` have at `mapped`.
fn huge_page(memory: &Mapping, top: u64, levels: u32, mapped: u64) -> Option<u64> {
    (1..levels).rev().try_fold(top, |table, level| {
        let entry =
            u64::from_le_bytes(read(memory, table.checked_add((mapped >> (12 + 9 * level)) % 512 * 8)?)?);
        let (is_last, frame) = (level == 1, entry & FRAME);
        (entry & PRESENT != 0 && (entry & HUGE != 0) == is_last).then_some(if is_last {
            frame & !(HUGE_PAGE - 1)
        } else {
            frame
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FREE: i32 = -268_435_456;
    const NOTE: usize = 0x1000;
    const TABLES: usize = 0x2000;
    const ARRAY: usize = 2 << 20;

    /// A guest of 8 MiB, whose page tables map the array in one huge page.
    fn guest(array_at: usize) -> Vec<u8> {
        let mut memory = vec![0; 8 << 20];
        let facts = format!(
            "SIZE(page)=64\nSYMBOL(init_top_pgt)=ffffffff80003000\nNUMBER(phys_base)=-4096\nSYMBOL(vmemmap)=0\n\
             NUMBER(pgtable_l5_enabled)=0\nOFFSET(page._mapcount)=48\nOFFSET(page._refcount)=52\n\
             OFFSET(page.private)=40\nNUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)={FREE}\n"
        );
        put(&mut memory, NOTE + 12, &[NOTE_NAME, facts.as_bytes()].concat());
        for (level, next) in
            [(TABLES + PAGE) | 1, (TABLES + 2 * PAGE) | 1, array_at | 0x81].iter().enumerate()
        {
            put(&mut memory, TABLES + level * PAGE, &next.to_le_bytes());
        }
        memory
    }

    fn put(memory: &mut [u8], at: usize, bytes: &[u8]) {
        memory[at..][..bytes.len()].copy_from_slice(bytes);
    }

    fn free_pages(memory: &[u8], vmcoreinfo: usize) -> Option<Vec<Run>> {
        // The allocation need not begin at a page, as a mapping does.
        let mut copy = vec![1; memory.len() + PAGE];
        let skip = copy.as_ptr().align_offset(PAGE);
        put(&mut copy, skip, memory);
        let (pid, bytes) = (std::process::id().cast_signed(), memory.len() as u64);
        let region = crate::mapping::Region { run: 0..bytes, address: (copy.as_ptr().addr() + skip) as u64 };
        let mapping = Mapping { pid, bytes, regions: vec![region] };
        let all = [Run { start: 0, end: bytes }];
        let free = Descriptors::in_mapping(&mapping, vmcoreinfo as u64)?.free_near(&mapping, &all).unwrap();
        Some(free.into_iter().map(|it| it.start / PAGE_BYTES..it.end / PAGE_BYTES).collect())
    }

    #[test]
    fn block_is_free_only_if_it_is_marked_aligned_within_bounds_and_has_no_user() {
        let mut memory = guest(ARRAY);
        for (page, order) in [(8, 3), (17, 0), (18, 2), (32, 4), (64, 63), (128, -1), (1024, 10)] {
            put(&mut memory, ARRAY + page * DESCRIPTOR + 48, &FREE.to_le_bytes());
            put(&mut memory, ARRAY + page * DESCRIPTOR + 40, &i32::to_le_bytes(order));
        }
        put(&mut memory, ARRAY + 40 * DESCRIPTOR + 52, &[1]);
        assert_eq!(free_pages(&memory, NOTE).unwrap(), [8..16, 17..18, 1024..2048]);
    }

    #[test]
    fn guest_that_points_outside_its_memory_has_no_free_pages() {
        assert_eq!(free_pages(&guest(8 << 20), NOTE), Some(Vec::new()));
        assert!([0, 8 << 20, usize::MAX].iter().all(|note| free_pages(&guest(ARRAY), *note).is_none()));
    }
}
