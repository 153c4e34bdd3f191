//! Properties of whole histories.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::{testing::*, *};

const ACTIONS: u8 = 48;

/// Does one of the things that can happen to a node, to the `pick`th sandbox or snapshot.
fn act(world: &mut World, action: u8, pick: usize) {
    let sandboxes: Vec<_> = world.state.sandboxes().map(|sandbox| sandbox.id).collect();
    let snapshots: Vec<_> = world.state.snapshots().map(|snapshot| snapshot.id).collect();
    let sandbox = sandboxes.get(pick % sandboxes.len().max(1)).copied().unwrap_or(0.into());
    let snapshot = snapshots[pick % snapshots.len()];
    let op = world.id();
    let key = pick
        .is_multiple_of(3)
        .then(|| Idempotency { key: format!("{}", pick % 7), fingerprint: [action; 32] });
    let (lanes, disk_only) = (Vec::from_iter(world.state.lanes()), pick.is_multiple_of(5));
    let command: Command = match action % ACTIONS {
        0 | 1 => {
            world.spec.on_timeout = [OnTimeout::Pause, OnTimeout::Kill][pick % 2];
            world.spec.metadata.insert("run".into(), pick.to_string());
            (world.spec.env, world.spec.expires_to_disk) = (Some(Sealed(vec![action; 3])), disk_only);
            world.create_command(key).1.into()
        }
        2 => SandboxCommand::Pause { sandbox, op, cause: PauseCause::Requested, disk_only }.into(),
        3 | 4 => SandboxCommand::Connect { sandbox, op, ttl: Seconds(400), disk_only }.into(),
        5 => SandboxCommand::SetTimeout { sandbox, ttl: Seconds(10) }.into(),
        6 | 7 => SandboxCommand::Snapshot {
            sandbox,
            op,
            name: (pick % 2 == 1).then(|| name("named")),
            key,
            disk_only,
        }
        .into(),
        8 => world.fork_command(sandbox, true).1.into(),
        9 => SandboxCommand::Rewind { sandbox: world.state.snapshot(snapshot).unwrap().source, op, snapshot }
            .into(),
        10 => SandboxCommand::Kill { sandbox, op }.into(),
        11 => SnapshotCommand::Delete { snapshots: vec![snapshot], names: Vec::new() }.into(),
        12 => world.lost_command(sandbox, EndReason::VmCrashed).into(),
        13 => return world.tick(world.now + Seconds(60)),
        14 | 15 => return world.fail(sandbox),
        16 => return world.settle(),
        17 => return world.restart(),
        18 => SandboxCommand::SetRetention { sandbox, retention: Some(Seconds(100)) }.into(),
        19 => {
            let egress = Egress { allow: vec!["*.example.com".into()], ..Egress::default() };
            SandboxCommand::SetEgress { sandbox, egress, offline: true }.into()
        }
        20 | 21 => world.compact_command(sandbox, [Part::Disk(0), Part::Memory][pick % 2]).2.into(),
        22 => SnapshotCommand::Tag { snapshot, seed: op, names: vec![name("named")] }.into(),
        23 => world.adopt_command(name("named")).1.into(),
        24 => {
            world.start_build("named");
            return;
        }
        25 => BuildCommand::SetPublic { template: "named".into(), public: disk_only }.into(),
        26 => MoveCommand::Move { sandbox, op, to: node(["b", "c"][pick % 2]) }.into(),
        27 => world.spread_command(sandbox, &["b"], key).2.into(),
        28..=33 => return world.tick(world.now),
        _ => {
            let owing = Vec::from_iter(lanes.into_iter().filter(|lane| world.owed(*lane).is_some()));
            let report =
                owing.get(pick % owing.len().max(1)).and_then(|lane| world.report(*lane, action == 34));
            let Some(report) = report else { return };
            report
        }
    };
    // A refusal is as good as a decision: `submit` checks the invariants either way.
    let _ = world.submit(command);
}

fn history(steps: &[(u8, usize)]) -> World {
    let mut world = World::new();
    for &(action, pick) in steps {
        act(&mut world, action, pick);
    }
    world
}

fn replay(mut state: State, records: &[Record]) -> State {
    for record in records {
        Decoded::decode(&record.encode()).unwrap().apply(&mut state).unwrap();
    }
    state
}

fn steps() -> impl Strategy<Value = Vec<(u8, usize)>> {
    prop::collection::vec((0..ACTIONS, 0..64usize), 0..120)
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_checkpoint_and_the_records_after_it_give_the_same_state(steps in steps(), cut in any::<prop::sample::Index>()) {
        let world = history(&steps);
        let (before, after) = world.journal.split_at(cut.index(world.journal.len()));
        let checkpoint = State::decode(&replay(State::default(), before).encode()).unwrap();
        prop_assert_eq!(&replay(checkpoint, after), &*world.state);
    }

    #[test]
    fn deleting_everything_frees_every_layer_but_the_templates(steps in steps()) {
        let mut world = history(&steps);
        world.run();
        for sandbox in world.state.sandboxes().map(|sandbox| sandbox.id).collect::<Vec<_>>() {
            world.kill(sandbox);
        }
        let snapshots = world.state.snapshots().map(|snapshot| snapshot.id).filter(|id| *id != world.base).collect();
        world.finish(SnapshotCommand::Delete { snapshots, names: Vec::new() });
        prop_assert_eq!(&world.state.index.references, &World::new().state.index.references);
        prop_assert!(world.state.stored.forks.is_empty());
        prop_assert!(world.state.stored.receipts.values().all(|receipt| receipt.outcome.is_some()));
    }

    #[test]
    fn records_out_of_order_are_impossible_and_change_nothing(steps in steps(), stride in 1..50usize) {
        let (journal, mut state) = (history(&steps).journal, State::default());
        prop_assert_eq!(apply(&mut state, &journal[1]), Err(Impossible("started")));
        for record in (0..journal.len()).map(|n| &journal[n * stride % journal.len()]) {
            let before = state.clone();
            prop_assert!(apply(&mut state, record).is_ok() || state == before);
        }
    }
}
