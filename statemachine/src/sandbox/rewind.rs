//! Rewind: go back to one of the sandbox's own snapshots, keeping its ID, token and deadline.

use crate::{
    Decided, Decision, Finished, OpId, Outcome, Phase, Refusal, SandboxEvent, SandboxId, SnapshotId, State,
};

pub(crate) fn decide(state: &State, sandbox: SandboxId, op: OpId, snapshot: SnapshotId) -> Decided {
    let paused = state.settled(sandbox)?.phase == Phase::Paused;
    if state.snapshot(snapshot).ok_or(Refusal::NoSnapshot(snapshot))?.source != sandbox {
        return Err(Refusal::ForeignSnapshot(snapshot));
    }
    let mut events = vec![SandboxEvent::RewindRequested { sandbox, op, snapshot }];
    events.extend(paused.then_some(SandboxEvent::Rewound { sandbox, op }));
    Ok(Decision::begin(op, events))
}

pub(crate) fn requested(state: &mut State, id: SandboxId, op: OpId, snapshot: SnapshotId) -> Finished {
    let target = Box::new(state.snapshot(snapshot)?.image.clone());
    state.enter(id, Phase::Rewinding { op, target })
}

pub(crate) fn rewound(state: &mut State, id: SandboxId, op: OpId) -> Finished {
    state.update(id, |sandbox| {
        let Phase::Rewinding { target, .. } = &sandbox.phase else { return None };
        sandbox.checkpoint = (**target).clone();
        sandbox.loose.clear();
        sandbox.pinned.clear();
        sandbox.capture_full = false;
        if sandbox.vm.is_some() {
            sandbox.begin_resume(op, None);
            return None;
        }
        sandbox.phase = Phase::Paused;
        Some((op, Outcome::Done))
    })?
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn retention_after_a_failed_rewind_counts_from_the_failure() {
        let mut world = World::new();
        world.spec.retention = Some(crate::Seconds(100));
        let sandbox = world.create();
        let (snapshot, op) = (world.snapshot(sandbox, None), world.id());
        world.submit(SandboxCommand::Rewind { sandbox, op, snapshot }).unwrap();
        world.succeed(sandbox);
        world.fail(sandbox);
        assert_eq!(world.sandbox(sandbox).kept_until(), Some(world.now + crate::Seconds(100)));
    }

    #[test]
    fn rewind_survives_the_deletion_of_its_snapshot_and_keeps_the_deadline() {
        let mut world = World::new();
        let sandbox = world.create();
        let snapshot = world.snapshot(sandbox, None);
        let then = world.sandbox(sandbox).clone();
        world.snapshot(sandbox, None);
        world.now = world.now + Seconds(5);
        let op = world.id();
        world.submit(SandboxCommand::Rewind { sandbox, op, snapshot }).unwrap();
        world.submit(SnapshotCommand::Delete { snapshots: vec![snapshot], names: Vec::new() }).unwrap();
        world.settle();
        let now = world.sandbox(sandbox);
        assert_eq!(
            (&now.phase, now.deadline, &now.checkpoint),
            (&Phase::Running, then.deadline, &then.checkpoint)
        );
        assert_ne!(now.vm, then.vm);
    }

    #[test]
    fn snapshot_of_another_sandbox_is_refused() {
        let mut world = World::new();
        let sandbox = world.create();
        let rewind = SandboxCommand::Rewind { sandbox, op: world.id(), snapshot: world.base };
        assert_eq!(world.submit(rewind).unwrap_err(), Refusal::ForeignSnapshot(world.base));
    }
}
