//! The builds' executor. It clears nothing up itself, so that the reducer has to.

use std::{collections::BTreeMap, sync::Arc};

use aenv_statemachine::{
    Actor, BuildCommand, BuildEffect, BuildEvent, BuildId, BuildStatus, Command, Context, Event, Identity,
    Outcome, Owner, Product, Refusal, SandboxCommand, SandboxId, Seconds, SnapshotId, Source, Spec,
};
use tokio_util::sync::CancellationToken;

use super::{
    host::Host,
    process::{Site, pause},
};
use crate::engine::EngineError;

/// The builds that have been run, with their identities, and whether they are over.
pub(super) type Running = Vec<(BuildId, Option<Identity>, CancellationToken)>;

/// The plans on a node's disk.
pub(super) type Plans = BTreeMap<BuildId, Option<Identity>>;

pub(super) async fn start(site: &Site, client: Actor, build: BuildId, identity: Option<Identity>) {
    site.node(|node| node.plans.insert(build, identity));
    let _ = site.submit(client, BuildCommand::Start { build, job: Arc::new(identity), identity }).await;
}

/// Before a node's first step. Now and then a plan is missing, as the previous release's are.
pub(super) fn resume(site: &Site) {
    for (build, identity) in site.node(|node| node.plans.clone()) {
        let is_building =
            site.state(|it| it.build(build).is_some_and(|it| it.status == BuildStatus::Building));
        if is_building && !site.fails(16) {
            site.report(BuildCommand::Resume { build, job: Arc::new(identity), identity });
        } else if site.state(|it| it.build(build).is_none_or(|it| it.status != BuildStatus::Waiting)) {
            site.node(|node| node.plans.remove(&build));
        }
    }
}

pub(super) fn assert_carried_on(plans: &Plans, event: &Event) {
    if let Event::Build(BuildEvent::BuildFailed { build, message, .. }) = event {
        assert!(!(message.contains("node stopped") && plans.contains_key(build)), "a restart failed a build");
    }
}

pub(super) async fn perform(site: Site, effect: BuildEffect, unwanted: CancellationToken) -> Option<Command> {
    let report = match effect {
        BuildEffect::Run { build, job, .. } => {
            let identity = *job.downcast_ref::<Option<Identity>>().unwrap();
            let _over = unwanted.clone().drop_guard();
            site.node(|node| {
                assert!(node.builds.iter().all(|it| it.0 != build), "a build ran twice");
                node.builds.push((build, identity, unwanted.clone()));
                let running = || node.builds.iter().filter(|it| !it.2.is_cancelled());
                assert!(
                    running().count() <= node.policy.builds.max_concurrent as usize,
                    "too many builds run"
                );
                assert!(
                    identity.is_none_or(|it| it.shares)
                        || running().filter(|it| it.1 == identity).count() == 1,
                    "twins run"
                );
            });
            match run(&site, build, &unwanted).await {
                Some(snapshot) => BuildCommand::Finish {
                    build,
                    seed: site.id(),
                    product: Product::new(snapshot, Context::default(), None),
                },
                None => BuildCommand::Fail { build, step: Some("1".into()), message: "injected".into() },
            }
        }
        BuildEffect::GiveUp { build, message, .. } => BuildCommand::Fail { build, step: None, message },
        BuildEffect::Tidy { round, mut steps } => {
            pause().await;
            // The cache keeps some, for a while.
            steps.retain(|_| !site.fails(2));
            BuildCommand::Tidied { round, unused: steps }
        }
    };
    Some(report.into())
}

/// One step, and then a guest from that step's snapshot, which becomes the result.
async fn run(site: &Site, build: BuildId, unwanted: &CancellationToken) -> Option<SnapshotId> {
    let mut source = Source::Image(Host::blank_image());
    for disk_only in [true, false] {
        let (sandbox, spec): (SandboxId, _) = (site.id(), Spec::default());
        let create = SandboxCommand::Create {
            sandbox,
            op: site.id(),
            owner: Owner::Build(build),
            source,
            spec,
            ttl: Seconds(900),
            key: None,
        };
        let reply = site.submit(Actor::Node, create).await;
        let is_lost = matches!(reply, Err(EngineError::Refused(Refusal::NoSnapshot(_))));
        assert!(!is_lost || unwanted.is_cancelled(), "a step was deleted under its build");
        // One that hangs is for its deadline to end.
        if site.fails(16) {
            while site.with(|world| world.faults) {
                pause().await;
            }
        }
        let save = SandboxCommand::Snapshot { sandbox, op: site.id(), name: None, key: None, disk_only };
        let Outcome::Snapshot(snapshot, _) = site.submit(Actor::Node, save).await.ok()? else { return None };
        if !disk_only {
            return Some(snapshot);
        }
        source = Source::Snapshot(snapshot);
    }
    None
}
