//! Builds' results, turns, deadlines and retention.

use std::sync::Arc;

use crate::{testing::*, *};

fn start(build: BuildId, shares: Option<bool>) -> BuildCommand {
    let identity = shares.map(|shares| Identity { fingerprint: [7; 32], shares });
    BuildCommand::Start { build, job: Arc::new(()), identity }
}

fn message(world: &World, build: BuildId) -> &str {
    let BuildStatus::Failed { message, .. } = &world.state.build(build).unwrap().status else {
        panic!("it has not failed")
    };
    message
}

fn running(world: &World) -> Vec<BuildId> {
    world.state.builds().map(|it| it.id).filter(|id| world.owed(Lane::Build(*id)).is_some()).collect()
}

#[test]
fn finished_build_has_a_snapshot_for_each_tag_and_cannot_fail_afterwards() {
    let mut world = World::new();
    let build = world.start_build("app");
    assert_eq!(world.submit(start(build, None)).unwrap_err(), Refusal::BuildMovedOn(build));
    let finish = world.finish_command(build);
    world.finish(finish);
    let made: Vec<_> = world.state.snapshots().filter(|it| it.build == Some(build)).collect();
    let names: Vec<_> = made.iter().map(|it| it.name.as_ref().unwrap().to_string()).collect();
    assert_eq!(names, ["app:default", "app:v1"]);
    assert!(made.iter().all(|it| it.owner.is_client() && it.context.as_ref().unwrap().user.is_some()));
    let fail = BuildCommand::Fail { build, step: None, message: "late".into() };
    assert_eq!(world.submit(fail).unwrap_err(), Refusal::BuildMovedOn(build));
}

#[test]
fn result_that_loses_its_last_tag_is_retained_once_from_then_on() {
    let mut world = World::new();
    let builds = [(); 3].map(|()| {
        let build = world.start_build("app");
        let finish = world.finish_command(build);
        world.now = world.now + Seconds(1);
        world.finish(finish);
        (build, world.now)
    });
    let retained = |world: &World| {
        let retained = world.state.snapshots().filter(|it| it.is_retained());
        std::collections::BTreeSet::from_iter(retained.map(|it| (it.build.unwrap(), it.created_at)))
    };
    let expected = [(builds[0].0, builds[1].1), (builds[1].0, builds[2].1)].into();
    assert_eq!(retained(&world), expected);

    // The last build keeps its other tag.
    let snapshot = world.state.snapshots().find(|it| it.is_retained()).unwrap().id;
    let (seed, names) = (world.id(), vec![name("app")]);
    world.finish(SnapshotCommand::Tag { snapshot, seed, names });
    assert_eq!(retained(&world), expected);
}

#[test]
fn built_in_template_cannot_be_built_over() {
    let mut world = World::new();
    let order = Order::new("base".into(), vec!["default".into()], Machine { vcpus: 1, memory_mib: 256 });
    let refusal = world.submit(BuildCommand::Request { build: 1.into(), order }).unwrap_err();
    assert_eq!(refusal, Refusal::BuiltIn("base".into()));
}

#[test]
fn builds_take_turns_in_order_and_their_time_counts_from_the_turn() {
    let mut world = World::new();
    world.configure(Policy {
        builds: BuildPolicy { max_concurrent: 1, ..BuildPolicy::default() },
        ..Policy::default()
    });
    let [second, first] = ["b", "a"].map(|name| world.request_build(name));
    [first, second].into_iter().for_each(|build| _ = world.finish(start(build, None)));
    assert_eq!([first, second].map(|it| world.state.build_waits_for(it)), [None, Some(Wait::Turn)]);
    while world.fire(Lane::BuildQueue) {}
    assert_eq!(running(&world), [first]);

    world.tick(world.now + Seconds(3600));
    assert!(!world.state.wants(Lane::Build(first)));
    world.perform(Lane::Build(first), false);
    assert!(message(&world, first).contains("longer than 3600 s"));
    world.tick(world.now);
    assert_eq!(
        (running(&world), world.state.due(Lane::Build(second), world.now)),
        (vec![second], Some(world.now + Seconds(3600)))
    );
}

/// Starts the next node, which has the plans of `builds`, and gives out its turns.
fn resume(world: &mut World, builds: &[BuildId]) {
    world.restart();
    for &build in builds {
        world.finish(BuildCommand::Resume { build, job: Arc::new(()), identity: None });
    }
    while world.fire(Lane::BuildQueue) {}
}

#[test]
fn next_node_ends_a_builds_guest_and_runs_it_again_however_often_nodes_stop() {
    let mut world = World::new();
    let build = world.start_build("app");
    world.owner = Owner::Build(build);
    let guest = world.create();
    resume(&mut world, &[build]);
    assert_eq!(world.state.due(Lane::Sandbox(guest), world.now), Some(Timestamp::AT_ONCE));
    for _ in 0..20 {
        world.finish(HostCommand::Stop);
        let fail = BuildCommand::Fail { build, step: None, message: "its guest ended".into() };
        assert_eq!(world.submit(fail).unwrap_err(), Refusal::Stopping);
        while world.fire(Lane::Build(build)) {}
        resume(&mut world, &[build]);
    }
    world.run();
    assert_eq!(world.state.build(build).unwrap().status, BuildStatus::Ready);
}

#[test]
fn build_that_brings_its_node_down_runs_alone_and_then_fails_without_the_others() {
    let mut world = World::new();
    let builds @ [guilty, innocent] = ["a", "b"].map(|name| world.start_build(name));
    for crashes in 0..10 {
        resume(&mut world, &builds);
        let expected = builds.map(|it| crashes < 3 || it == guilty);
        assert_eq!(builds.map(|it| running(&world).contains(&it)), expected);
    }
    resume(&mut world, &builds);
    world.run();
    assert!(message(&world, guilty).contains("went down 10 times"));
    assert_eq!(world.state.build(innocent).unwrap().status, BuildStatus::Ready);
}

