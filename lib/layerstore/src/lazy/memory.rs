//! The last few chunks that the disk did not take.

use std::collections::VecDeque;

use bytes::Bytes;
use parking_lot::Mutex;

use super::chunk::Key;

/// 16 MiB.
pub(super) const CAPACITY: u64 = 64;

/// The least recently used chunk comes first.
#[derive(Default)]
pub(super) struct Memory(Mutex<VecDeque<(Key, Bytes)>>);

impl Memory {
    pub(super) fn has(&self, key: Key) -> bool {
        self.0.lock().iter().any(|(held, _)| *held == key)
    }

    pub(super) fn get(&self, key: Key) -> Option<Bytes> {
        let mut chunks = self.0.lock();
        let place = chunks.iter().rposition(|(held, _)| *held == key)?;
        let (_, bytes) = chunks.remove(place)?;
        chunks.push_back((key, bytes.clone()));
        Some(bytes)
    }

    /// It takes a copy, since a slice would keep the whole of its reply alive.
    pub(super) fn put(&self, key: Key, bytes: &[u8]) {
        let bytes = Bytes::copy_from_slice(bytes);
        let mut chunks = self.0.lock();
        if chunks.len() as u64 == CAPACITY {
            chunks.pop_front();
        }
        chunks.push_back((key, bytes));
    }

    pub(super) fn forget(&self, unwanted: impl Fn(Key) -> bool) {
        self.0.lock().retain(|(key, _)| !unwanted(*key));
    }
}
