//! ZFile: a layer compressed in independent blocks, with a table of their stored lengths.

mod buffer;
mod cache;
mod encoder;
mod reader;

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

pub(crate) use self::encoder::Encoder;
use crate::blob::{Blob, u32_at, u64_at};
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Codec {
    /// The bare lz4 block format.
    Lz4 = 1,
    /// One zstd frame for each block, written at level 3.
    Zstd = 2,
}

/// How a file's blocks are stored.
#[derive(Clone, Copy)]
struct Coding {
    codec: Codec,
    has_crc: bool,
}

pub(crate) struct ZFile {
    /// Names its blocks in the cache, and is never used again.
    id: u64,
    blob: Blob,
    coding: Coding,
    block_size: u64,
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
    let ZFile { size, block_size, coding: Coding { codec, has_crc: checksums }, .. } = file;
    let compression = Compression { codec, block_size, blocks: size.div_ceil(block_size), checksums };
    Ok((Blob::decoding(&path, file, size), Some(compression)))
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
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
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
        let (id, coding) =
            (NEXT_ID.fetch_add(1, Ordering::Relaxed), Coding { codec, has_crc: blocks_have_crc });
        Ok(Self { id, blob, coding, block_size, size, starts })
    }
}

impl Coding {
    /// Fills `block` exactly, or says what is wrong with `stored`.
    fn decode(self, mut stored: &[u8], block: &mut [u8]) -> Result<(), &'static str> {
        thread_local! {
            static ZSTD: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
        }
        if self.has_crc {
            let (compressed, expected) = stored.split_at(stored.len() - 4);
            if crc(BLOCK_CRC_SEED, compressed) != u32_at(expected, 0) {
                return Err("a compressed block fails its checksum");
            }
            stored = compressed;
        }
        let len = match self.codec {
            Codec::Lz4 => lz4_flex::block::decompress_into(stored, block).ok(),
            Codec::Zstd => ZSTD.with_borrow_mut(|it| it.decompress_to_buffer(stored, block).ok()),
        };
        if len != Some(block.len()) {
            return Err("a block does not decompress to its size");
        }
        Ok(())
    }
}
