//! The nodes themselves: where each is, and how it is doing.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use aenv_protocol::cluster::{Address, Status};
use parking_lot::Mutex;

use super::{NodeView, SandboxKey};

/// A node's index in the fleet's tables. It is given out again after the node is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Slot(pub(super) u32);

impl Slot {
    pub(super) fn at(index: usize) -> Self {
        Self(index.try_into().expect("fewer than 2^32 nodes"))
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a node's feed says that it owns, or `None` once the node is forgotten.
/// It is locked while a line is taken in, so each node's lines apply one at a time.
pub(super) type Roll = Arc<Mutex<Option<HashSet<SandboxKey>>>>;

#[derive(derive_more::Deref)]
pub(super) struct Member {
    /// Its URL is empty until its first line.
    #[deref]
    pub(super) view: NodeView,
    pub(super) roll: Roll,
}

impl Member {
    pub(super) fn is_heard(&self) -> bool {
        !self.address.url.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Members {
    pub(super) slots: Vec<Option<Member>>,
    by_id: HashMap<String, Slot>,
}

impl Members {
    pub(super) fn get(&self, slot: Slot) -> Option<&Member> {
        self.slots.get(slot.index())?.as_ref()
    }

    pub(super) fn get_mut(&mut self, slot: Slot) -> Option<&mut Member> {
        self.slots.get_mut(slot.index())?.as_mut()
    }

    pub(super) fn find(&self, node: &str) -> Option<(Slot, &Member)> {
        self.by_id.get(node).and_then(|&slot| Some((slot, self.get(slot)?)))
    }

    pub(super) fn heard(&self) -> impl Iterator<Item = (Slot, &Member)> {
        let filled = self.slots.iter().enumerate().filter_map(|(at, it)| Some((Slot::at(at), it.as_ref()?)));
        filled.filter(|(_, member)| member.is_heard())
    }

    /// Finds a node, or makes a place for it.
    pub(super) fn enrol(&mut self, node: &str) -> (Slot, &mut Member) {
        let slot = self.by_id.get(node).copied().unwrap_or_else(|| {
            let slot = Slot::at(self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len()));
            self.slots.resize_with(self.slots.len().max(slot.index() + 1), || None);
            self.by_id.insert(node.into(), slot);
            slot
        });
        let member = self.slots[slot.index()].get_or_insert_with(|| {
            let address = Address { node: node.into(), url: String::new() };
            let view =
                NodeView { address, status: Status::default(), alive: true, schedulable: true, owned: 0 };
            Member { view, roll: Arc::new(Mutex::new(Some(HashSet::new()))) }
        });
        (slot, member)
    }

    pub(super) fn remove(&mut self, node: &str) {
        if let Some(slot) = self.by_id.remove(node) {
            self.slots[slot.index()] = None;
        }
    }

    /// Whether another node now answers at a silent one's URL, and would deny all its sandboxes.
    pub(super) fn is_displaced(&self, member: &Member) -> bool {
        !member.alive && self.heard().any(|(_, other)| other.alive && other.address.url == member.address.url)
    }
}
