//! The bytes of an LSMT file: header, data, index of 16-byte records, trailer.

use std::path::Path;

use uuid::Uuid;

use crate::Error;
use crate::blob::{Blob, u32_at, u64_at};
use crate::extent::{BLOCK, Extent, ExtentMap, SECTOR, in_memory, push_joined};

/// The length of the header and of the trailer, which share one layout.
pub(crate) const LABEL_LEN: u64 = 4096;
pub(crate) const RECORD_LEN: usize = 16;

pub(crate) const HEADER: u32 = 0x01;
pub(crate) const DATA_FILE: u32 = 0x02;
pub(crate) const SEALED: u32 = 0x04;
const SPARSE: u32 = 0x10;
/// Marks an upper layer that is rewritten in place.
pub(crate) const HYBRID: u32 = 0x20;
const KIND: u32 = HEADER | DATA_FILE | SEALED;

const MAGIC: &[u8; 24] =
    b"LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const LABEL_BYTES_USED: u32 = 390;
const VERSION: u8 = 1;

const START_BITS: u32 = 50;
const START_MASK: u64 = (1 << START_BITS) - 1;
const ZEROED: u64 = 1 << 55;
/// The format allows 16383 sectors. Stopping at whole blocks keeps split records aligned.
const LONGEST_RECORD: u64 = 16376 * SECTOR;
pub(crate) const FILLER: [u8; RECORD_LEN] = (START_MASK as u128).to_le_bytes();
const LARGEST_DISK: u64 = START_MASK * SECTOR;

pub(crate) fn check_size(path: &Path, size: u64) -> Result<(), Error> {
    if size.is_multiple_of(SECTOR) && size <= LARGEST_DISK {
        Ok(())
    } else {
        Err(Error::Size { path: path.into(), size })
    }
}

/// A header or a trailer.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub(crate) flags: u32,
    pub(crate) index_position: u64,
    pub(crate) records: u64,
    pub(crate) virtual_size: u64,
    /// As text, which other writers spell in either case.
    pub(crate) uuid: [u8; 36],
    pub(crate) parent_uuid: [u8; 36],
}

impl Label {
    /// The header of a new layer.
    pub(crate) fn header(flags: u32, virtual_size: u64) -> Self {
        let mut uuid = [0; 36];
        Uuid::new_v4().hyphenated().encode_lower(&mut uuid);
        Self {
            flags: flags | HEADER,
            index_position: 0,
            records: 0,
            virtual_size,
            uuid,
            parent_uuid: [0; 36],
        }
    }

    pub(crate) fn read(blob: &Blob, offset: u64) -> Result<Self, Error> {
        let bytes = blob.read_array::<134>(offset)?;
        if !bytes.starts_with(MAGIC) {
            let problem = match offset {
                0 => "there is no LSMT header",
                _ => "there is no LSMT trailer: the file is cut short or was never sealed",
            };
            return Err(blob.damaged(offset, problem));
        }
        if bytes[132] > VERSION {
            let feature = format!("LSMT version {}", bytes[132]);
            return Err(Error::Unsupported { path: blob.path.clone(), feature });
        }
        let virtual_size = u64_at(&bytes, 48);
        if virtual_size > LARGEST_DISK {
            return Err(blob.damaged(offset + 48, format!("the disk size is {virtual_size}")));
        }
        let text_at = |at: usize| *bytes[at..].first_chunk().expect("the field is inside the label");
        Ok(Self {
            flags: u32_at(&bytes, 28),
            index_position: u64_at(&bytes, 32),
            records: u64_at(&bytes, 40),
            virtual_size,
            uuid: text_at(56),
            parent_uuid: text_at(93),
        })
    }

    pub(crate) fn is_sparse_upper(&self) -> bool {
        self.flags & (KIND | SPARSE) == HEADER | DATA_FILE | SPARSE
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![0; in_memory(LABEL_LEN)];
        bytes[..24].copy_from_slice(MAGIC);
        bytes[24..28].copy_from_slice(&LABEL_BYTES_USED.to_le_bytes());
        bytes[28..32].copy_from_slice(&self.flags.to_le_bytes());
        bytes[32..40].copy_from_slice(&self.index_position.to_le_bytes());
        bytes[40..48].copy_from_slice(&self.records.to_le_bytes());
        bytes[48..56].copy_from_slice(&self.virtual_size.to_le_bytes());
        bytes[56..92].copy_from_slice(&self.uuid);
        bytes[93..129].copy_from_slice(&self.parent_uuid);
        bytes[132..134].copy_from_slice(&[VERSION, 1]);
        bytes
    }

    /// The index and trailer that finish the layer with this header, to be stored at `position`.
    pub(crate) fn encode_ending(&self, extents: &[Extent], position: u64) -> Vec<u8> {
        let mut bytes = encode_records(extents);
        while !(bytes.len() as u64).is_multiple_of(BLOCK) {
            bytes.extend_from_slice(&FILLER);
        }
        let trailer = Self {
            flags: (self.flags & !HEADER) | SEALED,
            index_position: position,
            records: (bytes.len() / RECORD_LEN) as u64,
            ..*self
        };
        bytes.extend_from_slice(&trailer.encode());
        bytes
    }
}

