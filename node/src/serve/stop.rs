//! The two ways for a node to stop. If either is cut short, that is a crash like any other.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use aenv_statemachine::{Actor, PauseCause, Phase, Sandbox, SandboxCommand};
use futures_util::future::join_all;
use tokio::{net::UnixStream, time::timeout};

use super::{Cause, FrontError};
use crate::{
    api::{Parts, Server},
    blocking,
    secrets::new_id,
};

/// How long requests and steps under way may take to finish.
const LAST_OPERATIONS: Duration = Duration::from_secs(30);
/// How long the fronts may take to read the last answers.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// Pauses every sandbox, all at once, and then stops the block daemon and the front.
pub(super) async fn pause_all(parts: &Arc<Parts>, server: &Server) -> Result<(), Cause> {
    tracing::info!("pausing every sandbox; a second signal leaves them running");
    let _ = timeout(LAST_OPERATIONS, give_up_moves(parts)).await;
    let _ = timeout(LAST_OPERATIONS, server.stop_requests()).await;
    let with_vms = |asked: &BTreeSet<_>| -> Vec<_> {
        let state = parts.engine.state();
        state
            .sandboxes()
            .filter(|it| it.vm.is_some() && !asked.contains(&it.id))
            .map(|it| (it.id, stop(it)))
            .collect()
    };
    // A fork under way brings more sandboxes after the first round.
    let mut asked = BTreeSet::new();
    while let round @ [_, ..] = with_vms(&asked).as_slice() {
        asked.extend(round.iter().map(|(sandbox, _)| *sandbox));
        join_all(round.iter().map(|(_, command)| parts.engine.submit(Actor::Node, command.clone()))).await;
    }
    // What is still held for a move has no VM, and is the next node's to see off.
    let is_settled = |it: &Sandbox| it.vm.is_none() || it.phase == Phase::Running;
    let settled = parts.engine.until(|state| state.sandboxes().all(is_settled).then_some(()));
    let _ = timeout(LAST_OPERATIONS, settled).await;
    let running = parts.engine.state().sandboxes().filter(|sandbox| sandbox.vm.is_some()).count();
    parts.executor.confinement.sweep();
    // The journal's lock is still held, so no successor can have attached to this daemon.
    let stopped = match running {
        0 => stop_daemons(parts, server).await,
        _ => Err(Cause::NotPaused(running)),
    };
    let _ = timeout(LAST_OPERATIONS, let_go(parts)).await;
    stopped
}

async fn stop_daemons(parts: &Parts, server: &Server) -> Result<(), Cause> {
    let (front, _) = (parts.executor.front.clone(), timeout(LAST_ANSWERS, server.drained()).await);
    let (front, block) = tokio::join!(blocking(move || front.stop()), parts.executor.block.shut_down());
    block.map_err(Cause::StopDaemon).and(front.map_err(|cause| FrontError::Stop(cause).into()))
}

/// The reducer does so, in order that no sandbox stays held while nothing drives its move.
async fn give_up_moves(parts: &Parts) {
    parts.engine.until(|state| (!state.has_unreleased_moves()).then_some(())).await;
}

fn stop(sandbox: &Sandbox) -> SandboxCommand {
    let (is_build, sandbox, op) = (!sandbox.owner.is_client(), sandbox.id, new_id());
    if is_build {
        SandboxCommand::Kill { sandbox, op }
    } else {
        SandboxCommand::Pause { sandbox, op, cause: PauseCause::Shutdown, disk_only: false }
    }
}

/// Finishes what is under way, and lets `successor` have the journal.
pub(super) async fn hand_over(parts: &Arc<Parts>, server: &Server, successor: UnixStream) {
    tracing::info!("handing over to a new node");
    let finish = async {
        give_up_moves(parts).await;
        server.stop_requests().await;
        let_go(parts).await;
    };
    if timeout(LAST_OPERATIONS, finish).await.is_err() {
        tracing::warn!("operations are still under way; the new node will finish them");
        // Exiting is the only sure way to stop them, and it also releases the journal and the successor.
        std::process::exit(0);
    }
    drop(successor);
    let _ = timeout(LAST_ANSWERS, server.drained()).await;
}

async fn let_go(parts: &Arc<Parts>) {
    parts.engine.finish().await;
    let parts = parts.clone();
    blocking(move || parts.history.close()).await;
}
