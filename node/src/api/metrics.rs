//! What guests use, sampled from their agents and kept in memory for a while.
//!
//! A sample is work for its guest, so the node takes twenty a second at most, however many sandboxes it
//! has, and asks an idle one ever less often. A client that asks gets a fresh sample.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use aenv_protocol::{
    agent::Metrics,
    api::{LatestSamples, MOST_SAMPLED, Sample, SampleRange, SampledSandboxes},
};
use aenv_statemachine::{Phase, Sandbox, SandboxId};
use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::*;
use crate::config::Orchestrator;

/// How many intervals an idle guest is left alone for, at most.
const IDLE_INTERVALS: u32 = 16;
/// A guest whose processors are used less than this is idle.
const IDLE_PERCENT: f64 = 3.0;
/// The least time between two samples that nobody asked for.
const PACE: Duration = Duration::from_millis(50);
const ROUND_PAUSE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3);

/// Takes the guest's word only within what it was given. The time is the host's.
fn capped(told: Metrics, machine: Machine, disk_bytes: u64, second: i64) -> Sample {
    let mem_total = told.mem_total.min(u64::from(machine.memory_mib) << 20);
    let disk_total = told.disk_total.min(disk_bytes);
    Sample {
        timestamp: Timestamp::from_second(second).unwrap_or_default(),
        timestamp_unix: second,
        cpu_count: machine.vcpus,
        cpu_used_pct: told.cpu_used_pct.clamp(0.0, 100.0),
        mem_used: told.mem_used.min(mem_total),
        mem_total,
        mem_cache: told.mem_cache.min(mem_total),
        disk_used: told.disk_used.min(disk_total),
        disk_total,
    }
}

struct Series {
    samples: VecDeque<Sample>,
    /// Held while a sample is taken, so that a request waits for the one that is on its way.
    taking: Arc<tokio::sync::Mutex<()>>,
    asked: Option<Instant>,
    /// When the next sample is due, if no client asks for one.
    due: Instant,
    interval: Duration,
    schedule: Schedule,
}

#[derive(Clone, Copy)]
struct Schedule {
    interval: Duration,
    kept_seconds: i64,
    /// Age alone would be no limit if the clock were set back.
    most_samples: usize,
}

impl Series {
    fn new(schedule: Schedule) -> Self {
        let (interval, (samples, taking, asked)) = (schedule.interval, Default::default());
        Self { samples, taking, asked, due: Instant::now() + interval, interval, schedule }
    }

    /// Whether the caller is the one to take a sample now.
    fn claim(&mut self) -> bool {
        let is_stale = self.asked.is_none_or(|asked| asked.elapsed() >= self.schedule.interval);
        if is_stale {
            (self.asked, self.due) = (Some(Instant::now()), Instant::now() + self.interval);
        }
        is_stale
    }

    /// A guest that sleeps has what it had, as far as that is known, and uses no processor.
    fn repeat(&mut self, machine: Machine, disk_bytes: u64, second: i64) {
        if self.claim() {
            let unknown = Metrics { mem_total: u64::MAX, disk_total: u64::MAX, ..Metrics::default() };
            let blank @ Sample { timestamp, timestamp_unix, cpu_used_pct, .. } =
                capped(unknown, machine, disk_bytes, second);
            let again = |last: &Sample| Sample { timestamp, timestamp_unix, cpu_used_pct, ..*last };
            self.record(Some(self.samples.back().map_or(blank, again)));
        }
    }

    fn record(&mut self, sample: Option<Sample>) {
        let is_busy = sample.is_some_and(|sample| sample.cpu_used_pct >= IDLE_PERCENT);
        let Schedule { interval, most_samples, .. } = self.schedule;
        self.interval = if is_busy { interval } else { (interval * IDLE_INTERVALS).min(self.interval * 2) };
        self.due = Instant::now() + self.interval;
        self.samples.extend(sample);
        self.samples.drain(..self.samples.len().saturating_sub(most_samples));
    }
}

struct Samples(Mutex<HashMap<SandboxId, Series>>, Schedule);

impl Samples {
    fn new(settings: &Orchestrator) -> Self {
        let (every, kept) = (settings.metrics_interval_secs, settings.metrics_retention_secs);
        let (interval, most_samples) = (Duration::from_secs(every.into()), kept.div_ceil(every) as usize);
        Self(Mutex::default(), Schedule { interval, kept_seconds: kept.into(), most_samples })
    }

    fn with<T>(&self, id: SandboxId, work: impl FnOnce(&mut Series) -> T) -> T {
        work(self.0.lock().entry(id).or_insert_with(|| Series::new(self.1)))
    }

    /// Forgets what is old, and returns those of `running` that are due. `running` is in order.
    fn due(&self, running: &[SandboxId], second: i64) -> Vec<SandboxId> {
        let mut all = self.0.lock();
        all.retain(|id, series| {
            let oldest = second - self.1.kept_seconds;
            let old = series.samples.iter().take_while(|it| it.timestamp_unix < oldest).count();
            series.samples.drain(..old);
            !series.samples.is_empty() || running.binary_search(id).is_ok()
        });
        let now = Instant::now();
        let is_due = |id: &SandboxId| all.entry(*id).or_insert_with(|| Series::new(self.1)).due <= now;
        running.iter().copied().filter(is_due).collect()
    }
}

pub(super) struct Sampler {
    engine: Handle,
    view: View,
    executor: Arc<Executor>,
    samples: Samples,
}

impl Sampler {
    pub(super) fn new(parts: &Parts, view: View) -> Self {
        let samples = Samples::new(&parts.settings.orchestrator);
        Self { engine: parts.engine.clone(), view, executor: parts.executor.clone(), samples }
    }

