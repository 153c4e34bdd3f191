//! Finding a sandbox's node, and following the sandbox if it has moved.
//!
//! A binding can be a moment old. So a node's "not found" is believed only if the sandbox is there
//! after all, or nowhere.

use std::time::Duration;

use aenv_protocol::{
    api::routes::Locate,
    cluster::{Address, Platform, Whereabouts},
};
use tokio::time::{Instant, sleep};

use super::{ApiError, Call, Front, Reply, Result, link::Unanswered, reserved::Room};
use crate::scheduler::{SchedulerError, Want};

/// How often one request is sent on, after a sandbox that keeps moving.
pub(super) const MOST_HOPS: usize = 6;
/// How long a request waits for a sandbox that one node has released and the next has not yet taken.
const IN_TRANSIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

/// A sandbox, in its owner's own words.
pub(super) struct Located {
    pub(super) owner: Address,
    pub(super) epoch: u64,
    pub(super) paused: bool,
    pub(super) memory_mib: u64,
    pub(super) platform: Option<Platform>,
}

/// A sandbox's ID as the nodes write it. Other text names a sandbox that does not exist.
pub(super) fn sandbox_id(text: &str) -> Result<String> {
    uuid::Uuid::try_parse(text).map(|id| id.simple().to_string()).map_err(|_| ApiError::no_sandbox(text))
}

/// Follows a sandbox from node to node, for one request.
pub(super) struct Tracker<'a> {
    front: &'a Front,
    id: &'a str,
    pub(super) at: Address,
    /// The sandbox's epoch before the request was sent, or 0 if that was not asked.
    epoch: u64,
    hops: usize,
    /// The nodes that have had no room to resume it.
    refused: Vec<String>,
    /// The room that is kept for it, once it has been moved in order to resume.
    room: Option<Room>,
}

impl Tracker<'_> {
    /// After a "not found": whether the request is worth sending again, to `at`.
    pub(super) async fn follow(&mut self) -> Result<bool> {
        let Some(found) = self.front.locate(self.id, &self.at).await? else { return Ok(false) };
        // It may have arrived at the same node just after the request did.
        let is_news = found.owner != self.at || found.epoch != self.epoch;
        self.epoch = found.epoch;
        if is_news {
            self.go(found.owner)?;
        }
        Ok(is_news)
    }

    /// Succeeds if the request was never sent, and the sandbox is now known to be elsewhere.
    pub(super) async fn recover(&mut self, failure: Unanswered) -> Result<()> {
        if failure.is_unsent
            && let Ok(owner) = self.front.scheduler.lookup(self.id, Some(&self.at.node)).await
            && owner != self.at
        {
            return self.go(owner);
        }
        Err(failure.into())
    }

    /// After the owner has answered `NO_ROOM`. Fails if no other node will do.
    pub(super) async fn make_room(&mut self) -> Result<()> {
        self.settle(false);
        let (id, node) = (self.id, &self.at.node);
        self.refused.push(node.clone());
        let need = Want { count: 1, avoid: self.refused.clone(), ..Want::default() };
        let (to, room) = self.front.relocate(id, &self.at, need).await.map_err(|error| {
            ApiError::no_room(format!(
                "node {node} is full or draining, and sandbox {id} cannot leave it: {error}"
            ))
        })?;
        self.room = room;
        self.go(to)
    }

    /// Ends the reservation that `make_room` has made, if any.
    pub(super) fn settle(&mut self, has_resumed: bool) {
        if let Some(room) = self.room.take() {
            room.settle(has_resumed.then(|| (self.id.into(), self.at.clone())));
        }
    }

    fn go(&mut self, to: Address) -> Result<()> {
        (self.at, self.hops) = (to, self.hops + 1);
        if self.hops > MOST_HOPS { Err(still_moving(self.id)) } else { Ok(()) }
    }

    /// The answer of whichever node owns the sandbox.
    pub(super) async fn ask(&mut self, call: &Call) -> Result<Reply> {
        loop {
            match self.front.ask(&self.at, call).await {
                Ok(reply) if reply.is_not_found() && self.follow().await? => {}
                Ok(reply) => return Ok(reply),
                Err(failure) => self.recover(failure).await?,
            }
        }
    }
}

impl Front {
    pub(super) async fn find_owner<'a>(&'a self, id: &'a str) -> Result<Tracker<'a>> {
        let at = self.lookup(id, None).await?.ok_or_else(|| ApiError::no_sandbox(id))?;
        Ok(Tracker { front: self, id, at, epoch: 0, hops: 0, refused: Vec::new(), room: None })
    }

    /// Asks `first`, and then whoever is named, until a node says that it has the sandbox.
    pub(super) async fn locate(&self, id: &str, first: &Address) -> Result<Option<Located>> {
        let (mut at, began) = (first.clone(), Instant::now());
        for round in 0.. {
            at = match self.cluster(&at, Locate, &[id], &()).await? {
                Whereabouts::Here { epoch, paused, memory_mib, platform, .. } => {
                    return Ok(Some(Located { owner: at, epoch, paused, memory_mib, platform }));
                }
                Whereabouts::Leaving { to, .. } => self.node(&to.node).await.map_or(to, |it| it.address),
                Whereabouts::Absent => match self.lookup(id, Some(&at.node)).await? {
                    Some(next) => next,
                    None => return Ok(None),
                },
            };
            if began.elapsed() > IN_TRANSIT {
                break;
            } else if round > 0 {
                sleep(POLL).await;
            }
        }
        Err(still_moving(id))
    }

    async fn lookup(&self, id: &str, stale: Option<&str>) -> Result<Option<Address>> {
        let found = match self.scheduler.lookup(id, stale).await {
            Err(SchedulerError::Unreachable { .. }) => {
                Box::pin(self.across_restarts(&[], || self.scheduler.lookup(id, stale))).await
            }
            found => found,
        };
        match found {
            Ok(owner) => Ok(Some(owner)),
            Err(SchedulerError::NotFound) => Ok(None),
            Err(SchedulerError::Unreachable { node }) => {
                Err(ApiError::unreachable(format!("node {node} is unreachable, and may have sandbox {id}")))
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn still_moving(id: &str) -> ApiError {
    ApiError::unavailable(format!("sandbox {id} is still moving between nodes: ask again"))
}