/// How many records [`Label::encode_ending`] writes, filler included.
pub(crate) fn count_records(extents: &[Extent]) -> u64 {
    let records: u64 = extents.iter().map(|extent| extent.len().div_ceil(LONGEST_RECORD)).sum();
    records.next_multiple_of(BLOCK / RECORD_LEN as u64)
}

pub(crate) fn encode_records(extents: &[Extent]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(extents.len() * RECORD_LEN);
    for extent in extents {
        for start in (extent.start..extent.end).step_by(in_memory(LONGEST_RECORD)) {
            let part = extent.clip(&(start..start + LONGEST_RECORD));
            let range = (part.start / SECTOR) | ((part.len() / SECTOR) << START_BITS);
            // Upstream refuses a zeroed record whose position is outside the data area.
            let place = match part.is_zeroed() {
                true => ZEROED | (LABEL_LEN / SECTOR),
                false => part.position / SECTOR,
            };
            bytes.extend_from_slice(&range.to_le_bytes());
            bytes.extend_from_slice(&place.to_le_bytes());
        }
    }
    bytes
}

/// Decodes a record of a layer whose data ends at `data_end`.
pub(crate) fn decode_record(
    bytes: &[u8; RECORD_LEN],
    virtual_size: u64,
    data_end: u64,
) -> Result<Extent, &'static str> {
    let (range, place) = (u64_at(bytes, 0), u64_at(bytes, 8));
    let start = (range & START_MASK) * SECTOR;
    let len = (range >> START_BITS) * SECTOR;
    if len == 0 {
        return Err("an index record is empty");
    }
    // A layer without a size takes that of the layers beneath it.
    if virtual_size != 0 && start + len > virtual_size.next_multiple_of(SECTOR) {
        return Err("an index record lies past the end of the disk");
    }
    if place & ZEROED != 0 {
        return Ok(Extent::zeroed(start..start + len));
    }
    let position = (place & (ZEROED - 1)) * SECTOR;
    if position < LABEL_LEN || position.saturating_add(len) > data_end {
        return Err("an index record points outside the data");
    }
    Ok(Extent::data(start..start + len, position))
}

/// Reads a finished layer's virtual size and sorted index.
pub(crate) fn read_index(blob: &Blob) -> Result<(u64, Vec<Extent>), Error> {
    if Label::read(blob, 0)?.flags & HEADER == 0 {
        return Err(blob.damaged(28, "the header is not marked as one"));
    }
    if blob.len < 2 * LABEL_LEN {
        return Err(blob.damaged(blob.len, "the file ends before its trailer"));
    }
    let at = blob.len - LABEL_LEN;
    let Label { flags, index_position, records, virtual_size, .. } = Label::read(blob, at)?;
    if flags & KIND != DATA_FILE | SEALED {
        return Err(blob.damaged(at + 28, "the trailer is not that of a sealed layer"));
    }
    let index_end = index_position.saturating_add(records.saturating_mul(RECORD_LEN as u64));
    if index_position < LABEL_LEN || index_end > at {
        return Err(blob.damaged(at + 32, "the index is not between the header and the trailer"));
    }
    let mut extents: Vec<Extent> = Vec::new();
    blob.read_table(index_position, records, |record, offset| {
        if record[..8] == FILLER[..8] {
            return Ok(());
        }
        let extent = decode_record(record, virtual_size, index_position)
            .map_err(|problem| blob.damaged(offset, problem))?;
        if extents.last().is_some_and(|last| last.end > extent.start) {
            return Err(blob.damaged(offset, "the index is out of order"));
        }
        push_joined(&mut extents, extent);
        Ok(())
    })?;
    extents.shrink_to_fit();
    Ok((virtual_size, extents))
}

/// Reads an unsealed layer's header and replays its index log. A record that is cut short or
/// still all zeros was never acknowledged, and is left out.
pub(crate) fn replay_log(data: &Blob, log: &Blob) -> Result<(Label, ExtentMap), Error> {
    let (header, log_header) = (Label::read(data, 0)?, Label::read(log, 0)?);
    if header.flags & KIND != HEADER | DATA_FILE {
        return Err(data.damaged(28, "the header is not that of an upper layer"));
    }
    if log_header.flags & KIND != HEADER || log_header.uuid != header.uuid {
        return Err(log.damaged(0, format!("this is not the index of {}", data.path.display())));
    }
    let mut extents = ExtentMap::default();
    let records = log.len.saturating_sub(LABEL_LEN) / RECORD_LEN as u64;
    log.read_table(LABEL_LEN, records, |record, offset| {
        if *record != [0; RECORD_LEN] && record[..8] != FILLER[..8] {
            let extent = decode_record(record, header.virtual_size, data.len);
            extents.insert(extent.map_err(|problem| log.damaged(offset, problem))?);
        }
        Ok(())
    })?;
    Ok((header, extents))
}
