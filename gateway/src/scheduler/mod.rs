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
mod grpc;
mod introduce;
mod local;
mod lookup;
mod terms;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use aenv_protocol::cluster::Address;
use tokio::{net::TcpListener, task::JoinSet};

use self::{fleet::Fleet, grpc::Remote, local::Local};
pub(crate) use self::{
    grpc::{ServeError, UrlError},
    terms::{NodeView, Placement, Reservation, SchedulerError, Strategy, Want},
};
use crate::{
    config,
    discovery::{self, DiscoveryError},
    nodes::{ClusterKey, Nodes},
};

/// The same calls in this process or over gRPC. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Scheduler(Location);

#[derive(Clone)]
enum Location {
    Local(Arc<Local>),
    Remote(Arc<Remote>),
}

impl Scheduler {
    pub(crate) fn local(
        strategy: Strategy,
        discovery: &config::Discovery,
        nodes: Nodes,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self, DiscoveryError> {
        let fleet = Arc::new(Fleet::default());
        let claims = discovery::start(discovery, nodes.clone(), fleet.clone(), tasks)?;
        tasks.spawn(introduce::introduce(fleet.clone(), nodes.clone()));
        Ok(Self(Location::Local(Arc::new(Local::new(strategy, fleet, claims, nodes)))))
    }

    /// Connects when it is first used.
    pub(crate) fn remote(urls: &[String], key: ClusterKey) -> Result<Self, UrlError> {
        Ok(Self(Location::Remote(Arc::new(Remote::new(urls, &key)?))))
    }

    /// Runs until it is dropped.
    pub(crate) async fn serve(self, listener: TcpListener, key: ClusterKey) -> Result<(), ServeError> {
        grpc::serve(self, listener, key).await
    }

    /// May wait some seconds, while room that is only reserved could still come free.
    pub(crate) async fn schedule(&self, want: Want) -> Result<Placement, SchedulerError> {
        match &self.0 {
            Location::Local(local) => local.schedule(&want).await,
            Location::Remote(remote) => remote.schedule(want).await,
        }
    }

    /// The request has been answered. `created` has the sandboxes that it started, resumed or moved.
    pub(crate) async fn settle(&self, reservation: Reservation, created: Vec<(String, Address)>) {
        match &self.0 {
            Location::Local(local) => local.settle(reservation, &created),
            Location::Remote(remote) => remote.settle(reservation, created),
        }
    }

    /// `stale` is a node that has just said that the sandbox is not there, or that could not be reached.
    /// The answer may be that node again. Nodes are asked only about IDs that are UUIDs.
    pub(crate) async fn lookup(&self, sandbox: &str, stale: Option<&str>) -> Result<Address, SchedulerError> {
        match &self.0 {
            Location::Local(local) => local.lookup(sandbox, stale).await,
            Location::Remote(remote) => remote.lookup(sandbox, stale).await,
        }
    }

    #[cfg(any(test, feature = "simulation"))]
    pub(crate) async fn lookup_uncached(&self, sandbox: &str) -> Result<Address, SchedulerError> {
        match &self.0 {
            Location::Local(local) => local.lookup(sandbox, None).await,
            Location::Remote(remote) => remote.fetch(sandbox, None).await,
        }
    }

    /// Every node that has been heard from, by ID.
    pub(crate) async fn nodes(&self) -> Result<Vec<NodeView>, SchedulerError> {
        Ok(self.census().await?.0)
    }

    /// The same, and the URLs that are listed and have never answered.
    pub(crate) async fn census(&self) -> Result<(Vec<NodeView>, Vec<String>), SchedulerError> {
        match &self.0 {
            Location::Local(local) => Ok((local.nodes().await?, local.strangers())),
            Location::Remote(remote) => remote.census().await,
        }
    }
}
