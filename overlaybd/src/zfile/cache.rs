//! The process's cache of ZFile blocks, and the threads that decode blocks ahead of their readers.
//!
//! ```text
//! offer --> Stored --a helper--> Decoded <-- keep
//! ```
//!
//! A reader never waits for a helper: it takes a block in whichever state it is. Helpers start with
//! the block offered last, which is furthest from its reader, so the two seldom do the same work.
//! They do no I/O. Once the cache has gone unused for a while, they empty it and end.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Coding;
use super::buffer::{self, Buffer};

/// In decoded bytes.
const CAPACITY: usize = 32 << 20;
/// Scattered reads seldom come back, and filling the cache for them would cost fresh pages.
const MOST_ON_TRIAL: usize = 64;
const MOST_JOBS: usize = 2048;
const MOST_HELPERS: usize = 4;
const IDLE_AFTER: Duration = Duration::from_secs(5);

pub(super) static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
static OFFERED: Condvar = Condvar::new();

/// A file's ID, and a block's number in it.
pub(super) type Key = (u64, u64);

/// A block as it is in the file, not yet checked.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) batch: Arc<Buffer>,
    pub(super) place: Range<usize>,
}

impl Stored {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.batch[self.place.clone()]
    }
}

#[derive(Clone)]
pub(super) enum Block {
    Stored(Stored),
    Decoded(Arc<Buffer>),
}

struct Entry {
    block: Block,
    /// Decoded.
    len: usize,
    used: u64,
}

#[derive(Default)]
struct Cache {
    entries: HashMap<Key, Entry>,
    by_use: BTreeMap<u64, Key>,
    clock: u64,
    bytes: usize,
    /// Some name blocks that have since been taken.
    jobs: VecDeque<(Key, Coding)>,
    /// Blocks that go early unless they are used again, each with the time of its only use.
    on_trial: VecDeque<(Key, u64)>,
    helpers: usize,
}

/// The block, if it is here. It stays if it is decoded and may be `needed_again`.
pub(super) fn take(key: Key, needed_again: bool) -> Option<Block> {
    let mut cache = CACHE.lock();
    let Entry { block, len, .. } = cache.remove(key)?;
    if needed_again && matches!(block, Block::Decoded(_)) {
        cache.insert(key, block.clone(), len);
    }
    Some(block)
}

/// Keeps a block of which a reader wanted only a part.
pub(super) fn keep(key: Key, block: Buffer, on_trial: bool) {
    let (mut cache, len) = (CACHE.lock(), block.len());
    cache.insert(key, Block::Decoded(block.into()), len);
    if on_trial {
        let now = cache.clock;
        cache.on_trial.push_back((key, now));
        if cache.on_trial.len() > MOST_ON_TRIAL
            && let Some((oldest, since)) = cache.on_trial.pop_front()
            && cache.entries.get(&oldest).is_some_and(|entry| entry.used == since)
        {
            cache.remove(oldest);
        }
    }
    cache.staff(1);
}

/// Asks for blocks to be decoded. They come in the order of their use, with their decoded lengths.
pub(super) fn offer(coding: Coding, blocks: impl Iterator<Item = (Key, Stored, usize)>) {
    let mut cache = CACHE.lock();
    for (key, stored, len) in blocks {
        if !cache.entries.contains_key(&key) {
            cache.insert(key, Block::Stored(stored), len);
            cache.jobs.push_back((key, coding));
        }
    }
    let surplus = cache.jobs.len().saturating_sub(MOST_JOBS);
    cache.jobs.drain(..surplus);
    cache.staff((*CORES - 1).clamp(1, MOST_HELPERS));
    drop(cache);
    OFFERED.notify_all();
}

impl Cache {
    fn insert(&mut self, key: Key, block: Block, len: usize) {
        self.remove(key);
        self.clock += 1;
        self.bytes += len;
        self.by_use.insert(self.clock, key);
        self.entries.insert(key, Entry { block, len, used: self.clock });
        while self.bytes > CAPACITY
            && let Some((_, &oldest)) = self.by_use.first_key_value()
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.by_use.remove(&entry.used);
        self.bytes -= entry.len;
        Some(entry)
    }

    /// Where no thread can be had, readers decode everything themselves.
    fn staff(&mut self, helpers: usize) {
        while self.helpers < helpers && thread::Builder::new().name("zfile".into()).spawn(help).is_ok() {
            self.helpers += 1;
        }
    }
}

fn help() {
    let mut cache = CACHE.lock();
    loop {
        let Some((key, coding)) = cache.jobs.pop_back() else {
            let clock = cache.clock;
            if OFFERED.wait_for(&mut cache, IDLE_AFTER).timed_out() && cache.clock == clock {
                break;
            }
            continue;
        };
        let Some(Entry { block: Block::Stored(stored), len, .. }) = cache.entries.get(&key) else {
            continue;
        };
        let (stored, len) = (stored.clone(), *len);
        let decoded = MutexGuard::unlocked(&mut cache, move || {
            let mut block = Buffer::of(len);
            coding.decode(stored.bytes(), &mut block).map(|()| block)
        });
        // Damage is for the reader to find and report.
        if let (Ok(block), Some(entry)) = (decoded, cache.entries.get_mut(&key)) {
            entry.block = Block::Decoded(block.into());
        }
    }
    *cache = Cache { helpers: cache.helpers - 1, clock: cache.clock, ..Cache::default() };
    buffer::free_spares();
}
