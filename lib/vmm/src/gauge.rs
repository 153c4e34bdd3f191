//! How much memory VMMs have left: the least that the host, a container and their own cgroup allow.
//!
//! Page cache counts as free, since the kernel drops it before it kills.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{confine::outer_cgroups, settings::CgroupChoice};

/// What all VMMs together may take, however much is reserved. The node has to be able to build `base`.
const LEAST_MIB: u64 = 512;
/// The most that one processor's page faults take in a millisecond.
const FASTEST_MIB: u64 = 2;
const LOOK_MILLIS: (u64, u64) = (10, 250);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gauge {
    /// The cgroups whose limits cover the VMMs and the node alike.
    outer: Vec<PathBuf>,
    /// That of all VMMs.
    pub(crate) vmms: Option<PathBuf>,
    reserved_mib: Option<u64>,
    cores: u64,
}

/// Sizes are in MiB.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    /// The host's, or its container's.
    pub total: u64,
    pub available: u64,
    /// What is not for guests.
    pub reserved: u64,
    /// What all VMMs together may have.
    pub budget: u64,
    /// What they may still take before one would be killed.
    pub room: u64,
    /// Those that guests can use.
    pub cores: u64,
}

impl Reading {
    /// Enough for what guests take before they are held, and for the page cache that they work in.
    pub fn margin(self) -> u64 {
        let in_three_looks = 3 * LOOK_MILLIS.0 * FASTEST_MIB * self.cores;
        (self.budget / 32).clamp(96, 2048).max(in_three_looks.min(self.budget / 8))
    }

    /// How long it takes guests to reach the last margin, at the least.
    pub fn next_look(self) -> Duration {
        let millis = self.room.saturating_sub(self.margin()) / (FASTEST_MIB * self.cores.max(1));
        Duration::from_millis(millis.clamp(LOOK_MILLIS.0, LOOK_MILLIS.1))
    }
}

impl Gauge {
    /// Without `reserved_mib`, a 16th of the memory is reserved.
    pub fn new(reserved_mib: Option<u64>, cgroups: CgroupChoice) -> Self {
        let cores = thread::available_parallelism().map_or(1, |it| it.get() as u64);
        Self { outer: outer_cgroups(cgroups), vmms: None, reserved_mib, cores }
    }

    pub fn read(&self) -> Option<Reading> {
        self.with_meminfo(&fs::read_to_string("/proc/meminfo").ok()?)
    }

    fn with_meminfo(&self, meminfo: &str) -> Option<Reading> {
        let mut total = field(meminfo, "MemTotal:")? >> 10;
        let mut available = field(meminfo, "MemAvailable:")? >> 10;
        for dir in &self.outer {
            if let Some(limit) = limit(dir).filter(|it| *it < field(meminfo, "MemTotal:").unwrap_or(0) >> 10)
            {
                (total, available) = (total.min(limit), available.min(limit.saturating_sub(used(dir)?)));
            }
        }
        let usual = (total / 16).clamp(256, 8192);
        let reserved = self.reserved_mib.unwrap_or(usual);
        let budget = total.saturating_sub(reserved).max(LEAST_MIB);
        // The reserve is what the host's other programs may use, so only a part of it has to stay free.
        let mut room = available.saturating_sub(reserved.min(usual) / 2);
        // Their cgroup is missing until there is a VMM.
        if let Some((dir, used)) = self.vmms.as_ref().and_then(|dir| Some((dir, used(dir)?))) {
            room = room.min(limit(dir).map_or(budget, |it| it.min(budget)).saturating_sub(used));
        }
        Some(Reading { total, available, reserved, budget, room, cores: self.cores })
    }
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        words.next().filter(|it| *it == name).and_then(|_| words.next()?.parse().ok())
    })
}

/// The number in a file that has one name in version 2, and another in version 1.
fn number(dir: &Path, names: [&str; 2]) -> Option<u64> {
    names.iter().find_map(|name| fs::read_to_string(dir.join(name)).ok())?.trim().parse().ok()
}

