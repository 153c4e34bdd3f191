//! Endings, asked for or not.

use crate::{
    Decided, Decision, EndReason, Finished, OpId, Outcome, Phase, Refusal, Sandbox, SandboxEvent, SandboxId,
    SnapshotId, State, Timestamp, VmId,
};

pub(crate) fn decide(state: &State, sandbox: SandboxId, op: OpId, reason: EndReason) -> Decided {
    let current = state.settled(sandbox).map_err(|refusal| match refusal {
        Refusal::Killing(id) => Refusal::Busy(id),
        other => other,
    })?;
    let mut events = vec![SandboxEvent::KillRequested { sandbox, op, reason, detail: None }];
    events.extend(current.vm.is_none().then(|| ending(current, op, reason, None)));
    Ok(Decision::begin(op, events))
}

/// A step under way reports first: a pause that had saved the guest loses nothing with its VM.
pub(crate) fn decide_lost(
    state: &State,
    sandbox: SandboxId,
    vm: VmId,
    op: OpId,
    reason: EndReason,
    detail: Option<String>,
) -> Decided {
    let current = state.running_in(sandbox, vm)?;
    if current.asleep && !matches!(current.phase, Phase::Waking { .. }) {
        return Err(Refusal::Stale);
    }
    if current.phase != Phase::Running {
        return Err(Refusal::Busy(sandbox));
    }
    let reason = current.true_reason(reason);
    Ok(Decision::done([SandboxEvent::KillRequested { sandbox, op, reason, detail }]))
}

pub(crate) fn ending(sandbox: &Sandbox, op: OpId, reason: EndReason, detail: Option<String>) -> SandboxEvent {
    let keep = reason.is_platform_fault() && sandbox.saved && sandbox.owner.is_client();
    SandboxEvent::Killed { sandbox: sandbox.id, op, reason, detail, kept: keep.then(|| sandbox.id.salvage()) }
}

pub(crate) fn killed(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    kept: Option<SnapshotId>,
) -> Finished {
    if let Some(kept) = kept {
        let snapshot = state.sandbox(id)?.checkpoint_as(kept, None, at);
        state.insert_snapshot(snapshot);
    }
    state.remove_sandbox(id)?;
    Some((op, Outcome::Done))
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn killing_a_paused_sandbox_frees_everything_it_held() {
        let mut world = World::new();
        let before = world.state.clone();
        let sandbox = world.create_paused();
        world.kill(sandbox);
        assert_eq!(world.state, before);
    }

    #[test]
    fn only_a_platform_fault_keeps_the_last_checkpoint() {
        for (reason, kept) in [(EndReason::HostRestarted, true), (EndReason::GuestStopped, false)] {
            let mut world = World::new();
            let sandbox = world.create_paused();
            let checkpoint = world.sandbox(sandbox).checkpoint.clone();
            let op = world.id();
            world.finish(SandboxCommand::Resume { sandbox, op, ttl: TTL, disk_only: false });
            let lost = world.lost_command(sandbox, reason);
            world.finish(lost);
            assert!(world.state.sandbox(sandbox).is_none());
            let image = world.state.snapshot(sandbox.salvage()).map(|snapshot| &snapshot.image);
            assert_eq!(image, kept.then_some(&checkpoint));
        }
    }

    #[test]
    fn vm_lost_after_the_pause_saved_it_loses_nothing() {
        let mut world = World::new();
        let sandbox = world.create();
        let lost = world.lost_command(sandbox, EndReason::VmCrashed);
        world.begin_pause(sandbox);
        assert_eq!(world.submit(lost.clone()).unwrap_err(), Refusal::Busy(sandbox));
        world.settle();
        assert_eq!(world.submit(lost).unwrap_err(), Refusal::Stale);
        assert_eq!(world.sandbox(sandbox).phase, Phase::Paused);
    }
}
