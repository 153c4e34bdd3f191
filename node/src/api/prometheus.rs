//! `GET /metrics`. What happens is counted as it happens, and what is, is measured here.

use std::time::Duration;

use ::metrics::gauge;
use aenv_protocol::api::{Metrics, Raw};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::*;

/// Measuring the disk looks at every file, and anybody may ask.
const MEASURE_DISK_EVERY: Duration = Duration::from_secs(60);

/// When the disk was last measured.
#[derive(Default)]
pub(super) struct Measured(Mutex<Option<Instant>>);

impl Measured {
    fn claim(&self) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= MEASURE_DISK_EVERY);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}

pub(super) async fn get(
    settings: Part<Settings>,
    engine: Part<Handle>,
    executor: Part<Executor>,
    storage: Part<Storage>,
    measured: Part<Measured>,
) -> Result<Raw<Metrics>> {
    if !settings.observability.enabled {
        return Err(ApiError::not_found("metrics are turned off by [observability] enabled"));
    }
    if measured.claim() {
        measure_disk(&storage, &settings).await;
    }
    let (occupancy, host) = (engine.state().occupancy(), executor.memory().unwrap_or_default());
    gauge!("aenv_sandboxes", "state" => "active").set(occupancy.active as f64);
    gauge!("aenv_sandboxes", "state" => "paused").set(occupancy.paused as f64);
    gauge!("aenv_memory_promised_bytes").set((occupancy.memory_mib << 20) as f64);
    gauge!("aenv_host_memory_available_bytes").set((host.available << 20) as f64);
    gauge!("aenv_memory_room_bytes").set((host.room << 20) as f64);
    gauge!("aenv_journal_position").set(engine.committed().borrow().0 as f64);
    for (pool, ready) in executor.spares() {
        gauge!("aenv_pool_ready", "pool" => pool).set(ready as f64);
    }
    Ok(Raw::new(aenv_telemetry::scrape()))
}

async fn measure_disk(storage: &Arc<Storage>, settings: &Settings) {
    for part in storage.layers.usage_of_home(settings).await.unwrap_or_default() {
        for (name, bytes) in
            [("aenv_disk_used_bytes", part.bytes), ("aenv_disk_limit_bytes", part.limit_bytes)]
        {
            bytes.inspect(|bytes| gauge!(name, "kind" => part.kind.clone()).set(*bytes as f64));
        }
    }
}
