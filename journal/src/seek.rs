//! Going to a record without taking apart the batches before it.
//!
//! Every sector says where its batch begins, and every batch which records it lies between. So a
//! segment can be bisected, which checks nothing, or skimmed, which finds any damage but a forgery.

use crate::batch::Batch;
use crate::format::{Place, SECTOR, SECTOR_BYTES, Sector};
use crate::walk::Walk;
use crate::{Disk, Head, IoError, Lsn};

impl<D: Disk> Walk<D> {
    /// Passes the batches that end before `lsn`, as long as their sectors are intact and each claims to
    /// follow the last. Their records are not hashed. Whatever stops it is for `next` to judge.
    pub(crate) fn skim(&mut self, lsn: Lsn) -> Result<(), IoError> {
        while let Sector::Intact { index: 0, count: total, data } = self.segment.sector(self.offset)?
            && let Some((before, after)) = Batch::claimed(data)
            && before == self.head
            && after.lsn < lsn
        {
            let mut end = self.offset + SECTOR_BYTES;
            for expected in 1..total {
                match self.segment.sector(end)? {
                    Sector::Intact { index, count, .. } if (index, count) == (expected, total) => {
                        end += SECTOR_BYTES
                    }
                    _ => return Ok(()),
                }
            }
            self.last_batch = Some((self.offset, before.lsn.next()));
            (self.offset, self.head) = (end, after);
        }
        Ok(())
    }

    /// Moves ahead, within this segment, to the batch that holds `lsn`, or to one before it.
    pub(crate) fn seek(&mut self, lsn: Lsn) -> Result<(), IoError> {
        let (mut low, mut high) = (self.offset / SECTOR_BYTES, self.segment.file.size()? / SECTOR_BYTES);
        while low < high {
            let middle = low.midpoint(high);
            match self.batch_around(middle * SECTOR_BYTES)? {
                Some((start, before)) if before.lsn < lsn => {
                    if start > self.offset {
                        (self.offset, self.head, self.last_batch) = (start, before, None);
                    }
                    low = middle + 1;
                }
                _ => high = middle,
            }
        }
        Ok(())
    }

    /// Where the batch that has the sector at `offset` starts, and the chain before it.
    fn batch_around(&self, offset: u64) -> Result<Option<(u64, Head)>, IoError> {
        let Some((index, _)) = self.probe(offset)? else { return Ok(None) };
        let Some(start) = offset.checked_sub(u64::from(index) * SECTOR_BYTES) else { return Ok(None) };
        Ok(self.probe(start)?.filter(|(index, _)| *index == 0).map(|(_, before)| (start, before)))
    }

    /// An intact sector's index, and what it begins with, which is a head if that index is 0.
    fn probe(&self, offset: u64) -> Result<Option<(u32, Head)>, IoError> {
        let bytes = self.segment.file.read(offset, SECTOR)?;
        Ok(match Sector::classify(&bytes, Place { segment: self.segment.first, offset }) {
            Sector::Intact { index, data, .. } => Batch::claimed(data).map(|(before, _)| (index, before)),
            _ => None,
        })
    }
}
