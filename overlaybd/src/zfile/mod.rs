//! ZFile: a layer compressed in independent blocks, with a table of their stored lengths.

mod encoder;

use std::cell::RefCell;
use std::io;
use std::sync::Arc;

use serde::Serialize;

pub(crate) use self::encoder::Encoder;
use crate::blob::{Blob, REREADS, Source, u32_at, u64_at};
use crate::extent::in_memory;
use crate::{Compression, Error};

const MAGIC: &[u8; 24] = b"ZFile\0\x01\0tuji.yyf@Alibaba";
const LABEL_LEN: u64 = 512;
type Label = [u8; 512];

const HEADER: u64 = 0x01;
const DATA_FILE: u64 = 0x02;
const SEALED: u64 = 0x04;
const HEADER_IS_FINAL: u64 = 0x08;
/// Without this flag, old writers left junk in the label's and the table's CRC fields.
const HAS_CRCS: u64 = 0x10;
const BLOCK_CRC_SEED: u32 = 100_007;
const BLOCK_SIZES: std::ops::RangeInclusive<u64> = 512..=65536;

/// How the blocks of a ZFile are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Codec {
    /// The bare lz4 block format.
    Lz4 = 1,
    /// One zstd frame for each block, written at level 3.
    Zstd = 2,
}

struct ZFile {
    blob: Blob,
    codec: Codec,
    block_size: u64,
    blocks_have_crc: bool,
    size: u64,
    /// Where each block starts, and then where the last one ends.
    starts: Vec<u64>,
}

