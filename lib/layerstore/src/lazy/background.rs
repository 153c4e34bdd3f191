//! Work that nobody waits for: filling the cache with the rest of the open layers, and checking
//! the digest of a blob that has no chunk hashes once all of it is cached.
//!
//! One thread does both, a request at a time, and ends when there is nothing left to do.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use aenv_oci::{Digest, digest::CHUNK};
use sha2::{Digest as _, Sha256};

use super::{Setup, Shared, blob::Blob, cache::Need, origins::FaultKind};

/// How long the fill stands back for a reader's fetch, and after a failure.
const YIELD: Duration = Duration::from_millis(50);
const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A blob is given up after this many failures in a row.
const MOST_FAILURES: u32 = 100;
/// A reader that needs a chunk of a request waits for all of it, so these stay small.
const STEP: u64 = 8;
/// Finding chunks to evict may pass over the whole cache, so it is done for many steps at a time.
const EVICTED_AT_ONCE: usize = 256;

#[derive(Default)]
pub(super) struct Work {
    open: Vec<Weak<Blob>>,
    fills: VecDeque<Fill>,
    checks: VecDeque<Arc<Blob>>,
    running: bool,
}

struct Fill {
    blob: Weak<Blob>,
    left: Range<u64>,
    failures: u32,
}

impl Fill {
    fn of(blob: &Arc<Blob>) -> Self {
        Self { blob: Arc::downgrade(blob), left: 0..blob.chunks(), failures: 0 }
    }
}

fn fills(setup: &Setup) -> bool {
    setup.access.background_fill && setup.cache.is_writer()
}

pub(super) fn open_blobs(shared: &Shared) -> Vec<Arc<Blob>> {
    let mut blobs = Vec::from_iter(shared.background.lock().open.iter().filter_map(Weak::upgrade));
    blobs.retain(|blob| blob.is_open());
    blobs
}

pub(super) fn opened(blob: &Arc<Blob>) {
    let setup = blob.shared.setup();
    submit(&blob.shared, |work| {
        if work.open.len() == work.open.capacity() {
            work.open.retain(|blob| blob.strong_count() > 0);
            work.open.reserve(work.open.len());
        }
        work.open.push(Arc::downgrade(blob));
        work.fills.extend(fills(&setup).then(|| Fill::of(blob)));
    });
    // The process that stored the last chunk may have died before its check.
    check_if_whole(blob, &setup);
}

/// Starts over with every open layer, since new settings may have made room.
pub(super) fn fill_all(shared: &Arc<Shared>) {
    if fills(&shared.setup()) {
        submit(shared, |work| {
            work.fills = work.open.iter().filter_map(Weak::upgrade).map(|blob| Fill::of(&blob)).collect();
        });
    }
}

pub(super) fn check_if_whole(blob: &Arc<Blob>, setup: &Setup) {
    if blob.pointer.chunks.is_none() && setup.cache.became_whole(blob.key, blob.chunks()) {
        submit(&blob.shared, |work| {
            if work.checks.iter().all(|waiting| waiting.key != blob.key) {
                work.checks.push_back(blob.clone());
            }
        });
    }
}

fn submit(shared: &Arc<Shared>, add: impl FnOnce(&mut Work)) {
    let mut work = shared.background.lock();
    add(&mut work);
    if !work.running && work.fills.len() + work.checks.len() > 0 {
        let shared = shared.clone();
        // If it fails, the next submission tries again.
        work.running = thread::Builder::new().name("lazy-fill".into()).spawn(move || run(&shared)).is_ok();
    }
}

fn run(shared: &Shared) {
    loop {
        let mut work = shared.background.lock();
        if let Some(blob) = work.checks.pop_front() {
            drop(work);
            check(&blob);
        } else if let Some(mut fill) = work.fills.pop_front() {
            drop(work);
            if step(shared, &mut fill) {
                shared.background.lock().fills.push_back(fill);
            }
        } else {
            work.running = false;
            return;
        }
    }
}

/// Makes at most one request. Returns whether the fill goes on.
fn step(shared: &Shared, fill: &mut Fill) -> bool {
    let setup = shared.setup();
    let Some(blob) = fill.blob.upgrade().filter(|blob| blob.is_open() && fills(&setup)) else { return false };
    if !shared.flights.is_idle() {
        drop(blob);
        thread::sleep(YIELD);
        return true;
    }
    let is_missing = |index: &u64| !setup.cache.has(blob.key.chunk(*index));
    fill.left.start = fill.left.clone().find(is_missing).unwrap_or(fill.left.end);
    if setup.cache.room() < STEP {
        let wanted = fill.left.clone().take(EVICTED_AT_ONCE).filter(is_missing).count();
        setup.cache.make_room(wanted as u64, &open_blobs(shared).iter().map(|it| it.key).collect());
    }
    let room = setup.cache.room().min(STEP);
    let mut window = fill.left.start..fill.left.end.min(fill.left.start + room);
    if window.is_empty() {
        return false;
    }
    let Some(mut run) = blob.claim_next(&setup, &mut window) else {
        fill.left.start = window.end;
        return true;
    };
    let last = blob.key.chunk(run.chunks.end - 1);
    let outcome = blob.attempt(&setup, &mut run, Need::Spare);
    fill.left.start = run.chunks.start;
    drop((run, blob));
    match outcome {
        Ok(()) => {
            fill.failures = 0;
            // The disk may be full before the bound is reached.
            setup.cache.has(last)
        }
        Err(fault) => {
            tracing::debug!(problem = fault.problem, "the background fill failed");
            fill.failures += 1;
            thread::sleep(AFTER_FAILURE);
            fault.kind != FaultKind::Refusal && fill.failures < MOST_FAILURES
        }
    }
}

fn check(blob: &Blob) {
    let cache = &blob.shared.setup().cache;
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; CHUNK]);
    for index in 0..blob.chunks() {
        let chunk = &mut buffer[..blob.chunk_len(index)];
        // The blob is checked again when this chunk comes back.
        if cache.peek(blob.key.chunk(index), chunk.len(), 0, chunk).is_none() {
            return;
        }
        hasher.update(chunk);
    }
    let digest = blob.pointer.digest;
    if Digest::from(hasher) != digest {
        tracing::warn!(%digest, "the origin sent bytes that are not this blob's: dropped all its chunks");
        for sharing in open_blobs(&blob.shared).iter().filter(|it| it.key == blob.key) {
            *sharing.failed_at.lock() = Some(Instant::now());
        }
        cache.remove_blob(blob.key);
    }
}
