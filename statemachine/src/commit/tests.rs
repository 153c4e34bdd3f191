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
    assert_eq!(order(&mut world), [("in", new), ("in", unnamed), ("out", old)]);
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
fn snapshot_whose_commit_keeps_failing_holds_up_no_other_and_no_withdrawal() {
    for (is_permanent, wait) in [(false, 3), (true, 600)] {
        let (mut world, sandbox) = shared();
        let old = world.snapshot(sandbox, None);
        world.run();
        let [snapshot, next] = ["a", "b"].map(|it| world.snapshot(sandbox, Some(name(it))));
        delete(&mut world, old);
        world.fire(Lane::Repository);
        world.finish(CommitCommand::CommitFailed { snapshot, is_permanent });
        let mut done = order(&mut world);
        world.now = world.now + Millis(50);
        done.extend(order(&mut world));
        done.sort();
        assert_eq!(done, [("in", next), ("out", old)]);
        world.now = world.now + Seconds(wait);
        assert_eq!(order(&mut world), [("in", snapshot)]);
    }
}

#[test]
fn snapshots_whose_commits_have_failed_take_turns() {
    let (mut world, sandbox) = shared();
    let all = ["a", "b", "c"].map(|it| {
        world.now = world.now + Millis(1);
        world.snapshot(sandbox, Some(name(it)))
    });
    for snapshot in all.into_iter().cycle().take(7) {
        world.now = world.now + Seconds(100);
        world.fire(Lane::Repository);
        let owed = world.owed(Lane::Repository);
        assert!(
            matches!(&owed, Some(Effect::Commit(CommitEffect::Commit(it))) if it.id == snapshot),
            "{owed:?}"
        );
        world.finish(CommitCommand::CommitFailed { snapshot, is_permanent: false });
    }
}

#[test]
fn commits_and_withdrawals_wait_for_no_sweep() {
    let (mut world, sandbox) = shared();
    world.now = world.now + Seconds(100);
    let snapshot = world.snapshot(sandbox, None);
    let without_sweeping = |world: &mut World| {
        assert!(world.owed(Lane::Sweep).is_some());
        while world.fire(Lane::Repository) || world.perform(Lane::Repository, false) {}
        world.state.publication(snapshot).cloned()
    };
    assert_eq!(without_sweeping(&mut world), Some(Publication::Committed("a".into())));
    delete(&mut world, snapshot);
    assert_eq!(without_sweeping(&mut world), None);
}

#[test]
fn shared_repository_is_swept_once_a_second_at_most_and_every_30_s_at_least() {
    for (is_busy, expected) in [(true, 45..=60), (false, 2..=3)] {
        let ((mut world, sandbox), mut sweeps) = (shared(), 0);
        for _ in 0..240 {
            world.now = world.now + Millis(250);
            if is_busy {
                world.snapshot(sandbox, Some(name("a")));
            }
            sweeps += usize::from(world.perform(Lane::Sweep, false));
            world.run();
        }
        assert!(expected.contains(&sweeps), "{sweeps}");
    }
}

#[test]
fn name_that_is_reused_without_a_break_starves_neither_commits_nor_withdrawals() {
    let mut world = World::new();
    world.run();
    let (sandbox, mut committed) = (world.create(), 0);
    for _ in 0..100 {
        world.now = world.now + Millis(50);
        world.snapshot(sandbox, Some(name("a")));
        committed += order(&mut world).iter().filter(|(way, _)| *way == "in").count();
        assert!(world.state.owed_withdrawals().count() <= 1);
    }
    assert!(committed >= 20, "{committed}");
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