/// CRC-32C with neither of the standard inversions.
fn crc(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// The decompressed view of `blob`, or `blob` itself if it is not a ZFile.
pub(crate) fn unwrap(blob: Blob) -> Result<(Blob, Option<Compression>), Error> {
    let header: Label = blob.read_array(0)?;
    if !header.starts_with(MAGIC) {
        return Ok((blob, None));
    }
    let path = blob.path.clone();
    let file = ZFile::open(blob, &header)?;
    let ZFile { size, codec, block_size, blocks_have_crc: checksums, .. } = file;
    let compression = Compression { codec, block_size, blocks: size.div_ceil(block_size), checksums };
    Ok((Blob::sized(&path, Arc::new(file), size), Some(compression)))
}

/// The header or the trailer, whichever holds the final values, and its offset.
fn final_label(blob: &Blob, header: &Label) -> Result<(Label, u64), Error> {
    let flags = u64_at(header, 32);
    let mut summed = *header;
    summed[28..32].fill(0);
    if flags & HAS_CRCS != 0 && crc(0, &summed) != u32_at(header, 28) {
        return Err(blob.damaged(28, "the ZFile header fails its checksum"));
    }
    if flags & HEADER_IS_FINAL != 0 {
        return Ok((*header, 0));
    }
    let at = blob.len - LABEL_LEN;
    let trailer: Label = blob.read_array(at)?;
    if !trailer.starts_with(MAGIC) || u64_at(&trailer, 32) & HEADER != 0 {
        return Err(blob.damaged(at, "there is no ZFile trailer: the file is cut short"));
    }
    Ok((trailer, at))
}

impl ZFile {
    fn open(blob: Blob, header: &Label) -> Result<Self, Error> {
        let (label, at) = final_label(&blob, header)?;
        let unsupported = |feature| Error::Unsupported { path: blob.path.clone(), feature };
        let codec = match label[76] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(unsupported(format!("ZFile codec {other}"))),
        };
        if label[78] != 0 {
            return Err(unsupported("a ZFile dictionary".into()));
        }
        let (table, blocks, size) = (u64_at(&label, 40), u64_at(&label, 48), u64_at(&label, 56));
        let block_size = u64::from(u32_at(&label, 72));
        if !BLOCK_SIZES.contains(&block_size) {
            return Err(blob.damaged(at + 72, format!("the block size is {block_size}")));
        }
        if blocks != size.div_ceil(block_size) {
            return Err(blob.damaged(at + 48, format!("{blocks} blocks cannot hold {size} bytes")));
        }

        let blocks_have_crc = label[88] != 0;
        // Incompressible data grows, but by far less than this.
        let plausible = if blocks_have_crc { 5 } else { 1 }..=2 * block_size;
        let mut next = LABEL_LEN + u64::from(u32_at(&label, 84));
        let mut starts = vec![next];
        let mut table_crc = 0;
        blob.read_table(table, blocks, |entry: &[u8; 4], offset| {
            let stored = u64::from(u32::from_le_bytes(*entry));
            next += stored;
            if !plausible.contains(&stored) || next > table {
                return Err(blob.damaged(offset, format!("a block's length is {stored}")));
            }
            table_crc = crc(table_crc, entry);
            starts.push(next);
            Ok(())
        })?;
        if u64_at(&label, 32) & HAS_CRCS != 0 && table_crc != u32_at(&label, 64) {
            return Err(blob.damaged(table, "the jump table fails its checksum"));
        }
        Ok(Self { blob, codec, block_size, blocks_have_crc, size, starts })
    }

    fn read(&self, mut buf: &mut [u8], mut offset: u64) -> Result<(), Error> {
        const BATCH: u64 = 1 << 20;
        let (mut stored, mut partial) = (Vec::new(), Vec::new());
        while !buf.is_empty() {
            let end = offset + BATCH.min(buf.len() as u64);
            let blocks = offset / self.block_size..end.div_ceil(self.block_size);
            let start_of = |block| self.starts[in_memory(block)];
            let origin = start_of(blocks.start);
            stored.resize(in_memory(start_of(blocks.end) - origin), 0);
            self.blob.read_at(&mut stored, origin)?;
            for block in blocks {
                let at = start_of(block);
                let bytes = &stored[in_memory(at - origin)..in_memory(start_of(block + 1) - origin)];
                let first = block * self.block_size;
                let len = in_memory(self.block_size.min(self.size - first));
                let skip = in_memory(offset - first);
                let (wanted, rest) = buf.split_at_mut(buf.len().min(len - skip));
                if wanted.len() == len {
                    self.decode_or_reread(bytes, at, wanted)?;
                } else {
                    partial.resize(len, 0);
                    self.decode_or_reread(bytes, at, &mut partial)?;
                    wanted.copy_from_slice(&partial[skip..skip + wanted.len()]);
                }
                offset += wanted.len() as u64;
                buf = rest;
            }
        }
        Ok(())
    }

    fn decode_or_reread(&self, stored: &[u8], at: u64, block: &mut [u8]) -> Result<(), Error> {
        let Err(mut damage) = self.decode(stored, at, block) else { return Ok(()) };
        let mut again = vec![0; stored.len()];
        // The first round forgets nothing: an earlier block of the batch may have had these bytes
        // replaced already. The last forgets too, so that what is wrong stays in no cache.
        for _ in 0..=REREADS {
            self.blob.read_at(&mut again, at)?;
            match self.decode(&again, at, block) {
                Ok(()) => return Ok(()),
                Err(error) => damage = error,
            }
            if !self.blob.forget(at, stored.len() as u64) {
                break;
            }
        }
        Err(damage)
    }

    fn decode(&self, mut stored: &[u8], at: u64, block: &mut [u8]) -> Result<(), Error> {
        thread_local! {
            static ZSTD: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
        }
        if self.blocks_have_crc {
            let (compressed, expected) = stored.split_at(stored.len() - 4);
            if crc(BLOCK_CRC_SEED, compressed) != u32_at(expected, 0) {
                return Err(self.blob.damaged(at, "a compressed block fails its checksum"));
            }
            stored = compressed;
        }
        let len = match self.codec {
            Codec::Lz4 => lz4_flex::block::decompress_into(stored, block).ok(),
            Codec::Zstd => ZSTD.with_borrow_mut(|it| it.decompress_to_buffer(stored, block).ok()),
        };
        if len != Some(block.len()) {
            return Err(self.blob.damaged(at, "a block does not decompress to its size"));
        }
        Ok(())
    }
}

/// Only ever read through a [`Blob`], which keeps requests within `size`.
impl Source for ZFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read(buf, offset).map_err(io::Error::other)
    }
}
