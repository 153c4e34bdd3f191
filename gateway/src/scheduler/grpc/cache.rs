//! The bindings that a gateway has used, so that it need not ask again.
//!
//! An entry never expires, since it is all there is while the schedulers are away. It is checked
//! now and then while it is in use, and goes when others have needed its place.

use std::{collections::HashMap, time::Duration};

use aenv_protocol::cluster::Address;
use tokio::time::Instant;

use crate::scheduler::fleet::SandboxKey;

const FRESH: Duration = Duration::from_secs(10);

struct Entry {
    address: Address,
    checked: Instant,
}

pub(super) struct Cache {
    /// It holds between this many of the most recently used, and twice as many.
    generation: usize,
    young: HashMap<SandboxKey, Entry>,
    old: HashMap<SandboxKey, Entry>,
}

impl Cache {
    pub(super) fn new(generation: usize) -> Self {
        Self { generation, young: HashMap::new(), old: HashMap::new() }
    }

    /// The address, and whether this caller is the one to have it checked.
    pub(super) fn get(&mut self, key: SandboxKey) -> Option<(Address, bool)> {
        if let Some(entry) = self.old.remove(&key) {
            self.keep(key, entry);
        }
        let entry = self.young.get_mut(&key)?;
        let is_due = entry.checked.elapsed() >= FRESH;
        if is_due {
            entry.checked = Instant::now();
        }
        Some((entry.address.clone(), is_due))
    }

    pub(super) fn put(&mut self, key: SandboxKey, address: Address) {
        self.remove(key);
        self.keep(key, Entry { address, checked: Instant::now() });
    }

    pub(super) fn remove(&mut self, key: SandboxKey) {
        self.young.remove(&key);
        self.old.remove(&key);
    }

    fn keep(&mut self, key: SandboxKey, entry: Entry) {
        if self.young.len() >= self.generation {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(key, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address() -> Address {
        Address { node: "a".into(), url: "http://a".into() }
    }

    #[test]
    fn entry_in_use_outlasts_any_number_of_others() {
        let (mut cache, used) = (Cache::new(4), SandboxKey::of("used"));
        cache.put(used, address());
        for other in 0..50 {
            cache.put(SandboxKey::of(&other.to_string()), address());
            assert!(cache.get(used).is_some());
            assert!(cache.young.len() + cache.old.len() <= 8);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn old_entry_is_still_given_and_one_caller_checks_it() {
        let (mut cache, key) = (Cache::new(4), SandboxKey::of("old"));
        cache.put(key, address());
        tokio::time::advance(FRESH).await;
        assert_eq!([cache.get(key), cache.get(key)], [Some((address(), true)), Some((address(), false))]);
    }
}
