//! Snapshot: save the guest under an ID of its own, while it runs on.

use crate::{
    Decided, Decision, Finished, Idempotency, OpId, Outcome, Phase, Sandbox, SandboxEvent, SandboxId,
    Snapshot, SnapshotId, SnapshotName, State, Timestamp, VmmStamp,
};

pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    name: Option<SnapshotName>,
    key: Option<Idempotency>,
    disk_only: bool,
) -> Decided {
    let source = state.capturable(sandbox, disk_only)?.keeping_time()?;
    if source.owner.is_client() {
        name.iter().try_for_each(|name| state.refuse_built_in(name))?;
    }
    let taken =
        |vmm| SandboxEvent::SnapshotTaken { sandbox, op, snapshot: op.snapshot(), name: name.clone(), vmm };
    let taken = source.sleeps_as().map(taken);
    let requested = SandboxEvent::SnapshotRequested { sandbox, op, name, key, disk_only };
    Ok(Decision::begin(op, [requested].into_iter().chain(taken)))
}

pub(crate) fn taken(
    state: &mut State,
    at: Timestamp,
    source: SandboxId,
    op: OpId,
    id: SnapshotId,
    name: Option<SnapshotName>,
    vmm: &VmmStamp,
) -> Finished {
    let snapshot = state.update(source, |sandbox| {
        sandbox.phase = Phase::Running;
        if std::mem::take(&mut sandbox.disk_only) {
            sandbox.keep_sealed(op);
            return Snapshot { image: sandbox.disks_alone(), ..sandbox.checkpoint_as(id, name.clone(), at) };
        }
        if !sandbox.asleep {
            sandbox.advance_checkpoint(op, vmm);
        }
        sandbox.checkpoint_as(id, name.clone(), at)
    })?;
    state.insert_snapshot(snapshot);
    Some((op, Outcome::Snapshot(id, name)))
}

impl Sandbox {
    pub(crate) fn checkpoint_as(
        &self,
        id: SnapshotId,
        name: Option<SnapshotName>,
        at: Timestamp,
    ) -> Snapshot {
        let (env, context, owner) = (self.spec.env.clone(), self.spec.context.clone(), self.owner);
        let bare = Snapshot::new(id, self.id, at, self.checkpoint.clone());
        Snapshot { name, env, context, owner, network: self.spec.network(), ..bare }
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn snapshot_outlives_its_source_and_frees_its_layers_when_deleted() {
        let mut world = World::new();
        let before = world.state.clone();
        let sandbox = world.create();
        let snapshot = world.snapshot(sandbox, None);
        world.kill(sandbox);
        let image = &world.state.snapshot(snapshot).unwrap().image;
        assert!(image.layers().all(|layer| world.state.needs(layer)));
        world.finish(SnapshotCommand::Delete { snapshots: vec![snapshot], names: Vec::new() });
        assert_eq!(world.state, before);
    }

    #[test]
    fn reused_name_moves_to_the_new_snapshot() {
        let mut world = World::new();
        let sandbox = world.create();
        let first = world.snapshot(sandbox, Some(name("step")));
        let second = world.snapshot(sandbox, Some(name("step")));
        assert_eq!(world.state.snapshot_named(&name("step")).unwrap().id, second);
        assert!(world.state.snapshot(first).is_none());
    }

    #[test]
    fn built_in_template_is_neither_replaced_nor_deleted() {
        let mut world = World::new();
        let sandbox = world.create();
        let replace = SandboxCommand::Snapshot {
            sandbox,
            op: world.id(),
            name: Some(name("base")),
            key: None,
            disk_only: false,
        };
        for command in [
            Command::from(replace),
            SnapshotCommand::Delete { snapshots: vec![world.base], names: Vec::new() }.into(),
        ] {
            assert_eq!(world.submit(command).unwrap_err(), Refusal::BuiltIn("base".into()));
        }
    }
}
