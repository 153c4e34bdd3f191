//! The node itself, as a cluster of one.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use aenv_statemachine::{Machine, Phase};
use aenv_vmm::cpu_field;
use axum::{Json, extract::State};
use parking_lot::Mutex;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Api, ApiError, Shared,
    input::{Query, Segment},
};
use crate::{executor::blocking, home::Home, memory::HostMemory};

/// What belongs to this run of the node.
pub(super) struct Instance {
    id: Uuid,
    layers: PathBuf,
    created: AtomicU64,
    not_created: AtomicU64,
    /// The host's busy and total processor time when it was last asked for.
    ticks: Mutex<(u64, u64)>,
}

impl Instance {
    pub(super) fn new(home: &Home) -> Self {
        let (created, not_created, ticks) = (0.into(), 0.into(), Mutex::new(ticks()));
        Self { id: Uuid::new_v4(), layers: home.layers(), created, not_created, ticks }
    }

    pub(super) fn count_create(&self, succeeded: bool) {
        if succeeded { &self.created } else { &self.not_created }.fetch_add(1, Relaxed);
    }

    /// Since the previous request, or one that is at least a processor's second before this one.
    fn cpu_percent(&self) -> u64 {
        let (mut last, now) = (self.ticks.lock(), ticks());
        let (busy, all) = (now.0.saturating_sub(last.0), now.1.saturating_sub(last.1));
        if all >= 100 {
            *last = now;
        }
        (busy * 100).checked_div(all).unwrap_or(0).min(100)
    }
}

pub(super) async fn list(State(api): Shared, query: Query) -> Result<Json<Vec<Value>>, ApiError> {
    Ok(Json(Vec::from_iter(in_cluster(api, query).await?)))
}

pub(super) async fn detail(
    State(api): Shared,
    Segment(id): Segment,
    query: Query,
) -> Result<Json<Value>, ApiError> {
    let node = in_cluster(api.clone(), query).await?.filter(|node| node["id"] == id);
    let mut node = node.ok_or_else(|| ApiError::not_found(format!("node {id} was not found")))?;
    node["cachedBuilds"] = api.engine.state().snapshots().map(|snapshot| snapshot.id.to_string()).collect();
    Ok(Json(node))
}

async fn in_cluster(api: Arc<Api>, mut query: Query) -> Result<Option<Value>, ApiError> {
    let cluster = query.take("clusterID", |text| text.parse::<Uuid>().ok())?;
    query.finish()?;
    let own = api.settings.node_identity.cluster_id.0;
    Ok(blocking(move || cluster.is_none_or(|cluster| cluster == own).then(|| describe(&api))).await)
}

#[derive(Default)]
struct Allocated {
    sandboxes: u64,
    vcpus: u64,
    bytes: u64,
}

impl Allocated {
    fn add(&mut self, machine: Machine) {
        self.sandboxes += 1;
        self.vcpus += u64::from(machine.vcpus);
        self.bytes += u64::from(machine.memory_mib) << 20;
    }
}

fn describe(api: &Api) -> Value {
    let [mut running, mut starting, mut paused, mut builders] = std::array::from_fn(|_| Allocated::default());
    for sandbox in api.engine.state().sandboxes() {
        let kind = match sandbox.phase {
            _ if !sandbox.owner.is_client() => &mut builders,
            _ if sandbox.is_at_rest() => &mut paused,
            Phase::Creating { .. } | Phase::Resuming { .. } => &mut starting,
            _ => &mut running,
        };
        kind.add(sandbox.checkpoint.machine);
    }
    let (cpu, memory, instance) =
        (read("/proc/cpuinfo"), HostMemory::now().unwrap_or_default(), &api.instance);
    json!({
        "id": api.storage.node_id(),
        "serviceInstanceID": instance.id.to_string(),
        "clusterID": api.settings.node_identity.cluster_id.0.to_string(),
        "version": env!("CARGO_PKG_VERSION"),
        // The binary does not record its commit.
        "commit": "",
        "status": if api.ready.borrow().is_ok() { "ready" } else { "connecting" },
        "sandboxCount": running.sandboxes,
        "sandboxStartingCount": starting.sandboxes,
        "sandboxPausedCount": paused.sandboxes,
        "createSuccesses": instance.created.load(Relaxed),
        "createFails": instance.not_created.load(Relaxed),
        "machineInfo": {
            "cpuArchitecture": std::env::consts::ARCH,
            "cpuFamily": cpu_field(&cpu, "cpu family"),
            "cpuModel": cpu_field(&cpu, "model"),
            "cpuModelName": cpu_field(&cpu, "model name"),
        },
        "metrics": {
            "allocatedCPU": running.vcpus + starting.vcpus + builders.vcpus,
            "allocatedMemoryBytes": running.bytes + starting.bytes + builders.bytes,
            "pausedAllocatedCPU": paused.vcpus,
            "pausedAllocatedMemoryBytes": paused.bytes,
            "cpuCount": std::thread::available_parallelism().map_or(1, usize::from),
            "cpuPercent": instance.cpu_percent(),
            "memoryTotalBytes": memory.total_mib << 20,
            "memoryUsedBytes": memory.total_mib.saturating_sub(memory.available_mib) << 20,
            "disks": Vec::from_iter(disk(&instance.layers)),
        },
    })
}

/// What a host does not tell is shown as empty, or as zero.
fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The first line of `/proc/stat` holds user, nice, system, idle, iowait, irq, softirq and steal time.
fn ticks() -> (u64, u64) {
    let stat = read("/proc/stat");
    let mut fields = stat.split_whitespace().skip(1).map(|field| field.parse::<u64>().unwrap_or(0));
    let fields: [u64; 8] = std::array::from_fn(|_| fields.next().unwrap_or(0));
    let all = fields.iter().sum::<u64>();
    (all - fields[3] - fields[4], all)
}

/// The filesystem that holds `path`.
fn disk(path: &Path) -> Option<Value> {
    let (path, mounts) = (path.canonicalize().ok()?, read("/proc/self/mounts"));
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some((fields.next()?, fields.next()?.replace("\\040", " "), fields.next()?))
    });
    let (device, point, kind) =
        mounts.filter(|(_, point, _)| path.starts_with(point)).max_by_key(|(_, point, _)| point.len())?;
    let size = rustix::fs::statvfs(&path).ok()?;
    Some(json!({
        "mountPoint": point,
        "device": device,
        "filesystemType": kind,
        "usedBytes": size.f_blocks.saturating_sub(size.f_bfree) * size.f_frsize,
        "totalBytes": size.f_blocks * size.f_frsize,
    }))
}
