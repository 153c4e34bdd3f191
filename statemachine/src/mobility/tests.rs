//! Moves, on one node or two. The simulation in `aenv_node` has them fail in every way.

use crate::{testing::*, *};

#[test]
fn abandoned_move_lets_the_sandbox_run_on_with_the_time_it_had_left() {
    let mut world = World::new();
    let sandbox = world.create();
    world.now = world.now + Seconds(100);
    let op = world.hold(sandbox, "b");
    world.now = world.now + Seconds(1000);
    world.finish(MoveCommand::Offered { sandbox, op, refusal: Some(failure()) });
    let after = world.sandbox(sandbox);
    assert_eq!((&after.phase, after.deadline), (&Phase::Running, world.now + Seconds(200)));
    assert_eq!(
        world.submit(MoveCommand::Offered { sandbox, op, refusal: None }).unwrap_err(),
        Refusal::Stale
    );
}

#[test]
fn operation_waits_for_a_held_sandbox_and_is_then_told_that_it_is_not_here() {
    let mut world = World::new();
    let sandbox = world.create_paused();
    let op = world.hold(sandbox, "b");
    let connect = SandboxCommand::Connect { sandbox, op: world.id(), ttl: TTL, disk_only: false };
    assert_eq!(world.submit(connect.clone()).unwrap_err(), Refusal::Busy(sandbox));
    world.release(sandbox);
    assert_eq!(world.submit(connect).unwrap_err(), Refusal::NoSandbox(sandbox));
    let abandon = MoveCommand::Offered { sandbox, op, refusal: Some(failure()) };
    assert_eq!(world.submit(abandon).unwrap_err(), Refusal::Stale);
}

#[test]
fn layers_and_parcel_stay_until_the_confirmation() {
    let mut world = World::new();
    let before = world.state.index.references.clone();
    let sandbox = world.create();
    let op = world.hold(sandbox, "b");
    world.release(sandbox);
    assert!(world.state.needs(op.layer(Part::Memory)));
    assert_eq!(world.submit(MoveCommand::Cleared { op }).unwrap_err(), Refusal::Stale);
    world.finish(MoveCommand::Confirmed { sandbox, op, failure: None });
    world.finish(MoveCommand::Cleared { op });
    assert_eq!((&world.state.index.references, world.state.parcels().count()), (&before, 0));
}

#[test]
fn kill_fails_an_intended_move_and_is_the_last_event() {
    let mut world = World::new();
    let (sandbox, op) = (world.create(), world.id());
    world.submit(MoveCommand::Move { sandbox, op, to: node("b") }).unwrap();
    world.kill(sandbox);
    let last = world.journal.iter().rfind(|it| it.event.sandboxes().any(|id| id == sandbox)).unwrap();
    assert_eq!((last.event.kind(), world.state.move_of(sandbox)), ("killed", None));
}

#[test]
fn released_sandbox_can_be_sent_to_another_url_but_not_to_another_node() {
    let mut world = World::new();
    let sandbox = world.create();
    world.hold(sandbox, "b");
    world.release(sandbox);
    let elsewhere = MoveCommand::Move { sandbox, op: world.id(), to: node("c") };
    assert_eq!(world.submit(elsewhere).unwrap_err(), Refusal::NoSandbox(sandbox));
    let (op, to) = (world.id(), Destination { url: "http://new".into(), ..node("b") });
    world.finish(MoveCommand::Move { sandbox, op, to: to.clone() });
    assert_eq!(*world.state.departure(sandbox).unwrap().0, to);
}

/// Releases a sandbox from node `a`, and gives the message to its target.
fn send(from: &mut World, sandbox: SandboxId) -> (OpId, Release, Departure) {
    let op = from.hold(sandbox, "b");
    from.release(sandbox);
    let Some(Effect::Move(MoveEffect::Deliver { serial, confirmed_below, .. })) =
        from.owed(Lane::Move(sandbox))
    else {
        panic!("no delivery is owed")
    };
    (
        op,
        Release { from: "a".into(), serial, confirmed_below },
        from.state.departure(sandbox).unwrap().1.clone(),
    )
}

