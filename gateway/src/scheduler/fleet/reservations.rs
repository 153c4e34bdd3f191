//! Reserving room on the chosen nodes, and giving it back.

use std::sync::atomic::Ordering;

use aenv_protocol::cluster::{Address, Share};
use aenv_protocol::scheduler as pb;
use tokio::time::Instant;

use super::{
    Fleet, SandboxKey, Shortfall, Slot, Standing,
    choice::Choice,
    ledger::{Awaited, Ledger, Part, UNMOVED, UNSHOWN},
    members::Members,
    needs::Needs,
};
use crate::scheduler::{Placement, Reservation, Result, SchedulerError, Strategy, Want};

impl Fleet {
    pub(in crate::scheduler) fn reserve(
        &self,
        strategy: Strategy,
        want: &Want,
    ) -> Result<Placement, Shortfall> {
        let mut ledger = self.ledger.lock();
        ledger.lapse(Instant::now());
        let (catalog, members) = (self.catalog.read(), self.members.read());
        let needs = Needs::new(want, &catalog, &members);
        let parts = Choice { strategy, want, needs, members: &members, ledger: &ledger }.make()?;
        ledger.turn = parts.last().map_or(0, |part| part.node.index() + 1);
        Ok(self.book(&mut ledger, &members, parts))
    }

    /// Reserves on the node that an idempotency key is bound to, whether or not it has room.
    pub(in crate::scheduler) fn reserve_on(&self, node: &str, want: &Want) -> Result<Placement> {
        let mut ledger = self.ledger.lock();
        ledger.lapse(Instant::now());
        let (catalog, members) = (self.catalog.read(), self.members.read());
        let (slot, member) = members
            .find(node)
            .filter(|(_, it)| it.is_heard() && it.alive && !want.avoid.contains(&it.address.node))
            .ok_or_else(|| SchedulerError::Unreachable { node: node.into() })?;
        let memory_mib = Needs::new(want, &catalog, &members).memory_on(slot, member).unwrap_or_default();
        Ok(self.book(&mut ledger, &members, vec![Part { node: slot, count: want.count, memory_mib }]))
    }

    fn book(&self, ledger: &mut Ledger, members: &Members, parts: Vec<Part>) -> Placement {
        let share =
            |part: &Part| Some(Share { to: members.get(part.node)?.address.clone(), count: part.count });
        let shares = parts.iter().filter_map(share).collect();
        let serial = self.serial.fetch_add(1, Ordering::SeqCst) + 1;
        ledger.reserve(serial, parts, Instant::now());
        let issuer = *ledger.issuer.get_or_insert_with(|| uuid::Uuid::new_v4().as_u64_pair().1);
        let reservation = Reservation { id: pb::Reservation { issuer, serial }, via: 0 };
        Placement { shares, reservation, claim: None }
    }

    /// Frees a reservation, but for the room of each sandbox that its node's feed has yet to show.
    pub(in crate::scheduler) fn settle(&self, reservation: Reservation, created: &[(String, Address)]) {
        let pb::Reservation { issuer, serial } = reservation.id;
        let mut ledger = self.ledger.lock();
        let parts = if Some(issuer) == ledger.issuer { ledger.close(serial) } else { Vec::new() };
        for (id, address) in created {
            let sandbox = SandboxKey::of(id);
            let Some(node) = self.rumour(sandbox, &address.node, 0) else { continue };
            // A fork's child may start beside its parent though it was meant for another node.
            let Some(part) = parts.iter().find(|part| part.node == node).or(parts.first()) else { continue };
            let wait = match self.shown_since(sandbox, node) {
                Some(since) if since >= serial => continue,
                Some(_) => UNMOVED,
                None => UNSHOWN,
            };
            let until = Instant::now() + wait;
            ledger.wait_for(node, Awaited { sandbox, serial, memory_mib: part.memory_mib, until });
        }
    }

    /// Called after a line's status and bindings are in, so the load already counts what is freed.
    pub(super) fn release_shown(&self, node: Slot) {
        let is_shown =
            |it: &Awaited| self.shown_since(it.sandbox, node).is_some_and(|since| since >= it.serial);
        self.ledger.lock().release(node, is_shown);
    }

    /// The latest serial when the node's feed last spoke of the sandbox.
    fn shown_since(&self, sandbox: SandboxKey, node: Slot) -> Option<u64> {
        let binding = self.bindings.get(sandbox)?;
        (binding.node == node && matches!(binding.standing, Standing::Owned | Standing::Ended))
            .then_some(binding.since)
    }
}
