//! Simulated nodes, and a scheduler that follows them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use aenv_gateway::simulation::{Client, Failure, SimulatedNode, serve_scheduler};
use aenv_protocol::cluster::Address;
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
    time::sleep,
};

/// Every other node holds it.
pub(crate) const TEMPLATE: &str = "bench";
const PLACES: u64 = 1000;
/// Besides what the benchmark starts, each node replaces a sandbox this often.
const CHANGE: Duration = Duration::from_millis(500);
const STARTUP: Duration = Duration::from_secs(120);

pub(crate) struct Fleet {
    pub(crate) client: Client,
    nodes: HashMap<String, Arc<SimulatedNode>>,
    /// Those that never end.
    sandboxes: Vec<(String, Address)>,
    is_busy: Arc<AtomicBool>,
    _threads: [Threads; 2],
}

impl Fleet {
    pub(crate) async fn start(size: usize, sandboxes: usize) -> Result<Self, Failure> {
        let (hosts, scheduler) = (Threads::new()?, Threads::new()?);
        let (mut nodes, mut lasting) = (HashMap::new(), Vec::new());
        let is_busy = Arc::new(AtomicBool::new(false));
        for number in 0..size {
            let start = async move { SimulatedNode::start(&format!("node-{number}"), PLACES).await };
            let node = Arc::new(hosts.get().spawn(start).await??);
            let ids: Vec<_> = (0..sandboxes / size).map(|_| new_id()).collect();
            lasting.extend(ids.iter().map(|id| (id.clone(), node.address().clone())));
            node.change(ids, Vec::new());
            if number % 2 == 0 {
                node.hold(TEMPLATE);
            }
            hosts.get().spawn(churn(node.clone(), is_busy.clone()));
            nodes.insert(node.address().node.clone(), node);
        }
        let urls = nodes.values().map(|node| node.address().url.clone()).collect();
        let serving = scheduler.get().spawn(async {
            let mut tasks = JoinSet::new();
            serve_scheduler(urls, &mut tasks).await.inspect(|_| tasks.detach_all())
        });
        let (client, began) = (Client::new(serving.await??)?, Instant::now());
        while client.census().await.ok() != Some((size, sandboxes as u64)) {
            if began.elapsed() > STARTUP {
                return Err("the scheduler has not heard from all its nodes".into());
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(Self { client, nodes, sandboxes: lasting, is_busy, _threads: [scheduler, hosts] })
    }

    pub(crate) fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, Ordering::Relaxed);
    }

    pub(crate) fn any_sandbox(&self) -> &(String, Address) {
        &self.sandboxes[fastrand::usize(..self.sandboxes.len())]
    }

    /// Starts and ends a sandbox, so that the fleet keeps its size.
    pub(crate) fn run_briefly(&self, on: &Address) -> Result<String, Failure> {
        let (node, id) = (self.nodes.get(&on.node).ok_or("an unknown node was chosen")?, new_id());
        node.change(vec![id.clone()], vec![id.clone()]);
        Ok(id)
    }
}

async fn churn(node: Arc<SimulatedNode>, is_busy: Arc<AtomicBool>) {
    let mut last = Vec::new();
    sleep(CHANGE.mul_f64(fastrand::f64())).await;
    loop {
        if is_busy.load(Ordering::Relaxed) {
            let started = vec![new_id()];
            node.change(started.clone(), std::mem::replace(&mut last, started));
        }
        sleep(CHANGE).await;
    }
}

fn new_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// A runtime that can be dropped from within another.
struct Threads(Option<Runtime>);

impl Threads {
    fn new() -> std::io::Result<Self> {
        Builder::new_multi_thread().enable_all().build().map(|runtime| Self(Some(runtime)))
    }

    fn get(&self) -> &Runtime {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
