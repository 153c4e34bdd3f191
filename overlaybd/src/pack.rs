//! Rewrites a layer in the form that every implementation reads: live data only, in the disk's
//! order, in the wrappers that were asked for.
//!
//! The new index is worked out first. The file is then one pass over it, in bounded memory.

use std::path::Path;

use uuid::Uuid;

use crate::extent::{self, BLOCK, Extent, in_memory, push_joined};
use crate::lsmt::{self, LABEL_LEN, Label};
use crate::writer::Draft;
use crate::zfile::Encoder;
use crate::{Codec, Error, Layer, tar};

/// Upstream overlaybd refuses a layer with more.
const MOST_RECORDS: u64 = 1_000_000;
/// To get below that, ranges of zeros up to each of these lengths in turn are stored as data.
const ZEROS_WORTH_STORING: [u64; 4] = [0, 4 << 10, 16 << 10, 64 << 10];
/// A multiple of every block size.
const BATCH: usize = 1 << 20;

/// The wrappers around a packed layer. The default is what a registry gets: zstd, in tar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// How to compress, or `None` for no ZFile.
    pub codec: Option<Codec>,
    /// The bytes compressed at a time: 4096, 8192, 16384 or 32768.
    pub block_size: u32,
    pub tar: bool,
    /// Whether to keep to upstream's limit of 1,000,000 records, which aenv itself does not have.
    pub portable: bool,
}

impl Default for Packing {
    fn default() -> Self {
        Self { codec: Some(Codec::Zstd), block_size: 32 << 10, tar: true, portable: true }
    }
}

impl Packing {
    /// Bare LSMT, with any number of records.
    pub const PLAIN: Self = Self { codec: None, block_size: 32 << 10, tar: false, portable: false };
}

pub fn pack(input: &Path, output: &Path, packing: Packing) -> Result<(), Error> {
    Layer::open(input)?.pack(output, packing)
}

impl Layer {
    /// Writes this layer to `output`. The same layer gives the same bytes, whatever its wrappers.
    ///
    /// `output` is replaced by a rename, and is as it was on error. Making it durable is up to the
    /// caller.
    pub fn pack(&self, output: &Path, packing: Packing) -> Result<(), Error> {
        let refuse = |problem| Error::Pack { path: self.blob.path.clone(), problem };
        if ![4096, 8192, 16384, 32768].contains(&packing.block_size) {
            let size = packing.block_size;
            return Err(refuse(format!("the block size is {size}: use 4096, 8192, 16384 or 32768")));
        }
        let old = Label::read(&self.blob, 0)?;
        let kept = |text: [u8; 36]| if Uuid::try_parse_ascii(&text).is_ok() { text } else { [0; 36] };
        let header = Label {
            uuid: kept(old.uuid),
            parent_uuid: kept(old.parent_uuid),
            ..Label::header(lsmt::DATA_FILE | lsmt::SEALED, self.size)
        };
        let content = Content { layers: &[self], extents: &self.extents, header };
        let mut indexes = ZEROS_WORTH_STORING.into_iter().map(|zeros| content.index(zeros));
        let index = indexes.find(|index| !packing.portable || lsmt::count_records(index) <= MOST_RECORDS);
        // Gaps cannot be filled: the layers beneath show through them.
        let index = index.ok_or_else(|| {
            refuse(format!(
                "it needs {} index records, and other implementations read at most {MOST_RECORDS}: \
                 flatten it with the layers beneath it",
                lsmt::count_records(&content.index(0))
            ))
        })?;
        content.write(&index, output, packing)
    }
}

/// What a new layer is to hold.
pub(crate) struct Content<'a> {
    pub(crate) layers: &'a [&'a Layer],
    /// Sorted, and pointing into `layers`.
    pub(crate) extents: &'a [Extent],
    pub(crate) header: Label,
}

