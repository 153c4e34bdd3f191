//! The tables of the configuration that concern VMMs.

use std::path::PathBuf;

use serde::Deserialize;

use crate::{found::on_path, host::FIRECRACKER};

aenv_config::tables! {
    /// For each disk of each sandbox. A rate of 0 is no limit.
    #[derive(Copy)]
    pub struct DiskRateLimit {
        pub enabled: bool,
        bandwidth_bytes_per_sec: u64,
        bandwidth_burst_bytes: u64,
        iops: u64,
        iops_burst: u64,
    }

    pub struct ConfinementSettings {
        pub enabled: bool = true,
        /// Above the ranges that systemd and `useradd` hand to containers.
        pub first_uid: u32 = 0x7000_0000,
        pub cgroups: CgroupChoice = CgroupChoice::Auto,
    }

    pub struct FirecrackerSettings {
        pub binary_path: Option<PathBuf>,
        pub cpu_template: Option<PathBuf>,
        /// The release that `aenv setup` installs, from `url` if its checksum is `sha256`.
        pub version: Option<String>,
        pub url: Option<String>,
        pub sha256: Option<String>,
        /// Where it does so.
        #[serde(skip)]
        pub installed: PathBuf,
    }
}

impl DiskRateLimit {
    /// The rate a second, and the burst.
    pub fn bytes(self) -> (u64, u64) {
        (self.bandwidth_bytes_per_sec, self.bandwidth_burst_bytes)
    }

    pub fn operations(self) -> (u64, u64) {
        (self.iops, self.iops_burst)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupChoice {
    Auto,
    Required,
    Off,
}

impl FirecrackerSettings {
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref().map(|it| it.trim_start_matches('v'))
    }

    pub fn accepts(&self, release: &str) -> bool {
        self.version().is_none_or(|wanted| wanted == release)
    }

    /// The one that is configured, or else installed, or else on `PATH`.
    pub fn binary(&self) -> Option<PathBuf> {
        let installed = || Some(self.installed.clone()).filter(|it| it.is_file());
        self.binary_path.clone().or_else(installed).or_else(|| on_path(FIRECRACKER))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VmmSettings {
    pub kind: VmmChoice,
    pub accelerator: AcceleratorChoice,
    #[cfg(feature = "simulated")]
    #[serde(skip)]
    pub simulated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VmmChoice {
    #[default]
    Auto,
    Qemu,
    Firecracker,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AcceleratorChoice {
    #[default]
    Auto,
    Kvm,
    Emulated,
}
