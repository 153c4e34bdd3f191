//! Which node gets new work, and which has a sandbox.
//!
//! ```text
//! Scheduler --> local --> fleet <-- discovery
//!     \           ^  \--> lookup, claims --> nodes
//!      \--> grpc -/
//! ```
//!
//! It stores nothing. A reservation is advice, and the node has the last word on its own room.

pub(crate) mod claims;
pub(crate) mod fleet;
pub(crate) mod grpc;
mod introduce;
mod local;
mod lookup;
mod terms;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use aenv_protocol::cluster::Address;
use tokio::task::JoinSet;

pub(crate) use self::terms::{NodeView, Placement, Reservation, SchedulerError, Strategy, Want};
use self::{fleet::Fleet, grpc::Remote, local::Local, terms::Result};
use crate::{
    ServeError, config, discovery,
    nodes::{ClusterKey, Nodes},
};

/// The same calls in this process or over gRPC. Cheap to clone.
#[derive(Clone)]
pub(crate) enum Scheduler {
    Local(Arc<Local>),
    Remote(Arc<Remote>),
}

impl Scheduler {
    pub(crate) fn local(
        strategy: Strategy,
        discovery: &config::Discovery,
        nodes: Nodes,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self, ServeError> {
        let fleet = Arc::new(Fleet::default());
        let claims = discovery::start(discovery, nodes.clone(), fleet.clone(), tasks)?;
        tasks.spawn(introduce::introduce(fleet.clone(), nodes.clone()));
        Ok(Self::Local(Arc::new(Local::new(strategy, fleet, claims, nodes))))
    }

    /// Connects when it is first used.
    pub(crate) fn remote(urls: &[String], key: ClusterKey) -> Result<Self, ServeError> {
        Ok(Self::Remote(Arc::new(Remote::new(urls, &key)?)))
    }

    /// May wait some seconds, while room that is only reserved could still come free.
    pub(crate) async fn schedule(&self, want: Want) -> Result<Placement> {
        match self {
            Self::Local(local) => local.schedule(&want).await,
            Self::Remote(remote) => remote.schedule(want).await,
        }
    }

    /// The request has been answered. `created` has the sandboxes that it started, resumed or moved.
    pub(crate) fn settle(&self, reservation: Reservation, created: Vec<(String, Address)>) {
        match self {
            Self::Local(local) => local.fleet.settle(reservation, &created),
            Self::Remote(remote) => remote.settle(reservation, created),
        }
    }

    /// `stale` is a node that has just said that the sandbox is not there, or that could not be reached.
    /// The answer may be that node again. Nodes are asked only about IDs that are UUIDs.
    pub(crate) async fn lookup(&self, sandbox: &str, stale: Option<&str>) -> Result<Address> {
        match self {
            Self::Local(local) => local.finder.find(sandbox, stale).await,
            Self::Remote(remote) => remote.lookup(sandbox, stale).await,
        }
    }

    /// Every node that has been heard from, by ID.
    pub(crate) async fn nodes(&self) -> Result<Vec<NodeView>> {
        Ok(self.census().await?.0)
    }

    /// The same, and the URLs that are listed and have never answered.
    pub(crate) async fn census(&self) -> Result<(Vec<NodeView>, Vec<String>)> {
        match self {
            Self::Local(local) => local.census().await,
            Self::Remote(remote) => remote.census().await,
        }
    }
}
