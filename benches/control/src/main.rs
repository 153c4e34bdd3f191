//! Benchmarks of the control plane: the journal, and the real node on simulated executors.
//!
//! `aenv-bench-control SCRATCH_DIR [ROW...]` prints rows on standard output, and what lies behind
//! them on standard error. It needs root, and a network namespace of its own.

mod append;
mod client;
mod crowd;
mod node;
mod overhead;
mod restart;

use std::{env, path::Path, time::Instant};

use anyhow::{Context, Result, bail};

type Bench = fn(&Path) -> Result<()>;

const ROWS: [(&str, Bench); 4] = [
    ("journal_append", append::run),
    ("overhead", |dir| on_one_thread(overhead::run(dir))),
    ("restart", |dir| on_one_thread(restart::run(dir))),
    ("control_10k", |dir| on_one_thread(crowd::run(dir))),
];

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [node::SERVE, address] => node::serve(address.parse()?),
        [node::BLOCK_DAEMON, dir] => Ok(aenv_ublkd::run(Path::new(dir))?),
        [node::FRONT, dir] => Ok(aenv_front::run(Path::new(dir))?),
        [scratch, ref rows @ ..] if !scratch.starts_with('-') => run(Path::new(scratch), rows),
        _ => bail!("usage: aenv-bench-control SCRATCH_DIR [ROW...]"),
    }
}

fn run(scratch: &Path, wanted: &[&str]) -> Result<()> {
    let names = ROWS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(name)) {
        bail!("there is no row {unknown}: choose from {}", names.join(", "));
    }
    for (name, bench) in ROWS.iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(name)) {
        let dir =
            tempfile::tempdir_in(scratch).with_context(|| format!("cannot use {}", scratch.display()))?;
        bench(dir.path()).with_context(|| format!("{name} failed"))?;
    }
    Ok(())
}

/// A client that hands nothing from thread to thread adds the least to what it measures.
fn on_one_thread(bench: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(bench)
}

/// `full`, unless only a sliver of the work is wanted.
fn sized<T>(full: T, quick: T) -> T {
    if aenv_bench_row::is_quick() { quick } else { full }
}

/// Runs `work`, and adds its milliseconds to `samples`.
async fn timed<T>(samples: &mut Vec<f64>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let began = Instant::now();
    let result = work.await?;
    samples.push(began.elapsed().as_secs_f64() * 1e3);
    Ok(result)
}
