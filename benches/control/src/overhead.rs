//! `overhead`: each operation through the API, against the commits that it needs and an empty call.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use aenv_bench_row::{Row, percentile};
use aenv_journal::{FsDisk, Journal, Lsn, Options, Reader, Space};
use aenv_statemachine::Decoded;
use anyhow::{Context, Result};

use crate::{
    append::record,
    client::{Answer, Client},
    node::Node,
    sized, timed,
};

/// Lets the node journal that a killed sandbox's layers are gone, which would delay the next sample.
const SETTLE: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Samples {
    ours: Vec<f64>,
    append: Vec<f64>,
    empty_call: Vec<f64>,
}

struct Bench {
    client: Client,
    /// On the same disk as the node's.
    journal: Journal<FsDisk>,
    samples: BTreeMap<&'static str, Samples>,
}

impl Bench {
    async fn sample(
        &mut self,
        name: &'static str,
        operation: impl AsyncFnOnce(&mut Client) -> Result<Answer>,
    ) -> Result<Answer> {
        let (samples, records) = (self.samples.entry(name).or_default(), [record(0)]);
        timed(&mut samples.append, async { Ok(self.journal.append(&records, Space::Ordinary)?) }).await?;
        timed(&mut samples.empty_call, self.client.health()).await?;
        timed(&mut samples.ours, operation(&mut self.client)).await
    }
}

pub(crate) async fn run(dir: &Path) -> Result<()> {
    let mut node = Node::start(dir.join("home")).await?;
    let (journal, _) = Journal::open(FsDisk::new(dir.join("baseline")), Options::default())?;
    let mut bench = Bench { client: node.connect().await?, journal, samples: BTreeMap::new() };
    for number in 0..sized(2000, 3) {
        let id = bench.sample("create", async |client| client.create(number).await).await?.sandbox()?;
        bench.sample("pause", async |client| client.pause(&id).await).await?;
        bench.sample("resume", async |client| client.resume(&id).await).await?;
        let child = bench.sample("fork", async |client| client.fork(&id).await).await?.sandbox()?;
        bench.sample("kill", async |client| client.kill(&child).await).await?;
        bench.client.kill(&id).await?;
        tokio::time::sleep(SETTLE).await;
        // The first sample after a sleep would pay for waking everything.
        bench.journal.append(&[record(0)], Space::Ordinary)?;
        bench.client.health().await?;
    }

    let commits = count_commits(&node.journal()?)?;
    for name in ["create", "pause", "resume", "fork", "kill"] {
        let Samples { ours, append, empty_call } = &bench.samples[name];
        let commits =
            *commits.get(&*format!("{name}_requested")).context("the journal lacks an operation")?;
        let (commit, call) = (percentile(append, 50), percentile(empty_call, 50));
        eprintln!("overhead/{name}: {commits} commits of {commit:.3} ms, and an empty call of {call:.3} ms");
        let floor = append.iter().zip(empty_call).map(|(append, call)| f64::from(commits) * append + call);
        Row::of_samples(format!("overhead/{name}"), ours, &floor.collect::<Vec<_>>(), "ms").print();
    }
    Ok(())
}

/// By the event that begins an operation, the fewest commits that any such operation took.
fn count_commits(journal: &Reader) -> Result<BTreeMap<&'static str, u32>> {
    let mut operations = BTreeMap::<String, (&str, BTreeSet<u32>)>::new();
    let (mut entries, mut commit) = (journal.entries(Lsn(0))?, 0);
    while let Some(entry) = entries.next() {
        let Some(event) = Decoded::decode(&entry?.payload)?.event else { continue };
        if let Some(op) = serde_json::to_value(&event)?["op"].as_str() {
            operations.entry(op.into()).or_insert((event.kind(), BTreeSet::new())).1.insert(commit);
        }
        commit += u32::from(entries.ends_batch());
    }
    let mut fewest = BTreeMap::new();
    for (kind, commits) in operations.into_values() {
        let least = fewest.entry(kind).or_insert(u32::MAX);
        *least = u32::try_from(commits.len())?.min(*least);
    }
    Ok(fewest)
}
