//! Reads a ZFile's content, sharing the decoding of long and sequential reads with other cores.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::ZFile;
use super::cache::{self, Block, CORES, Stored};
use crate::Error;
use crate::blob::{REREADS, Source, Wait};
use crate::extent::in_memory;

/// The most content whose stored form is read at once.
const BATCH: u64 = 1 << 20;
/// Less content than this is decoded before a helper has woken.
const WORTH_SHARING: u64 = 96 << 10;
const LEAST_AHEAD: u64 = 64 << 10;
const FURTHEST_AHEAD: u64 = 1 << 20;
/// A sequential reader skips what higher layers hide.
const LONGEST_SKIP: u64 = 64 << 10;

/// The reads under way in this process. Once they fill the cores, helpers would only add work.
static READS: AtomicUsize = AtomicUsize::new(0);

/// The latest readers of a file, most recent first.
pub(super) type Streams = [Option<Stream>; 4];

#[derive(Clone, Copy)]
pub(super) struct Stream {
    start: u64,
    next: u64,
    /// The blocks before this one have been read or offered.
    offered: u64,
}

/// The stored form of consecutive blocks.
struct Batch {
    blocks: Range<u64>,
    bytes: Arc<Vec<u8>>,
}

impl ZFile {
    fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let cores_are_free = READS.fetch_add(1, Ordering::Relaxed) + 1 < *CORES;
        let outcome = self.read_blocks(buf, offset, wait, cores_are_free && self.is_cacheable());
        READS.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Without checksums, wrong bytes could stay here after their source has replaced them.
    fn is_cacheable(&self) -> bool {
        self.coding.has_crc
    }

    fn read_blocks(&self, mut buf: &mut [u8], mut offset: u64, wait: Wait, share: bool) -> Result<(), Error> {
        let range = offset..offset + buf.len() as u64;
        let last = range.end.div_ceil(self.block_size);
        let mut batch: Option<Batch> = None;
        while !buf.is_empty() {
            let (block, skip) = (offset / self.block_size, in_memory(offset % self.block_size));
            let (key, len) = ((self.id, block), self.len_of(block));
            let (wanted, rest) = buf.split_at_mut(buf.len().min(len - skip));
            (offset, buf) = (offset + wanted.len() as u64, rest);
            // Readers move forwards, so one that has reached a block's end is done with it.
            let needed_again = skip + wanted.len() < len;
            let stored = match (cache::take(key, needed_again), &batch) {
                (Some(Block::Decoded(decoded)), _) => {
                    wanted.copy_from_slice(&decoded[skip..][..wanted.len()]);
                    continue;
                }
                (Some(Block::Stored(stored)), _) => stored,
                (None, Some(batch)) if batch.blocks.contains(&block) => self.stored(batch, block),
                (None, _) => {
                    let blocks = block..last.min(block + BATCH / self.block_size);
                    let batch = batch.insert(self.load(blocks.clone(), wait)?);
                    if share && (blocks.end - block - 1) * self.block_size >= WORTH_SHARING {
                        self.offer(batch, block + 1..blocks.end);
                    }
                    self.stored(batch, block)
                }
            };
            if wanted.len() == len {
                self.decode(stored.bytes(), block, wanted, wait)?;
                continue;
            }
            let mut decoded = vec![0; len];
            self.decode(stored.bytes(), block, &mut decoded, wait)?;
            wanted.copy_from_slice(&decoded[skip..][..wanted.len()]);
            if needed_again && self.is_cacheable() {
                cache::keep(key, decoded, range.end - range.start < self.block_size);
            }
        }
        let ahead = self.follow(&range, share);
        if !ahead.is_empty()
            && let Ok(batch) = self.load(ahead.clone(), Wait::No)
        {
            self.offer(&batch, ahead);
        }
        Ok(())
    }

    /// Notes a read. Returns the blocks to decode ahead of it, if it continues another.
    fn follow(&self, read: &Range<u64>, share: bool) -> Range<u64> {
        let mut streams = self.streams.lock();
        let continues = |it: &Stream| (it.next..=it.next + LONGEST_SKIP).contains(&read.start);
        let found = streams.iter().position(|stream| stream.as_ref().is_some_and(continues));
        let place = found.unwrap_or(streams.len() - 1);
        streams[..=place].rotate_right(1);
        let first = read.end.div_ceil(self.block_size);
        let (Some(_), Some(stream)) = (found, &mut streams[0]) else {
            streams[0] = Some(Stream { start: read.start, next: read.end, offered: first });
            return 0..0;
        };
        stream.next = read.end;
        if !share {
            return 0..0;
        }
        // It grows slowly, because a deep stack has such a window in each of its layers.
        let window = ((read.end - stream.start) / 8).clamp(LEAST_AHEAD, FURTHEST_AHEAD);
        let end = (read.end + window).min(self.size).div_ceil(self.block_size);
        let ahead = first.max(stream.offered)..end;
        stream.offered = stream.offered.max(end);
        ahead
    }

    fn len_of(&self, block: u64) -> usize {
        in_memory(self.block_size.min(self.size - block * self.block_size))
    }

    fn start_of(&self, block: u64) -> u64 {
        self.starts[in_memory(block)]
    }

    fn load(&self, blocks: Range<u64>, wait: Wait) -> Result<Batch, Error> {
        let origin = self.start_of(blocks.start);
        let mut bytes = vec![0; in_memory(self.start_of(blocks.end) - origin)];
        self.blob.read(&mut bytes, origin, wait)?;
        Ok(Batch { blocks, bytes: bytes.into() })
    }

    fn stored(&self, batch: &Batch, block: u64) -> Stored {
        let within = |block| in_memory(self.start_of(block) - self.start_of(batch.blocks.start));
        Stored { batch: batch.bytes.clone(), place: within(block)..within(block + 1) }
    }

    fn offer(&self, batch: &Batch, blocks: Range<u64>) {
        let describe = |block| ((self.id, block), self.stored(batch, block), self.len_of(block));
        cache::offer(self.coding, blocks.map(describe));
    }

    /// Reads the block again if `stored` is damaged.
    fn decode(&self, stored: &[u8], block: u64, out: &mut [u8], wait: Wait) -> Result<(), Error> {
        let Err(mut problem) = self.coding.decode(stored, out) else { return Ok(()) };
        let (at, mut again) = (self.start_of(block), vec![0; stored.len()]);
        // The first round forgets nothing: an earlier block of the batch may have had these bytes
        // replaced already. The last forgets too, so that what is wrong stays in no cache.
        for _ in (0..=REREADS).filter(|_| wait == Wait::Yes) {
            self.blob.read_at(&mut again, at)?;
            match self.coding.decode(&again, out) {
                Ok(()) => return Ok(()),
                Err(found) => problem = found,
            }
            if !self.blob.forget(at, stored.len() as u64) {
                break;
            }
        }
        Err(self.blob.damaged(at, problem))
    }
}

/// Only ever read through a [`Blob`](crate::blob::Blob), which keeps requests within `size`.
impl Source for ZFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read(buf, offset, Wait::Yes).map_err(io::Error::other)
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        self.read(buf, offset, Wait::No).is_ok()
    }
}
