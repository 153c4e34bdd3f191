//! What the guest uses of its processors, memory and root disk. Nothing here waits for a disk.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_protocol::agent::Metrics;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;

use crate::web::{self, HttpError, Response, failed};

/// Holds the `cpu` lines of over a hundred processors.
const HEAD_LEN: u64 = 16 << 10;

/// Reading the processors' times is a good part of a resume's work, and can wait until that is over.
const RESTART_AFTER: Duration = Duration::from_secs(1);

/// Each port has its own interval, so that a client's calls do not shorten the node's.
#[derive(Default)]
pub(crate) struct Meter {
    node: Arc<Mutex<Option<Interval>>>,
    envd: Arc<Mutex<Option<Interval>>>,
}

#[derive(Clone, Copy, Default)]
struct Interval {
    start: Ticks,
    used_pct: f64,
}

#[derive(Clone, Copy, Default)]
struct Ticks {
    busy: u64,
    all: u64,
}

impl Meter {
    /// Starts both intervals anew, so that a clone is not charged for its parent's work.
    pub(crate) fn restart(&self) {
        let intervals = [self.node.clone(), self.envd.clone()];
        intervals.iter().for_each(|interval| *interval.lock() = None);
        tokio::spawn(async move {
            tokio::time::sleep(RESTART_AFTER).await;
            // Without /proc there are no metrics.
            let Ok(stat) = head("/proc/stat") else { return };
            for interval in intervals {
                interval.lock().get_or_insert(Interval::from(ticks(&stat)));
            }
        });
    }

    pub(crate) fn for_node(&self) -> Result<Response, HttpError> {
        Ok(web::json(StatusCode::OK, &measure(&mut self.node.lock())?))
    }

    pub(crate) fn for_envd(&self) -> Result<Response, HttpError> {
        let metrics = measure(&mut self.envd.lock())?;
        let mut reply = json!(metrics);
        reply["ts"] = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().into();
        reply["mem_total_mib"] = (metrics.mem_total >> 20).into();
        reply["mem_used_mib"] = (metrics.mem_used >> 20).into();
        Ok(web::json(StatusCode::OK, &reply))
    }
}

impl Interval {
    fn from(start: Ticks) -> Self {
        Self { start, used_pct: 0.0 }
    }

    /// An interval shorter than a tick goes on, and the last figure stands.
    fn end(&mut self, now: Ticks) -> f64 {
        if now.all > self.start.all {
            let share = now.busy.saturating_sub(self.start.busy) as f64 / (now.all - self.start.all) as f64;
            *self = Self { start: now, used_pct: (share.min(1.0) * 10_000.0).round() / 100.0 };
        }
        self.used_pct
    }
}

fn measure(interval: &mut Option<Interval>) -> Result<Metrics, HttpError> {
    let stat = head("/proc/stat").map_err(failed("read /proc/stat"))?;
    let memory = head("/proc/meminfo").map_err(failed("read /proc/meminfo"))?;
    let disk = rustix::fs::statvfs("/").map_err(failed("read the size of /"))?;
    let bytes = |name: &str| {
        let kib = memory.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        kib.and_then(|kib| kib.parse::<u64>().ok()).unwrap_or_default() << 10
    };
    let processors = stat.lines().skip(1).take_while(|line| line.starts_with("cpu")).count();

    Ok(Metrics {
        cpu_count: processors.try_into().unwrap_or(u32::MAX),
        cpu_used_pct: interval.get_or_insert(Interval::from(ticks(&stat))).end(ticks(&stat)),
        mem_total: bytes("MemTotal:"),
        mem_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        mem_cache: bytes("Cached:"),
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}

fn head(path: &str) -> io::Result<String> {
    let mut text = String::with_capacity(4096);
    File::open(path)?.take(HEAD_LEN).read_to_string(&mut text)?;
    Ok(text)
}

/// The first line holds user, nice, system, idle, iowait, irq, softirq and steal time.
fn ticks(stat: &str) -> Ticks {
    let mut fields = stat.split_whitespace().skip(1).map(|field| field.parse::<u64>().unwrap_or_default());
    let [user, nice, system, idle, iowait, irq, softirq, steal] =
        std::array::from_fn(|_| fields.next().unwrap_or_default());
    let busy = user + nice + system + irq + softirq;
    Ticks { busy, all: busy + idle + iowait + steal }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processor_use_covers_the_time_since_the_last_reading() {
        let mut interval = Interval::from(ticks("cpu  900 0 0 100 0 0 0 0 0 0\n"));
        let later = ticks("cpu  910 5 10 150 25 0 0 0 0 0\n");
        assert_eq!(interval.end(later), 25.0);
        assert_eq!(interval.end(later), 25.0);
        assert_eq!(interval.end(ticks("cpu  910 5 10 250 25 0 0 0 0 0\n")), 0.0);
    }
}
