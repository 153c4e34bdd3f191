//! Finds the sequential readers of a stack, and what each will want next.

use std::ops::Range;

/// Beyond two more requests like the last, so that neither a reader nor its helpers run dry.
const MARGIN: u64 = 256 << 10;
const LEAST_AHEAD: u64 = 64 << 10;
const FURTHEST_AHEAD: u64 = 2 << 20;
/// A sequential reader skips what an upper layer hides.
const LONGEST_SKIP: u64 = 64 << 10;

/// The latest readers, most recent first.
#[derive(Default)]
pub(crate) struct Streams([Option<Stream>; 8]);

#[derive(Clone, Copy)]
struct Stream {
    start: u64,
    next: u64,
    /// What lies before this has been read or foretold.
    foretold: u64,
}

impl Streams {
    /// Notes a read. If it continues another, returns what is likely to follow, but no byte twice.
    pub(crate) fn follow(&mut self, read: &Range<u64>) -> Option<Range<u64>> {
        let continues = |it: &Stream| read.start.checked_sub(it.next).is_some_and(|gap| gap <= LONGEST_SKIP);
        let found = self.0.iter().position(|stream| stream.as_ref().is_some_and(continues));
        let place = found.unwrap_or(self.0.len() - 1);
        self.0[..=place].rotate_right(1);
        let (Some(_), Some(stream)) = (found, &mut self.0[0]) else {
            self.0[0] = Some(Stream { start: read.start, next: read.end, foretold: read.end });
            return None;
        };
        stream.next = read.end;
        let needed = (2 * (read.end - read.start) + MARGIN).min(FURTHEST_AHEAD);
        let window = ((read.end - stream.start) / 4).clamp(LEAST_AHEAD, needed);
        let ahead = read.end.max(stream.foretold)..read.end.saturating_add(window);
        // In steps, since each has to find and load its blocks.
        (ahead.end.saturating_sub(ahead.start) >= LEAST_AHEAD / 2).then(|| {
            stream.foretold = ahead.end;
            ahead
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u64 = 1 << 10;

    #[test]
    fn interleaved_readers_are_each_told_every_byte_once_and_never_too_far_ahead() {
        let mut streams = Streams::default();
        let mut readers = [(0, 4 * KIB), (1 << 30, 128 * KIB), (1 << 40, 1024 * KIB)].map(|it| (it, 0));
        for step in 0..64 {
            for ((start, len), told) in &mut readers {
                let read = *start + step * *len..*start + (step + 1) * *len;
                if let Some(ahead) = streams.follow(&read) {
                    assert_eq!(ahead.start, read.end.max(*told));
                    assert!(ahead.end <= read.end + FURTHEST_AHEAD);
                    *told = ahead.end;
                }
                assert!(step < 16 || *told >= read.end + *len, "the reader of {len} has run dry");
            }
        }
    }

    #[test]
    fn scattered_and_backward_reads_foretell_nothing() {
        let mut streams = Streams::default();
        for place in
            (0..32).map(|step| step * 1024 * KIB).chain((0..32).rev().map(|step| (1 << 30) + step * 4 * KIB))
        {
            assert_eq!(streams.follow(&(place..place + 4 * KIB)), None);
        }
    }
}
