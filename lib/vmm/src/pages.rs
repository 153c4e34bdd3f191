//! Saving the pages that a guest has changed, from outside its process.
//!
//! | The kernel's record of writes | The pages read | Those left out |
//! |---|---|---|
//! | reaches back to the last capture | those in it | none |
//! | is missing, or a failed capture has reset it | all private ones | those that the chain holds |
//!
//! A page that the guest has reported free is in neither set until it is written again. Meanwhile
//! the chain may hold other bytes for it than the guest would read, which a free page is allowed.
//! For the same reason, a changed page that its kernel holds free is saved as zeros.

use std::{
    num::NonZero,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use aenv_layerstore::Pointer;
use aenv_overlaybd::{LayerWriter, Stack};
use parking_lot::{Condvar, Mutex};

use super::{
    MEMORY, SAVED_MEMORY, Save, VmmError,
    mapping::{Mapping, PAGE, Run, length},
    tracking,
};

/// What one thread reads and then writes, while it is still in that processor's cache.
const BATCH: usize = 1 << 20;
/// They take turns to write, so more would only wait.
const MOST_THREADS: usize = 4;
/// Fewer batches than this do not pay for a thread.
const BATCHES_PER_THREAD: usize = 4;
static ZEROS: [u8; PAGE] = [0; PAGE];

pub(crate) fn save_changed(save: &Save) -> Result<(), VmmError> {
    let mapping =
        Mapping::find(save.pid, &save.dir.join(MEMORY), save.memory_bytes).map_err(VmmError::ReadMemory)?;
    let (runs, chain) = match written_since_last_capture(save, &mapping) {
        Some(runs) => (runs, None),
        None => (mapping.private_runs().map_err(VmmError::ReadMemory)?, Some(Chain::open(save)?)),
    };
    let free = save.descriptors.as_ref().map(|it| it.free_near(&mapping, &runs));
    let free = free.transpose().map_err(VmmError::ReadMemory)?.unwrap_or_default();
    let layer = LayerWriter::create(save.dir.join(SAVED_MEMORY), save.memory_bytes)?;
    Ok(copy(&mapping, &batches(runs), &free, chain.as_ref(), layer)?.finish()?)
}

/// Leaves the record empty, so that it is true of the chain once this capture has joined it.
///
/// No failure here fails the capture: comparing saves every page that a scan may have reset.
fn written_since_last_capture(save: &Save, mapping: &Mapping) -> Option<Vec<Run>> {
    let written = tracking::take_written(mapping).ok();
    if written.is_none()
        && save.runs_on
        && let Err(error) = tracking::start(mapping).and_then(|()| tracking::take_written(mapping))
    {
        tracing::debug!(%error, "cannot track a guest's writes, so its captures compare");
    }
    written.filter(|_| !save.full)
}

/// The top of the chain, as far down as it is local: a stopped guest must not wait for a network.
struct Chain {
    stack: Stack,
    is_whole: bool,
}

impl Chain {
    fn open(save: &Save) -> Result<Self, VmmError> {
        let is_local = |path: &&PathBuf| Pointer::read(path).is_ok_and(|pointer| pointer.is_none());
        let remote = save.below.len() - save.below.iter().rev().take_while(is_local).count();
        Ok(Self { stack: save.lazy.stack(&save.below[remote..])?, is_whole: remote == 0 })
    }
}

/// Cuts and groups runs, so that each group but the last has [`BATCH`] bytes.
fn batches(runs: Vec<Run>) -> Vec<Vec<Run>> {
    let (mut batches, mut room) = (Vec::<Vec<Run>>::new(), 0);
    for mut run in runs {
        while !run.is_empty() {
            if room == 0 {
                batches.push(Vec::new());
                room = BATCH as u64;
            }
            let end = run.end.min(run.start + room);
            batches.last_mut().expect("one was pushed").push(run.start..end);
            room -= end - run.start;
            run.start = end;
        }
    }
    batches
}

/// Reads batches side by side, and writes them in order.
fn copy(
    mapping: &Mapping,
    batches: &[Vec<Run>],
    free: &[Run],
    chain: Option<&Chain>,
    layer: LayerWriter,
) -> Result<LayerWriter, VmmError> {
    let (taken, turn_passed) = (AtomicUsize::new(0), Condvar::new());
    // The batch whose turn it is, and the layer or the first error.
    let output = Mutex::new((0, Ok(layer)));
    let work = || {
        let mut batch = Batch::default();
        loop {
            let index = taken.fetch_add(1, Ordering::Relaxed);
            let Some(runs) = batches.get(index) else { return };
            let read = batch.read(mapping, runs, free, chain);
            let mut output = output.lock();
            turn_passed.wait_while(&mut output, |(turn, layer)| *turn != index && layer.is_ok());
            let (turn, Ok(layer)) = &mut *output else { return };
            *turn += 1;
            if let Err(error) = read.and_then(|()| batch.write(layer)) {
                output.1 = Err(error);
            }
            turn_passed.notify_all();
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        for _ in 1..cores.min(MOST_THREADS).min(batches.len() / BATCHES_PER_THREAD) {
            // Without it, the others do its share.
            let _ = thread::Builder::new().name("capture".into()).spawn_scoped(scope, work);
        }
        work();
    });
    output.into_inner().1
}

#[derive(Default)]
struct Batch {
    now: Vec<u8>,
    then: Vec<u8>,
    /// What is to be saved, and where it starts in `now` unless it is zeros.
    changes: Vec<(Run, Option<usize>)>,
}

impl Batch {
    fn read(
        &mut self,
        mapping: &Mapping,
        runs: &[Run],
        free: &[Run],
        chain: Option<&Chain>,
    ) -> Result<(), VmmError> {
        self.now.resize(runs.iter().map(length).sum(), 0);
        mapping.read(runs, &mut self.now).map_err(VmmError::ReadMemory)?;
        self.changes.clear();
        let mut pages = self.now.chunks(PAGE).zip((0..).step_by(PAGE));
        for run in runs {
            if let Some(chain) = chain {
                self.then.resize(self.then.len().max(length(run)), 0);
                chain.stack.read_at(&mut self.then[..length(run)], run.start)?;
            }
            for (offset, (now, position)) in run.clone().step_by(PAGE).zip(&mut pages) {
                let is_free = free
                    .get(free.partition_point(|it| it.end <= offset))
                    .is_some_and(|it| it.start <= offset);
                let now = if is_free { &ZEROS } else { now };
                let is_zero = now == ZEROS;
                // Zeros in a part of the chain may be a gap in it.
                let can_compare = chain.is_some_and(|chain| chain.is_whole || !is_zero);
                if can_compare && now == &self.then[length(&(run.start..offset))..][..PAGE] {
                    continue;
                }
                let end = offset + PAGE as u64;
                match self.changes.last_mut() {
                    Some((last, data)) if last.end == offset && data.is_none() == is_zero => last.end = end,
                    _ => self.changes.push((offset..end, (!is_zero).then_some(position))),
                }
            }
        }
        Ok(())
    }

    fn write(&self, layer: &mut LayerWriter) -> Result<(), VmmError> {
        for (run, position) in &self.changes {
            match position {
                Some(position) => layer.write(run.start, &self.now[*position..][..length(run)])?,
                None => layer.zero(run.start, run.end - run.start)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
