//! Which node gets new work, and which has a sandbox.

pub(crate) mod claims;
pub(crate) mod fleet;
mod terms;

use aenv_protocol::cluster::Address;
use tokio::{net::TcpListener, task::JoinSet};

pub(crate) use self::terms::{NodeView, Placement, Reservation, SchedulerError, Strategy, Want};
use crate::{
    config,
    discovery::{self, DiscoveryError},
    nodes::{ClusterKey, Nodes},
};

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a scheduler's URL")]
pub(crate) struct UrlError(String);

#[derive(Debug, thiserror::Error)]
#[error("cannot serve the scheduler: {0}")]
pub(crate) struct ServeError(#[from] tonic::transport::Error);

/// The same calls in this process or over gRPC. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Scheduler {}

impl Scheduler {
    pub(crate) fn local(
        _strategy: Strategy,
        discovery: &config::Discovery,
        nodes: Nodes,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self, DiscoveryError> {
        discovery::start(discovery, nodes, Default::default(), tasks).map(|_| Self {})
    }

    pub(crate) fn remote(_urls: &[String], _key: ClusterKey) -> Result<Self, UrlError> {
        Ok(Self {})
    }

    /// Runs until it is dropped.
    pub(crate) async fn serve(self, _listener: TcpListener, _key: ClusterKey) -> Result<(), ServeError> {
        std::future::pending().await
    }

    /// May wait some seconds, while room that is only reserved could still come free.
    pub(crate) async fn schedule(&self, _want: Want) -> Result<Placement, SchedulerError> {
        Err(SchedulerError::NoRoom)
    }

    /// The request has been answered. `created` has the sandboxes that it started, resumed or moved.
    pub(crate) async fn settle(&self, _reservation: Reservation, _created: Vec<(String, Address)>) {}

    /// `stale` is a node that has just said that the sandbox is not there, or that could not be reached.
    /// The answer may be that node again. Nodes are asked only about IDs that are UUIDs.
    pub(crate) async fn lookup(
        &self,
        _sandbox: &str,
        _stale: Option<&str>,
    ) -> Result<Address, SchedulerError> {
        Err(SchedulerError::NotFound)
    }

    pub(crate) async fn nodes(&self) -> Result<Vec<NodeView>, SchedulerError> {
        Ok(Vec::new())
    }
}