fn limit(dir: &Path) -> Option<u64> {
    number(dir, ["memory.max", "memory.limit_in_bytes"]).map(|bytes| bytes >> 20)
}

/// What a cgroup has that the kernel cannot take back.
pub(crate) fn used(dir: &Path) -> Option<u64> {
    let stat = fs::read_to_string(dir.join("memory.stat")).ok()?;
    let of_all = |name| field(&stat, &format!("total_{name}")).or_else(|| field(&stat, name)).unwrap_or(0);
    let caches: u64 = ["active_file", "inactive_file", "slab_reclaimable"].map(of_all).iter().sum();
    Some(number(dir, ["memory.current", "memory.usage_in_bytes"])?.saturating_sub(caches) >> 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "MemTotal:  16777216 kB\nMemFree: 1 kB\nMemAvailable:  8388608 kB\n";

    fn cgroup(files: [(&str, String); 3]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        files.into_iter().for_each(|(name, text)| fs::write(dir.path().join(name), text + "\n").unwrap());
        dir
    }

    fn version_2(max: &str, current_mib: u64, cache_mib: u64) -> tempfile::TempDir {
        let stat = format!("anon 1\nfile 2\nactive_file 0\ninactive_file {}", cache_mib << 20);
        cgroup([
            ("memory.max", max.into()),
            ("memory.current", (current_mib << 20).to_string()),
            ("memory.stat", stat),
        ])
    }

    #[test]
    fn host_without_limits_has_what_is_available_but_for_half_of_the_reserve() {
        let unlimited = version_2("max", 9000, 0);
        let gauge = Gauge {
            outer: vec![unlimited.path().into()],
            vmms: Some("/missing".into()),
            reserved_mib: None,
            cores: 2,
        };
        let expected =
            Reading { total: 16384, available: 8192, reserved: 1024, budget: 15360, room: 7680, cores: 2 };
        assert_eq!((gauge.with_meminfo(HOST), gauge.with_meminfo("")), (Some(expected), None));
    }

    #[test]
    fn container_of_either_version_is_the_host_and_its_page_cache_is_free() {
        let stat = format!("inactive_file 0\ntotal_inactive_file {}\ntotal_active_file {0}", 400u64 << 20);
        let old = cgroup([
            ("memory.limit_in_bytes", (2048u64 << 20).to_string()),
            ("memory.usage_in_bytes", (2000u64 << 20).to_string()),
            ("memory.stat", stat),
        ]);
        for container in [old, version_2("2147483648", 2000, 800)] {
            let gauge =
                Gauge { outer: vec![container.path().into()], vmms: None, reserved_mib: None, cores: 2 };
            let expected =
                Reading { total: 2048, available: 848, reserved: 256, budget: 1792, room: 720, cores: 2 };
            assert_eq!(gauge.with_meminfo(HOST), Some(expected));
        }
    }

    #[test]
    fn margin_grows_with_the_memory_and_with_the_processors_that_can_fill_it() {
        let margin = |(budget, cores)| Reading { budget, cores, ..Reading::default() }.margin();
        assert_eq!(
            [(512, 2), (16_384, 2), (8192, 8), (8192, 64), (500_000, 96)].map(margin),
            [96, 512, 480, 1024, 5760]
        );
    }

    #[test]
    fn vmms_have_the_budget_or_the_lower_limit_that_their_cgroup_still_has() {
        for (max, room) in [("max", 1384 - 900), ("1073741824", 1024 - 900)] {
            let vmms = version_2(max, 1000, 100);
            let gauge = Gauge {
                outer: Vec::new(),
                vmms: Some(vmms.path().into()),
                reserved_mib: Some(15_000),
                cores: 2,
            };
            assert_eq!(gauge.with_meminfo(HOST).unwrap().room, room);
        }
    }
}
