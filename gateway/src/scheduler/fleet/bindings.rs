//! Which node has each sandbox.
//!
//! The table is split into shards, each locked for one entry at a time, so a node that lists all
//! its sandboxes again delays no lookup. Two feeds may speak of one sandbox, in either order:
//!
//! | The newer word has | Outcome |
//! |---|---|
//! | a higher epoch | It wins |
//! | a lower epoch | It is ignored |
//! | the same epoch, and is a feed's | It wins, unless another node's feed owns the sandbox |
//! | the same epoch, and is a rumour | It wins, unless a feed has said `Owned` or `Ended` |

use std::collections::{HashMap, VecDeque};

use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::Slot;

const SHARDS: usize = 64;
/// Of entries that are not `Owned`, a shard keeps this many.
const REMEMBERED: usize = 1024;

/// A sandbox's ID, in 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::scheduler) struct SandboxKey(pub(in crate::scheduler) Uuid);

impl SandboxKey {
    pub(in crate::scheduler) fn of(id: &str) -> Self {
        let hashed = |_| Uuid::from_slice(&Sha256::digest(id)[..16]).expect("a digest has 32 bytes");
        Self(Uuid::try_parse(id).unwrap_or_else(hashed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::scheduler) enum Standing {
    /// The node's feed has it.
    Owned,
    /// A gateway or an answer has put it there, ahead of the feed.
    Rumoured,
    /// It is no longer there, and may be elsewhere.
    Left,
    /// The node's feed has said that it ended.
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Binding {
    pub(super) node: Slot,
    pub(super) epoch: u64,
    pub(super) standing: Standing,
    /// The serial of the latest reservation when this was written.
    pub(super) since: u64,
}

impl Binding {
    fn yields_to(&self, new: &Self) -> bool {
        if self.epoch != new.epoch {
            return self.epoch < new.epoch;
        }
        match (self.standing, new.standing) {
            (Standing::Owned | Standing::Ended, Standing::Rumoured) | (Standing::Owned, Standing::Owned) => {
                false
            }
            (Standing::Owned, _) => self.node == new.node,
            _ => true,
        }
    }
}

#[derive(Default)]
struct Shard {
    entries: HashMap<SandboxKey, Binding>,
    /// Entries that no feed will remove, oldest first.
    unowned: VecDeque<SandboxKey>,
}

impl Shard {
    fn write(&mut self, key: SandboxKey, new: Binding) {
        let is_owned = |binding: &Binding| binding.standing == Standing::Owned;
        let is_queued = self.entries.insert(key, new).is_some_and(|old| !is_owned(&old));
        if is_owned(&new) || is_queued {
            return;
        }
        if self.unowned.len() == REMEMBERED
            && let Some(oldest) = self.unowned.pop_front()
            && oldest != key
            && !self.entries.get(&oldest).is_some_and(is_owned)
        {
            self.entries.remove(&oldest);
        }
        self.unowned.push_back(key);
    }
}

pub(super) struct Bindings([RwLock<Shard>; SHARDS]);

impl Default for Bindings {
    fn default() -> Self {
        Self(std::array::from_fn(|_| RwLock::default()))
    }
}

impl Bindings {
    fn shard(&self, key: SandboxKey) -> &RwLock<Shard> {
        &self.0[usize::from(key.0.as_bytes()[15]) % SHARDS]
    }

    pub(super) fn get(&self, key: SandboxKey) -> Option<Binding> {
        self.shard(key).read().entries.get(&key).copied()
    }

    pub(super) fn offer(&self, key: SandboxKey, new: Binding) {
        let mut shard = self.shard(key).write();
        if shard.entries.get(&key).is_none_or(|old| old.yields_to(&new)) {
            shard.write(key, new);
        }
    }

    /// Marks a sandbox as `Left`, if it has this standing on this node. Its epoch stays.
    pub(super) fn lose(&self, key: SandboxKey, node: Slot, standing: Standing) {
        let mut shard = self.shard(key).write();
        if let Some(old) = shard.entries.get(&key).copied()
            && (old.node, old.standing) == (node, standing)
        {
            shard.write(key, Binding { standing: Standing::Left, ..old });
        }
    }

    pub(super) fn forget(&self, node: Slot) {
        for shard in &self.0 {
            shard.write().entries.retain(|_, binding| binding.node != node);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ended_sandboxes_are_bounded_and_push_out_no_owned_one() {
        let bindings = Bindings::default();
        let key = |n: usize| SandboxKey(Uuid::from_bytes(((n * SHARDS) as u128).to_be_bytes()));
        let binding = |standing| Binding { node: Slot(0), epoch: 0, standing, since: 0 };
        bindings.offer(key(0), binding(Standing::Rumoured));
        bindings.offer(key(0), binding(Standing::Owned));
        for n in 1..=3 * REMEMBERED {
            bindings.offer(key(n), binding(Standing::Owned));
            bindings.offer(key(n), binding(Standing::Ended));
        }
        assert_eq!(bindings.0[0].read().entries.len(), REMEMBERED + 1);
        let standings = [0, 1, 3 * REMEMBERED].map(|n| bindings.get(key(n)).map(|it| it.standing));
        assert_eq!(standings, [Some(Standing::Owned), None, Some(Standing::Ended)]);
    }

    #[test]
    fn entry_takes_forty_bytes() {
        assert_eq!(size_of::<(SandboxKey, Binding)>(), 40);
    }
}
