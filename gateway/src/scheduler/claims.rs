//! Binding an idempotency key to one node, so that a repeated request goes where the first went.

use std::{sync::Arc, time::Duration};

use aenv_protocol::api::routes::ClaimKey;
use aenv_protocol::cluster::{Address, Claim};
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use super::fleet::Fleet;
use crate::nodes::{NodeError, Nodes};

const DEADLINE: Duration = Duration::from_secs(2);

/// Why it is unknown which claim holds.
#[derive(Debug, thiserror::Error)]
#[error("cannot bind the idempotency key to a node: {0}")]
pub(crate) struct ClaimError(pub(crate) String);

#[tonic::async_trait]
pub(crate) trait Claims: Send + Sync {
    /// Gives the claim that holds: this one, if the key is free or bound to `claim.replaces`.
    /// `claim.node` is any text, and need not name a node.
    async fn claim(&self, claim: Claim) -> Result<Claim, ClaimError>;
}

/// What a key is bound to when it was only to be read. Any node may take its place.
pub(super) const NOBODY: &str = "nobody";

/// A key may come back to a node that has refused it, so each claim has a text of its own.
pub(super) fn new_claim(node: &str) -> String {
    format!("{node}#{:016x}", fastrand::u64(..))
}

pub(super) fn node_of(claim: &str) -> &str {
    claim.split_once('#').map_or(claim, |(node, _)| node)
}

/// Keeps each claim on the first two live nodes in an order that depends on the key alone.
///
/// The first decides between claims that race. The second's copy outlasts the first's death, and
/// corrects a first that has newly joined, or has forgotten.
pub(crate) struct Rendezvous {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) nodes: Nodes,
}

#[tonic::async_trait]
impl Claims for Rendezvous {
    async fn claim(&self, claim: Claim) -> Result<Claim, ClaimError> {
        let live = self.fleet.contacts().into_iter().filter(|it| it.alive);
        let mut order: Vec<_> = live.map(|it| it.address).collect();
        order.sort_by_cached_key(|it| weight(&claim.key, &it.node));
        let (first, second) = match order.as_slice() {
            [] => return Err(ClaimError("no node is alive".into())),
            [only] => return self.ask(only, &claim).await,
            [first, second, ..] => (first, second),
        };
        let Ok(held) = self.ask(first, &claim).await else { return self.ask(second, &claim).await };
        let copy = Claim { replaces: claim.replaces.clone(), ..held.clone() };
        match self.ask(second, &copy).await {
            Ok(other) if other.node == held.node => Ok(held),
            // Only a claim that the first has just taken can be the younger of the two.
            Ok(older) if held.node == claim.node && older.node != NOBODY => {
                self.ask(first, &Claim { replaces: Some(held.node), ..older }).await
            }
            Ok(outdated) if held.node != NOBODY => {
                self.ask(second, &Claim { replaces: Some(outdated.node), ..held.clone() }).await.ok();
                Ok(held)
            }
            _ => Ok(held),
        }
    }
}

impl Rendezvous {
    async fn ask(&self, keeper: &Address, claim: &Claim) -> Result<Claim, ClaimError> {
        let answer = timeout(DEADLINE, self.nodes.call(&keeper.url, ClaimKey, &[], claim)).await;
        let answer = answer.unwrap_or_else(|_| Err(NodeError::Silent(keeper.url.clone())));
        answer.map_err(|error| ClaimError(error.to_string()))
    }
}

/// The same in every process and release.
pub(super) fn weight(key: &str, node: &str) -> [u8; 32] {
    Sha256::new().chain_update(node).chain_update([0]).chain_update(key).finalize().into()
}
