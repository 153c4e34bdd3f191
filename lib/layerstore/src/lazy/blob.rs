//! One remote blob: where its chunks are found, and how missing ones are fetched and checked.

use std::{
    io,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use aenv_oci::{
    Digest,
    digest::{CHUNK, chunk_hash},
};
use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    Setup, Shared, background,
    cache::Need,
    chunk::BlobKey,
    flight::{Claim, Landing, Run},
    origins::{Fault, FaultKind},
};
use crate::Pointer;

/// The most chunks in one request: 4 MiB.
pub(super) const LONGEST_RUN: u64 = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Read-ahead and the background hold it too, so it may outlive its layer for a while.
pub(super) struct Blob {
    pub(super) shared: Arc<Shared>,
    pub(super) pointer: Pointer,
    pub(super) key: BlobKey,
    number: u64,
    open: Weak<()>,
    /// Whether the cache has wrong chunks of it, in a process that may not remove them.
    pub(super) distrusted: AtomicBool,
    /// When it last failed its digest, after its chunks may have been read.
    pub(super) failed_at: Mutex<Option<Instant>>,
    /// When its registry last let this process read it, if peers are asked.
    pub(super) entitled_at: Mutex<Option<Instant>>,
}

impl Blob {
    pub(super) fn new(shared: Arc<Shared>, pointer: Pointer, open: Weak<()>) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let (key, number) = (BlobKey::of(&pointer), NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        let (failed_at, entitled_at) = Default::default();
        Self { shared, pointer, key, number, open, distrusted: false.into(), failed_at, entitled_at }
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.strong_count() > 0
    }

    pub(super) fn chunks(&self) -> u64 {
        self.pointer.size.div_ceil(CHUNK as u64)
    }

    pub(super) fn chunk_len(&self, index: u64) -> usize {
        usize::try_from(self.pointer.size - index * CHUNK as u64).map_or(CHUNK, |left| left.min(CHUNK))
    }

    pub(super) fn read_held(&self, setup: &Setup, index: u64, at: usize, buf: &mut [u8]) -> bool {
        let key = self.key.chunk(index);
        if let Some(chunk) = self.shared.memory.get(key) {
            buf.copy_from_slice(&chunk[at..][..buf.len()]);
            return true;
        }
        !self.distrusted.load(Ordering::Relaxed) && setup.cache.read(key, self.chunk_len(index), at, buf)
    }

    /// Claims the first chunks of `chunks` that nobody has or fetches, and moves past them.
    pub(super) fn claim_next(&self, setup: &Setup, chunks: &mut Range<u64>) -> Option<Run> {
        while !chunks.is_empty() {
            if let Claim::Mine(run) = self.claim(setup, chunks.clone(), None) {
                chunks.start = run.chunks.end;
                return Some(run);
            }
            chunks.start += 1;
        }
        None
    }

    /// The file of chunk `unreadable` was just tried. Only the writer's index is known to be newer.
    fn claim(&self, setup: &Setup, chunks: Range<u64>, unreadable: Option<u64>) -> Claim {
        let held = |index| {
            let trusted = !self.distrusted.load(Ordering::Relaxed) && unreadable != Some(index);
            let key = self.key.chunk(index);
            self.shared.memory.has(key) || ((trusted || setup.cache.is_writer()) && setup.cache.has(key))
        };
        self.shared.flights.claim(self.key, chunks.start..chunks.end.min(chunks.start + LONGEST_RUN), held)
    }

    /// Returns the first of `chunks` and perhaps those after it, or none if it is worth looking again.
    pub(super) fn obtain(self: &Arc<Self>, setup: &Setup, chunks: Range<u64>) -> io::Result<Vec<Bytes>> {
        match self.claim(setup, chunks.clone(), Some(chunks.start)) {
            Claim::Held => Ok(Vec::new()),
            Claim::Mine(run) => self.insist(run),
            Claim::Taken(flight) => match flight.wait() {
                Landing::Fetched(chunk) => Ok(vec![chunk.clone()]),
                Landing::Failed { by, fault } if *by == self.number => Err(fault.clone().into()),
                Landing::Failed { .. } | Landing::Abandoned => Ok(Vec::new()),
            },
        }
    }

    fn insist(self: &Arc<Self>, mut run: Run) -> io::Result<Vec<Bytes>> {
        let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            // New settings may be what ends an outage.
            let setup = self.shared.setup();
            let Err(fault) = self.attempt(&setup, &mut run, Need::Wanted) else {
                return Ok(std::mem::take(&mut run.fetched));
            };
            let origins = &setup.origins;
            let hopeless = match fault.kind {
                FaultKind::Outage => {
                    started.elapsed().max(origins.outage(&self.pointer.origin)) >= self.shared.outage_patience
                }
                FaultKind::Wrong => {
                    origins.suspect(&self.pointer);
                    started.elapsed() >= origins.patience / 4
                }
                FaultKind::Refusal => true,
            };
            if hopeless {
                run.land(Landing::Failed { by: self.number, fault: fault.clone() });
                return Err(fault.into());
            }
            thread::sleep(pause);
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Asks once for what is left of `run`. Chunks land up to the first wrong one.
    pub(super) fn attempt(self: &Arc<Self>, setup: &Setup, run: &mut Run, need: Need) -> Result<(), Fault> {
        self.fetch_from_peers(setup, run, need)?;
        if run.chunks.is_empty() {
            return Ok(());
        }
        let Pointer { digest, size, chunks: hashes, .. } = &self.pointer;
        let range = run.chunks.start * CHUNK as u64..run.chunks.end.saturating_mul(CHUNK as u64).min(*size);
        let mut reply = setup.origins.read(&self.pointer, range)?;
        if hashes.is_none() && reply.len() as u64 == *size && Digest::of(&reply) != *digest {
            return Err(Fault::new(FaultKind::Wrong, format!("what the origin sent is not {digest}")));
        }
        for index in run.chunks.clone() {
            let chunk = reply.split_to(self.chunk_len(index));
            if hashes.as_ref().is_some_and(|hashes| hashes.get(index) != Some(chunk_hash(&chunk))) {
                let at = index * CHUNK as u64;
                let problem = format!("the chunk at offset {at} of {digest} fails its hash at the origin");
                return Err(Fault::new(FaultKind::Wrong, problem));
            }
            self.land(setup, run, need, chunk);
        }
        background::check_if_whole(self, setup);
        Ok(())
    }

    /// Stores the first chunk of `run`, and hands it to those who wait.
    pub(super) fn land(&self, setup: &Setup, run: &mut Run, need: Need, chunk: Bytes) {
        let key = self.key.chunk(run.chunks.start);
        if !setup.cache.put(key, &chunk, need, setup.access.reserved_bytes) && need == Need::Wanted {
            self.shared.memory.put(key, &chunk);
        }
        run.land(Landing::Fetched(chunk.clone()));
        run.fetched.push(chunk);
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.shared.memory.forget(|key| key.blob == self.key);
    }
}
