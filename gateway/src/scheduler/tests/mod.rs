//! The scheduler against simulated nodes, over real sockets.

mod following;
mod keys;
mod lookups;
mod remote;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};

use super::{
    Placement, Scheduler, SchedulerError, Strategy, Want,
    claims::Rendezvous,
    fleet::Fleet,
    local::{Local, within},
};
use crate::{
    discovery::follow::{Endpoint, Endpoints, follow},
    nodes::Nodes,
    simulation::{SimulatedNode, key},
};

struct Rig {
    scheduler: Scheduler,
    fleet: Arc<Fleet>,
    endpoints: watch::Sender<Endpoints>,
    _tasks: JoinSet<()>,
}

impl Rig {
    /// Returns before any node has been heard from.
    fn new(listed: &[&SimulatedNode]) -> Self {
        let (fleet, nodes) = (Arc::new(Fleet::default()), Nodes::new(key(), None).unwrap());
        let (mut tasks, (endpoints, listing)) = (JoinSet::new(), watch::channel(Endpoints::default()));
        tasks.spawn(follow(fleet.clone(), nodes.clone(), listing));
        let claims = Arc::new(Rendezvous { fleet: fleet.clone(), nodes: nodes.clone() });
        let local = Local::new(Strategy::LeastLoaded, fleet.clone(), claims, nodes);
        let rig = Self { scheduler: Scheduler::Local(Arc::new(local)), fleet, endpoints, _tasks: tasks };
        rig.list(listed);
        rig
    }

    fn list(&self, listed: &[&SimulatedNode]) {
        let endpoint =
            |node: &&SimulatedNode| Endpoint { url: node.address().url.clone(), schedulable: true };
        self.endpoints.send_replace(listed.iter().map(endpoint).collect());
    }

    async fn sees_alive(&self, ids: &[&str]) {
        let alive = || self.fleet.nodes().into_iter().filter(|it| it.alive).map(|it| it.address.node);
        until(|| alive().eq(ids.iter().copied())).await;
    }

    async fn finds(&self, sandbox: &str) -> Result<String, SchedulerError> {
        Ok(self.scheduler.lookup(sandbox, None).await?.node)
    }
}

async fn until(holds: impl Fn() -> bool) {
    assert!(within(Duration::from_secs(30), holds).await, "the condition never held");
}

async fn node(id: &str, places: u64) -> SimulatedNode {
    SimulatedNode::start(id, places).await.unwrap()
}

/// Each test has loopback addresses of its own for ports that it closes, so no other takes them over.
async fn mortal(id: &str, places: u64) -> SimulatedNode {
    let host = format!("127.{}.{}.{}:0", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
    SimulatedNode::start_on(id, places, &host).await.unwrap()
}

fn socket(node: &SimulatedNode) -> String {
    node.address().url.replace("http://", "")
}

fn id(number: u128) -> String {
    format!("{number:032x}")
}

fn one() -> Want {
    Want { count: 1, ..Want::default() }
}

fn chosen(placement: Result<Placement, SchedulerError>) -> Result<String, SchedulerError> {
    Ok(placement?.shares.swap_remove(0).to.node)
}

fn unreachable<T>(node: &str) -> Result<T, SchedulerError> {
    Err(SchedulerError::Unreachable { node: node.into() })
}
