//! Start-up's reading: the newest usable checkpoint and the records after it. Writes nothing.

use crate::checkpoint::Checkpoint;
use crate::files::{Files, Kind};
use crate::walk::{Walk, holder};
use crate::{Area, Damage, Disk, Head, Lsn, ReadError};

/// What a journal held when it was opened. All of it is durable.
#[derive(Debug, Default)]
pub struct Recovered {
    /// The newest usable checkpoint: the last record in it, and its state.
    pub checkpoint: Option<(Lsn, Vec<u8>)>,
    /// The records after it, in order.
    pub records: Vec<(Lsn, Vec<u8>)>,
    /// Whether a torn last batch was cut.
    pub torn: bool,
    /// Damaged checkpoints that were passed over for an older one, or for the log.
    pub skipped: Vec<Damage>,
}

/// Reads to the end of the log. Gives `None` if there is no journal yet.
pub(crate) fn recover<D: Disk>(files: &Files<D>) -> Result<Option<(Walk<D>, Recovered)>, ReadError> {
    let mut recovered = Recovered::default();
    let checkpoint = newest_checkpoint(files, &mut recovered.skipped)?;
    let base = checkpoint.as_ref().map_or_else(Head::default, |c| c.head);
    let wanted = base.lsn.next();

    let mut first = holder(&files.list(Area::Live, Kind::Segment)?, wanted);
    if first.is_none() {
        let segments = files.list_all(Kind::Segment)?;
        if segments.is_empty() && checkpoint.is_none() && recovered.skipped.is_empty() {
            return Ok(None);
        }
        first = holder(&segments, wanted);
    }
    let Some(first) = first else {
        let skipped = recovered.skipped.into_iter().next();
        return Err(skipped.map_or(ReadError::Missing(wanted), ReadError::Damaged));
    };

    let mut walk = Walk::start(files, first)?;
    walk.skim(base.lsn)?;
    let mut joined = walk.head == base;
    while let Some(batch) = walk.next()? {
        if joined {
            let records = batch.entries.into_iter().map(|e| (e.lsn, e.payload));
            recovered.records.extend(records);
        } else if batch.after.lsn >= base.lsn {
            joined = batch.after == base;
            if !joined {
                break;
            }
        }
    }
    if !joined {
        let reason = "the log does not lead to the newest checkpoint";
        return Err(walk.segment.file.damage(walk.offset, reason).into());
    }
    recovered.checkpoint = checkpoint.map(|c| (c.head.lsn, c.state));
    recovered.torn = walk.torn;
    Ok(Some((walk, recovered)))
}

/// Lists the archive only when no live checkpoint will do, so its size does not slow start-up.
fn newest_checkpoint<D: Disk>(
    files: &Files<D>,
    skipped: &mut Vec<Damage>,
) -> Result<Option<Checkpoint>, ReadError> {
    for area in [Area::Live, Area::Archive] {
        for lsn in files.list(area, Kind::Checkpoint)?.into_iter().rev() {
            match Checkpoint::read(files, lsn) {
                Err(ReadError::Damaged(damage)) => skipped.push(damage),
                other => return other,
            }
        }
    }
    Ok(None)
}
