//! Settings for guests, their VMMs and their devices.

use aenv_vmm::settings::{DiskRateLimit, FirecrackerSettings};
use serde::Deserialize;

use super::within;

/// A VMM's user is this plus its PID, which has 22 bits. Many programs take an ID for signed.
const HIGHEST_FIRST_UID: u64 = (1 << 31) - (1 << 22) - 1;

aenv_config::tables! {
    pub(crate) struct Machine {
        /// Two on KVM. One when emulated or on a single core, where a second mostly adds locking.
        pub(crate) vcpu_count: Option<u32>,
        pub(crate) mem_size_mib: u32 = 1024,
        pub(crate) disk_rate_limit: DiskRateLimit,
        /// Whether a guest that has no saved memory is restored from a saved kernel, in place of a boot.
        pub(crate) preboot: bool = true,
    }

    pub(crate) struct Block {
        pub(crate) disks: FrontendChoice,
        pub(crate) memory: FrontendChoice,
    }

    pub(crate) struct Envd {
        pub(crate) init_timeout_secs: u32 = 120,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FrontendChoice {
    #[default]
    Auto,
    Ublk,
    Fuse,
}

impl super::Settings {
    pub(super) fn check_vm(&self) -> Result<(), String> {
        within("machine.vcpu_count", self.machine.vcpu_count.unwrap_or(1), 1..=32)?;
        within("machine.mem_size_mib", self.machine.mem_size_mib, 128..=1 << 20)?;
        within("envd.init_timeout_secs", self.envd.init_timeout_secs, 1..=3600)?;
        within("confinement.first_uid", self.confinement.first_uid, 1 << 16..=HIGHEST_FIRST_UID)?;
        let FirecrackerSettings { version, sha256, .. } = &self.firecracker;
        if version.iter().flat_map(|it| it.chars()).any(|c| !c.is_ascii_alphanumeric() && !".-".contains(c)) {
            return Err("firecracker.version must look like 1.16.1".into());
        }
        if sha256.iter().any(|it| hex::decode(it).map(|bytes| bytes.len()) != Ok(32)) {
            return Err("firecracker.sha256 must be 64 hexadecimal digits".into());
        }
        check_rate_limit(self.machine.disk_rate_limit)
    }
}

fn check_rate_limit(limit: DiskRateLimit) -> Result<(), String> {
    let limits = [("bandwidth_bytes_per_sec", limit.bytes()), ("iops", limit.operations())];
    for (name, (rate, burst)) in limits.into_iter().filter(|_| limit.enabled) {
        let key = format!("machine.disk_rate_limit.{name}");
        within(&key, rate, u64::from(burst > 0)..=1 << 40)?;
        within(&format!("the burst of {key}"), burst, 0..=1 << 40)?;
    }
    match (limit.enabled, limit.bytes().0, limit.operations().0) {
        (true, 0, 0) => Err("machine.disk_rate_limit needs bandwidth_bytes_per_sec or iops".into()),
        _ => Ok(()),
    }
}
