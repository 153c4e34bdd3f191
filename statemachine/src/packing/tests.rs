use crate::{testing::*, *};

const AFTER: Seconds = Seconds(10);

fn packing_world() -> World {
    let mut world = World::new();
    world.finish(PackCommand::Enable { after: AFTER.into() });
    world
}

fn next(world: &World) -> Option<(OpId, Vec<ToPack>)> {
    if let Effect::Pack(op, list) = world.owed(Lane::Packing)? { Some((op, list)) } else { None }
}

/// Packs all that waits, with every base that is allowed.
fn pack_all(world: &mut World) {
    world.now = world.now + AFTER;
    while let Some((op, list)) = next(world) {
        for ToPack { layer, below, others } in list {
            world.finish(PackCommand::HoldBases { layer, bases: [below, others].concat() });
        }
        world.finish(PackCommand::Packed { op });
    }
}

/// A capture that only its sandbox holds.
fn step(world: &mut World, sandbox: SandboxId) {
    let snapshots = vec![world.snapshot(sandbox, None)];
    world.finish(SnapshotCommand::Delete { snapshots, names: Vec::new() });
    pack_all(world);
}

#[test]
fn layers_wait_a_while_and_those_that_go_meanwhile_are_never_packed() {
    let mut world = packing_world();
    let [kept, killed] = [(); 2].map(|()| world.create());
    let ops = [kept, killed].map(|it| world.begin_pause(it));
    world.settle();
    assert_eq!((next(&world), world.state.unpacked()), (None, 2));
    world.kill(killed);
    world.now = world.now + AFTER;
    let (op, list) = next(&world).unwrap();
    assert_eq!((op, world.state.unpacked()), (ops[0], 1));
    let layers = Vec::from_iter(list.iter().map(|it| it.layer));
    assert_eq!(layers, [Part::Disk(0), Part::Memory, Part::VmState].map(|part| op.layer(part)));
    assert_eq!(list[1].others, world.sandbox(kept).disk_chain(0));
}

#[test]
fn memory_of_a_built_template_is_packed_and_that_of_base_is_not() {
    let mut world = packing_world();
    for (owner, waiting) in [(Owner::Base(1.into()), 0), (Owner::Build(world.start_build("app")), 1)] {
        world.owner = owner;
        let guest = world.create();
        world.snapshot(guest, None);
        assert_eq!(world.state.unpacked(), waiting);
    }
}

#[test]
fn base_outlives_its_compaction_but_only_as_long_as_the_layers_of_its_time() {
    let mut world = packing_world();
    let sandbox = world.create();
    let merge = |world: &mut World| {
        let (run, _, compact) = world.compact_command(sandbox, Part::Disk(0));
        world.finish(compact);
        world.finish(SandboxCommand::Unpin { sandbox, vm: world.sandbox(sandbox).vm.unwrap(), disk: 0 });
        run
    };
    (0..4).for_each(|_| step(&mut world, sandbox));
    let (run, old_top) = (merge(&mut world), *world.sandbox(sandbox).disk_chain(0).last().unwrap());
    assert!(run.iter().all(|layer| world.state.needs(*layer)));

    step(&mut world, sandbox);
    let top = *world.sandbox(sandbox).disk_chain(0).last().unwrap();
    assert!(world.state.bases_of(top).all(|base| base != old_top && !run.contains(&base)));
    assert!(world.state.bases_of(top).count() > 0);
    world.kill(sandbox);
    assert!(!run.iter().any(|layer| world.state.needs(*layer)));
}

#[test]
fn base_takes_no_bases_and_a_released_layer_is_none() {
    let mut world = packing_world();
    let sandbox = world.create();
    (0..2).for_each(|_| step(&mut world, sandbox));
    let [.., lower, upper] = world.sandbox(sandbox).disk_chain(0)[..] else { panic!() };
    let gone = OpId::from(1).layer(Part::Disk(7));
    for (layer, base) in [(lower, upper), (upper, upper), (upper, gone), (gone, upper)] {
        let hold = PackCommand::HoldBases { layer, bases: vec![base] };
        assert_eq!(world.submit(hold).unwrap_err(), Refusal::Stale);
    }
}
