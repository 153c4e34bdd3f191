//! A fork over several nodes: the children that go elsewhere are born held, and then moved.
//!
//! Such a child's slot is settled by its new owner's confirmation, or by the failure of its move.

use super::Afterwards;
use crate::{Child, Finished, OpId, Phase, SandboxId, State, Timestamp, sandbox::fork};

/// Keeps a new child from starting here, if it is to start elsewhere.
pub(crate) fn hold(state: &mut State, child: SandboxId) {
    if state.move_of(child).is_some() {
        state.update(child, |child| {
            if let Phase::Creating { op, ttl } = child.phase {
                (child.phase, child.vm) = (Phase::Moving { op, afterwards: Afterwards::Start(ttl) }, None);
            }
        });
    }
}

/// Whether the sandbox is on its way to another node, and its fork waits to hear of it.
pub(crate) fn is_child(state: &State, id: SandboxId) -> bool {
    let slots = state.move_of(id).and_then(|it| state.stored.forks.get(&it.op));
    slots.is_some_and(|slots| slots.contains(&Child::Starting(id)))
}

/// A released child exists, and will start when its node hears of it. So its slot names it.
pub(crate) fn overdue(state: &mut State, at: Timestamp, id: SandboxId, op: OpId) -> Finished {
    let summary = state.departure(id)?.1.summary();
    fork::child_settled(state, at, op, id, Child::Started(summary))
}
