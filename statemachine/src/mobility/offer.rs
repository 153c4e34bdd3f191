//! The room that a target keeps for a sandbox that it has been offered. Safety rests on none of it:
//! a sandbox that has been released is taken whether or not it was expected.

use crate::{
    Decided, Decision, Lane, Live, NoRoom, OpId, Opaque, Refusal, SandboxId, Seconds, State, Timestamp,
    Volatile,
};

/// How long an offer stands if it is not renewed.
const STANDS_FOR: Seconds = Seconds(120);

#[derive(Clone, Debug)]
pub(crate) struct Offer {
    op: OpId,
    pub(crate) until: Timestamp,
    /// The room that is kept, unless the sandbox is paused.
    pub(crate) memory_mib: Option<u32>,
    parcel: Option<Opaque>,
}

pub(super) fn expect(
    state: &State,
    volatile: &mut Volatile,
    now: Timestamp,
    sandbox: SandboxId,
    op: OpId,
    memory_mib: Option<u32>,
    parcel: Option<Opaque>,
) -> Decided {
    let has_room = volatile.moves.offers.get(&sandbox).is_some_and(|it| it.memory_mib.is_some());
    match memory_mib {
        _ if volatile.is_stopping => return Err(Refusal::Stopping),
        _ if state.sandbox(sandbox).is_some() => return Err(Refusal::BadIds),
        _ if state.is_draining() => return Err(NoRoom::Draining.into()),
        Some(memory_mib) if !has_room => volatile.has_room(state, 1, memory_mib)?,
        _ => {}
    }
    volatile.moves.offers.insert(sandbox, Offer { op, until: now + STANDS_FOR, memory_mib, parcel });
    volatile.touched.insert(Lane::Offer(sandbox));
    Ok(Decision::noted())
}

pub(super) fn retract(volatile: &mut Volatile, sandbox: SandboxId, op: OpId) -> Decision {
    let is_current = volatile.moves.offers.get(&sandbox).is_some_and(|it| it.op == op);
    if is_current { lapse(volatile, sandbox) } else { Decision::noted() }
}

pub(crate) fn lapse(volatile: &mut Volatile, sandbox: SandboxId) -> Decision {
    volatile.moves.offers.remove(&sandbox);
    volatile.touched.insert(Lane::Offer(sandbox));
    Decision::noted()
}

impl Live {
    /// The operation and the parcel of another node's sandbox whose release is imminent.
    pub fn imminent(&self, sandbox: SandboxId) -> Option<(OpId, &Opaque)> {
        let offer = self.volatile.moves.offers.get(&sandbox)?;
        Some((offer.op, offer.parcel.as_ref()?))
    }
}
