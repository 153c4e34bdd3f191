//! The sandboxes' executor, compaction and packing, on a simulated host.

use aenv_statemachine::{
    Actor, Command, HostCommand, LayerId, OpId, PackCommand, Part, Phase, SandboxCommand, SandboxEffect,
    SandboxId, Stretch, ToPack,
};

use super::process::{Site, pause};
use crate::engine::{EngineError, Reply};

pub(super) async fn perform(site: Site, effect: SandboxEffect) -> Option<Command> {
    let mut stage = 0;
    loop {
        let fails = site.fails(24);
        let report = site.with(|world| {
            let node = &mut world.nodes[site.n];
            match effect {
                SandboxEffect::Launch(ref launch) => {
                    // A fork may have named a child whose node had yet to start it.
                    let is_first =
                        matches!(node.state().sandbox(launch.sandbox)?.phase, Phase::Creating { .. });
                    let report = node.host.launch(launch, stage, fails, &mut world.guests)?;
                    world.clients.excuse(
                        (is_first && matches!(report, SandboxCommand::LaunchFailed { .. }))
                            .then_some(launch.sandbox),
                    );
                    Some(report)
                }
                SandboxEffect::Capture(ref capture) => node.host.capture(capture, &mut stage, fails),
                SandboxEffect::Release { vm, .. } if stage == 0 => node.host.release(vm).and(None),
                SandboxEffect::Release { sandbox, vm, .. } => Some(SandboxCommand::Released { sandbox, vm }),
            }
        });
        if let Some(report) = report {
            return Some(report.into());
        }
        if fails && matches!(effect, SandboxEffect::Release { .. }) {
            return None;
        }
        stage += 1;
        pause().await;
    }
}

pub(super) async fn unlink(site: Site, layers: Vec<LayerId>) -> Option<Command> {
    site.node(|node| {
        let captures = layers.iter().filter(|it| it.part == Part::Memory);
        let modules = captures.map(|it| it.op.modules_layer()).filter(|it| !node.state().needs(*it));
        let all = Vec::from_iter(modules.chain(layers.iter().copied()));
        node.host.unlink(&all);
    });
    pause().await;
    (!site.fails(16)).then(|| HostCommand::Unlinked { layers }.into())
}

/// Submits a command that names new layers, which go again unless the journal takes them.
pub(super) async fn bring_in(site: &Site, layers: Vec<LayerId>, command: impl Into<Command>) -> Reply {
    let reply = site.submit(Actor::Node, command).await;
    site.node(|node| {
        let unknown = Vec::from_iter(layers.into_iter().filter(|it| !node.state().knows_layer(*it)));
        node.host.discard(unknown, matches!(reply, Err(EngineError::Journal(_))));
    });
    reply
}

pub(super) async fn compact(
    site: Site,
    sandbox: SandboxId,
    Stretch { part, layers: run }: Stretch,
) -> Option<Command> {
    let ended = |has_failed| Some(HostCommand::CompactionEnded { sandbox, part, has_failed }.into());
    let merged = site.id::<OpId>().layer(part);
    if site.fails(8) || site.node(|node| node.host.merge(&run, merged)).is_none() {
        return ended(true);
    }
    let reply =
        bring_in(&site, vec![merged], SandboxCommand::Compact { sandbox, run, merged, shared: false }).await;
    let rebased = site.node(|node| {
        let current =
            node.state().sandbox(sandbox).filter(|_| reply.is_ok() && part == Part::Disk(0))?.clone();
        node.host.rebase(&current)
    });
    if let Some(vm) = rebased {
        let _ = site.submit(Actor::Node, SandboxCommand::Unpin { sandbox, vm, disk: 0 }).await;
    }
    ended(matches!(reply, Err(EngineError::Journal(_))))
}

/// Follows the table in `storage::pack`.
pub(super) async fn pack(site: Site, op: OpId, list: Vec<ToPack>) -> Option<Command> {
    for ToPack { layer, below, others } in list {
        if site.node(|node| node.host.is_packed(layer)) {
            continue;
        }
        let bases =
            Vec::from_iter(below.into_iter().chain(others).filter(|_| site.with(|it| it.random.bool())));
        pause().await;
        let hold = PackCommand::HoldBases { layer, bases: bases.clone() };
        if site.fails(16) || (!bases.is_empty() && site.submit(Actor::Node, hold).await.is_err()) {
            return Some(PackCommand::Postponed.into());
        }
        pause().await;
        site.node(|node| node.host.pack(layer, bases));
    }
    Some(PackCommand::Packed { op }.into())
}
