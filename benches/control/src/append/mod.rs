//! `journal_append`: durable records a second, with each writer waiting for its own.
//!
//! The journal and the other stores keep the same bytes, behind the same group commit. Each other
//! store is tried in every way that suits the number of writers, and the fastest is the baseline.
//! The cases `engine_*` are commands to the node's engine, which also decides and applies each one
//! and writes checkpoints, against that same baseline, which does neither.

mod stores;
mod writers;

use std::{path::Path, sync::Arc, time::Duration};

use aenv_bench_row::{Row, percentile};
use aenv_node::simulated::Commits;
use aenv_statemachine::{Actor, Owner, Record, SandboxCommand, SandboxEvent, Seconds, Timestamp};
use anyhow::Result;
use stores::{Log, Raft, Sqlite, Store};
use tokio::runtime::Runtime;
use writers::{Grouped, in_tasks, in_threads};

use crate::sized;

const LIFETIME: Seconds = Seconds(86_400);

/// Writes for about that long, and gives the rate.
type Turn<'a> = Box<dyn FnMut(Duration) -> Result<f64> + 'a>;

fn client() -> Actor {
    Actor::Client { key: "default".into(), peer: "10.20.30.40:54321".into() }
}

/// What the engine journals for a writer's command.
pub(crate) fn record(writer: usize) -> Vec<u8> {
    let at = Timestamp(1_800_000_000_000);
    // IDs are random, and so do not compress.
    let sandbox = (writer as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).into();
    Record {
        at,
        actor: client(),
        owner: Owner::Client,
        event: SandboxEvent::TimeoutSet { sandbox, deadline: at + LIFETIME }.into(),
    }
    .encode()
}

pub(crate) fn run(dir: &Path) -> Result<()> {
    let runtime = Runtime::new()?;
    [1, 256].into_iter().try_for_each(|writers| compare(&runtime, tempfile::tempdir_in(dir)?.path(), writers))
}

fn compare(runtime: &Runtime, dir: &Path, writers: usize) -> Result<()> {
    let commits = runtime.block_on(async { Commits::open(&dir.join("engine")) })?;
    let creates = (0..writers).map(|_| commits.create(LIFETIME));
    let sandboxes = runtime.block_on(futures_util::future::try_join_all(creates))?;
    let engine = |turn| {
        in_tasks(runtime, writers, turn, |writer| {
            let (commits, sandbox) = (commits.clone(), sandboxes[writer]);
            move || {
                let commits = commits.clone();
                async move {
                    Ok(commits
                        .submit(client(), SandboxCommand::SetTimeout { sandbox, ttl: LIFETIME })
                        .await?)
                }
            }
        })
    };
    let (log, sqlite) = (Log::open(&dir.join("log"))?, Sqlite::open(&dir.join("sqlite"))?);
    let mut baselines = vec![
        ("SQLite", exclusive(runtime, writers, sqlite)),
        ("raft-engine", exclusive(runtime, writers, Raft::open(&dir.join("raft"))?)),
    ];
    if writers > 1 {
        let raft = Raft::open(&dir.join("raft-threads"))?;
        let own_groups = move |turn| {
            in_threads(writers, turn, |writer| {
                let (mut raft, records) = (raft.for_writer(writer), [record(writer)]);
                move || raft.append(&records)
            })
        };
        baselines.push(("raft-engine from threads", Box::new(own_groups)));
    }
    let mut all: Vec<(_, Turn)> =
        vec![("engine", Box::new(engine)), ("journal", exclusive(runtime, writers, log))];
    all.extend(baselines);

    let mut rates = vec![Vec::new(); all.len()];
    for _ in 0..sized(15, 1) {
        for ((_, turn), rates) in all.iter_mut().zip(&mut rates) {
            rates.push(turn(Duration::from_millis(sized(200, 20)))?);
        }
    }
    let rates: Vec<_> = rates.iter().map(|rates| percentile(rates, 50)).collect();
    for ((name, _), rate) in all.iter().zip(&rates) {
        eprintln!(
            "journal_append/{writers}: {name}, {rate:.0} records of {} bytes a second",
            record(0).len()
        );
    }
    let fastest = rates[2..].iter().copied().fold(0.0, f64::max);
    Row::new(format!("journal_append/{writers}"), rates[1], fastest, "records/s").print();
    Row::new(format!("journal_append/engine_{writers}"), rates[0], fastest, "records/s").print();
    drop(all);
    runtime.block_on(commits.finish());
    Ok(())
}

/// One writer calls the store itself. Many go through a thread that commits all that has arrived.
fn exclusive(runtime: &Runtime, writers: usize, mut store: impl Store) -> Turn<'_> {
    if writers == 1 {
        let records = [record(0)];
        return Box::new(move |turn| writers::alone(turn, || store.append(&records)));
    }
    let grouped = Arc::new(Grouped::new(store));
    Box::new(move |turn| {
        in_tasks(runtime, writers, turn, |writer| {
            let (grouped, record) = (grouped.clone(), record(writer));
            move || grouped.append(record.clone())
        })
    })
}