    pub(super) async fn run(self: Arc<Self>) {
        loop {
            sleep(ROUND_PAUSE).await;
            let mut running = Vec::new();
            let runs = |it: &Sandbox| it.phase == Phase::Running && it.owner == self.view.owner();
            self.engine.scan(|it| running.extend(runs(it).then_some(it.id)));
            running.sort_unstable();
            for id in self.samples.due(&running, Timestamp::now().as_second()) {
                let sampler = self.clone();
                tokio::spawn(async move { sampler.sample(id).await });
                if !self.is_asleep(id) {
                    sleep(PACE).await;
                }
            }
        }
    }

    fn is_asleep(&self, id: SandboxId) -> bool {
        self.view.read(id, |it| it.asleep) == Some(true)
    }

    /// Takes a sample, unless the sandbox does not run or has a fresh one.
    async fn sample(&self, id: SandboxId) {
        let size = self.view.read(id, |it| (it.checkpoint.machine, render::root_bytes(&it.checkpoint)));
        let Some((machine, disk_bytes)) = size else { return };
        if self.is_asleep(id) {
            return self.samples.with(id, |it| it.repeat(machine, disk_bytes, Timestamp::now().as_second()));
        }
        let Some(vm) = self.view.running_vm(&self.executor, id) else { return };
        let _taking = self.samples.with(id, |it| it.taking.clone()).lock_owned().await;
        if !self.samples.with(id, Series::claim) {
            return;
        }
        vm.note_own_call();
        let told = vm.metrics(PATIENCE).await;
        let sample = told.map(|told| capped(told, machine, disk_bytes, Timestamp::now().as_second()));
        self.samples.with(id, |series| series.record(sample));
    }
}

pub(super) async fn history(
    caller: Caller,
    sampler: Part<Sampler>,
    Id(id): Id,
    Query(SampleRange { start, end }): Query<SampleRange>,
) -> Result<Json<Vec<Sample>>> {
    let range = start.unwrap_or(0)..=end.unwrap_or(u64::MAX);
    if range.is_empty() {
        return Err(ApiError::invalid("start must not be after end"));
    }
    sampler.sample(id).await;
    let is_known = caller.view.read(id, render::visible_state).flatten().is_some();
    let all = sampler.samples.0.lock();
    let series = all.get(&id).filter(|series| !series.samples.is_empty());
    if series.is_none() && !is_known {
        return Err(ApiError::no_sandbox(id));
    }
    let samples = series.into_iter().flat_map(|series| &series.samples);
    Ok(Json(samples.filter(|it| range.contains(&it.timestamp_unix.cast_unsigned())).copied().collect()))
}

/// The latest sample of each of the named sandboxes that runs.
pub(super) async fn latest(
    caller: Caller,
    sampler: Part<Sampler>,
    Query(query): Query<SampledSandboxes>,
) -> Result<Json<LatestSamples>> {
    let names = query.sandbox_ids.filter(|names| names.0.len() <= MOST_SAMPLED);
    let names = names
        .ok_or_else(|| ApiError::invalid(format!("sandbox_ids must name 1 to {MOST_SAMPLED} sandboxes")))?;
    let runs = |id: &SandboxId| caller.view.read(*id, Sandbox::stays_running) == Some(true);
    let ids: Vec<_> = names.0.iter().flat_map(|it| it.parse()).filter(runs).collect();
    join_all(ids.iter().map(|id| sampler.sample(*id))).await;
    let all = sampler.samples.0.lock();
    let latest = |id: &SandboxId| Some((id.to_string(), (*all.get(id)?.samples.back()?).into()));
    Ok(Json(LatestSamples { sandboxes: ids.iter().filter_map(latest).collect() }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn sample(told: Value, second: i64) -> Sample {
        capped(serde_json::from_value(told).unwrap(), Machine { vcpus: 2, memory_mib: 1 }, 4096, second)
    }

    #[test]
    fn guest_cannot_claim_more_than_it_was_given() {
        let most = u64::MAX;
        let told = json!({ "cpu_count": 99, "cpu_used_pct": 1e300, "mem_used": most, "mem_total": most,
            "mem_cache": most, "disk_used": most, "disk_total": most });
        let it = sample(told, 0);
        assert_eq!((it.cpu_count, it.cpu_used_pct), (2, 100.0));
        assert_eq!([it.mem_used, it.mem_total, it.mem_cache], [1 << 20; 3]);
        assert_eq!([it.disk_used, it.disk_total], [4096; 2]);
    }

    #[test]
    fn idle_guest_is_asked_ever_less_often_until_it_is_busy() {
        let mut series = Series::new(Samples::new(&Orchestrator::default()).1);
        let intervals = [0, 0, 0, 0, 0, 50].map(|percent| {
            series.record(Some(sample(json!({ "cpu_used_pct": percent }), 0)));
            series.interval.as_secs()
        });
        assert_eq!(intervals, [10, 20, 40, 80, 80, 5]);
        assert_eq!([series.claim(), series.claim()], [true, false]);
    }

    #[test]
    fn history_is_bounded_in_count_and_age() {
        let (samples, id) = (Samples::new(&Orchestrator::default()), SandboxId::from(1));
        (0..1000).for_each(|at| samples.with(id, |series| series.record(Some(sample(json!({}), at)))));
        assert_eq!(samples.0.lock()[&id].samples.len(), 720);
        samples.due(&[], 3600 + 990);
        assert_eq!(samples.0.lock()[&id].samples.len(), 10);
        samples.due(&[], 3600 + 1000);
        assert!(samples.0.lock().is_empty());
    }
}
