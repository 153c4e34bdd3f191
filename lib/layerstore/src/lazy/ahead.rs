//! Decides what to read ahead. No I/O happens here.
//!
//! Many guests share a layer, so several streams are followed at once. A stream reads ahead at most
//! half of what it has read in sequence, so scattered reads fetch nothing that they do not need.

use std::{collections::VecDeque, ops::Range};

const STREAMS: usize = 16;
/// Parallel requests of one reader arrive out of order, by up to this many chunks.
const DISORDER: u64 = 2;

struct Stream {
    /// The chunks that were read.
    read: Range<u64>,
    /// Where read-ahead has got to.
    asked: u64,
}

/// The most recently used comes first.
#[derive(Default)]
pub(super) struct Streams(VecDeque<Stream>);

impl Streams {
    /// Notes a read of `chunks`. Returns those to fetch ahead, up to `most()` past it.
    pub(super) fn note(&mut self, chunks: Range<u64>, most: impl FnOnce() -> u64) -> Range<u64> {
        let continued = |it: &Stream| chunks.start <= it.read.end && it.read.end <= chunks.end + DISORDER;
        let Some(mut stream) = self.0.iter().position(continued).and_then(|place| self.0.remove(place))
        else {
            self.0.truncate(STREAMS - 1);
            // One read, however long, is no sequence yet.
            self.0.push_front(Stream { read: chunks.end - 1..chunks.end, asked: 0 });
            return 0..0;
        };
        let mut ahead = 0..0;
        if chunks.end > stream.read.end {
            stream.read.end = chunks.end;
            let window = ((chunks.end - stream.read.start - 1) / 2).min(most());
            let from = stream.asked.max(chunks.end);
            // Waiting until half of the window is used up keeps the requests large.
            if from - chunks.end <= window / 2 {
                ahead = from..chunks.end + window;
                stream.asked = ahead.end;
            }
        }
        self.0.push_front(stream);
        ahead
    }
}
