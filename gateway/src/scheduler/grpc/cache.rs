//! The bindings that a gateway has used, so that it need not ask again.
//!
//! An entry never expires, since it is all there is while the schedulers are away. It is checked
//! now and then while it is in use, and goes when others have needed its place.

use std::{num::NonZeroUsize, time::Duration};

use aenv_protocol::cluster::Address;
use lru::LruCache;
use tokio::time::Instant;

use crate::scheduler::fleet::SandboxKey;

const FRESH: Duration = Duration::from_secs(10);

/// Each address, and when it was last checked.
pub(super) struct Cache(LruCache<SandboxKey, (Address, Instant)>);

impl Cache {
    pub(super) fn new(capacity: usize) -> Self {
        Self(LruCache::sparse(NonZeroUsize::new(capacity).expect("a cache has room")))
    }

    /// The address, and whether this caller is the one to have it checked.
    pub(super) fn get(&mut self, key: SandboxKey) -> Option<(Address, bool)> {
        let (address, checked) = self.0.get_mut(&key)?;
        let is_due = checked.elapsed() >= FRESH;
        if is_due {
            *checked = Instant::now();
        }
        Some((address.clone(), is_due))
    }

    pub(super) fn put(&mut self, key: SandboxKey, address: Address) {
        self.0.put(key, (address, Instant::now()));
    }

    pub(super) fn remove(&mut self, key: SandboxKey) {
        self.0.pop(&key);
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
            assert!(cache.0.len() <= 4);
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