#[test]
fn running_sandbox_runs_on_with_all_it_had_whatever_the_clocks_say() {
    let (mut a, mut b) = (World::new(), World::numbered(1));
    a.spec.metadata.insert("run".into(), "7".into());
    (a.spec.offline, a.spec.retention) = (true, Some(Seconds(5000)));
    let sandbox = a.create();
    let before = a.sandbox(sandbox).clone();
    (a.now, b.now) = (a.now + Seconds(100), Timestamp(5));
    let (_, release, departure) = send(&mut a, sandbox);
    let arrive = b.arrive_command(&release, &departure);
    b.finish(arrive);
    let after = b.sandbox(sandbox);
    assert_eq!((&after.phase, after.deadline), (&Phase::Running, b.now + Seconds(200)));
    assert_eq!((&after.spec, after.created_at), (&before.spec, before.created_at));
    assert_eq!((after.summary(), b.state.epoch(sandbox)), (before.summary(), 1));
}

#[test]
fn retention_of_a_paused_sandbox_goes_on_counting() {
    let (mut a, mut b) = (World::new(), World::numbered(1));
    a.spec.retention = Some(Seconds(5000));
    let sandbox = a.create_paused();
    let kept_until = a.sandbox(sandbox).kept_until();
    let (_, release, departure) = send(&mut a, sandbox);
    b.now = b.now + Seconds(100);
    let arrive = b.arrive_command(&release, &departure);
    b.finish(arrive);
    assert_eq!((b.sandbox(sandbox).kept_until(), b.next_due()), (kept_until, kept_until));
}

#[test]
fn late_repeat_revives_nothing_and_old_releases_take_no_room() {
    let (mut a, mut b) = (World::new(), World::numbered(1));
    let mut sent = Vec::new();
    for _ in 0..5 {
        let sandbox = a.create();
        let (op, release, departure) = send(&mut a, sandbox);
        let arrive = b.arrive_command(&release, &departure);
        b.finish(arrive);
        b.kill(sandbox);
        a.finish(MoveCommand::Confirmed { sandbox, op, failure: None });
        sent.push((release, departure));
    }
    let before = b.state.clone();
    for (release, departure) in sent {
        let arrive = b.arrive_command(&release, &departure);
        assert_eq!(b.finish(arrive), Outcome::Done);
    }
    assert_eq!(b.state, before);
    assert_eq!(b.state.stored.mobility.taken["a"].others.len(), 1);
}

#[test]
fn each_slot_is_a_sandbox_or_an_error_and_a_repeat_gets_the_same() {
    let mut world = World::new();
    let sandbox = world.create();
    let key = Some(Idempotency { key: "k".into(), fingerprint: [1; 32] });
    let (op, away, spread) = world.spread_command(sandbox, &["b"; 4], key.clone());
    world.submit(spread).unwrap();
    world.settle();
    assert!(away.iter().all(|child| world.sandbox(*child).vm.is_none()));
    world.finish(MoveCommand::Offered { sandbox: away[0], op, refusal: Some(failure()) });
    for &sandbox in &away[1..] {
        world.release(sandbox);
    }
    world.finish(MoveCommand::Confirmed { sandbox: away[1], op, failure: None });
    world.finish(MoveCommand::Confirmed { sandbox: away[2], op, failure: Some(failure()) });
    assert!(!world.fire(Lane::Move(away[3])));
    world.tick(world.now + Seconds(45));

    let answer = world.outcomes.pop().unwrap();
    let Outcome::Forked(slots) = &answer else { panic!("{answer:?}") };
    let started: Vec<_> = slots.iter().map(|slot| matches!(slot, Child::Started(_))).collect();
    assert_eq!(started, [true, false, true, false, true]);
    assert_eq!((world.state.sandboxes().count(), world.state.moves().count()), (2, 1));
    let again = world.spread_command(sandbox, &["c"], key).2;
    assert_eq!(world.finish(again), answer);
}

#[test]
fn failed_capture_leaves_no_move_and_nobody_waiting_for_a_child() {
    let mut world = World::new();
    let sandbox = world.create();
    let (op, _, spread) = world.spread_command(sandbox, &["b"], None);
    world.submit(spread).unwrap();
    let Move { sandbox: child, to, .. } = world.state.moves().next().unwrap().clone();
    let early = MoveCommand::Move { sandbox: child, op: world.id(), to };
    assert_eq!(world.submit(early).unwrap_err(), Refusal::NoSandbox(child));
    world.fail(sandbox);
    assert_eq!(world.outcomes.pop(), Some(Outcome::Failed(failure())));
    world.finish(MoveCommand::Cleared { op });
}

