//! A batch's body, before it is spread over sectors. Integers are little-endian.
//!
//! ```text
//! batch       before_lsn:u64 before_hash[32] after_hash[32] count:u32 (records | compressed)
//! records     (length:u32 bytes)*
//! compressed  records_length:u32 length:u32 lz4_block          if the count has its top bit set
//! ```
//!
//! Each byte of a segment reaches the disk twice, first as a zero. With many writers that is much of
//! a commit's time, and their records are much alike, so large batches are compressed.

use std::borrow::Cow;

use crate::format::{Fields, footprint, short};
use crate::{Entry, Hash, Head, Lsn};

/// Before compression.
pub(crate) const MAX_BATCH_BYTES: usize = 256 << 20;

const HEADER: usize = 76;
const COMPRESSED: u32 = 1 << 31;
/// A sync writes at least one page anyway.
const WORTH_COMPRESSING: usize = 4096;
/// No LZ4 block grows by more.
const MOST_EXPANSION: usize = 255;

/// Records that are committed together.
pub(crate) struct Batch {
    pub(crate) before: Head,
    pub(crate) after: Head,
    pub(crate) entries: Vec<Entry>,
}

impl Batch {
    /// The size that [`MAX_BATCH_BYTES`] limits.
    pub(crate) fn size(records: &[impl AsRef<[u8]>]) -> usize {
        let sizes = records.iter().map(|record| 4 + record.as_ref().len());
        sizes.fold(HEADER, usize::saturating_add)
    }

    pub(crate) fn encode(before: Head, records: &[impl AsRef<[u8]>]) -> (Vec<u8>, Head) {
        let (size, records) = (Self::size(records), records.iter().map(AsRef::as_ref));
        let after = records.clone().fold(before, Head::extend);

        let mut body = Vec::with_capacity(size);
        body.extend(before.lsn.0.to_le_bytes());
        body.extend(before.hash.0);
        body.extend(after.hash.0);
        body.extend(short(records.len()));
        for record in records {
            body.extend(short(record.len()));
            body.extend_from_slice(record);
        }
        let compressed = (size > WORTH_COMPRESSING).then(|| compress(&body));
        (compressed.filter(|it| footprint(it) < footprint(&body)).unwrap_or(body), after)
    }

    /// The chain before and after a batch, as the data of its first sector has them.
    pub(crate) fn claimed(data: &[u8]) -> Option<(Head, Head)> {
        header(&mut Fields(data)).map(|(before, after, _)| (before, after))
    }

    /// Parses the joined data of a batch's sectors, if its records give the hash it claims.
    pub(crate) fn decode(body: &[u8]) -> Option<Self> {
        let mut fields = Fields(body);
        let (before, claimed, is_compressed) = header(&mut fields)?;
        claimed.lsn.0.checked_add(1)?;
        let records = if is_compressed { Cow::Owned(decompress(fields)?) } else { Cow::Borrowed(fields.0) };
        let (mut fields, mut after, mut entries) = (Fields(&records), before, Vec::new());
        while after.lsn < claimed.lsn {
            let length = fields.u32()? as usize;
            let payload = fields.0.split_off(..length)?.to_vec();
            after = after.extend(&payload);
            let Head { lsn, hash } = after;
            entries.push(Entry { lsn, hash, payload });
        }
        (!entries.is_empty() && after == claimed).then_some(Self { before, after, entries })
    }
}

/// The chain before and after, and whether the records are compressed.
fn header(fields: &mut Fields) -> Option<(Head, Head, bool)> {
    let (before, hash, count) = (fields.head()?, Hash(fields.array()?), fields.u32()?);
    let lsn = Lsn(before.lsn.0.checked_add((count & !COMPRESSED).into())?);
    Some((before, Head { lsn, hash }, count & COMPRESSED != 0))
}

fn compress(body: &[u8]) -> Vec<u8> {
    let (header, records) = body.split_at(HEADER);
    let block = lz4_flex::block::compress(records);
    let mut compressed = [header, &short(records.len()), &short(block.len()), &block].concat();
    compressed[HEADER - 1] |= COMPRESSED.to_le_bytes()[3];
    compressed
}

fn decompress(mut fields: Fields) -> Option<Vec<u8>> {
    let (size, length) = (fields.u32()? as usize, fields.u32()? as usize);
    let block = fields.0.get(..length)?;
    let is_possible = size <= MAX_BATCH_BYTES.min(length.saturating_mul(MOST_EXPANSION));
    is_possible.then(|| lz4_flex::block::decompress(block, size).ok())?
}
