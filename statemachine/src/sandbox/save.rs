//! Save: advance a running sandbox's checkpoint, and make nothing else. A move publishes that while
//! the guest runs on, and then has only the changes since to publish while it is stopped.

use crate::{Finished, OpId, Outcome, Phase, SandboxId, State, VmmStamp};

pub(crate) fn saved(state: &mut State, id: SandboxId, op: OpId, vmm: &VmmStamp) -> Finished {
    state.update(id, |sandbox| {
        sandbox.phase = Phase::Running;
        sandbox.advance_checkpoint(op, vmm);
    })?;
    Some((op, Outcome::Done))
}
