//! Checking every byte kept: checksums, the hash chain, and each checkpoint's place on it.

use std::collections::BTreeMap;

use crate::files::Kind;
use crate::walk::Walk;
use crate::{Damage, Disk, Head, Lsn, ReadError, Reader};

#[derive(Debug, Default)]
pub struct Verified {
    /// The oldest record kept.
    pub first: Lsn,
    /// The last intact record.
    pub head: Head,
    /// How many records are intact.
    pub records: u64,
    pub segments: usize,
    /// The checkpoints that are intact and lie on the chain.
    pub checkpoints: Vec<Lsn>,
    /// Whether the log ends in a torn batch, or one being written. That is not damage.
    pub torn: bool,
    /// The first damage in each damaged file. Empty if the journal is sound.
    pub damage: Vec<Damage>,
}

/// Reads the whole journal, archive included. Damage is a finding; an error means that the check
/// itself could not be made.
pub fn verify<D: Disk>(reader: &Reader<D>) -> Result<Verified, ReadError> {
    // A live writer may drop files from under the check, which then starts again.
    for _ in 0..3 {
        match attempt(reader) {
            Err(ReadError::Missing(_) | ReadError::Withdrawn(_)) => {}
            result => return result,
        }
    }
    attempt(reader)
}

fn attempt<D: Disk>(reader: &Reader<D>) -> Result<Verified, ReadError> {
    let files = &reader.files;
    let segments = files.list_all(Kind::Segment)?;
    let first = segments.first().copied().unwrap_or_default();
    // Checkpoints are read before the log, so that the log reaches each of them.
    let (mut awaited, damage) = intact_checkpoints(reader)?;
    let mut found = Verified { first, segments: segments.len(), damage, ..Verified::default() };

    let mut log_is_sound = true;
    let mut resume = segments.first().copied();
    while let Some(mut segment) = resume.take() {
        match follow(reader, &mut segment, &mut awaited, &mut found) {
            Ok(()) => {}
            Err(ReadError::Damaged(damage)) => {
                if !found.damage.contains(&damage) {
                    found.damage.push(damage);
                }
                log_is_sound = false;
                resume = segments.iter().copied().find(|first| *first > segment);
            }
            Err(error) => return Err(error),
        }
    }

    let mut blame = |kind, lsn, reason| -> Result<(), ReadError> {
        let file = files.find(kind, lsn)?.ok_or(ReadError::Missing(lsn))?;
        found.damage.push(file.damage(0, reason));
        Ok(())
    };
    if log_is_sound {
        // One from before the oldest segment is harmless: an operator may prune the archive.
        for (&lsn, _) in awaited.range(found.first.previous()..) {
            let reason = "the log does not lead to this checkpoint";
            blame(Kind::Checkpoint, lsn, reason)?;
        }
        if found.first > Lsn(1) && found.checkpoints.is_empty() {
            let reason = "earlier records are gone, and no checkpoint stands in for them";
            blame(Kind::Segment, found.first, reason)?;
        }
    }
    Ok(found)
}

/// Their heads, and what is wrong with the others.
pub(crate) fn intact_checkpoints<D: Disk>(
    reader: &Reader<D>,
) -> Result<(BTreeMap<Lsn, Head>, Vec<Damage>), ReadError> {
    let (mut intact, mut damaged) = (BTreeMap::new(), Vec::new());
    for lsn in reader.checkpoints()? {
        match reader.checkpoint(lsn) {
            Ok(checkpoint) => intact.extend(checkpoint.map(|c| (lsn, c.head))),
            Err(ReadError::Damaged(damage)) => damaged.push(damage),
            Err(error) => return Err(error),
        }
    }
    Ok((intact, damaged))
}

/// Walks from `segment` to the end or to damage, leaving in it the segment reached.
fn follow<D: Disk>(
    reader: &Reader<D>,
    segment: &mut Lsn,
    awaited: &mut BTreeMap<Lsn, Head>,
    found: &mut Verified,
) -> Result<(), ReadError> {
    let mut walk = Walk::start(&reader.files, *segment)?;
    loop {
        found.head = walk.head;
        if awaited.get(&walk.head.lsn) == Some(&walk.head) {
            awaited.remove(&walk.head.lsn);
            found.checkpoints.push(walk.head.lsn);
        }
        let batch = walk.next();
        *segment = walk.segment.first;
        let Some(batch) = batch? else {
            found.torn = walk.torn;
            return Ok(());
        };
        found.records += batch.entries.len() as u64;
    }
}
