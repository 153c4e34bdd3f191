//! Writes a ZFile in one pass, holding only its jump table.

use std::io;

use super::Label;
use super::{
    BLOCK_CRC_SEED, Codec, DATA_FILE, HAS_CRCS, HEADER, HEADER_IS_FINAL, LABEL_LEN, MAGIC, SEALED, crc,
};

const ZSTD_LEVEL: i32 = 3;
const LABEL_BYTES_USED: u32 = 96;

pub(crate) struct Encoder {
    codec: Codec,
    block_size: u32,
    zstd: zstd::bulk::Compressor<'static>,
    scratch: Vec<u8>,
    table: Vec<u8>,
    /// Bytes taken in.
    size: u64,
    /// Where the next block goes.
    end: u64,
}

impl Encoder {
    /// The room to leave for the header, which is known last.
    pub(crate) const HEADER_LEN: u64 = LABEL_LEN;

    pub(crate) fn new(codec: Codec, block_size: u32) -> io::Result<Self> {
        let zstd = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        let scratch = vec![0; 2 * block_size as usize];
        Ok(Self { codec, block_size, zstd, scratch, table: Vec::new(), size: 0, end: LABEL_LEN })
    }

    /// Appends the stored form of `bytes` to `out`. Only the last call may end inside a block.
    pub(crate) fn encode(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        assert!(self.size.is_multiple_of(self.block_size.into()), "a short block came before");
        for block in bytes.chunks(self.block_size as usize) {
            let scratch = &mut self.scratch[..];
            let len = match self.codec {
                Codec::Lz4 => lz4_flex::block::compress_into(block, scratch).map_err(io::Error::other)?,
                Codec::Zstd => self.zstd.compress_to_buffer(block, scratch)?,
            };
            out.extend_from_slice(&scratch[..len]);
            out.extend_from_slice(&crc(BLOCK_CRC_SEED, &scratch[..len]).to_le_bytes());
            let stored = u32::try_from(len + 4).expect("the block fits its buffer");
            self.table.extend_from_slice(&stored.to_le_bytes());
            self.end += u64::from(stored);
        }
        self.size += bytes.len() as u64;
        Ok(())
    }

    /// The header, and what follows the last block.
    pub(crate) fn finish(self) -> (Label, Vec<u8>) {
        // Readers check a header's checksum and not a trailer's, so the header gets the final values.
        let header = self.label(HEADER | HEADER_IS_FINAL | DATA_FILE);
        let trailer = self.label(DATA_FILE | SEALED);
        (header, [&self.table[..], &trailer].concat())
    }

    fn label(&self, flags: u64) -> Label {
        let mut label = [0; 512];
        let mut put = |at: usize, bytes: &[u8]| label[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, MAGIC);
        put(24, &LABEL_BYTES_USED.to_le_bytes());
        put(32, &(flags | HAS_CRCS).to_le_bytes());
        put(40, &self.end.to_le_bytes());
        put(48, &(self.table.len() as u64 / 4).to_le_bytes());
        put(56, &self.size.to_le_bytes());
        put(64, &crc(0, &self.table).to_le_bytes());
        put(72, &self.block_size.to_le_bytes());
        put(76, &[self.codec as u8]);
        put(88, &[1]);
        let sum = crc(0, &label);
        label[28..32].copy_from_slice(&sum.to_le_bytes());
        label
    }
}
