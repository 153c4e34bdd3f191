//! Properties of whole histories, and the stored format.

use std::collections::BTreeSet;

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
    let command = match action % ACTIONS {
        0 | 1 => {
            world.spec.on_timeout = [OnTimeout::Pause, OnTimeout::Kill][pick % 2];
            world.spec.metadata.insert("run".into(), pick.to_string());
            world.spec.env = Some(Sealed(vec![action; 3]));
            world.spec.expires_to_disk = pick.is_multiple_of(5);
            world.create_command(key).1
        }
        2 => Command::Pause { sandbox, op, cause: PauseCause::Requested },
        3 | 4 => Command::Connect { sandbox, op, ttl: Seconds(400) },
        5 => Command::SetTimeout { sandbox, ttl: Seconds(10) },
        6 => Command::Snapshot { sandbox, op, name: (pick % 2 == 1).then(|| name("named")), key },
        7 => world.fork_command(sandbox, true).1,
        8 => Command::Rewind { sandbox: world.state.snapshot(snapshot).unwrap().source, op, snapshot },
        9 => Command::Kill { sandbox, op },
        10 => Command::DeleteSnapshots { snapshots: vec![snapshot] },
        11 => world.lost_command(sandbox, EndReason::VmCrashed),
        12 => return world.tick(world.now + Seconds(60)),
        13 | 14 => return world.fail(sandbox),
        15 => return world.settle(),
        16 => Command::PauseDisk { sandbox, op },
        17 => Command::SnapshotDisk { sandbox, op, name: None, key },
        18 => Command::Boot { sandbox, op, ttl: Seconds(400) },
        19 => Command::SetRetention { sandbox, retention: Some(Seconds(100)) },
        20 => {
            let egress = Egress { allow: vec!["*.example.com".into()], ..Egress::default() };
            Command::SetEgress { sandbox, egress, offline: true }
        }
        21 | 22 => world.compact_command(sandbox, [Part::Disk(0), Part::Memory][pick % 2]).2,
        23 => {
            let vm = world.state.sandbox(sandbox).and_then(|it| it.vm).unwrap_or(0.into());
            Command::Unpin { sandbox, vm, disk: 0 }
        }
        24 => Command::Tag { snapshot, seed: op, names: vec![name("named")] },
        25 => world.adopt_command(name("named")).1,
        26 => Command::BeginCommit { snapshot },
        27 => match world.state.owed_withdrawals().next() {
            Some(snapshot) => Command::Withdrawn { snapshot },
            None => Command::Committed { snapshot, repository: "a".into() },
        },
        28 => match (world.start_build("named"), pick % 3) {
            (build, 0) => Command::FailBuild { build, step: Some("1".into()), message: "no".into() },
            (build, 1) => Command::ForgetBuilds { builds: vec![build] },
            (build, _) => world.finish_command(build),
        },
        29 => Command::Save { sandbox, op },
        30 => Command::Move { sandbox, op, to: node(["b", "c"][pick % 2]) },
        31 => world.spread_command(sandbox, &["b"], key).2,
        32..=38 => match move_step(world, pick) {
            Some(command) => command,
            None => return,
        },
        _ => return world.succeed(sandbox),
    };
    // A refusal is as good as a decision: `submit` checks the invariants either way.
    let _ = world.submit(command);
}

/// Something that can happen to one of the moves under way.
fn move_step(world: &mut World, pick: usize) -> Option<Command> {
    let Some(open) = world.state.moves().nth(pick / 8 % 2).cloned() else {
        return world.state.parcels().next().map(|op| Command::Cleared { op });
    };
    let Move { sandbox, op, to, departure } = open;
    Some(match (departure, pick % 8) {
        (None, 0) => Command::Abandon { sandbox, op, failure: failure() },
        (None, 1..=3) => Command::Hold { sandbox, op },
        (None, _) => Command::Release { sandbox, op },
        (Some(_), 0 | 1) => Command::Overdue { sandbox },
        (Some(_), 2) => Command::Move { sandbox, op, to: Destination { url: "http://new".into(), ..to } },
        (Some(_), 3 | 4) => Command::Confirmed { sandbox, op, failure: None },
        (Some(mut back), _) => {
            back.passport.epoch += 1;
            world.arrive_command(&Release { from: to.node, serial: back.serial, confirmed_below: 0 }, &back)
        }
    })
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
        apply(&mut state, &Record::decode(&record.encode()).unwrap());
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
        prop_assert_eq!(replay(checkpoint, after), world.state);
    }

    #[test]
    fn deleting_everything_frees_every_layer_but_the_templates(steps in steps()) {
        let mut world = history(&steps);
        world.settle();
        for Move { sandbox, op, departure, .. } in world.state.moves().cloned().collect::<Vec<_>>() {
            world.finish(match departure {
                Some(_) => Command::Confirmed { sandbox, op, failure: None },
                None => Command::Abandon { sandbox, op, failure: failure() },
            });
        }
        for sandbox in world.state.sandboxes().map(|sandbox| sandbox.id).collect::<Vec<_>>() {
            world.kill(sandbox);
        }
        let snapshots = world.state.snapshots().map(|snapshot| snapshot.id).filter(|id| *id != world.base).collect();
        world.finish(Command::DeleteSnapshots { snapshots });
        prop_assert_eq!(&world.state.index.references, &World::new().state.index.references);
        prop_assert!(world.state.stored.forks.is_empty());
        prop_assert!(world.state.stored.receipts.values().all(|receipt| receipt.outcome.is_some()));
    }

    #[test]
    fn records_in_any_order_apply_without_a_panic(steps in steps(), stride in 1..50usize) {
        let journal = history(&steps).journal;
        let shuffled: Vec<_> = (0..journal.len()).map(|n| journal[n * stride % journal.len()].clone()).collect();
        let state = replay(State::default(), &shuffled);
        prop_assert_eq!(State::decode(&state.encode()).unwrap().stored, state.stored);
    }
}

/// For each version: one record per line in hexadecimal, then the state that they lead to.
const FIXTURES: [(&str, usize); 3] = [
    (include_str!("../fixtures/v1.hex"), 21),
    (include_str!("../fixtures/v2.hex"), 35),
    (include_str!("../fixtures/v3.hex"), 47),
];

#[test]
fn records_of_every_version_replay_to_their_checkpoint() {
    for (fixture, kinds_of_event) in FIXTURES {
        let lines: Vec<_> = fixture.lines().map(|line| hex::decode(line).unwrap()).collect();
        let (checkpoint, records) = lines.split_last().unwrap();
        let records: Vec<_> = records.iter().map(|bytes| Record::decode(bytes).unwrap()).collect();
        let kinds: BTreeSet<_> = records.iter().map(|record| record.event.kind()).collect();
        assert_eq!(kinds.len(), kinds_of_event, "the fixture has every kind of event");
        let (replayed, checkpoint) = (replay(State::default(), &records), State::decode(checkpoint).unwrap());
        assert!(replayed.agrees_with(&checkpoint) && !State::default().agrees_with(&checkpoint));
        checkpoint.check_invariants().unwrap();
    }
}

#[test]
fn newer_and_damaged_records_are_refused() {
    let mut bytes = World::new().journal[0].encode();
    assert!(matches!(Record::decode(&bytes[..bytes.len() / 4]), Err(DecodeError::Malformed(_))));
    bytes[..2].copy_from_slice(&(FORMAT_VERSION + 1).to_le_bytes());
    assert!(matches!(Record::decode(&bytes), Err(DecodeError::Newer(4))));
}
