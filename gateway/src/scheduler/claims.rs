//! Binding an idempotency key to one node, so that a repeated request goes where the first went.

use std::sync::Arc;

use aenv_protocol::cluster::Claim;
use futures_util::future::BoxFuture;

use super::fleet::Fleet;
use crate::nodes::Nodes;

/// Why it is unknown which claim holds.
#[derive(Debug, thiserror::Error)]
#[error("cannot bind the idempotency key to a node: {0}")]
pub(crate) struct ClaimError(pub(crate) String);

pub(crate) trait Claims: Send + Sync {
    /// Gives the claim that holds: this one, if the key is free or bound to `claim.replaces`.
    /// `claim.node` is any text, and need not name a node.
    fn claim(&self, claim: Claim) -> BoxFuture<'_, Result<Claim, ClaimError>>;
}

/// Keeps claims on the nodes themselves.
pub(crate) struct Rendezvous {
    fleet: Arc<Fleet>,
    nodes: Nodes,
}

impl Rendezvous {
    pub(crate) fn new(fleet: Arc<Fleet>, nodes: Nodes) -> Self {
        Self { fleet, nodes }
    }
}

impl Claims for Rendezvous {
    fn claim(&self, _: Claim) -> BoxFuture<'_, Result<Claim, ClaimError>> {
        Box::pin(async { Err(ClaimError("no node is known".into())) })
    }
}
