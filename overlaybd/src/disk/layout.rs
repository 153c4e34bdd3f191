//! Which block of the data file holds which block of the disk. No I/O happens here.
//!
//! A 4 KiB block of the disk with any data in the upper layer has exactly one *home*, a block of
//! the file, and each sector keeps its offset inside it. Rewrites go to the home, and a home whose
//! last sector is discarded is used again before the file grows. So the file never outgrows the disk.
//!
//! The exception is a long write, which may skip a little free space to start at a round offset.
//! The kernel then caches it in one large page instead of several, at half the cost.
//!
//! Long writes also have room set aside ahead of them. ext4 would otherwise account for each of their
//! blocks as it takes the data, which is a fifth of its work.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::extent::{BLOCK, Extent, ExtentMap, push_joined};
use crate::lsmt::LABEL_LEN;

const SHORTEST_ALIGNED: u64 = 64 << 10;
const WIDEST_ALIGNMENT: u64 = 256 << 10;
const FURTHEST_AHEAD: u64 = 4 << 20;

pub(super) struct Layout {
    pub(super) extents: ExtentMap,
    /// Start and end of each unused run of blocks in the file.
    free: BTreeMap<u64, u64>,
    free_bytes: u64,
    /// Where the last home ends.
    end: u64,
    /// Where the room that was last set aside ends.
    reserved: u64,
}

/// Where one write goes.
#[derive(Default)]
pub(super) struct Placement {
    /// Covers the write, in order.
    pub(super) pieces: Vec<Extent>,
    /// The homes taken for it.
    pub(super) fresh: Vec<Extent>,
    /// Whether every sector is there already, so that the index stays as it is.
    pub(super) in_place: bool,
    /// The part of the file to set aside before the write.
    pub(super) reserve: Option<Range<u64>>,
}

fn whole_blocks(range: &Range<u64>) -> Range<u64> {
    range.start - range.start % BLOCK..range.end.next_multiple_of(BLOCK)
}

impl Layout {
    pub(super) fn new() -> Self {
        Self {
            extents: ExtentMap::default(),
            free: BTreeMap::new(),
            free_bytes: 0,
            end: LABEL_LEN,
            reserved: 0,
        }
    }

    /// Finds the free space around replayed extents. `None` if they break the rule of homes.
    pub(super) fn rebuild(extents: ExtentMap) -> Option<Self> {
        let mut layout = Self { extents, ..Self::new() };
        let everything = 0..u64::MAX - BLOCK;
        let mut previous: Option<Extent> = None;
        for data in layout.extents.overlapping(everything.clone()).filter(|it| !it.is_zeroed()) {
            let shift = |extent: Extent| extent.position.wrapping_sub(extent.start);
            let neighbour = previous.filter(|it| (it.end - 1) / BLOCK == data.start / BLOCK);
            if shift(data) % BLOCK != 0 || neighbour.is_some_and(|it| shift(it) != shift(data)) {
                return None;
            }
            previous = Some(data);
        }
        let mut homes = layout.homes(&everything);
        homes.sort_unstable_by_key(|home| home.position);
        for home in homes {
            if home.position < layout.end {
                return None;
            }
            if home.position > layout.end {
                layout.free.insert(layout.end, home.position);
                layout.free_bytes += home.position - layout.end;
            }
            layout.end = home.position + home.len();
        }
        Some(layout)
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// The homes of the blocks that `range` touches, in order.
    pub(super) fn homes(&self, range: &Range<u64>) -> Vec<Extent> {
        let mut homes: Vec<Extent> = Vec::new();
        for data in self.extents.overlapping(whole_blocks(range)).filter(|it| !it.is_zeroed()) {
            let blocks = whole_blocks(&(data.start..data.end));
            let home = Extent::data(blocks, data.position - data.start % BLOCK);
            match homes.last_mut() {
                Some(last) if last.end > home.start => last.end = home.end,
                _ => push_joined(&mut homes, home),
            }
        }
        homes
    }

    /// Gives every block of `range` a home. The index is unchanged until the write is recorded.
    pub(super) fn place(&mut self, range: &Range<u64>, aligned_below: u64) -> Placement {
        let present = self.extents.overlapping(range.clone()).filter(|it| !it.is_zeroed());
        let present: Vec<Extent> = present.collect();
        if present.iter().map(Extent::len).sum::<u64>() == range.end - range.start {
            return Placement { pieces: present, in_place: true, ..Placement::default() };
        }
        let mut placement = Placement::default();
        let blocks = whole_blocks(range);
        let (mut next, old_end) = (blocks.start, self.end);
        for home in self.homes(range).into_iter().map(Some).chain([None]) {
            let gap_end = home.map_or(blocks.end, |home| home.start);
            while next < gap_end {
                let fresh = self.allocate(next..gap_end, aligned_below);
                placement.fresh.push(fresh);
                push_joined(&mut placement.pieces, fresh.clip(range));
                next = fresh.end;
            }
            if let Some(home) = home {
                push_joined(&mut placement.pieces, home.clip(range));
                next = home.end;
            }
        }
        if self.end - old_end >= SHORTEST_ALIGNED && self.end > self.reserved {
            let until = (self.end + FURTHEST_AHEAD.min(old_end)).min(LABEL_LEN + aligned_below);
            placement.reserve = (until > self.end).then_some(old_end.max(self.reserved)..until);
            self.reserved = until;
        }
        placement
    }

    /// The parts of the file, among former or intended `homes`, that hold no data.
    pub(super) fn vacant(&self, homes: &[Extent]) -> Vec<Range<u64>> {
        let mut vacant = Vec::new();
        for home in homes {
            let mut next = home.position;
            for used in self.homes(&(home.start..home.end)) {
                vacant.push(next..used.position);
                next = used.position + used.len();
            }
            vacant.push(next..home.position + home.len());
        }
        vacant.retain(|space| !space.is_empty());
        vacant
    }

    pub(super) fn release(&mut self, mut space: Range<u64>) {
        self.free_bytes += space.end - space.start;
        if let Some(end) = self.free.remove(&space.end) {
            space.end = end;
        }
        if let Some((&start, &end)) = self.free.range(..space.start).next_back()
            && end == space.start
        {
            self.free.remove(&start);
            space.start = start;
        }
        if space.end == self.end {
            self.free_bytes -= space.end - space.start;
            self.end = space.start;
        } else {
            self.free.insert(space.start, space.end);
        }
    }

    /// A home for the first of `blocks`, and for as many more as fit beside it.
    fn allocate(&mut self, blocks: Range<u64>, aligned_below: u64) -> Extent {
        let wanted = blocks.end - blocks.start;
        let round = self.end.next_multiple_of(WIDEST_ALIGNMENT.min(1 << wanted.ilog2()));
        if wanted >= SHORTEST_ALIGNED
            && self.free_bytes + (round - self.end) < WIDEST_ALIGNMENT
            && round + wanted <= LABEL_LEN + aligned_below
        {
            let skipped = std::mem::replace(&mut self.end, round + wanted)..round;
            if !skipped.is_empty() {
                self.release(skipped);
            }
            return Extent::data(blocks, round);
        }
        let Some((start, end)) = self.free.pop_first() else {
            self.end += wanted;
            return Extent::data(blocks, self.end - wanted);
        };
        let len = wanted.min(end - start);
        self.free_bytes -= len;
        if start + len < end {
            self.free.insert(start + len, end);
        }
        Extent::data(blocks.start..blocks.start + len, start)
    }
}
