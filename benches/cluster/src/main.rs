//! Whether the scheduler's latency grows with its fleet.
//!
//! Each row is the p99 of one gRPC call on loopback, with 200 simulated nodes and 100,000
//! sandboxes, against 2 nodes and 100. The two take turns. Each has threads of its own, and its
//! nodes start and end sandboxes only in its own turns, so that the large fleet's work does not
//! slow the baseline.

mod fleet;

use std::time::Instant;

use aenv_bench_row::{Row, is_quick, percentile};
use aenv_gateway::simulation::Failure;

use self::fleet::{Fleet, TEMPLATE};

const ROWS: [&str; 2] = ["cluster_schedule", "cluster_lookup"];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let mut arguments = std::env::args().skip(1);
    arguments.next().ok_or("usage: aenv-bench-cluster SCRATCH_DIR [ROW...]")?;
    let wanted: Vec<_> = arguments.collect();
    if let Some(unknown) = wanted.iter().find(|row| !ROWS.contains(&row.as_str())) {
        return Err(format!("there is no row {unknown}: the rows are {}", ROWS.join(" and ")).into());
    }
    let (nodes, sandboxes, turns, calls) =
        if is_quick() { (10, 1000, 2, 20) } else { (200, 100_000, 40, 500) };
    let fleets = [Fleet::start(nodes, sandboxes).await?, Fleet::start(2, 100).await?];
    for row in ROWS.into_iter().filter(|row| wanted.is_empty() || wanted.iter().any(|it| it == row)) {
        let mut samples = [Vec::new(), Vec::new()];
        for turn in 0..=turns {
            for side in [turn % 2, 1 - turn % 2] {
                let taken = measure(row, &fleets[side], calls).await?;
                // The first turn warms up.
                samples[side].extend(taken.into_iter().filter(|_| turn > 0));
            }
        }
        let [ours, baseline] = samples.each_ref().map(|samples| percentile(samples, 50));
        eprintln!("{row}: the median is {ours:.0} us, against {baseline:.0} us");
        Row::new(row, percentile(&samples[0], 99), percentile(&samples[1], 99), "us").print();
    }
    Ok(())
}

async fn measure(row: &str, fleet: &Fleet, calls: usize) -> Result<Vec<f64>, Failure> {
    let mut samples = Vec::with_capacity(calls);
    fleet.set_busy(true);
    for _ in 0..calls {
        samples.push(if row == ROWS[0] { schedule(fleet).await? } else { lookup(fleet).await? });
    }
    fleet.set_busy(false);
    Ok(samples)
}

async fn schedule(fleet: &Fleet) -> Result<f64, Failure> {
    let began = Instant::now();
    let reserved = fleet.client.schedule(TEMPLATE).await?;
    let taken = microseconds(began);
    let sandbox = fleet.run_briefly(&reserved.on)?;
    fleet.client.settle(reserved, sandbox).await;
    Ok(taken)
}

async fn lookup(fleet: &Fleet) -> Result<f64, Failure> {
    let (sandbox, owner) = fleet.any_sandbox();
    let began = Instant::now();
    let found = fleet.client.lookup(sandbox).await?;
    let taken = microseconds(began);
    if found == *owner { Ok(taken) } else { Err(format!("{sandbox} is not on {}", found.node).into()) }
}

fn microseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e6
}
