//! The order of commits and withdrawals.

use crate::{testing::*, *};

fn shared() -> (World, SandboxId) {
    let mut world = World::new();
    world.configure(Policy { shares_repository: true, ..Policy::default() });
    world.run();
    let sandbox = world.create();
    (world, sandbox)
}

fn delete(world: &mut World, snapshot: SnapshotId) {
    world.finish(SnapshotCommand::Delete { snapshots: vec![snapshot], names: Vec::new() });
}

/// The snapshots that went into the repository or out of it, until nothing is owed.
fn order(world: &mut World) -> Vec<(&'static str, SnapshotId)> {
    let from = world.journal.len();
    world.run();
    let steps = world.journal[from..].iter().filter_map(|it| match it.event {
        Event::Commit(CommitEvent::SnapshotCommitted { snapshot, .. }) => Some(("in", snapshot)),
        Event::Commit(CommitEvent::SnapshotWithdrawn { snapshot }) => Some(("out", snapshot)),
        _ => None,
    });
    steps.collect()
}

#[test]
fn name_that_moves_is_never_without_a_holder() {
    let (mut world, sandbox) = shared();
    let old = world.snapshot(sandbox, Some(name("a")));
    world.run();
    let (unnamed, new) = (world.snapshot(sandbox, None), world.snapshot(sandbox, Some(name("a"))));
    assert_eq!(order(&mut world), [("in", new), ("out", old), ("in", unnamed)]);
}

#[test]
fn snapshot_deleted_in_mid_commit_is_withdrawn_and_one_never_begun_is_not() {
    let (mut world, sandbox) = shared();
    let snapshot = world.snapshot(sandbox, None);
    assert!(world.owed(Lane::Repository).is_none() && world.fire(Lane::Repository));
    let never = world.snapshot(sandbox, None);
    [snapshot, never].into_iter().for_each(|it| delete(&mut world, it));
    world.finish(CommitCommand::Committed { snapshot });
    assert_eq!(order(&mut world), [("out", snapshot)]);
}

#[test]
fn commits_that_fail_hold_up_no_withdrawal_and_an_unfit_snapshot_no_other() {
    let (mut world, sandbox) = shared();
    let old = world.snapshot(sandbox, None);
    world.run();
    let [unfit, next] = ["a", "b"].map(|it| world.snapshot(sandbox, Some(name(it))));
    delete(&mut world, old);
    world.fire(Lane::Repository);
    world.perform(Lane::Repository, true);
    assert_eq!(order(&mut world), [("out", old)]);
    world.finish(CommitCommand::CommitFailed { snapshot: unfit, is_permanent: true });
    assert_eq!(order(&mut world), [("in", next)]);
    world.now = world.now + Seconds(600);
    assert_eq!(order(&mut world), [("in", unfit)]);
}

#[test]
fn adopted_snapshot_displaces_no_name_and_is_owed_only_to_another_repository() {
    let (mut world, _) = shared();
    let (snapshot, adopt) = world.adopt_command(name("base"));
    world.finish(adopt.clone());
    assert_eq!(
        (world.state.snapshot_named(&name("base")).unwrap().id, order(&mut world)),
        (world.base, vec![])
    );
    assert_eq!(world.submit(adopt).unwrap_err(), Refusal::BadIds);
    world.finish(CommitCommand::Connected { repository: "b".into() });
    assert_eq!(order(&mut world), [("in", snapshot)]);
}
