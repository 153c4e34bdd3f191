//! Simulated nodes, and a scheduler to drive, for tests and benchmarks. This is not a stable API.

mod node;

use std::{error::Error, sync::Arc};

use aenv_protocol::cluster::Address;
use tokio::{net::TcpListener, task::JoinSet};

pub use self::node::SimulatedNode;
use crate::{
    config::Discovery,
    nodes::{ClusterKey, Nodes},
    scheduler::{Reservation, Scheduler, Strategy, Want, grpc},
};

/// Whatever went wrong.
pub type Failure = Box<dyn Error + Send + Sync>;

pub(crate) fn key() -> ClusterKey {
    "a-key-for-simulated-nodes-and-no-others".parse().expect("it is a valid key")
}

/// Serves the default scheduler on loopback until `tasks` is dropped, and gives its URL.
pub async fn serve_scheduler(nodes: Vec<String>, tasks: &mut JoinSet<()>) -> Result<String, Failure> {
    let discovery = Discovery { nodes, ..Discovery::default() };
    let scheduler = Scheduler::local(Strategy::default(), &discovery, Nodes::new(key(), None)?, tasks)?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tasks.spawn(async { grpc::serve(scheduler, listener, key()).await.expect("the listener is open") });
    Ok(url)
}

/// A gateway's client for a scheduler.
pub struct Client(Arc<grpc::Remote>);

/// Room for one sandbox.
pub struct Reserved {
    /// Where it is.
    pub on: Address,
    reservation: Reservation,
}

impl Client {
    /// Connects when it is first used.
    pub fn new(url: String) -> Result<Self, Failure> {
        Ok(Self(Arc::new(grpc::Remote::new(&[url], &key())?)))
    }

    /// Calls `Schedule`.
    pub async fn schedule(&self, template: &str) -> Result<Reserved, Failure> {
        let want = Want { template: Some(template.into()), count: 1, ..Want::default() };
        let mut placement = self.0.schedule(want).await?;
        Ok(Reserved { on: placement.shares.swap_remove(0).to, reservation: placement.reservation })
    }

    /// Has `Settle` called.
    pub async fn settle(&self, reserved: Reserved, sandbox: String) {
        self.0.settle(reserved.reservation, vec![(sandbox, reserved.on)]);
    }

    /// Calls `LookupNode`, whatever the cache holds.
    pub async fn lookup(&self, sandbox: &str) -> Result<Address, Failure> {
        Ok(self.0.fetch(sandbox, None).await?)
    }

    /// How many nodes are alive, and how many sandboxes they own.
    pub async fn census(&self) -> Result<(usize, u64), Failure> {
        let (nodes, _) = self.0.census().await?;
        Ok((nodes.iter().filter(|node| node.alive).count(), nodes.iter().map(|node| node.owned).sum()))
    }
}
