//! Reads a ZFile's content, sharing the decoding of long and sequential reads with other cores.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::ZFile;
use super::buffer::Buffer;
use super::cache::{self, Block, CORES, Stored};
use crate::Error;
use crate::blob::{REREADS, Source, Wait};
use crate::extent::in_memory;

/// The most content whose stored form is read at once.
const BATCH: u64 = 1 << 20;
/// Less content than this is decoded before a helper has woken.
const WORTH_SHARING: u64 = 96 << 10;

/// The reads under way in this process. Once they fill the cores, helpers would only add work.
static READS: AtomicUsize = AtomicUsize::new(0);

/// The stored form of consecutive blocks.
struct Batch {
    blocks: Range<u64>,
    bytes: Arc<Buffer>,
}

/// What a read wants of one block.
struct Part<'a> {
    block: u64,
    skip: usize,
    wanted: &'a mut [u8],
    /// Whether the whole read is shorter than a block.
    is_small: bool,
}

impl ZFile {
    /// Has `range` decoded ahead of its reader, if a core is free and its stored form is at hand.
    pub(crate) fn expect(&self, range: Range<u64>) {
        let blocks = range.start / self.block_size..range.end.min(self.size).div_ceil(self.block_size);
        if self.may_share(READS.load(Ordering::Relaxed))
            && !blocks.is_empty()
            && let Ok(batch) = self.load(blocks.clone(), Wait::No)
        {
            self.offer(&batch, blocks);
        }
    }

    fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        let share = self.may_share(READS.fetch_add(1, Ordering::Relaxed));
        let outcome = self.read_blocks(buf, offset, wait, share);
        READS.fetch_sub(1, Ordering::Relaxed);
        outcome
    }

    /// Whether helpers may decode for a read, given the other reads under way.
    fn may_share(&self, other_reads: usize) -> bool {
        other_reads + 1 < *CORES && self.is_cacheable()
    }

    /// Without checksums, wrong bytes could stay here after their source has replaced them.
    fn is_cacheable(&self) -> bool {
        self.coding.has_crc
    }

    fn read_blocks(&self, mut buf: &mut [u8], mut offset: u64, wait: Wait, share: bool) -> Result<(), Error> {
        let len = buf.len() as u64;
        let (last, is_small) = ((offset + len).div_ceil(self.block_size), len < self.block_size);
        let (mut batch, mut put_off): (Option<Batch>, _) = (None, None);
        while !buf.is_empty() {
            let (block, skip) = (offset / self.block_size, in_memory(offset % self.block_size));
            let (wanted, rest) = buf.split_at_mut(buf.len().min(self.len_of(block) - skip));
            (offset, buf) = (offset + wanted.len() as u64, rest);
            let part = Part { block, skip, wanted, is_small };
            let found = match (self.take(&part), &batch) {
                (Some(found), _) => found,
                (None, Some(batch)) if batch.blocks.contains(&block) => {
                    Block::Stored(self.stored(batch, block))
                }
                (None, _) => {
                    let blocks = block..last.min(block + BATCH / self.block_size);
                    let batch = batch.insert(self.load(blocks.clone(), wait)?);
                    if share && (blocks.end - block - 1) * self.block_size >= WORTH_SHARING {
                        self.offer(batch, block + 1..blocks.end);
                    }
                    Block::Stored(self.stored(batch, block))
                }
            };
            // The read before this one may be under way. It ends in this block, and will keep it.
            if skip > 0 && !buf.is_empty() && matches!(found, Block::Stored(_)) {
                put_off = Some((part, found));
            } else {
                self.fill(part, &found, wait)?;
            }
        }
        if let Some((part, stored)) = put_off {
            let found = self.take(&part).unwrap_or(stored);
            self.fill(part, &found, wait)?;
        }
        Ok(())
    }

    /// Readers move forwards, so one that has reached a block's end is done with it.
    fn is_needed_again(&self, part: &Part) -> bool {
        part.skip + part.wanted.len() < self.len_of(part.block)
    }

    fn take(&self, part: &Part) -> Option<Block> {
        cache::take((self.id, part.block), self.is_needed_again(part))
    }

    fn fill(&self, part: Part, found: &Block, wait: Wait) -> Result<(), Error> {
        let (len, keep) = (self.len_of(part.block), self.is_needed_again(&part) && self.is_cacheable());
        let Part { block, skip, wanted, is_small } = part;
        match found {
            Block::Decoded(decoded) => wanted.copy_from_slice(&decoded[skip..][..wanted.len()]),
            Block::Stored(stored) if wanted.len() == len => {
                self.decode(stored.bytes(), block, wanted, wait)?
            }
            Block::Stored(stored) => {
                let mut decoded = Buffer::of(len);
                self.decode(stored.bytes(), block, &mut decoded, wait)?;
                wanted.copy_from_slice(&decoded[skip..][..wanted.len()]);
                if keep {
                    cache::keep((self.id, block), decoded, is_small);
                }
            }
        }
        Ok(())
    }

    fn len_of(&self, block: u64) -> usize {
        in_memory(self.block_size.min(self.size - block * self.block_size))
    }

    fn start_of(&self, block: u64) -> u64 {
        self.starts[in_memory(block)]
    }

    fn load(&self, blocks: Range<u64>, wait: Wait) -> Result<Batch, Error> {
        let origin = self.start_of(blocks.start);
        let mut bytes = Buffer::of(in_memory(self.start_of(blocks.end) - origin));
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
