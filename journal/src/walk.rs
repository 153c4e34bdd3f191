//! Following the chain from batch to batch and segment to segment.
//!
//! Recovery, readers and `verify` all walk the same way. A walk takes no lock, so it must not
//! mistake a live writer's progress for damage: it looks for a later segment before reading the
//! end of this one, and believes in damage only when a fresh read shows it again.

use crate::batch::Batch;
use crate::files::{Files, Kind};
use crate::format::{Header, SECTOR_BYTES};
use crate::segment::{Found, Segment, Tail};
use crate::{Area, Disk, Head, Lsn, ReadError};

/// How many fresh reads must agree on damage.
const OPINIONS: usize = 3;

pub(crate) struct Walk<D: Disk> {
    files: Files<D>,
    pub(crate) segment: Segment<D::File>,
    /// The format of that segment.
    pub(crate) version: u32,
    /// Where the next batch starts.
    pub(crate) offset: u64,
    pub(crate) head: Head,
    /// The offset and first record of the batch before `offset`, if this segment has one.
    pub(crate) last_batch: Option<(u64, Lsn)>,
    /// Whether the walk last ended at a torn or unfinished batch.
    pub(crate) torn: bool,
}

impl<D: Disk> Walk<D> {
    /// Starts before the first record of the segment named `first`.
    pub(crate) fn start(files: &Files<D>, first: Lsn) -> Result<Self, ReadError> {
        let file = files.find(Kind::Segment, first)?;
        let segment = Segment::new(file.ok_or(ReadError::Missing(first))?, first);
        let Header { version, head, .. } = segment.header()?;
        Ok(Self {
            files: files.clone(),
            version,
            head,
            segment,
            offset: SECTOR_BYTES,
            last_batch: None,
            torn: false,
        })
    }

    /// The next batch, or `None` at the log's present end.
    pub(crate) fn next(&mut self) -> Result<Option<Batch>, ReadError> {
        let mut opinions = 0;
        loop {
            if let Ok(batch) = self.take()? {
                return Ok(Some(batch));
            }
            let live = self.files.list(Area::Live, Kind::Segment)?;
            let sealed = self.segment.file.area == Area::Archive
                || live.last().is_some_and(|last| *last > self.segment.first);
            self.segment.refresh();
            self.check_not_withdrawn()?;
            let tail = match self.take()? {
                Ok(batch) => return Ok(Some(batch)),
                Err(Some(reason)) => Tail::Damaged(reason),
                Err(None) => self.segment.tail(self.offset)?,
            };
            let reason = match (tail, sealed) {
                (Tail::Damaged(reason), _) => reason,
                (Tail::Torn, true) => "a batch is incomplete, and a later segment follows",
                (Tail::Clean, true) => {
                    self.enter_next_segment()?;
                    continue;
                }
                (Tail::Clean | Tail::Torn, false) => {
                    self.torn = tail == Tail::Torn;
                    return Ok(None);
                }
            };
            opinions += 1;
            if opinions == OPINIONS {
                return Err(self.segment.file.damage(self.offset, reason).into());
            }
            std::thread::yield_now();
        }
    }

    /// Steps over the batch at `offset`, or says why not if a whole one is there.
    fn take(&mut self) -> Result<Result<Batch, Option<&'static str>>, ReadError> {
        Ok(match self.segment.batch_at(self.offset)? {
            Found::Batch(batch, end) if batch.before == self.head => {
                self.last_batch = Some((self.offset, self.head.lsn.next()));
                (self.offset, self.head) = (end, batch.after);
                Ok(batch)
            }
            Found::Batch(..) => Err(Some("a batch does not continue the hash chain")),
            Found::Inconsistent => Err(Some("a batch's records do not give its hash")),
            Found::Incomplete => Err(None),
        })
    }

    /// A batch is visible before it is durable, and the writer wipes it if the sync fails.
    fn check_not_withdrawn(&mut self) -> Result<(), ReadError> {
        let Some((offset, first)) = self.last_batch else {
            return Ok(());
        };
        match self.segment.batch_at(offset)? {
            Found::Batch(batch, _) if batch.after == self.head => Ok(()),
            _ => Err(ReadError::Withdrawn(first)),
        }
    }

    fn enter_next_segment(&mut self) -> Result<(), ReadError> {
        let first = self.head.lsn.next();
        let started = if first == self.segment.first {
            Err(ReadError::Missing(first))
        } else {
            Self::start(&self.files, first)
        };
        let next = match started {
            // Retention deletes oldest first, so it is not the cause while this segment is there.
            Err(ReadError::Missing(_)) if self.files.find(Kind::Segment, self.segment.first)?.is_some() => {
                let reason = "the records after this point are in no segment";
                return Err(self.segment.file.damage(self.offset, reason).into());
            }
            other => other?,
        };
        if next.head != self.head {
            let reason = "it does not continue the previous segment's hash chain";
            return Err(next.segment.file.damage(0, reason).into());
        }
        *self = next;
        Ok(())
    }
}

/// Of segments in order, the one where record `lsn` is or would be.
pub(crate) fn holder(segments: &[Lsn], lsn: Lsn) -> Option<Lsn> {
    let after = segments.partition_point(|first| *first <= lsn);
    after.checked_sub(1).map(|index| segments[index])
}
