//! Reading one segment, and deciding what its end means.
//!
//! The writer starts a batch only when everything before it is durable and everything after it is
//! durably zero. So a crash can leave just one thing after the last whole batch: some sectors of
//! the one batch that was being written, among zeros. The first matching row decides:
//!
//! | After the last whole batch there is         | Because                               | Verdict |
//! |---------------------------------------------|---------------------------------------|---------|
//! | nothing but zeros                           | no write was under way                | clean   |
//! | anything else, and a later segment          | segments are left only when settled   | damage  |
//! | an intact sector of another batch           | so this one had been acknowledged     | damage  |
//! | a whole batch that breaks the hash chain    | a crash does not produce checksums    | damage  |
//! | a sector written end to end, checksum wrong | it changed after it was written       | damage  |
//! | noise in two sectors before the first blank | a power cut garbles at most one       | damage  |
//! | anything else                               | the write of this batch was cut short | torn    |
//!
//! A torn batch was never acknowledged, and is cut. What the table cannot see is a disk that
//! acknowledges the very last batches and then returns zeros for them; a head hash kept elsewhere
//! does.

use std::ops::Range;

use crate::batch::Batch;
use crate::files::{Handle, Kind};
use crate::format::{Header, Place, SECTOR, SECTOR_BYTES, Sector};
use crate::{DiskFile, Head, IoError, Lsn, ReadError};

const READ_AHEAD: usize = 64 << 10;

/// What starts at an offset.
pub(crate) enum Found {
    /// A batch that agrees with itself, and the offset after it.
    Batch(Batch, u64),
    /// All of a batch's sectors, whose records do not give its hash.
    Inconsistent,
    /// No whole batch.
    Incomplete,
}

/// What follows the last whole batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tail {
    Clean,
    Torn,
    Damaged(&'static str),
}

/// An open segment, read through a window.
pub(crate) struct Segment<F> {
    pub(crate) file: Handle<F>,
    pub(crate) first: Lsn,
    window: Vec<u8>,
    window_range: Range<u64>,
}

impl<F: DiskFile> Segment<F> {
    pub(crate) fn new(file: Handle<F>, first: Lsn) -> Self {
        Self { file, first, window: Vec::new(), window_range: 0..0 }
    }

    /// Its head is the chain before the first record.
    pub(crate) fn header(&self) -> Result<Header, ReadError> {
        let header @ Header { head, .. } = Header::read(&self.file, Kind::Segment)?;
        let false_genesis = head.lsn == Lsn(0) && head != Head::default();
        if head.lsn.0.checked_add(1) != Some(self.first.0) || false_genesis {
            let reason = "its header does not match its name";
            return Err(self.file.damage(0, reason).into());
        }
        Ok(header)
    }

    /// Forgets what was read ahead, which a live writer may have changed.
    pub(crate) fn refresh(&mut self) {
        self.window_range = 0..0;
    }

    pub(crate) fn sector(&mut self, offset: u64) -> Result<Sector<'_>, IoError> {
        if !self.window_range.contains(&offset) {
            self.window = self.file.read(offset, READ_AHEAD)?;
            self.window_range = offset..offset + READ_AHEAD as u64;
        }
        let skip = usize::try_from(offset - self.window_range.start).expect("within the window");
        let rest = self.window.get(skip..).unwrap_or_default();
        let segment = self.first;
        let bytes = &rest[..rest.len().min(SECTOR)];
        Ok(Sector::classify(bytes, Place { segment, offset }))
    }

    pub(crate) fn batch_at(&mut self, mut offset: u64) -> Result<Found, IoError> {
        let Sector::Intact { count: total, .. } = self.sector(offset)? else {
            return Ok(Found::Incomplete);
        };
        let mut body = Vec::new();
        for expected in 0..total {
            match self.sector(offset)? {
                Sector::Intact { index, count, data } if (index, count) == (expected, total) => {
                    body.extend_from_slice(data);
                }
                _ => return Ok(Found::Incomplete),
            }
            offset += SECTOR_BYTES;
        }
        Ok(Batch::decode(&body).map_or(Found::Inconsistent, |batch| Found::Batch(batch, offset)))
    }

    /// Applies the table to the sectors from `start`, where no whole batch begins.
    pub(crate) fn tail(&mut self, start: u64) -> Result<Tail, IoError> {
        let mut tail = Tail::Clean;
        let (mut past_blank, mut noisy) = (false, false);
        for offset in (start..self.file.size()?).step_by(SECTOR) {
            match self.sector(offset)? {
                Sector::Blank => {
                    past_blank = true;
                    continue;
                }
                Sector::Intact { index, .. } if u64::from(index) * SECTOR_BYTES != offset - start => {
                    return Ok(Tail::Damaged("a batch is unreadable, and later ones follow"));
                }
                Sector::Altered => return Ok(Tail::Damaged("a sector fails its checksum")),
                Sector::Noise if noisy && !past_blank => {
                    return Ok(Tail::Damaged("several sectors were overwritten"));
                }
                Sector::Noise => noisy = true,
                Sector::Intact { .. } | Sector::Partial => {}
            }
            tail = Tail::Torn;
        }
        Ok(tail)
    }
}
