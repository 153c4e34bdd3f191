//! `restart`: from a process's start to its first correct answer, with a long history and a short one.
//!
//! Both nodes have the same sandboxes, and are killed ten records before a checkpoint is due. The
//! short history is those records alone, so that node has no checkpoint to read.

use std::{path::Path, time::Duration};

use aenv_bench_row::Row;
use aenv_journal::Lsn;
use aenv_protocol::api::routes::ListEvents;
use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{client::Client, node::Node, sized, timed};

/// The default of `journal.checkpoint_records`.
const CHECKPOINT_RECORDS: usize = 10_000;
/// A cycle journals this many, and at most one more when its layers are deleted.
const CYCLE_RECORDS: usize = 9;
/// Longer than the node waits before it indexes its history and commits `base`.
const SETTLE: Duration = Duration::from_secs(3);

struct Side {
    node: Node,
    /// A sandbox that the last record is about, and how the node described it before the kill.
    witness: (String, Value),
    end: Position,
    samples: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Position {
    records: usize,
    since_checkpoint: usize,
}

fn position(node: &Node) -> Result<Position> {
    let journal = node.journal()?;
    let checkpoint = journal.checkpoints()?.pop().unwrap_or(Lsn(0));
    let since_checkpoint =
        journal.entries(checkpoint.next())?.try_fold(0, |n, entry| entry.map(|_| n + 1))?;
    Ok(Position { records: usize::try_from(checkpoint.0)? + since_checkpoint, since_checkpoint })
}

async fn cycle(client: &mut Client, number: usize) -> Result<()> {
    let id = client.create(number).await?.sandbox()?;
    client.pause(&id).await?;
    client.resume(&id).await?;
    client.kill(&id).await.map(drop)
}

/// Runs cycles until the journal is within a few records of `records`, and not past it.
async fn live_until(node: &Node, records: usize) -> Result<()> {
    while let cycles @ 1.. = records.saturating_sub(position(node)?.records) / (CYCLE_RECORDS + 1) {
        node.fill(cycles, cycle).await?;
    }
    Ok(())
}

impl Side {
    /// `earlier` records, at least, come before the last checkpoint.
    async fn new(home: &Path, earlier: usize) -> Result<Self> {
        let (tail, settle) = (sized(CHECKPOINT_RECORDS - 10, 150), sized(SETTLE, SETTLE / 6));
        let mut node = Node::start(home.into()).await?;
        let id = node.populate(sized(100, 10)).await?.remove(0);
        let mut client = node.connect().await?;
        live_until(&node, earlier).await?;
        tokio::time::sleep(settle).await;
        let Position { records, since_checkpoint } = position(&node)?;
        if since_checkpoint > tail - 50 || records - since_checkpoint < sized(earlier, 0) {
            // On to the next checkpoint.
            live_until(&node, records - since_checkpoint + CHECKPOINT_RECORDS + 200).await?;
            tokio::time::sleep(settle).await;
        }
        let Position { records, since_checkpoint } = position(&node)?;
        live_until(&node, records - since_checkpoint + tail - 20).await?;
        tokio::time::sleep(settle).await;
        for _ in position(&node)?.since_checkpoint..tail {
            client.set_timeout(&id).await?;
        }
        let end = position(&node)?;
        ensure!(end.since_checkpoint == tail, "the journal ends at {end:?}");
        let detail = client.detail(&id).await?.json()?;
        Ok(Self { node, witness: (id, detail), end, samples: Vec::new() })
    }

    async fn restart(&mut self) -> Result<()> {
        let (node, (id, expected)) = (&mut self.node, &self.witness);
        node.kill()?;
        let first_answer = async {
            node.respawn()?;
            node.connect().await?.detail(id).await
        };
        let answer = timed(&mut self.samples, first_answer).await?.json()?;
        ensure!(answer == *expected, "after a restart the answer is {answer}, not {expected}");
        Ok(())
    }

    /// The first request for events opens the history index, which start-up does not.
    async fn first_events(&mut self) -> Result<f64> {
        let (mut client, mut took) = (self.node.connect().await?, Vec::new());
        let events = timed(&mut took, client.call(ListEvents, &[&self.witness.0], &<_>::default())).await?;
        let last = events.json()?.as_array().and_then(|events| events.last()?["lsn"].as_u64());
        ensure!(last == Some(self.end.records as u64), "the history ends at {last:?}");
        Ok(took[0])
    }
}

pub(crate) async fn run(dir: &Path) -> Result<()> {
    let long = Side::new(&dir.join("long"), sized(1_000_000 - CHECKPOINT_RECORDS, 80)).await?;
    let mut sides = [long, Side::new(&dir.join("short"), 0).await?];
    for side in &sides {
        eprintln!("restart: {:?}, after which the node held {}", side.end, side.node.resident()?);
    }
    for _ in 0..sized(200, 1) {
        for side in &mut sides {
            side.restart().await?;
        }
    }
    for side in &mut sides {
        ensure!(position(&side.node)? == side.end, "restarts have moved the journal on");
        let took = side.first_events().await?;
        eprintln!(
            "restart: with {} records, the first request for events took {took:.1} ms",
            side.end.records
        );
    }
    let [long, short] = &sides;
    Row::of_samples("restart", &long.samples, &short.samples, "ms").print();
    Ok(())
}
