//! A bounded memory of things that can be worked out again.

use std::{collections::HashMap, hash::Hash};

use parking_lot::Mutex;

/// It forgets everything when it is full: what is in use comes back with the next call.
pub(crate) struct Memo<K, V> {
    capacity: u64,
    /// The entries, and their weight.
    state: Mutex<(HashMap<K, V>, u64)>,
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub(crate) fn new(capacity: u64) -> Self {
        Self { capacity, state: Mutex::default() }
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        self.state.lock().0.get(key).cloned()
    }

    /// For entries that all have this `weight`.
    pub(crate) fn remove_if(&self, is_dead: impl Fn(&K) -> bool, weight: u64) {
        let mut state = self.state.lock();
        state.1 -= state.0.extract_if(|key, _| is_dead(key)).count() as u64 * weight;
    }

    pub(crate) fn insert(&self, key: K, value: V, weight: u64) {
        let mut state = self.state.lock();
        if state.1 + weight > self.capacity {
            *state = Default::default();
        }
        if state.0.insert(key, value).is_none() {
            state.1 += weight;
        }
    }
}
