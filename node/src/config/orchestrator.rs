//! Settings for sandboxes' lifetimes, and for how many a node takes.

use aenv_vmm::Gauge;

use super::{ConfigError, Settings, parsed, within};
use crate::home::Home;

const MOST: u64 = u32::MAX as u64;

aenv_config::tables! {
    pub(crate) struct Orchestrator {
        pub(crate) default_auto_pause: bool = true,
        /// Of the routes whose default is E2B's 15 s.
        pub(crate) default_sandbox_timeout_secs: u32 = 15,
        pub(crate) auto_resume_min_sandbox_timeout_secs: u32 = 300,
        pub(crate) max_sandbox_timeout_secs: u32 = 30 * 24 * 60 * 60,
        pub(crate) default_paused_retention_secs: Option<u32>,
        pub(crate) max_sandboxes: Option<u32>,
        pub(crate) max_memory_mib: Option<u32>,
        reserved_memory_mib: Option<u32>,
        reserved_disk_mib: Option<u32>,
        /// Half of the SDKs' request timeout, which leaves the other half for the start itself.
        pub(crate) start_wait_secs: u32 = 30,
        /// With 0, a guest sleeps only when memory is short.
        pub(crate) idle_sleep_secs: u32 = 10,
        pub(crate) metrics_interval_secs: u32 = 5,
        pub(crate) metrics_retention_secs: u32 = 3600,
    }
}

impl Settings {
    pub(crate) fn gauge(&self) -> Gauge {
        Gauge::new(self.orchestrator.reserved_memory_mib.map(u64::from), self.confinement.cgroups)
    }
}

impl Orchestrator {
    pub(super) fn resolve(&mut self) -> Result<(), ConfigError> {
        self.idle_sleep_secs = parsed("AENV_IDLE_SLEEP_SECS", "seconds")?.unwrap_or(self.idle_sleep_secs);
        Ok(())
    }

    /// How much of the home's disk guests may not fill.
    pub(crate) fn reserved_disk_mib(&self, home: &Home) -> u64 {
        let share =
            || aenv_fs::space(home.root()).map_or(u64::MAX, |space| (space.total >> 20) / 16).min(2048);
        self.reserved_disk_mib.map_or_else(share, u64::from)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        within("orchestrator.default_sandbox_timeout_secs", self.default_sandbox_timeout_secs, 1..=MOST)?;
        within("orchestrator.max_sandbox_timeout_secs", self.max_sandbox_timeout_secs, 1..=MOST)?;
        let retention = self.default_paused_retention_secs.unwrap_or(3600);
        within("orchestrator.default_paused_retention_secs", retention, 3600..=100 * 365 * 86_400)?;
        within("orchestrator.max_sandboxes", self.max_sandboxes.unwrap_or(1), 1..=MOST)?;
        within("orchestrator.max_memory_mib", self.max_memory_mib.unwrap_or(128), 128..=MOST)?;
        within("orchestrator.start_wait_secs", self.start_wait_secs, 0..=3600)?;
        within("orchestrator.idle_sleep_secs", self.idle_sleep_secs, 0..=86_400)?;
        within("orchestrator.metrics_interval_secs", self.metrics_interval_secs, 1..=3600)?;
        within("orchestrator.metrics_retention_secs", self.metrics_retention_secs, 1..=86_400)
    }
}