#[test]
fn twin_of_a_build_that_brings_its_node_down_fails_with_it() {
    let mut world = World::new();
    let builds = [(); 2].map(|()| world.request_build("a"));
    builds.into_iter().for_each(|build| drop(world.submit(start(build, Some(true)))));
    for _ in 0..=10 {
        world.restart();
        for build in builds {
            let identity = Some(Identity { fingerprint: [7; 32], shares: true });
            world.submit(BuildCommand::Resume { build, job: Arc::new(()), identity }).unwrap();
        }
        while world.fire(Lane::BuildQueue) {}
    }
    world.run();
    assert!(builds.iter().all(|it| message(&world, *it).contains("went down 10 times")));
}

#[test]
fn build_fails_if_it_is_never_started_or_the_next_node_has_no_plan_for_it() {
    let mut world = World::new();
    let (waiting, building) = (world.request_build("a"), world.start_build("b"));
    world.finish(HostCommand::Stop);
    assert!(!world.state.wants(Lane::Build(building)) && !world.fire(Lane::Build(building)));
    world.restart();
    world.tick(world.now + Seconds(3599));
    assert!(message(&world, building).contains("node stopped"));
    assert_eq!(world.state.unfinished_builds().count(), 1);
    world.tick(world.now + Seconds(1));
    assert!(message(&world, waiting).contains("not started within 3600 s"));
}

#[test]
fn identical_build_is_refused_and_forgotten_or_else_shares_the_result_or_runs_if_there_is_none() {
    let mut world = World::new();
    let [first, refused] = [(); 2].map(|()| world.request_build("a"));
    world.finish(start(first, Some(false)));
    assert!(
        matches!(world.submit(start(refused, Some(false))), Ok(Answer::Refused(Refusal::IdenticalBuild(it))) if it == first)
    );
    assert_eq!(world.state.build(refused), None);

    for has_failed in [false, true] {
        let mut world = World::new();
        let builds = [(); 2].map(|()| world.request_build("a"));
        builds.into_iter().for_each(|build| _ = world.finish(start(build, Some(true))));
        while world.fire(Lane::BuildQueue) {}
        assert_eq!(
            (running(&world), world.state.build_waits_for(builds[1])),
            (vec![builds[0]], Some(Wait::Twin))
        );
        world.perform(Lane::Build(builds[0]), has_failed);
        world.fire(Lane::BuildQueue);
        assert_eq!(
            (running(&world).len(), world.state.results(builds[1]).count()),
            if has_failed { (1, 0) } else { (0, 2) }
        );
    }
}

#[test]
fn deleted_template_takes_its_builds_and_its_visibility_and_none_finishes_afterwards() {
    let mut world = World::new();
    let before = world.state.clone();
    world.start_build("app");
    world.run();
    let (late, template) = (world.start_build("app"), String::from("app"));
    world.finish(BuildCommand::SetPublic { template: template.clone(), public: true });
    assert!(world.state.is_public("app"));
    world.finish(BuildCommand::DeleteTemplate { template: template.clone() });
    let too_late = BuildCommand::SetPublic { template: template.clone(), public: true };
    assert_eq!(world.ask(too_late).unwrap_err(), Refusal::NoTemplate(template.clone()));
    let finish = world.finish_command(late);
    assert_eq!(
        (world.state.wants(Lane::Build(late)), world.submit(finish).unwrap_err()),
        (false, Refusal::NoBuild(late))
    );
    world.run();
    assert_eq!(world.state, before);
    assert_eq!(
        world.submit(BuildCommand::DeleteTemplate { template }).unwrap_err(),
        Refusal::NoTemplate("app".into())
    );
}

#[test]
fn step_stays_while_its_build_runs_whatever_the_cache_says() {
    let mut world = World::new();
    let build = world.start_build("app");
    world.owner = Owner::Build(build);
    let sandbox = world.create();
    let step = world.snapshot(sandbox, None);
    let Some(Effect::Build(BuildEffect::Tidy { round, steps })) = world.owed(Lane::BuildRetention) else {
        panic!("no round is owed")
    };
    world.finish(BuildCommand::Tidied { round, unused: vec![step] });
    assert!(steps.is_empty() && world.state.snapshot(step).is_some());
    world.run();
    world.now = world.now + Seconds(1);
    world.run();
    assert_eq!((world.state.snapshot(step), world.state.sandboxes().count()), (None, 0));
}

#[test]
fn what_builds_leave_goes_after_its_time_and_a_tagged_result_never() {
    let mut world = World::new();
    let build = |world: &mut World, name: &str| (world.start_build(name), world.run()).0;
    let [retained, tagged] = [(); 2].map(|()| build(&mut world, "app"));
    let [inspects, _] = [(); 2].map(|()| build(&mut world, "inspect-a"));
    let [resized, orphan] =
        [tagged, 1.into()].map(|source| build(&mut world, &format!("{RESIZED_PREFIX}app-{source}")));
    let left = |world: &mut World, after| {
        world.now = world.now + Seconds(after);
        world.run();
        [retained, tagged, inspects, resized, orphan].map(|it| world.state.results(it).next().is_some())
    };
    assert_eq!(left(&mut world, 1), [true, true, true, true, false]);
    assert_eq!(left(&mut world, 60), [true, true, false, true, false]);
    assert_eq!(left(&mut world, 7 * 24 * 3600), [false, true, false, false, false]);
    left(&mut world, 1);
    assert_eq!(world.state.builds().count(), 2);
}
