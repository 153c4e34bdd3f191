//! `control_10k`: the p99 of requests to a node with 10,000 sandboxes, against one with 100.

use std::path::Path;

use aenv_bench_row::{Row, percentile};
use aenv_protocol::api::{Int, SandboxFilter, routes::ListSandboxes};
use anyhow::{Result, ensure};

use crate::{client::Client, node::Node, sized, timed};

const CASES: [&str; 4] = ["get", "list", "list_filtered", "set_timeout"];
/// Each step through the sandboxes is this long, so that none is still in the processor's cache.
const STRIDE: usize = 7919;

struct Side {
    client: Client,
    ids: Vec<String>,
    samples: [Vec<f64>; CASES.len()],
    _node: Node,
}

impl Side {
    async fn new(dir: &Path, sandboxes: usize) -> Result<Self> {
        let mut node = Node::start(dir.join(sandboxes.to_string())).await?;
        let ids = node.populate(sandboxes).await?;
        Ok(Self { client: node.connect().await?, ids, samples: Default::default(), _node: node })
    }

    /// One request of each kind, so that reads meet whatever commits set off.
    async fn round(&mut self, check: bool) -> Result<()> {
        let [get, list, list_filtered, set_timeout] = &mut self.samples;
        let number = get.len() * STRIDE % self.ids.len();
        let (id, first) = (&self.ids[number], SandboxFilter { limit: Some(Int(100)), ..<_>::default() });
        let group = SandboxFilter { metadata: Some(format!("group={}", number / 10)), ..<_>::default() };
        let detail = timed(get, self.client.detail(id)).await?;
        let page = timed(list, self.client.call(ListSandboxes, &[], &first)).await?;
        let group = timed(list_filtered, self.client.call(ListSandboxes, &[], &group)).await?;
        timed(set_timeout, self.client.set_timeout(id)).await?;
        if check {
            let rows = [page.json()?, group.json()?].map(|rows| rows.as_array().map(Vec::len));
            ensure!(detail.sandbox()? == *id && rows == [Some(100), Some(10)], "an answer is wrong");
        }
        Ok(())
    }
}

pub(crate) async fn run(dir: &Path) -> Result<()> {
    let mut sides = [Side::new(dir, sized(10_000, 200)).await?, Side::new(dir, 100).await?];
    // Long turns keep one node's background work out of the other's samples. In all, each node
    // writes two checkpoints.
    for _ in 0..sized(40, 1) {
        for side in &mut sides {
            for round in 0..sized(500, 3) {
                side.round(round == 0).await?;
            }
        }
    }
    let [many, few] = &sides;
    for ((case, many), few) in CASES.iter().zip(&many.samples).zip(&few.samples) {
        let [median, p99, worst] = [50, 99, 100].map(|at| (percentile(many, at), percentile(few, at)));
        eprintln!("control_10k/{case}: medians {median:.3?} ms, worst {worst:.3?} ms");
        Row::new(format!("control_10k/{case}"), p99.0, p99.1, "ms").print();
    }
    Ok(())
}
