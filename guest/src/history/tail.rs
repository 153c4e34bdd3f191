//! The last bytes of one output stream, addressed by their offsets in the whole of it.

use std::collections::VecDeque;

/// The most that is kept of a stream.
const MAX_LEN: usize = 1 << 20;

pub(super) struct Tail {
    bytes: VecDeque<u8>,
    limit: usize,
    /// How many bytes the stream has had.
    next: u64,
}

impl Default for Tail {
    fn default() -> Self {
        Self { bytes: VecDeque::new(), limit: MAX_LEN, next: 0 }
    }
}

impl Tail {
    pub(super) fn push(&mut self, chunk: &[u8]) {
        self.next += chunk.len() as u64;
        let chunk = &chunk[chunk.len().saturating_sub(self.limit)..];
        let len = (self.bytes.len() + chunk.len()).min(self.limit);
        self.keep_last(len - chunk.len());
        if len > self.bytes.capacity() {
            // Left to itself, the buffer would double past the limit.
            self.bytes.reserve_exact(len.next_power_of_two().min(self.limit) - self.bytes.len());
        }
        self.bytes.extend(chunk);
    }

    /// Gives up half of its memory for good.
    pub(super) fn halve(&mut self) {
        self.limit = self.memory() / 2;
        self.keep_last(self.limit);
        self.bytes.shrink_to(self.limit);
    }

    fn keep_last(&mut self, len: usize) {
        self.bytes.drain(..self.bytes.len().saturating_sub(len));
    }

    pub(super) fn memory(&self) -> usize {
        self.bytes.capacity()
    }

    /// The offset of the first byte that is kept.
    pub(super) fn first(&self) -> u64 {
        self.next - self.bytes.len() as u64
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    /// What is kept from `offset` on.
    pub(super) fn since(&self, offset: u64) -> Vec<u8> {
        let skip = usize::try_from(offset.saturating_sub(self.first())).unwrap_or(usize::MAX);
        let (front, back) = self.bytes.as_slices();
        let rest = [front.get(skip..), back.get(skip.saturating_sub(front.len())..)];
        rest.map(Option::unwrap_or_default).concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offset_reads_the_streams_own_bytes_as_the_tail_wraps_and_shrinks() {
        let mut tail = Tail { limit: 64, ..Tail::default() };
        let mut whole = Vec::new();
        for round in 0..200 {
            let chunk: Vec<u8> = (0..=250).cycle().skip(whole.len()).take(round * 7 % 83).collect();
            tail.push(&chunk);
            whole.extend(chunk);
            if round % 25 == 24 {
                tail.halve();
            }
            assert!(tail.memory() <= tail.limit);
            let first = whole.len().saturating_sub(tail.limit);
            assert_eq!((tail.first(), tail.next()), (first as u64, whole.len() as u64));
            for offset in first.saturating_sub(2)..=whole.len() {
                assert_eq!(tail.since(offset as u64), whole[offset.max(first)..]);
            }
        }
    }
}
