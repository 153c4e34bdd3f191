//! File headers and sectors, as they are on disk. Integers are little-endian.
//!
//! ```text
//! file header  magic[8] version:u32 crc:u32 | lsn:u64 hash[32] length:u64 body_crc:u32
//!              zeros... crc:u32                                          (one sector)
//! sector       "aj" index:u32 count:u32 data[496] crc:u32 "ja"
//! ```
//!
//! A batch is spread over the data of `count` whole sectors. No sector is shared, so writing a
//! batch never endangers an earlier one. Every sector says which batch it belongs to, and payload
//! bytes never land where that is said, so recovery can judge each sector by itself.

use crc32c::{crc32c, crc32c_append};

use crate::files::{Handle, Kind};
use crate::{DiskFile, Hash, Head, Lsn, ReadError};

/// Version 2 differs from 1 only in that its segments may hold compressed batches.
pub(crate) const VERSION: u32 = 2;
pub(crate) const SECTOR: usize = 512;
pub(crate) const SECTOR_BYTES: u64 = SECTOR as u64;

const OPENING: &[u8; 2] = b"aj";
const CLOSING: &[u8; 2] = b"ja";
const DATA: usize = 496;
const DATA_END: usize = 10 + DATA;

/// Takes fields off the front of some bytes.
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl Fields<'_> {
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn head(&mut self) -> Option<Head> {
        let (lsn, hash) = (Lsn(self.u64()?), Hash(self.array()?));
        Some(Head { lsn, hash })
    }
}

fn magic(kind: Kind) -> &'static [u8; 8] {
    match kind {
        Kind::Segment => b"aenv-seg",
        Kind::Checkpoint => b"aenv-ckp",
    }
}

/// The first sector of every file.
pub(crate) struct Header {
    pub(crate) version: u32,
    /// The chain before a segment's first record, or after a checkpoint's last.
    pub(crate) head: Head,
    /// The length of a checkpoint's state; 0 in a segment.
    pub(crate) length: u64,
    /// The checksum of that state.
    pub(crate) body_crc: u32,
}

impl Header {
    pub(crate) fn encode(kind: Kind, head: Head, body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(SECTOR);
        bytes.extend(magic(kind));
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(crc32c(&bytes).to_le_bytes());
        bytes.extend(head.lsn.0.to_le_bytes());
        bytes.extend(head.hash.0);
        bytes.extend((body.len() as u64).to_le_bytes());
        bytes.extend(crc32c(body).to_le_bytes());
        bytes.resize(SECTOR - 4, 0);
        bytes.extend(crc32c(&bytes).to_le_bytes());
        bytes
    }

    pub(crate) fn read(file: &Handle<impl DiskFile>, kind: Kind) -> Result<Self, ReadError> {
        let bytes = file.read(0, SECTOR)?;
        let mut fields = Fields(&bytes);
        // These 16 bytes keep their meaning in every version. Their own checksum tells a newer
        // file from a flipped bit.
        let mut read_version = || {
            let (found, version, crc) = (fields.array()?, fields.u32()?, fields.u32()?);
            (&found == magic(kind) && crc == crc32c(&bytes[..12])).then_some(version)
        };
        let version = read_version();
        if let Some(version) = version.filter(|version| *version > VERSION) {
            let file = file.path.clone();
            return Err(ReadError::NewerVersion { file, version });
        }
        let mut read_rest = || {
            let (covered, crc) = bytes.split_at_checked(SECTOR - 4)?;
            let (head, length, body_crc) = (fields.head()?, fields.u64()?, fields.u32()?);
            let header = Self { version: version?, head, length, body_crc };
            (header.version > 0 && crc == crc32c(covered).to_le_bytes()).then_some(header)
        };
        read_rest().ok_or_else(|| file.damage(0, "its header fails its checksum").into())
    }
}

/// Where a sector lies. It is part of the checksum, so a misplaced sector is not intact.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) segment: Lsn,
    pub(crate) offset: u64,
}

impl Place {
    fn checksum(self, covered: &[u8]) -> [u8; 4] {
        let place = [self.segment.0.to_le_bytes(), self.offset.to_le_bytes()];
        crc32c_append(crc32c(place.as_flattened()), covered).to_le_bytes()
    }
}

/// What one sector of a segment holds.
pub(crate) enum Sector<'a> {
    /// Zeros, as preallocated.
    Blank,
    /// Sector `index` of a batch of `count`.
    Intact { index: u32, count: u32, data: &'a [u8] },
    /// Still zero at one end: a write or a wipe stopped inside it.
    Partial,
    /// Recognisably written from end to end, yet it fails its checksum.
    Altered,
    /// Nothing that the journal writes.
    Noise,
}

impl<'a> Sector<'a> {
    /// Judges up to one sector of bytes. What lies past the end of the file counts as zeros.
    pub(crate) fn classify(bytes: &'a [u8], place: Place) -> Self {
        static BLANK: [u8; SECTOR] = [0; SECTOR];
        if bytes == &BLANK[..bytes.len()] {
            return Self::Blank;
        }
        if bytes.len() < SECTOR || bytes[0] == 0 || bytes[SECTOR - 1] == 0 {
            return Self::Partial;
        }
        let (opens, closes) = (bytes.starts_with(OPENING), bytes.ends_with(CLOSING));
        if !opens && !closes {
            return Self::Noise;
        }
        let summed = bytes[DATA_END..][..4] == place.checksum(&bytes[..DATA_END]);
        let mut fields = Fields(&bytes[OPENING.len()..DATA_END]);
        match (fields.u32(), fields.u32()) {
            (Some(index), Some(count)) if closes && summed && index < count => {
                Self::Intact { index, count, data: fields.0 }
            }
            _ => Self::Altered,
        }
    }
}

/// The room that a batch's body takes in a segment.
pub(crate) fn footprint(body: &[u8]) -> u64 {
    body.len().div_ceil(DATA) as u64 * SECTOR_BYTES
}

/// The sectors of a batch's body that starts at `place`.
pub(crate) fn frame(body: &[u8], mut place: Place) -> Vec<u8> {
    let count = body.len().div_ceil(DATA);
    let mut bytes = vec![0; count * SECTOR];
    let sectors = bytes.chunks_mut(SECTOR).zip(body.chunks(DATA));
    for (index, (sector, data)) in sectors.enumerate() {
        sector[..2].copy_from_slice(OPENING);
        sector[2..6].copy_from_slice(&short(index));
        sector[6..10].copy_from_slice(&short(count));
        sector[10..][..data.len()].copy_from_slice(data);
        let crc = place.checksum(&sector[..DATA_END]);
        sector[DATA_END..][..4].copy_from_slice(&crc);
        sector[SECTOR - 2..].copy_from_slice(CLOSING);
        place.offset += SECTOR_BYTES;
    }
    bytes
}

/// A length or count within a batch.
pub(crate) fn short(n: usize) -> [u8; 4] {
    u32::try_from(n).expect("a batch is limited").to_le_bytes()
}
