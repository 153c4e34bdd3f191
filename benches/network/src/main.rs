//! `many_slots`: making a sandbox's network on a host that has 5,000, and making them on all cores.

use std::{path::PathBuf, thread, time::Instant};

use aenv_bench_row::{Row, is_quick};
use aenv_network::{HostNetwork, Network, NetworkSettings, Uplink};
use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Slot = (Network, Uplink);

fn make(host: &HostNetwork) -> Result<Slot> {
    let network = Network::create()?;
    network.give_tap(1)?;
    let uplink = Uplink::usual(host, &network)?;
    Ok((network, uplink))
}

/// Milliseconds for each slot, when each of `threads` makes one.
fn time(host: &HostNetwork, threads: u32, slots: &mut Vec<Slot>) -> Result<f64> {
    let start = Instant::now();
    thread::scope(|scope| {
        let making = Vec::from_iter((0..threads).map(|_| scope.spawn(|| make(host))));
        making
            .into_iter()
            .try_for_each(|it| it.join().expect("making a slot does not panic").map(|it| slots.push(it)))
    })?;
    Ok((start.elapsed() / threads).as_secs_f64() * 1e3)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let home = PathBuf::from(std::env::args().nth(1).context("usage: aenv-bench-network SCRATCH_DIR")?);
    let (count, samples) = if is_quick() { (20, 3) } else { (5000, 200) };
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    // A namespace of its own stands for the host's.
    Network::create()?.enter()?;
    let host = HostNetwork::open(&NetworkSettings::default(), &home, std::future::pending());
    let (host, mut slots) = (host.context("this host cannot give sandboxes egress")?, Vec::new());
    let cores = u32::try_from(thread::available_parallelism()?.get())?;

    let first = (0..samples).map(|_| time(&host, 1, &mut slots)).collect::<Result<Vec<_>>>()?;
    while slots.len() < count {
        time(&host, cores, &mut slots)?;
    }
    let (mut last, mut parallel) = (Vec::new(), Vec::new());
    for _ in 0..samples {
        last.push(time(&host, 1, &mut slots)?);
        parallel.push(time(&host, cores, &mut slots)?);
    }
    Row::of_samples("many_slots/make", &last, &first, "ms").print();
    Row::of_samples("many_slots/parallel", &parallel, &last, "ms").print();
    Ok(())
}
