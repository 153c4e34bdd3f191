//! Where a sandbox is, moving it, forking it over several nodes, and taking in another node's.

use std::time::Duration;

use aenv_protocol::cluster::{Address, Move, Spread, Whereabouts};
use aenv_statemachine::{Child, Destination, Event, MoveCommand, SandboxCommand, SandboxEvent};
use axum::routing::{MethodRouter, post};
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};

use super::{
    lifecycle::{Fork, Forked},
    *,
};
use crate::{
    history::Direction,
    mobility::{Confirmation, Courier, Delivery, Lifetimes, Message, Offer, Retraction},
};

/// How long the answer to a move waits for the new owner, once the sandbox has been released.
const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(30);

/// Only nodes call these, so their messages are not in the route table.
pub(in crate::api) fn arrivals() -> [(&'static str, MethodRouter<App>); 4] {
    [
        (Delivery::PATH, post(arrive)),
        (Offer::PATH, post(consider)),
        (Retraction::PATH, post(retract)),
        (Lifetimes::PATH, post(begin_lifetimes)),
    ]
}

pub(in crate::api) async fn whereabouts(
    InCluster(member): InCluster,
    executor: Part<Executor>,
    Segment(text): Segment,
) -> Result<Json<Whereabouts>> {
    let Ok(id) = text.parse() else { return Ok(Json(Whereabouts::Absent)) };
    let state = member.engine.state();
    Ok(Json(match (state.sandbox(id).filter(|it| it.owner.is_client()), state.departure(id)) {
        (Some(sandbox), _) => Whereabouts::Here {
            epoch: state.epoch(id),
            paused: sandbox.is_at_rest(),
            memory_mib: sandbox.checkpoint.machine.memory_mib.into(),
            platform: executor.platform_of(sandbox),
        },
        (None, Some((Destination { node, url }, departure))) => Whereabouts::Leaving {
            epoch: departure.passport.epoch,
            to: Address { node: node.clone(), url: url.clone() },
        },
        (None, None) => Whereabouts::Absent,
    }))
}

fn destination(member: &Member, Address { node, url }: &Address) -> Result<Destination> {
    if node == member.storage.snapshots.node_id() {
        return Err(ApiError::invalid(format!("node {node} is this one, which has the sandbox")));
    }
    Courier::destination(node, url).map_err(ApiError::invalid)
}

/// A node that is stopping drives no move, so nobody may wait for one.
async fn unless_stopping<T>(member: &Member, waiting: impl Future<Output = T>) -> Result<T> {
    let stopping = || ApiError::internal("the node is stopping, and the next one carries on: ask again");
    member.closing.run_until_cancelled(waiting).await.ok_or_else(stopping)
}

pub(in crate::api) async fn hand_over(
    caller: Caller,
    InCluster(member): InCluster,
    Id(sandbox): Id,
    Body(Move { to }): Body<Move, false>,
) -> Result<Empty> {
    let node = &to.node;
    let command = MoveCommand::Move { sandbox, op: new_id(), to: destination(&member, &to)? };
    unless_stopping(&member, caller.submit(command)).await??;
    let confirmed = member.engine.until(|state| state.departure(sandbox).is_none().then_some(()));
    match tokio::time::timeout(CONFIRMATION_PATIENCE, unless_stopping(&member, confirmed)).await {
        Ok(Ok(Some(()))) => Ok(Empty),
        _ => Err(ApiError::new(
            StatusCode::GATEWAY_TIMEOUT,
            format!("sandbox {sandbox} is released to node {node}, which will have it once it answers"),
        )),
    }
}

pub(in crate::api) async fn spread(
    caller: Caller,
    InCluster(member): InCluster,
    mobility: Part<Mobility>,
    headers: HeaderMap,
    Id(sandbox): Id,
    Body(Spread { request, allow_paused, shares }): Body<Spread, false>,
) -> Result<Forked> {
    // A repeat of the client's request may come by this route or by its own.
    let path = format!("{}/sandboxes/{sandbox}/fork", if allow_paused { "/aenv" } else { "" });
    let fork = Fork::of(&caller, sandbox, &Keyed::new(&path, &headers, &request)?)?;
    let mut staying = fork.children.as_slice();
    let mut groups = Vec::new();
    for share in shares.iter().rev().filter(|share| share.to.node != member.storage.snapshots.node_id()) {
        let too_many = || ApiError::invalid("the shares have more children than the fork's count");
        let (rest, group) =
            staying.split_at(staying.len().checked_sub(share.count as usize).ok_or_else(too_many)?);
        groups.push((destination(&member, &share.to)?, group.to_vec()));
        staying = rest;
    }
    let moves =
        groups.iter().flat_map(|(to, group)| group.iter().map(|child| (*child, to.clone()))).collect();
    // The children's lifetimes must begin, whether or not the client is still there.
    let forking = tokio::spawn(async move {
        let slots = unless_stopping(&member, fork.submit(&caller, moves, allow_paused)).await??;
        // A repeat gets the first request's children, which are in none of these groups.
        let has_started =
            |id: &_| slots.iter().any(|slot| matches!(slot, Child::Started(it) if it.id == *id));
        let beginning = groups.iter().map(|(to, group)| {
            let sandboxes = group.iter().copied().filter(has_started).collect();
            mobility.begin_lifetimes(to, Lifetimes { sandboxes, ttl: fork.ttl })
        });
        join_all(beginning).await;
        Ok(fork.results(&caller, slots))
    });
    forking.await.map_err(ApiError::internal)?
}

async fn consider(mobility: Part<Mobility>, Body(offer): Body<Offer, false>) -> Result<Json<()>> {
    Ok(Json(mobility.consider(offer, *memory_range().end()).await.map_err(failed)?))
}

async fn retract(
    InCluster(member): InCluster,
    Body(Retraction { sandbox, op }): Body<Retraction, false>,
) -> Json<()> {
    member.engine.report(MoveCommand::Retract { sandbox, op });
    Json(())
}

async fn arrive(
    caller: Caller,
    mobility: Part<Mobility>,
    source: Part<Events>,
    Body(delivery): Body<Delivery, false>,
) -> Result<Json<Confirmation>> {
    let sandbox = delivery.passport.sandbox;
    // A source that loses patience must not cut short what its next attempt would only begin again.
    let taking = tokio::spawn(mobility.0.take(caller.actor.clone(), delivery));
    let mut confirmation = taking.await.map_err(ApiError::internal)?.map_err(failed)?;
    let event = |_, record: &aenv_statemachine::Decoded| record.event.clone();
    if confirmation.failure.is_some()
        && let Ok(mut last) =
            events::history(source.0, caller.view.owner(), sandbox, Direction::Backward, 1, event).await
        && let Some(Event::Sandbox(SandboxEvent::StartFailed { failure, .. })) = last.pop()
    {
        confirmation.failure = Some(failure);
    }
    Ok(Json(confirmation))
}

async fn begin_lifetimes(
    caller: Caller,
    Body(Lifetimes { sandboxes, ttl }): Body<Lifetimes, false>,
) -> Json<()> {
    // One that is refused has ended, or has not arrived.
    let begin = |sandbox| caller.try_submit(SandboxCommand::SetTimeout { sandbox, ttl });
    join_all(sandboxes.into_iter().map(begin)).await;
    Json(())
}
