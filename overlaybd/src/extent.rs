//! Ranges of the virtual disk, and the two indexes made of them: a sorted slice for what is
//! finished, and a tree for what is still being written.

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) const SECTOR: u64 = 512;
/// The unit of the host's page cache. Data keeps its offset within a block when it is stored.
pub(crate) const BLOCK: u64 = 4096;

/// Converts a length that is known to describe memory.
pub(crate) fn in_memory(len: u64) -> usize {
    usize::try_from(len).expect("the length of a buffer fits usize")
}

/// A non-empty, sector-aligned range of the virtual disk and where its content is, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// Offset in the layer. 0, where every layer has its header, marks a range of zeros.
    pub(crate) position: u64,
    /// Which layer of a stack; 0 outside one.
    pub(crate) layer: usize,
}

impl Extent {
    pub(crate) fn data(range: Range<u64>, position: u64) -> Self {
        Self { start: range.start, end: range.end, position, layer: 0 }
    }

    pub(crate) fn zeroed(range: Range<u64>) -> Self {
        Self::data(range, 0)
    }

    pub(crate) fn is_zeroed(&self) -> bool {
        self.position == 0
    }

    pub(crate) fn len(&self) -> u64 {
        self.end - self.start
    }

    /// The part inside `range`, which must overlap the extent.
    pub(crate) fn clip(&self, range: &Range<u64>) -> Self {
        let start = self.start.max(range.start);
        let position = if self.is_zeroed() { 0 } else { self.position + (start - self.start) };
        Self { start, end: self.end.min(range.end), position, layer: self.layer }
    }

    /// Where the extent lies in a buffer that starts at `origin` on the disk.
    pub(crate) fn within(&self, origin: u64) -> Range<usize> {
        in_memory(self.start - origin)..in_memory(self.end - origin)
    }

    fn continues_into(&self, next: &Self) -> bool {
        let position = if self.is_zeroed() { 0 } else { self.position + self.len() };
        self.end == next.start && next.position == position && self.layer == next.layer
    }
}

/// Appends to a sorted list, joining neighbours that continue one another.
pub(crate) fn push_joined(list: &mut Vec<Extent>, extent: Extent) {
    match list.last_mut() {
        Some(last) if last.continues_into(&extent) => last.end = extent.end,
        _ => list.push(extent),
    }
}

/// The parts of a sorted list that lie inside `range`.
pub(crate) fn overlapping(list: &[Extent], range: Range<u64>) -> impl Iterator<Item = Extent> {
    let first = list.partition_point(|extent| extent.end <= range.start);
    let end = if range.is_empty() { 0 } else { range.end };
    list[first..].iter().take_while(move |extent| extent.start < end).map(move |extent| extent.clip(&range))
}

/// Lays one sorted list over another, in one pass.
pub(crate) fn overlay(lower: &[Extent], upper: &[Extent]) -> Vec<Extent> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut lower = lower.iter().peekable();
    let mut from = 0;
    for above in upper.iter().map(Some).chain([None]) {
        let gap = from..above.map_or(u64::MAX, |extent| extent.start);
        while let Some(below) = lower.peek().filter(|below| below.start < gap.end) {
            if below.end > gap.start && !gap.is_empty() {
                merged.push(below.clip(&gap));
            }
            if below.end > gap.end {
                break;
            }
            lower.next();
        }
        if let Some(above) = above {
            merged.push(*above);
            from = above.end;
        }
    }
    merged
}

/// Extents without overlaps, where a later insertion wins.
#[derive(Default)]
pub(crate) struct ExtentMap(BTreeMap<u64, Extent>);

impl ExtentMap {
    pub(crate) fn insert(&mut self, mut new: Extent) {
        // Walks down from the extent that starts at `new.end` to the one that ends at `new.start`.
        let mut limit = new.end + 1;
        while let Some((_, &old)) = self.0.range(..limit).next_back() {
            if old.end < new.start {
                break;
            }
            limit = old.start;
            if old.end > new.end {
                let rest = old.clip(&(new.end..old.end));
                if old.start >= new.start {
                    self.0.remove(&old.start);
                }
                if new.continues_into(&rest) {
                    new.end = rest.end;
                } else {
                    self.0.insert(rest.start, rest);
                }
            } else if old.start >= new.start {
                self.0.remove(&old.start);
            }
            if old.start < new.start {
                let head = old.clip(&(old.start..new.start));
                if head.continues_into(&new) {
                    new = Extent { end: new.end, ..head };
                } else if head != old {
                    self.0.insert(head.start, head);
                }
                break;
            }
        }
        self.0.insert(new.start, new);
    }

    /// The parts that lie inside `range`, which must not be empty, in order.
    pub(crate) fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let reaches = |(_, extent): &(&u64, &Extent)| extent.end > range.start;
        let last = self.0.range(..range.end).next_back().filter(reaches);
        // Most ranges meet one extent or none, and take no second search.
        let others = last.filter(|(_, last)| last.start > range.start).map(|(_, last)| {
            let before = self.0.range(..range.start).next_back().filter(reaches);
            before.into_iter().chain(self.0.range(range.start..last.start))
        });
        others.into_iter().flatten().chain(last).map(move |(_, extent)| extent.clip(&range))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn to_vec(&self) -> Vec<Extent> {
        self.0.values().copied().collect()
    }
}
