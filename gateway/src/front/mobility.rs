//! Asking a sandbox's owner to move it, or to spread its fork. The owner does the work.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use aenv_protocol::{
    api::{
        Body, ForkResult, Json, MoveTarget, Moved, NewForks, parse_json,
        routes::{HandOver, SpreadFork},
    },
    cluster::{Address, KEY_HEADER, Move, Spread},
};
use http::StatusCode;
use parking_lot::Mutex;

use super::{
    ApiError, Call, Front, Reply, Result,
    owner::{Located, MOST_HOPS},
    reserved::{Placed, Room},
};
use crate::scheduler::Want;

/// Makes this gateway's requests for one sandbox take turns, so that they share one move.
#[derive(Default)]
pub(super) struct MoveLocks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl MoveLocks {
    fn of(&self, id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.0.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(id.into(), Arc::downgrade(&turn));
        turn
    }
}

impl Front {
    /// Connect and resume.
    pub(super) async fn resume(&self, id: &str, call: &Call) -> Result<Reply> {
        let mut tracker = self.find_owner(id).await?;
        loop {
            let reply = tracker.ask(call).await;
            if !reply.as_ref().is_ok_and(Reply::is_no_room) {
                tracker.settle(reply.as_ref().is_ok_and(|it| it.status.is_success()));
                return reply;
            }
            tracker.make_room().await?;
        }
    }

    /// `POST /aenv/sandboxes/{id}/move`.
    pub(super) async fn move_sandbox(&self, id: &str, call: &Call) -> Result<Json<Moved>> {
        call.refuse_parameters()?;
        let MoveTarget { node } = Body::<_>::parse(&call.body)?;
        let mut need = Want { prefer: node.clone(), ..Want::default() };
        if let Some(node) = &node {
            self.node(node).await?;
            need.avoid = self.all_but(std::slice::from_ref(node)).await?;
        }
        let from = self.locate(id, &self.find_owner(id).await?.at).await?;
        let from = from.ok_or_else(|| ApiError::no_sandbox(id))?.owner;
        let to = match node {
            Some(node) if node == from.node => from.clone(),
            _ => self.evict(id, &from, need).await?,
        };
        Ok(Json(Moved { sandbox_id: id.into(), from: from.node, to: to.node }))
    }

    /// Moves a sandbox off `from`, as it is.
    pub(super) async fn evict(&self, id: &str, from: &Address, need: Want) -> Result<Address> {
        let (to, room) = self.relocate(id, from, need).await?;
        if let Some(room) = room {
            room.settle([(id.into(), to.clone())]);
        }
        Ok(to)
    }

    /// The sandbox's new owner. Without room that is kept for it, somebody else has moved it there.
    /// Of `need`, only `prefer`, `avoid` and `count` are read: with 1, it gets room even if it is paused.
    pub(super) async fn relocate(
        &self,
        id: &str,
        from: &Address,
        need: Want,
    ) -> Result<(Address, Option<Room>)> {
        let turn = self.move_locks.of(id);
        let _turn = turn.lock().await;
        let (mut avoid, mut refusal) = (need.avoid, None::<ApiError>);
        avoid.push(from.node.clone());
        for _ in 0..MOST_HOPS {
            let found = self.locate(id, from).await?.ok_or_else(|| ApiError::no_sandbox(id))?;
            if found.owner.node != from.node {
                return Ok((found.owner, None));
            } else if let Some(error) = refusal.take_if(|it| !blames_target(it)) {
                return Err(error);
            }
            let count = need.count.max((!found.paused).into());
            let want = Want { prefer: need.prefer.clone(), avoid: avoid.clone(), ..like(&found, count) };
            let Placed { mut shares, room, .. } = match self.schedule(want).await {
                Ok(placement) => placement,
                Err(error) => return Err(refusal.unwrap_or(error.into())),
            };
            let to = shares.swap_remove(0).to;
            let error = match self.cluster(from, HandOver, &[id], &Move { to: to.clone() }).await {
                Ok(()) => return Ok((to, Some(room))),
                Err(error) => error,
            };
            refusal = Some(match error.status() {
                StatusCode::BAD_GATEWAY => ApiError::unreachable(error),
                StatusCode::GATEWAY_TIMEOUT => return Err(ApiError::outcome_unknown(error)),
                _ => error,
            });
            avoid.push(to.node);
        }
        Err(refusal.unwrap_or_else(|| ApiError::no_room("no node has room")))
    }

