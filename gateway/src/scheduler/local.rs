//! The scheduler itself: it places work, and waits where a refusal would be premature.

use std::{sync::Arc, time::Duration};

use aenv_protocol::cluster::Claim;
use scopeguard::ScopeGuard;
use tokio::time::{Instant, sleep};

use super::{
    NodeView, Placement, Result, SchedulerError, Strategy, Want,
    claims::{Claims, NOBODY, new_claim, node_of},
    fleet::{Fleet, Shortfall},
    lookup::Finder,
};
use crate::nodes::Nodes;

/// How long nodes that are listed have to say who they are. It is longer than one attempt.
pub(super) const INTRODUCTIONS: Duration = Duration::from_secs(5);
/// How long a feed may take to tell of what a client has just done, such as a kill that made room.
pub(super) const FEED_LAG: Duration = Duration::from_millis(500);
/// How long a request waits for room that is only reserved.
const RESERVED_ROOM: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(25);

pub(crate) struct Local {
    strategy: Strategy,
    pub(super) fleet: Arc<Fleet>,
    claims: Arc<dyn Claims>,
    pub(super) finder: Arc<Finder>,
}

impl Local {
    pub(super) fn new(strategy: Strategy, fleet: Arc<Fleet>, claims: Arc<dyn Claims>, nodes: Nodes) -> Self {
        Self { strategy, claims, finder: Arc::new(Finder::new(fleet.clone(), nodes)), fleet }
    }

    pub(super) async fn schedule(&self, want: &Want) -> Result<Placement> {
        self.started().await?;
        let Some(key) = &want.key else { return self.place(want).await };
        let placement = match self.fleet.reserve(self.strategy, want) {
            Ok(placement) => placement,
            // A repeated request needs no room.
            Err(_) => match self.bind(key, NOBODY, want).await? {
                holder if holder == NOBODY => self.place(want).await?,
                holder => return self.follow(holder, want),
            },
        };
        let chosen = new_claim(&placement.shares[0].to.node);
        // Its room is freed if the caller leaves, or it is not used.
        let tentative = scopeguard::guard(placement, |it| self.fleet.settle(it.reservation, &[]));
        let holder = self.bind(key, &chosen, want).await?;
        if holder == chosen {
            Ok(Placement { claim: Some(holder), ..ScopeGuard::into_inner(tentative) })
        } else {
            self.follow(holder, want)
        }
    }

    fn follow(&self, claim: String, want: &Want) -> Result<Placement> {
        let placement = self.fleet.reserve_on(node_of(&claim), want)?;
        Ok(Placement { claim: Some(claim), ..placement })
    }

    async fn place(&self, want: &Want) -> Result<Placement> {
        let began = Instant::now();
        loop {
            let (patience, error) = match self.fleet.reserve(self.strategy, want) {
                Ok(placement) => return Ok(placement),
                Err(Shortfall::Reserved) => (RESERVED_ROOM, SchedulerError::NoRoom),
                Err(Shortfall::Refused(error)) if self.fleet.census.is_complete() => (FEED_LAG, error),
                Err(Shortfall::Refused(error)) => (INTRODUCTIONS, error),
            };
            if began.elapsed() >= patience {
                return Err(error);
            }
            // Many that wait long must not keep the ledger from those that settle.
            sleep(POLL.max(began.elapsed() / 16)).await;
        }
    }

    /// The claim that holds the key: `node`, unless one does under which it may yet be served.
    async fn bind(&self, key: &str, node: &str, want: &Want) -> Result<String> {
        let mut replaces = want.spent.last().cloned();
        // Each turn but the last displaces a different holder.
        for _ in 0..want.spent.len() + 3 {
            let claim = self.claims.claim(Claim { key: key.into(), node: node.into(), replaces }).await;
            let holder = claim.map_err(|error| SchedulerError::Unavailable(error.to_string()))?.node;
            if holder == node || (holder != NOBODY && !want.spent.contains(&holder)) {
                return Ok(holder);
            }
            replaces = Some(holder);
        }
        Err(SchedulerError::Unavailable("other requests keep rebinding the idempotency key".into()))
    }

    pub(super) async fn census(&self) -> Result<(Vec<NodeView>, Vec<String>)> {
        self.started().await.map(|()| (self.fleet.nodes(), self.fleet.census.strangers()))
    }

    async fn started(&self) -> Result<()> {
        if within(INTRODUCTIONS, || self.fleet.census.has_started()).await { Ok(()) } else { Err(unheard()) }
    }
}

pub(super) fn unheard() -> SchedulerError {
    SchedulerError::Unavailable("it has not yet heard from its nodes".into())
}

/// Whether a condition comes to hold in time.
pub(super) async fn within(patience: Duration, holds: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() >= patience {
            return false;
        }
        sleep(POLL).await;
    }
    true
}
