//! Pause: save the guest, and only when that is durable, remove its VM.

use crate::{
    Decision, Event, OpId, Outcome, PauseCause, Phase, Refusal, SandboxId, State, VmmStamp, reducer::Finished,
};

pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    cause: PauseCause,
) -> Result<Decision, Refusal> {
    state.running(sandbox)?;
    Ok(Decision::begin(op, [Event::PauseRequested { sandbox, op, cause }]))
}

pub(crate) fn captured(state: &mut State, id: SandboxId, op: OpId, vmm: &VmmStamp) -> Finished {
    state.update(id, |sandbox| {
        sandbox.advance_checkpoint(op, vmm);
        sandbox.phase = Phase::Pausing { op, captured: true };
    });
    None
}

pub(crate) fn paused(state: &mut State, id: SandboxId, op: OpId) -> Finished {
    state.update(id, |sandbox| {
        sandbox.phase = Phase::Paused;
        sandbox.vm = None;
    })?;
    Some((op, Outcome::Done))
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn second_pause_waits_for_the_first_and_is_then_refused() {
        let mut world = World::new();
        let sandbox = world.create();
        world.begin_pause(sandbox);
        let again = Command::Pause { sandbox, op: world.id(), cause: PauseCause::Requested };
        assert_eq!(world.submit(again.clone()).unwrap_err(), Refusal::Busy(sandbox));
        world.settle();
        assert_eq!(world.submit(again).unwrap_err(), Refusal::Paused(sandbox));
    }
}
