//! Where a sandbox is, moving it, forking it over several nodes, and taking in another node's.

use std::{sync::Arc, time::Duration};

use aenv_protocol::{
    cluster::{Address, Move, Spread, Whereabouts},
    rest::NewForks,
};
use aenv_statemachine::{Child, Destination, Event, MoveCommand, Outcome, SandboxCommand, SandboxEvent};
use axum::{
    Json, Router,
    routing::{get, post},
};
use futures_util::future::join_all;
use http::StatusCode;

use super::Insider;
use crate::{
    api::{
        Api, ApiError, events,
        input::{Body, Id, Segment, memory_range},
        lifecycle::{Answered, Fork, ForkResult, fork_results},
        render,
    },
    executor::platform,
    history::Direction,
    mobility::{Confirmation, Courier, Delivery, Lifetimes, Offer, Retraction},
    secrets::new_id,
};

/// How long the answer to a move waits for the new owner, once the sandbox has been released.
const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/aenv/cluster/sandboxes/{id}", get(whereabouts))
        .route("/aenv/cluster/sandboxes/{id}/move", post(hand_over))
        .route("/aenv/cluster/sandboxes/{id}/fork", post(spread))
        .route("/aenv/cluster/arrivals", post(arrive))
        .route("/aenv/cluster/arrivals/offer", post(consider))
        .route("/aenv/cluster/arrivals/retraction", post(retract))
        .route("/aenv/cluster/arrivals/lifetimes", post(begin_lifetimes))
}

async fn whereabouts(Insider { caller, .. }: Insider, Segment(text): Segment) -> Json<Whereabouts> {
    let Ok(id) = text.parse() else { return Json(Whereabouts::Absent) };
    let state = caller.api.engine.state();
    Json(match (state.sandbox(id).filter(|it| it.owner.is_client()), state.departure(id)) {
        (Some(sandbox), _) => Whereabouts::Here {
            epoch: state.epoch(id),
            paused: sandbox.is_at_rest(),
            memory_mib: sandbox.checkpoint.machine.memory_mib.into(),
            platform: match &sandbox.checkpoint.memory {
                Some(memory) => Some(platform(&memory.vmm)),
                // A guest that was booted is about to be saved by the VMM that booted it.
                None => sandbox.vm.map(|_| platform(&caller.api.executor.preferred_stamp())),
            },
        },
        (None, Some((Destination { node, url }, departure))) => Whereabouts::Leaving {
            epoch: departure.passport.epoch,
            to: Address { node: node.clone(), url: url.clone() },
        },
        (None, None) => Whereabouts::Absent,
    })
}

fn destination(api: &Api, Address { node, url }: &Address) -> Result<Destination, ApiError> {
    if node == api.storage.node_id() {
        return Err(ApiError::invalid(format!("node {node} is this one, which has the sandbox")));
    }
    Courier::destination(node, url).map_err(ApiError::invalid)
}

/// A node that is stopping drives no move, so nobody may wait for one.
async fn unless_stopping<T>(api: &Api, waiting: impl Future<Output = T>) -> Result<T, ApiError> {
    let stopping = || ApiError::internal("the node is stopping, and the next one carries on: ask again");
    api.closing.run_until_cancelled(waiting).await.ok_or_else(stopping)
}

async fn hand_over(
    Insider { caller, .. }: Insider,
    Id(sandbox): Id,
    Body(Move { to }): Body<Move>,
) -> Result<StatusCode, ApiError> {
    let (api, node) = (&caller.api, &to.node);
    let command = MoveCommand::Move { sandbox, op: new_id(), to: destination(api, &to)? };
    unless_stopping(api, caller.submit(command)).await??;
    let confirmed = api.engine.until(|state| state.departure(sandbox).is_none().then_some(()));
    match tokio::time::timeout(CONFIRMATION_PATIENCE, unless_stopping(api, confirmed)).await {
        Ok(Ok(Some(()))) => Ok(StatusCode::NO_CONTENT),
        _ => Err(ApiError::new(
            StatusCode::GATEWAY_TIMEOUT,
            format!("sandbox {sandbox} is released to node {node}, which will have it once it answers"),
        )),
    }
}

