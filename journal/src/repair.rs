//! Rebuilding a damaged journal.
//!
//! A state needs a base (the empty state, or a checkpoint) and unbroken records after it. Repair
//! keeps the run of that shape that reaches furthest. Damage before a checkpoint therefore costs
//! history only; damage after the last one costs the records from there on.
//!
//! The result is built in a new directory and swapped in by one atomic exchange. The original
//! directory lives on under another name, with every byte as it was.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::batch::Batch;
use crate::checkpoint::Checkpoint;
use crate::files::{Files, Kind};
use crate::format::{Header, Place, SECTOR_BYTES, frame};
use crate::segment::{Found, Segment};
use crate::verify::intact_checkpoints;
use crate::{Area, Disk, FsDisk, Head, IoError, Lsn, ReadError, Reader, RepairError, Verified, verify};

/// What a repair keeps and gives up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repair {
    /// History starts after this position: 0, or that of a checkpoint.
    pub base: Lsn,
    pub head: Head,
    /// The last record seen intact anywhere. Those after `head` are given up, and so is whatever
    /// the damage hides.
    pub last_seen: Lsn,
    /// Where the original directory is, once the repair is made.
    pub original: Option<PathBuf>,
}

/// An unbroken stretch of the chain.
struct Run {
    base: Head,
    head: Head,
    checkpoints: Vec<Lsn>,
}

/// What [`repair`] would do, or `None` if the journal is sound. Changes nothing.
pub fn plan_repair<D: Disk>(reader: &Reader<D>) -> Result<Option<Repair>, RepairError> {
    Ok(plan(reader)?.map(|(_, repair)| repair))
}

/// Replaces the journal in `dir` by what can be kept of it, or gives `None` if it is sound.
pub fn repair(dir: impl AsRef<Path>) -> Result<Option<Repair>, RepairError> {
    let dir = dir.as_ref();
    let reader = Reader::open(dir)?;
    let _lock = reader.files.lock()?.ok_or(RepairError::Locked)?;
    let Some((run, mut repair)) = plan(&reader)? else {
        return Ok(None);
    };

    let dir = fs::canonicalize(dir).map_err(|cause| IoError::new("resolve", dir, cause))?;
    let aside = (1u64..)
        .map(|n| dir.with_added_extension(format!("before-repair-{n}")))
        .find(|path| path.symlink_metadata().is_err())
        .expect("some number is free");
    let target = Files(FsDisk::new(&aside));
    let _target_lock = target.lock()?.ok_or(RepairError::Locked)?;
    let swapped = rebuild(&reader, &run, &target).and_then(|()| {
        renameat_with(CWD, &dir, CWD, &aside, RenameFlags::EXCHANGE)
            .map_err(|errno| IoError::new("swap the repair in for", &dir, errno.into()).into())
    });
    if let Err(error) = swapped {
        // It holds only the unfinished copy.
        let _ = fs::remove_dir_all(&aside);
        return Err(error.into());
    }
    Files(FsDisk::new(dir.join(".."))).sync_dir(Area::Live)?;
    repair.original = Some(aside);
    Ok(Some(repair))
}

fn plan<D: Disk>(reader: &Reader<D>) -> Result<Option<(Run, Repair)>, RepairError> {
    let Verified { damage, .. } = verify(reader)?;
    if damage.is_empty() {
        return Ok(None);
    }
    let (checkpoints, _) = intact_checkpoints(reader)?;
    let is_saved = |head: Head| checkpoints.get(&head.lsn) == Some(&head);
    let run_from = |base: Head| Run {
        base,
        head: base,
        checkpoints: Vec::from_iter(is_saved(base).then_some(base.lsn)),
    };

    let mut run = run_from(Head::default());
    let mut last_seen = Lsn(0);
    salvage(reader, |_, batch| {
        last_seen = last_seen.max(batch.after.lsn);
        if batch.before.lsn > run.head.lsn && is_saved(batch.before) {
            run = run_from(batch.before);
        }
        if batch.before == run.head {
            run.head = batch.after;
            run.checkpoints.extend(is_saved(run.head).then_some(run.head.lsn));
        }
        Ok(())
    })?;
    match checkpoints.last_key_value() {
        Some((lsn, head)) if *lsn > run.head.lsn => run = run_from(*head),
        None if run.head.lsn == Lsn(0) && reader.first().ok() != Some(Lsn(1)) => {
            return Err(RepairError::NothingToKeep);
        }
        _ => {}
    }
    let repair =
        Repair { base: run.base.lsn, head: run.head, last_seen: last_seen.max(run.head.lsn), original: None };
    Ok(Some((run, repair)))
}

/// Visits every batch that is whole, with its segment's name, whatever lies between them.
fn salvage<D: Disk>(
    reader: &Reader<D>,
    mut visit: impl FnMut(Lsn, Batch) -> Result<(), IoError>,
) -> Result<(), ReadError> {
    for first in reader.files.list_all(Kind::Segment)? {
        let file = reader.files.find(Kind::Segment, first)?;
        let mut segment = Segment::new(file.ok_or(ReadError::Missing(first))?, first);
        let (mut offset, size) = (SECTOR_BYTES, segment.file.size()?);
        while offset < size {
            match segment.batch_at(offset)? {
                Found::Batch(batch, end) => {
                    visit(first, batch)?;
                    offset = end;
                }
                Found::Inconsistent | Found::Incomplete => offset += SECTOR_BYTES,
            }
        }
    }
    Ok(())
}

/// Writes the run out afresh, all of it live: the next checkpoint archives what it covers.
fn rebuild(reader: &Reader, run: &Run, target: &Files<FsDisk>) -> Result<(), ReadError> {
    let begin = |head: Head| (head.lsn.next(), Header::encode(Kind::Segment, head, &[]));
    let finish = |(first, bytes): &(Lsn, Vec<u8>)| {
        target.publish(Kind::Segment, *first, |file| file.write(0, bytes)).map(drop)
    };
    let (mut head, mut output) = (run.base, begin(run.base));
    salvage(reader, |source, batch| {
        if batch.before != head {
            return Ok(());
        }
        if source > output.0 && source == head.lsn.next() {
            finish(&std::mem::replace(&mut output, begin(head)))?;
        }
        let (segment, offset) = (output.0, output.1.len() as u64);
        let records: Vec<_> = batch.entries.iter().map(|entry| &entry.payload).collect();
        let (body, after) = Batch::encode(head, &records);
        output.1.extend(frame(&body, Place { segment, offset }));
        head = after;
        Ok(())
    })?;
    finish(&output)?;

    for &lsn in &run.checkpoints {
        let checkpoint = reader.checkpoint(lsn)?.ok_or(ReadError::Missing(lsn))?;
        Checkpoint::publish(target, checkpoint.head, &checkpoint.state)?;
    }
    Ok(target.sync_dir(Area::Live)?)
}