fn kinds(world: &World, sandbox: SandboxId) -> Vec<&str> {
    world
        .journal
        .iter()
        .filter(|it| it.event.sandboxes().any(|id| id == sandbox))
        .skip(2)
        .map(|it| it.event.kind())
        .collect()
}

fn begin(world: &mut World) -> (SandboxId, OpId) {
    let (sandbox, op) = (world.create(), world.id());
    world.submit(MoveCommand::Move { sandbox, op, to: node("b") }).unwrap();
    (sandbox, op)
}

#[test]
fn guest_is_uploaded_while_it_runs_and_only_then_paused() {
    let mut world = World::new();
    let (sandbox, _) = begin(&mut world);
    world.run();
    let saved = ["move_requested", "save_requested", "saved", "pause_requested", "pause_captured", "paused"];
    assert_eq!(kinds(&world, sandbox), [&saved[..], &["moved_out", "move_confirmed"]].concat());
    assert_eq!(world.state.parcels().count(), 0);
}

#[test]
fn two_upload_ahead_at_once_and_none_before_its_snapshots_are_committed() {
    let mut world = World::new();
    let moves = [(); 4].map(|()| begin(&mut world).0);
    world.snapshot(moves[0], None);
    moves.iter().for_each(|it| _ = world.perform(Lane::Move(*it), false));
    assert_eq!(moves.map(|it| world.fire(Lane::Move(it))), [false, true, true, false]);
    world.fail(moves[1]);
    assert_eq!(world.state.move_of(moves[1]), None, "a move fails with its save");
    assert!(!world.fire(Lane::Move(moves[0])));
    world.now = world.now + Seconds(40);
    assert!(world.fire(Lane::Move(moves[0])));
}

#[test]
fn sandbox_is_held_for_45_seconds_of_one_nodes_run_at_most() {
    let mut world = World::new();
    let sandbox = world.create();
    world.hold(sandbox, "b");
    world.tick(world.now + Seconds(44));
    world.restart();
    world.tick(world.now + Seconds(44));
    assert!(world.state.has_unreleased_moves());
    world.tick(world.now + Seconds(1));
    world.settle();
    assert_eq!((&world.sandbox(sandbox).phase, world.state.move_of(sandbox)), (&Phase::Running, None));
}

#[test]
fn stopping_node_gives_up_its_moves_but_for_a_forks_children_and_takes_none() {
    let mut world = World::new();
    let (sandbox, op) = begin(&mut world);
    let parent = world.create();
    let (_, away, spread) = world.spread_command(parent, &["b"], None);
    world.submit(spread).unwrap();
    world.finish(HostCommand::Stop);
    world.run();
    assert_eq!(Vec::from_iter(world.state.moves().map(|it| it.sandbox)), away);
    assert_eq!(
        (kinds(&world, sandbox), world.state.has_unreleased_moves()),
        (vec!["move_requested", "move_failed"], false)
    );
    let expect = MoveCommand::Expect { sandbox: world.id(), op, memory_mib: None, parcel: None };
    assert_eq!(world.submit(expect).unwrap_err(), Refusal::Stopping);
}

#[test]
fn room_that_is_kept_for_an_offer_goes_to_nobody_else_until_it_is_retracted_or_lapses() {
    let mut world = World::new();
    world.configure(Policy { max_sandboxes: Some(1), ..Policy::default() });
    let (sandbox, op) = (world.id(), world.id());
    let expect = |sandbox| MoveCommand::Expect { sandbox, op, memory_mib: Some(256), parcel: None };
    for _renewed in 0..2 {
        world.submit(expect(sandbox)).unwrap();
    }
    assert!(matches!(world.submit(expect(1.into())), Err(Refusal::NoRoom(_))));
    world.finish(MoveCommand::Retract { sandbox, op: 1.into() });
    assert!(world.state.has_room(1, 256).is_err());
    world.finish(MoveCommand::Retract { sandbox, op });
    world.submit(expect(1.into())).unwrap();
    world.tick(world.now + Seconds(120));
    assert_eq!(world.state.has_room(1, 256), Ok(()));
}
