//! Choosing nodes. It reads the fleet and changes nothing.

use aenv_protocol::cluster::Load;

use super::{
    Slot,
    ledger::{Ledger, Part},
    members::{Member, Members},
    needs::Needs,
};
use crate::scheduler::{SchedulerError, Strategy, Want};

/// A holder of the template is preferred until it is fuller than another node by this much of its capacity.
const HOLDER_LEAD: f64 = 0.25;
/// A node that would have to boot the template is chosen only when the others are full.
const RESTORER_LEAD: f64 = 2.0;

/// Why work was not placed.
#[derive(Debug, PartialEq)]
pub(in crate::scheduler) enum Shortfall {
    /// There would be room but for reservations, which may fail or be counted twice.
    Reserved,
    Refused(SchedulerError),
}

pub(super) struct Choice<'a> {
    pub(super) strategy: Strategy,
    pub(super) want: &'a Want,
    pub(super) needs: Needs<'a>,
    pub(super) members: &'a Members,
    pub(super) ledger: &'a Ledger,
}

impl Choice<'_> {
    /// Places all that is wanted, or nothing. Each node that is chosen gets as much as it has room for.
    pub(super) fn make(&self) -> Result<Vec<Part>, Shortfall> {
        let mut preferred = self.want.prefer.as_ref().and_then(|node| {
            let (slot, member) = self.members.find(node)?;
            self.offer(slot, member, self.ledger.pending(slot))
        });
        let (mut parts, mut left) = (Vec::new(), self.want.count);
        while parts.is_empty() || left > 0 {
            let part = preferred.take().or_else(|| self.best(&parts)).ok_or_else(|| self.shortfall())?;
            let count = part.count.min(left);
            left -= count;
            parts.push(Part { count, ..part });
        }
        Ok(parts)
    }

    /// Goes round from the last choice, so that ties take turns. Only a node that outranks the best
    /// so far is examined in full, which keeps a large fleet cheap.
    fn best(&self, taken: &[Part]) -> Option<Part> {
        let slots = self.members.slots.as_slice();
        let (mut best, mut best_rank) = (None, f64::INFINITY);
        for step in 0..slots.len() {
            let at = (self.ledger.turn + step) % slots.len();
            let Some(member) = &slots[at] else { continue };
            let slot = Slot::at(at);
            let pending = self.ledger.pending(slot);
            let rank = match self.strategy {
                Strategy::RoundRobin => 0.0,
                Strategy::Random => fastrand::f64(),
                Strategy::LeastLoaded if self.needs.is_cold(slot) => fullness(member, pending) + HOLDER_LEAD,
                Strategy::LeastLoaded => fullness(member, pending),
            };
            if rank < best_rank
                && let Some(part) = self.offer(slot, member, pending)
                && taken.iter().all(|part| part.node != slot)
                && let rank = rank + if self.needs.must_boot(member) { RESTORER_LEAD } else { 0.0 }
                && rank < best_rank
            {
                (best, best_rank) = (Some(part), rank);
            }
        }
        best
    }

    /// All the room that a node has, if it can be chosen.
    fn offer(&self, node: Slot, member: &Member, pending: Load) -> Option<Part> {
        if !member.is_open() || self.is_avoided(member) {
            return None;
        }
        let memory_mib = self.needs.memory_on(node, member)?;
        let (capacity, load) = (member.status.capacity, member.status.load);
        let places = capacity.sandboxes.saturating_sub(load.sandboxes).saturating_sub(pending.sandboxes);
        let memory = capacity.memory_mib.saturating_sub(load.memory_mib).saturating_sub(pending.memory_mib);
        let count =
            places.min(memory.checked_div(memory_mib).unwrap_or(places)).try_into().unwrap_or(u32::MAX);
        (count > 0 || self.want.count == 0).then_some(Part { node, count, memory_mib })
    }

    fn is_avoided(&self, member: &Member) -> bool {
        self.want.avoid.contains(&member.address.node) || self.want.refused.contains(&member.address.node)
    }

    fn shortfall(&self) -> Shortfall {
        let offers = self.members.heard().filter_map(|(slot, it)| self.offer(slot, it, Load::default()));
        if offers.map(|part| u64::from(part.count)).sum::<u64>() >= u64::from(self.want.count.max(1)) {
            return Shortfall::Reserved;
        }
        let all = || self.members.heard();
        let compatible = || all().filter(|(slot, it)| self.needs.memory_on(*slot, it).is_some());
        // A sandbox's owner is always compatible with it, and that is no help to a move.
        let is_leaving =
            |it: &Member| self.want.source.as_ref() == Some(&it.address.node) && self.is_avoided(it);
        let mut useful = compatible().map(|(_, it)| it).filter(|it| !is_leaving(it)).peekable();
        let first = useful.peek().map(|it| it.address.node.clone());
        Shortfall::Refused(match first {
            _ if !all().any(|(_, it)| it.alive) => SchedulerError::Unavailable("no node is alive".into()),
            Some(_) if useful.any(|it| it.alive) => SchedulerError::NoRoom,
            Some(node) => SchedulerError::Unreachable { node },
            None => SchedulerError::NoCompatibleNode,
        })
    }
}

/// The share that is used of whichever of its capacities is scarcer.
fn fullness(member: &Member, pending: Load) -> f64 {
    let (capacity, load) = (member.status.capacity, member.status.load);
    let places = (load.sandboxes as f64 + pending.sandboxes as f64) / (capacity.sandboxes as f64 + 1.0);
    let memory = (load.memory_mib as f64 + pending.memory_mib as f64) / (capacity.memory_mib as f64 + 1.0);
    if places > memory { places } else { memory }
}