async fn spread(
    Insider { mut caller, .. }: Insider,
    Id(sandbox): Id,
    Body(Spread { request, allow_paused, shares }): Body<Spread>,
) -> Answered<Vec<ForkResult>> {
    let body: NewForks = serde_path_to_error::deserialize(request)
        .map_err(|error| ApiError::invalid(format!("the body is invalid: {error}")))?;
    // A repeat of the client's request may come by this route or by its own.
    caller.path = format!("{}/sandboxes/{sandbox}/fork", if allow_paused { "/aenv" } else { "" });
    let (api, Fork { children, ttl, key, is_private }) = (&caller.api, Fork::of(&caller, sandbox, &body)?);
    let mut staying = children.as_slice();
    let mut groups = Vec::new();
    for share in shares.iter().rev().filter(|share| share.to.node != api.storage.node_id()) {
        let too_many = || ApiError::invalid("the shares have more children than the fork's count");
        let (rest, group) =
            staying.split_at(staying.len().checked_sub(share.count as usize).ok_or_else(too_many)?);
        groups.push((destination(api, &share.to)?, group));
        staying = rest;
    }
    let moves =
        groups.iter().flat_map(|(to, group)| group.iter().map(|child| (*child, to.clone()))).collect();
    let command = SandboxCommand::Fork {
        sandbox,
        op: new_id(),
        children: children.clone(),
        moves,
        ttl,
        allow_paused,
        key,
    };
    let slots = match unless_stopping(api, caller.submit(command)).await?? {
        Outcome::Forked(slots) => slots,
        other => return Err(render::unexpected(&other)),
    };

    // A repeat gets the first request's children, which are in none of these groups.
    let has_started = |id: &_| slots.iter().any(|slot| matches!(slot, Child::Started(it) if it.id == *id));
    let beginning = groups.iter().map(|(to, group)| {
        let sandboxes = group.iter().copied().filter(has_started).collect();
        api.mobility.begin_lifetimes(to, Lifetimes { sandboxes, ttl })
    });
    join_all(beginning).await;
    Ok(fork_results(&caller, slots, is_private))
}

async fn consider(Insider { caller, .. }: Insider, Body(offer): Body<Offer>) -> Result<Json<()>, ApiError> {
    Ok(Json(caller.api.mobility.consider(offer, *memory_range().end()).await?))
}

async fn retract(
    Insider { caller, .. }: Insider,
    Body(Retraction { sandbox, op }): Body<Retraction>,
) -> Json<()> {
    caller.api.engine.report(MoveCommand::Retract { sandbox, op });
    Json(())
}

async fn arrive(
    Insider { caller, .. }: Insider,
    Body(delivery): Body<Delivery>,
) -> Result<Json<Confirmation>, ApiError> {
    let (api, sandbox) = (caller.api, delivery.passport.sandbox);
    // A source that loses patience must not cut short what its next attempt would only begin again.
    let taking = tokio::spawn(api.mobility.clone().take(caller.actor, delivery));
    let mut confirmation = taking.await.map_err(ApiError::internal)??;
    let event = |_, record: &aenv_statemachine::Decoded| record.event.clone();
    if confirmation.failure.is_some()
        && let Ok(mut last) = events::history(api, sandbox, Direction::Backward, 1, event).await
        && let Some(Event::Sandbox(SandboxEvent::StartFailed { failure, .. })) = last.pop()
    {
        confirmation.failure = Some(failure);
    }
    Ok(Json(confirmation))
}

async fn begin_lifetimes(
    Insider { caller, .. }: Insider,
    Body(Lifetimes { sandboxes, ttl }): Body<Lifetimes>,
) -> Json<()> {
    // One that is refused has ended, or has not arrived.
    join_all(
        sandboxes.into_iter().map(|sandbox| caller.try_submit(SandboxCommand::SetTimeout { sandbox, ttl })),
    )
    .await;
    Json(())
}
