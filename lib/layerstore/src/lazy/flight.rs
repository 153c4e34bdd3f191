//! Chunks on their way: whoever claims one fetches it, and all others wait for that.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    chunk::{BlobKey, Key},
    origins::Fault,
};

/// How a flight ended.
pub(super) enum Landing {
    Fetched(Bytes),
    /// The reader numbered `by` gave up. Another one may have an origin that works.
    Failed {
        by: u64,
        fault: Fault,
    },
    /// Nobody tried hard, so whoever needs the chunk tries again.
    Abandoned,
}

pub(super) type Flight = Arc<OnceLock<Landing>>;
type Table = Mutex<HashMap<Key, Flight>>;

#[derive(Default)]
pub(super) struct Flights(Arc<Table>);

pub(super) enum Claim {
    /// The first chunk is at hand.
    Held,
    /// Somebody else is fetching it.
    Taken(Flight),
    Mine(Run),
}

/// The duty to fetch consecutive chunks. Dropping it abandons those that have not landed.
pub(super) struct Run {
    table: Arc<Table>,
    blob: BlobKey,
    /// Those that have not landed.
    pub(super) chunks: Range<u64>,
    /// The bytes of those that have.
    pub(super) fetched: Vec<Bytes>,
}

impl Flights {
    pub(super) fn is_idle(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Claims `chunks`, up to the first that is held or taken.
    ///
    /// A chunk is stored before it lands, so it is never missed in between and fetched twice.
    pub(super) fn claim(&self, blob: BlobKey, chunks: Range<u64>, held: impl Fn(u64) -> bool) -> Claim {
        let mut table = self.0.lock();
        if let Some(flight) = table.get(&blob.chunk(chunks.start)) {
            return Claim::Taken(flight.clone());
        }
        let end = chunks.clone().find(|&index| table.contains_key(&blob.chunk(index)) || held(index));
        let chunks = chunks.start..end.unwrap_or(chunks.end);
        if chunks.is_empty() {
            return Claim::Held;
        }
        table.extend(chunks.clone().map(|index| (blob.chunk(index), Flight::default())));
        Claim::Mine(Run { table: self.0.clone(), blob, chunks, fetched: Vec::new() })
    }
}

impl Run {
    /// Ends the flight of the first chunk.
    pub(super) fn land(&mut self, landing: Landing) {
        let flight = self.chunks.next().and_then(|index| self.table.lock().remove(&self.blob.chunk(index)));
        let _ = flight.expect("a run lands only what it claimed").set(landing);
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        while !self.chunks.is_empty() {
            self.land(Landing::Abandoned);
        }
    }
}