impl Content<'_> {
    /// Where everything goes in the new layer, if up to `stored_zeros` zeros count as data.
    pub(crate) fn index(&self, stored_zeros: u64) -> Vec<Extent> {
        let (mut index, mut end) = (Vec::new(), LABEL_LEN);
        for extent in self.extents {
            let range = extent.start..extent.end;
            if extent.is_zeroed() && extent.len() > stored_zeros {
                push_joined(&mut index, Extent::zeroed(range));
                continue;
            }
            // A block of the disk is one block of the file, and so in one compressed block.
            let position = end + extent.start.wrapping_sub(end) % BLOCK;
            push_joined(&mut index, Extent::data(range, position));
            end = position + extent.len();
        }
        index
    }

    pub(crate) fn write(&self, index: &[Extent], output: &Path, packing: Packing) -> Result<(), Error> {
        let mut sink = Sink::create(output, packing)?;
        sink.put(&self.header.encode())?;
        for target in index.iter().filter(|target| !target.is_zeroed()) {
            sink.zeros(target.position - sink.taken)?;
            for part in extent::overlapping(self.extents, target.start..target.end) {
                let blob = &self.layers[part.layer].blob;
                match part.is_zeroed() {
                    true => sink.zeros(part.len())?,
                    false => sink.fill(part.len(), |buf, done| blob.read_at(buf, part.position + done))?,
                }
            }
        }
        sink.zeros(sink.taken.next_multiple_of(BLOCK) - sink.taken)?;
        sink.put(&self.header.encode_ending(index, sink.taken))?;
        sink.finish()
    }
}

/// Takes the bytes of an LSMT file in order, and stores them in their wrappers.
struct Sink {
    draft: Draft,
    tar: bool,
    encoder: Option<Encoder>,
    batch: Vec<u8>,
    batch_len: usize,
    compressed: Vec<u8>,
    /// Bytes of LSMT so far.
    taken: u64,
    /// Where the next batch goes in the file.
    stored: u64,
}

impl Sink {
    fn create(path: &Path, packing: Packing) -> Result<Self, Error> {
        let encoder = packing.codec.map(|codec| Encoder::new(codec, packing.block_size));
        let encoder = encoder.transpose().map_err(Error::create(path))?;
        let payload = if packing.tar { tar::PAYLOAD_AT } else { 0 };
        Ok(Self {
            draft: Draft::create(path)?,
            tar: packing.tar,
            stored: payload + encoder.as_ref().map_or(0, |_| Encoder::HEADER_LEN),
            encoder,
            batch: vec![0; BATCH],
            batch_len: 0,
            compressed: Vec::new(),
            taken: 0,
        })
    }

    fn put(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.fill(bytes.len() as u64, |buf, done| {
            buf.copy_from_slice(&bytes[in_memory(done)..][..buf.len()]);
            Ok(())
        })
    }

    fn zeros(&mut self, len: u64) -> Result<(), Error> {
        self.fill(len, |buf, _| {
            buf.fill(0);
            Ok(())
        })
    }

    /// Takes `len` bytes from `read`, which is told how many it has given so far.
    fn fill(&mut self, len: u64, read: impl Fn(&mut [u8], u64) -> Result<(), Error>) -> Result<(), Error> {
        let mut done = 0;
        while done < len {
            let step = (len - done).min((BATCH - self.batch_len) as u64);
            read(&mut self.batch[self.batch_len..][..in_memory(step)], done)?;
            self.batch_len += in_memory(step);
            done += step;
            if self.batch_len == BATCH {
                self.store_batch()?;
            }
        }
        self.taken += len;
        Ok(())
    }

    fn store_batch(&mut self) -> Result<(), Error> {
        let mut bytes = &self.batch[..self.batch_len];
        if let Some(encoder) = &mut self.encoder {
            self.compressed.clear();
            let encoded = encoder.encode(bytes, &mut self.compressed);
            encoded.map_err(Error::write(&self.draft.path, self.stored))?;
            bytes = &self.compressed;
        }
        self.draft.trickle_at(bytes, self.stored)?;
        self.stored += bytes.len() as u64;
        self.batch_len = 0;
        Ok(())
    }

    fn finish(mut self) -> Result<(), Error> {
        self.store_batch()?;
        let payload = if self.tar { tar::PAYLOAD_AT } else { 0 };
        let mut len = self.stored;
        if let Some((header, ending)) = self.encoder.map(Encoder::finish) {
            self.draft.write_at(&header, payload)?;
            self.draft.write_at(&ending, len)?;
            len += ending.len() as u64;
        }
        if self.tar {
            self.draft.write_at(&tar::encode_start(len - payload), 0)?;
            len = tar::archive_len(len - payload);
        }
        self.draft.publish(len)
    }
}
