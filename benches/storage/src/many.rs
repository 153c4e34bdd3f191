//! `many_devices`: a block daemon that has 5,000 idle disks, beside one that has 50.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use aenv_bench_row::{Row, is_quick};
use aenv_ublkd::{Frontend, ublk_available};
use anyhow::{Context, Result};

use crate::Bench;
use crate::daemon::{Daemon, open_direct};
use crate::load::Load;

const SIZE: u64 = 1 << 30;
const WRITERS: usize = 8;
/// Longer than the daemon's threads stay without work.
const REST: Duration = Duration::from_secs(3);

pub(crate) fn run(bench: &Bench) -> Result<()> {
    let (counts, samples) = if is_quick() { ([20, 10], 1) } else { ([5000, 50], 21) };
    for (frontend, name, exists) in
        [(Frontend::Fuse, "fuse", true), (Frontend::Ublk, "ublk", ublk_available())]
    {
        if !(exists && bench.wants(&format!("many_devices/{name}"))) {
            continue;
        }
        let [many, few] = counts.map(|count| Host::start(bench, frontend, count));
        let (many, few) = (many?, few?);
        let compare = |case, unit, samples, measure: &dyn Fn(&Host) -> Result<f64>| {
            let pairs = (0..samples).map(|_| Ok((measure(&many)?, measure(&few)?)));
            let (ours, baseline): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
            Row::of_samples(format!("many_devices/{name}_{case}"), &ours, &baseline, unit).print();
            anyhow::Ok(())
        };
        thread::sleep(REST);
        compare("threads", "threads", 1, &|it| it.status("Threads:"))?;
        compare("memory", "KiB", 1, &|it| Ok(it.status("RssAnon:")? / f64::from(it.count)))?;
        compare("idle", "µs/s", 1, &Host::idle)?;
        compare("open", "ms", samples, &Host::open_and_close)?;
        compare("write", "ms", samples, &|it| it.write(bench))?;
    }
    Ok(())
}

struct Host {
    daemon: Daemon,
    frontend: Frontend,
    count: u32,
}

impl Host {
    fn start(bench: &Bench, frontend: Frontend, count: u32) -> Result<Self> {
        let dir = bench.dir.join(format!("{frontend:?}-{count}"));
        fs::create_dir(&dir)?;
        let daemon = Daemon::start(&dir)?;
        (0..count).try_for_each(|index| daemon.open(&format!("idle{index}"), frontend, SIZE).map(drop))?;
        Ok(Self { daemon, frontend, count })
    }

    fn status(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(self.daemon.process()?.join("status"))?;
        first_number(status.split_once(field).context("no such field")?.1)
    }

    /// Its processor time in each second without requests.
    fn idle(&self) -> Result<f64> {
        let threads = fs::read_dir(self.daemon.process()?.join("task"))?;
        let threads = threads.map(|it| Ok(it?.path())).collect::<Result<Vec<_>>>()?;
        let nanos = |thread: &PathBuf| first_number(&fs::read_to_string(thread.join("schedstat"))?);
        let before = threads.iter().map(nanos).sum::<Result<f64>>()?;
        thread::sleep(2 * REST);
        Ok((threads.iter().map(nanos).sum::<Result<f64>>()? - before) / 1e3 / (2 * REST).as_secs_f64())
    }

    fn open_and_close(&self) -> Result<f64> {
        let start = Instant::now();
        self.daemon.open("brief", self.frontend, SIZE)?;
        self.daemon.close("brief")?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    }

    /// Several disks each take a 16th of the image at once.
    fn write(&self, bench: &Bench) -> Result<f64> {
        let names = Vec::from_iter((0..WRITERS).map(|index| format!("busy{index}")));
        let paths =
            names.iter().map(|it| self.daemon.open(it, self.frontend, SIZE)).collect::<Result<Vec<_>>>()?;
        let load = Load { len: 128 << 10, depth: 1 };
        let offsets = load.offsets(&bench.image, 0, bench.image.bytes.len() >> 24);
        let fill = |path: &Path| {
            let disk = open_direct(path)?;
            load.write(&disk, &offsets, false)?;
            anyhow::Ok(disk.sync_data()?)
        };
        let start = Instant::now();
        thread::scope(|scope| {
            let writing = Vec::from_iter(paths.iter().map(|path| scope.spawn(|| fill(path))));
            writing.into_iter().try_for_each(|it| it.join().expect("a writer does not panic"))
        })?;
        let time = start.elapsed();
        names.iter().try_for_each(|name| self.daemon.close(name))?;
        Ok(time.as_secs_f64() * 1e3)
    }
}

fn first_number(text: &str) -> Result<f64> {
    Ok(text.split_whitespace().next().context("no number")?.parse()?)
}
