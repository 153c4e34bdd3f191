//! What is known of the nodes: discovery writes it, and placement and lookups read it.
//!
//! Locks are taken in this order: a member's roll, `ledger`, `catalog`, `members`, a shard of
//! `bindings`. A lookup takes only the last two, and nobody holds those for the length of a reset.

mod bindings;
mod catalog;
mod census;
mod choice;
#[cfg(test)]
mod interleavings;
mod ledger;
mod members;
mod needs;
mod reservations;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    sync::atomic::{AtomicU64, Ordering},
};

use aenv_protocol::cluster::{Address, Feed, Owned};
use parking_lot::{Mutex, RwLock};

pub(crate) use self::census::Stranger;
use self::{
    bindings::{Binding, Bindings},
    catalog::Catalog,
    census::Census,
    ledger::Ledger,
    members::{Member, Members, Slot},
};
pub(super) use self::{
    bindings::{SandboxKey, Standing},
    choice::Shortfall,
};
use super::NodeView;

/// A node, as someone who wants to ask it something sees it.
#[derive(Clone, Debug)]
pub(super) struct Contact {
    pub(super) address: Address,
    pub(super) alive: bool,
    /// Another node answers at its URL.
    pub(super) displaced: bool,
}

impl Contact {
    fn of(member: &Member, members: &Members) -> Self {
        Self { address: member.address.clone(), alive: member.alive, displaced: members.is_displaced(member) }
    }
}

#[derive(Default)]
pub(crate) struct Fleet {
    ledger: Mutex<Ledger>,
    catalog: RwLock<Catalog>,
    members: RwLock<Members>,
    bindings: Bindings,
    pub(crate) census: Census,
    /// Of the latest reservation.
    serial: AtomicU64,
}

/// What discovery writes.
impl Fleet {
    /// Takes in a line of a node's feed. Give a sandbox no earlier than the status that counts it.
    /// A node is alive from its first line, unless [`Self::set_alive`] says otherwise: no clock runs here.
    pub(crate) fn apply(&self, to: &Address, mut line: Feed) {
        let (node, roll) = {
            let mut members = self.members.write();
            let (slot, member) = members.enrol(&to.node);
            (slot, member.roll.clone())
        };
        let mut roll = roll.lock();
        let Some(roll) = roll.as_mut() else { return };
        if line.reset || !line.templates.is_empty() || !line.dropped_templates.is_empty() {
            let mut catalog = self.catalog.write();
            if line.reset {
                catalog.clear(node);
            }
            line.dropped_templates.iter().for_each(|id| catalog.remove(node, id));
            line.templates.drain(..).for_each(|template| catalog.add(node, template));
        }
        if let Some(member) = self.members.write().get_mut(node) {
            member.view.address.url.clone_from(&to.url);
            if let Some(status) = line.status.take() {
                member.view.status = status;
            }
        }
        if line.reset || !line.added.is_empty() || !line.removed.is_empty() {
            self.bind(node, roll, &line);
            if let Some(member) = self.members.write().get_mut(node) {
                member.view.owned = roll.len() as u64;
            }
            self.release_shown(node);
        }
        self.census.hear_a_node();
    }

    /// A reset binds what it lists before it unbinds the rest, so no lookup falls in between.
    fn bind(&self, node: Slot, roll: &mut HashSet<SandboxKey>, line: &Feed) {
        let since = self.serial.load(Ordering::SeqCst);
        let offer = |owned: &Owned, standing| {
            let key = SandboxKey::of(&owned.id);
            self.bindings.offer(key, Binding { node, epoch: owned.epoch, standing, since });
            key
        };
        let before = if line.reset { std::mem::take(roll) } else { HashSet::new() };
        roll.extend(line.added.iter().map(|owned| offer(owned, Standing::Owned)));
        let released: HashSet<_> = line.released.iter().collect();
        for owned in &line.removed {
            let key =
                offer(owned, if released.contains(&owned.id) { Standing::Left } else { Standing::Ended });
            // It may have left and come back within one line.
            if !self.bindings.get(key).is_some_and(|it| (it.node, it.standing) == (node, Standing::Owned)) {
                roll.remove(&key);
            }
        }
        before.difference(roll).for_each(|key| self.bindings.lose(*key, node, Standing::Owned));
    }

    /// Holds until it is called again, and may come before the node's first line.
    pub(crate) fn set_alive(&self, node: &str, alive: bool) {
        self.members.write().enrol(node).1.view.alive = alive;
    }

    pub(crate) fn set_schedulable(&self, node: &str, schedulable: bool) {
        self.members.write().enrol(node).1.view.schedulable = schedulable;
    }

    /// Drops a node that has left for good, with its bindings.
    pub(crate) fn forget(&self, node: &str) {
        let found = self.members.read().find(node).map(|(slot, member)| (slot, member.roll.clone()));
        let Some((slot, roll)) = found else { return };
        if roll.lock().take().is_none() {
            return;
        }
        // The ledger's lock keeps out rumours, which would outlive the slot.
        let mut ledger = self.ledger.lock();
        ledger.forget(slot);
        self.catalog.write().clear(slot);
        self.bindings.forget(slot);
        self.members.write().remove(node);
    }
}

/// What is read.
impl Fleet {
    /// Every node that has been heard from, by ID.
    pub(crate) fn nodes(&self) -> Vec<NodeView> {
        let mut views: Vec<_> = self.members.read().heard().map(|(_, member)| member.view.clone()).collect();
        views.sort_by(|a, b| a.address.node.cmp(&b.address.node));
        views
    }

    pub(crate) fn owns_nothing(&self, node: &str) -> bool {
        self.members.read().find(node).is_none_or(|(_, member)| member.owned == 0 && !member.status.releasing)
    }

    /// The last word on a sandbox, and the node that it is about.
    pub(super) fn binding(&self, sandbox: SandboxKey) -> Option<(Standing, Contact)> {
        let members = self.members.read();
        let binding = self.bindings.get(sandbox)?;
        let member = members.get(binding.node).filter(|member| member.is_heard())?;
        Some((binding.standing, Contact::of(member, &members)))
    }

    pub(super) fn contacts(&self) -> Vec<Contact> {
        let members = self.members.read();
        members.heard().map(|(_, member)| Contact::of(member, &members)).collect()
    }
}

/// What lookups learn ahead of the feeds.
impl Fleet {
    pub(super) fn learn(&self, sandbox: SandboxKey, node: &str, epoch: u64) {
        let _ledger = self.ledger.lock();
        self.rumour(sandbox, node, epoch);
    }

    /// The node has denied a rumour.
    pub(super) fn unlearn(&self, sandbox: SandboxKey, node: &str) {
        if let Some((slot, _)) = self.members.read().find(node) {
            self.bindings.lose(sandbox, slot, Standing::Rumoured);
        }
    }

    /// Needs the ledger's lock.
    fn rumour(&self, sandbox: SandboxKey, node: &str, epoch: u64) -> Option<Slot> {
        let (node, _) = self.members.read().find(node)?;
        self.bindings.offer(sandbox, Binding { node, epoch, standing: Standing::Rumoured, since: 0 });
        Some(node)
    }
}
