//! Pause: save the guest, and only when that is durable, remove its VM.

use crate::{
    Decided, Decision, Finished, OpId, Outcome, PauseCause, Phase, Refusal, Sandbox, SandboxEvent, SandboxId,
    State, Timestamp, VmmStamp, mobility::leave,
};

pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    cause: PauseCause,
    disk_only: bool,
) -> Decided {
    let until_restart = cause == PauseCause::Shutdown;
    // A node that is stopping drives no move, so it would wait for ever.
    if until_restart && state.sandbox(sandbox).is_some_and(|it| it.vm.is_none()) {
        return Err(Refusal::Paused(sandbox));
    }
    let of = state.capturable(sandbox, disk_only)?;
    if cause != PauseCause::Expired {
        of.keeping_time()?;
    }
    Ok(Decision::begin(op, [SandboxEvent::PauseRequested { sandbox, op, cause, disk_only, until_restart }]))
}

pub(crate) fn captured(state: &mut State, id: SandboxId, op: OpId, vmm: &VmmStamp) -> Finished {
    state.update(id, |sandbox| {
        if std::mem::take(&mut sandbox.disk_only) {
            sandbox.keep_sealed(op);
            sandbox.drop_memory();
        } else {
            sandbox.advance_checkpoint(op, vmm);
        }
        sandbox.phase = Phase::Pausing { op, captured: true };
    });
    None
}

pub(crate) fn paused(state: &mut State, at: Timestamp, id: SandboxId, op: OpId) -> Finished {
    state.update(id, |sandbox| {
        sandbox.lose_vm();
        sandbox.paused_at = Some(at);
    })?;
    (!leave::hold_paused(state, at, id, op)).then_some((op, Outcome::Done))
}

impl Sandbox {
    pub(crate) fn lose_vm(&mut self) {
        (self.phase, self.vm, self.disk_only) = (Phase::Paused, None, false);
        (self.asleep, self.idle) = (false, None);
        self.pinned.clear();
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn second_pause_waits_for_the_first_and_is_then_refused() {
        let mut world = World::new();
        let sandbox = world.create();
        world.begin_pause(sandbox);
        let again =
            SandboxCommand::Pause { sandbox, op: world.id(), cause: PauseCause::Requested, disk_only: false };
        assert_eq!(world.submit(again.clone()).unwrap_err(), Refusal::Busy(sandbox));
        world.settle();
        assert_eq!(world.submit(again).unwrap_err(), Refusal::Paused(sandbox));
    }
}
