//! Keeps admission told of the room on the home's disk, and of what takes it once it runs short.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use aenv_statemachine::HostCommand;
use tokio::time::{Instant, sleep};

use super::Layers;
use crate::config::Settings;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Measuring looks at every file.
const MEASURE_EVERY: Duration = Duration::from_secs(15);
/// It begins this far above the reserve, so that the first refusal has its result.
const MEASURE_WITHIN_MIB: u64 = 64;
const HOLDERS_NAMED: usize = 3;

impl Layers {
    /// For the engine's first decisions, which cannot wait for a measurement.
    pub(crate) fn glance_at_disk(&self) {
        if let Ok(space) = aenv_fs::space(self.home.root()) {
            self.engine.report(HostCommand::ObserveDisk { free_mib: space.free >> 20, holders: None });
        }
    }

    pub(crate) async fn watch_disk(self: Arc<Self>, settings: Arc<Settings>) {
        let low_mib = settings.orchestrator.reserved_disk_mib(&self.home) + MEASURE_WITHIN_MIB;
        let (mut told, mut measured) = (None, None::<(Instant, Option<Arc<str>>)>);
        loop {
            if let Ok(space) = aenv_fs::space(self.home.root()) {
                let free_mib = space.free >> 20;
                measured.take_if(|(at, _)| free_mib >= low_mib || at.elapsed() >= MEASURE_EVERY);
                if free_mib < low_mib && measured.is_none() {
                    measured =
                        Some((Instant::now(), self.holders(&settings, space.total - space.free).await));
                }
                let holders = measured.as_ref().and_then(|(_, holders)| holders.clone());
                let reading = Some((free_mib, holders.clone()));
                if told != reading {
                    told = reading;
                    self.engine.report(HostCommand::ObserveDisk { free_mib, holders });
                }
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn holders(self: &Arc<Self>, settings: &Settings, used_bytes: u64) -> Option<Arc<str>> {
        let parts = self.usage_of_home(settings).await.ok()?;
        let mut parts = Vec::from_iter(parts.into_iter().map(|it| (it.bytes.unwrap_or(0), it.kind)));
        let outside = used_bytes.saturating_sub(parts.iter().map(|(bytes, _)| bytes).sum());
        parts.push((outside, "files outside the home".into()));
        parts.sort_by_key(|(bytes, _)| Reverse(*bytes));
        let named =
            parts.iter().take(HOLDERS_NAMED).map(|(bytes, kind)| format!("{kind} ({} MiB)", bytes >> 20));
        Some(Vec::from_iter(named).join(", ").into())
    }
}
