//! What the cache holds, in the order of use, and how much disk that takes. No I/O happens here.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use super::{BLOCK, BlobKey, Key};

/// Room for the parent directory, and for the growth of ours that is not yet measured.
const DIRECTORY_SLACK: u64 = 6 * BLOCK;
/// A use reaches the file's modification time at most this often.
const RECORD_USE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Entry {
    cost: u64,
    used: SystemTime,
    recorded: SystemTime,
}

#[derive(Default)]
struct Held {
    chunks: u64,
    /// Whether these very chunks have been handed over for a check of their digest.
    checked: bool,
}

#[derive(Default)]
pub(in crate::lazy) struct Index {
    pub(super) bound: u64,
    pub(super) entries: HashMap<Key, Entry>,
    pub(super) order: BTreeSet<(SystemTime, Key)>,
    blobs: HashMap<BlobKey, Held>,
    pub(super) writing: HashSet<Key>,
    /// The disk space of the entries, of the files being written, and of the directory.
    stored: u64,
    pub(super) reserved: u64,
    pub(super) directory: u64,
}

impl Index {
    pub(super) fn has_room(&self, cost: u64) -> bool {
        self.taken() + cost <= self.bound
    }

    pub(super) fn taken(&self) -> u64 {
        self.stored + self.reserved + self.directory + DIRECTORY_SLACK
    }

    pub(super) fn became_whole(&mut self, blob: BlobKey, chunks: u64) -> bool {
        let whole = self.blobs.get_mut(&blob).filter(|held| held.chunks >= chunks);
        whole.is_some_and(|held| !std::mem::replace(&mut held.checked, true))
    }

    pub(super) fn insert(&mut self, key: Key, cost: u64, used: SystemTime, recorded: SystemTime) {
        self.entries.insert(key, Entry { cost, used, recorded });
        self.order.insert((used, key));
        self.stored += cost;
        let held = self.blobs.entry(key.blob).or_default();
        *held = Held { chunks: held.chunks + 1, checked: false };
    }

    pub(super) fn remove(&mut self, key: Key) -> bool {
        let Some(entry) = self.entries.remove(&key) else { return false };
        self.order.remove(&(entry.used, key));
        self.stored -= entry.cost;
        let held = self.blobs.get_mut(&key.blob).expect("each entry is counted");
        held.chunks -= 1;
        if held.chunks == 0 {
            self.blobs.remove(&key.blob);
        }
        true
    }

    /// Later than every use so far, even if the clock was set back.
    pub(super) fn now(&self) -> SystemTime {
        let latest = self.order.last().map_or(UNIX_EPOCH, |&(used, _)| used);
        SystemTime::now().max(latest.checked_add(Duration::from_nanos(1)).unwrap_or(latest))
    }

    /// Notes a use. Returns `None` for a miss, and else the time to give the file, if any.
    pub(super) fn touch(&mut self, key: Key) -> Option<Option<SystemTime>> {
        let now = self.now();
        let entry = self.entries.get_mut(&key)?;
        self.order.remove(&(entry.used, key));
        self.order.insert((now, key));
        entry.used = now;
        let due = now.duration_since(entry.recorded).is_ok_and(|age| age >= RECORD_USE_EVERY);
        if due {
            entry.recorded = now;
        }
        Some(due.then_some(now))
    }
}