    /// Children start beside their parent, whose memory they share, unless its node has no room for all.
    pub(super) async fn fork(&self, id: &str, call: &Call, allow_paused: bool) -> Result<Reply> {
        if let Some(reply) = self.first_answer(id, call).await? {
            return Ok(reply);
        }
        let mut tracker = self.find_owner(id).await?;
        let mut reply = tracker.ask(call).await?;

        let mut refused = Vec::new();
        for _ in 0..MOST_HOPS {
            if !reply.is_no_room() {
                break;
            }
            let count = call.peek::<NewForks>().count.map_or(1, |count| count.0);
            let parent = self.locate(id, &tracker.at).await?.ok_or_else(|| ApiError::no_sandbox(id))?;
            let home = parent.owner.node.clone();
            let want = Want { prefer: Some(home.clone()), avoid: refused.clone(), ..like(&parent, count) };
            let no_room = |error| {
                ApiError::no_room(format!(
                    "node {home} has no room for {count} more, and neither have the others: {error}"
                ))
            };
            let Placed { mut shares, room, .. } = self.schedule(want).await.map_err(no_room)?;
            // The scheduler's word on the parent's node can be a moment old, and is not taken twice.
            if shares.iter().any(|share| share.to.node == home) {
                refused.push(home.clone());
            } else {
                refused.extend(shares.iter().map(|share| share.to.node.clone()));
            }
            shares.retain(|share| share.to.node != home);
            let spread = Spread { request: parse_json(&call.body)?, allow_paused, shares };
            let mut order = Call { headers: call.headers.clone(), ..call.to(SpreadFork, &[id], &spread)? };
            order.headers.insert(KEY_HEADER, self.nodes.key.header());
            let answer = self.ask(&parent.owner, &order).await;
            let children: Vec<_> = answer.as_ref().ok().and_then(|it| it.parse().ok()).unwrap_or_default();
            room.settle(self.owners(&children).await);
            reply = answer?;
            // A drain may have taken the parent away meanwhile.
            if reply.is_not_found() && tracker.follow().await? {
                refused.clear();
                reply = tracker.ask(call).await?;
            }
        }
        Ok(reply)
    }

    /// The answer to a fork does not say where each child is.
    async fn owners(&self, children: &[ForkResult]) -> Vec<(String, Address)> {
        let ids = children.iter().filter_map(|slot| match slot {
            ForkResult::Sandbox(child) => Some(child.sandbox_id.as_str()),
            ForkResult::Error(_) => None,
        });
        let lookups = ids.map(async |id| Some((id.to_owned(), self.scheduler.lookup(id, None).await.ok()?)));
        futures_util::future::join_all(lookups).await.into_iter().flatten().collect()
    }
}

/// Whether a move that failed so has left the sandbox as it was, and might work to another node.
fn blames_target(error: &ApiError) -> bool {
    error.is_no_room() || matches!(error.status(), StatusCode::SERVICE_UNAVAILABLE | StatusCode::CONFLICT)
}

/// Room for `count` sandboxes with this one's memory, on nodes that can restore it.
fn like(sandbox: &Located, count: u32) -> Want {
    Want {
        memory_mib: Some(sandbox.memory_mib),
        platform: sandbox.platform.clone().map(|it| it.0),
        count,
        source: Some(sandbox.owner.node.clone()),
        ..Want::default()
    }
}
