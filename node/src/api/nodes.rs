//! The node itself, as a cluster of one.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use aenv_protocol::api::{
    ClusterFilter, MachineInfo, Node, NodeDisk, NodeMetrics, NodeStatus, bad_parameter,
};
use aenv_statemachine::Phase;
use aenv_vmm::cpu_field;
use parking_lot::Mutex;
use uuid::Uuid;

use super::*;

/// What belongs to this run of the node.
pub(super) struct Instance {
    id: Uuid,
    node: String,
    cluster: Uuid,
    engine: Handle,
    ready: watch::Receiver<Readiness>,
    layers: PathBuf,
    gauge: aenv_vmm::Gauge,
    created: AtomicU64,
    not_created: AtomicU64,
    /// The host's busy and total processor time when it was last asked for.
    ticks: Mutex<(u64, u64)>,
}

impl Instance {
    pub(super) fn new(parts: &Parts) -> Self {
        Self {
            id: Uuid::new_v4(),
            node: parts.storage.snapshots.node_id().into(),
            cluster: parts.settings.node_identity.cluster_id.0,
            engine: parts.engine.clone(),
            ready: parts.ready.clone(),
            gauge: parts.settings.gauge(),
            layers: parts.home.layers(),
            created: 0.into(),
            not_created: 0.into(),
            ticks: Mutex::new(ticks()),
        }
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

pub(super) async fn list(
    instance: Part<Instance>,
    Query(filter): Query<ClusterFilter>,
) -> Result<Json<Vec<Node>>> {
    Ok(Json(Vec::from_iter(in_cluster(instance.0, filter).await?)))
}

pub(super) async fn detail(
    instance: Part<Instance>,
    Segment(id): Segment,
    Query(filter): Query<ClusterFilter>,
) -> Result<Json<Node>> {
    let node = in_cluster(instance.0.clone(), filter).await?.filter(|node| node.id == id);
    let node = node.ok_or_else(|| ApiError::not_found(format!("node {id} was not found")))?;
    let cached_builds = Some(instance.engine.state().snapshots().map(|it| it.id.to_string()).collect());
    Ok(Json(Node { cached_builds, ..node }))
}

async fn in_cluster(instance: Arc<Instance>, filter: ClusterFilter) -> Result<Option<Node>> {
    let cluster =
        filter.cluster_id.map(|text| text.parse::<Uuid>().map_err(|_| bad_parameter("clusterID", &text)));
    let is_wanted = cluster.transpose()?.is_none_or(|cluster| cluster == instance.cluster);
    Ok(blocking(move || is_wanted.then(|| describe(&instance))).await)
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

fn describe(instance: &Instance) -> Node {
    let [mut running, mut starting, mut paused, mut builders] = std::array::from_fn(|_| Allocated::default());
    for sandbox in instance.engine.state().sandboxes() {
        let kind = match sandbox.phase {
            _ if !sandbox.owner.is_client() => &mut builders,
            _ if sandbox.is_at_rest() => &mut paused,
            Phase::Creating { .. } | Phase::Resuming { .. } => &mut starting,
            _ => &mut running,
        };
        kind.add(sandbox.checkpoint.machine);
    }
    let (cpu, memory) = (read("/proc/cpuinfo"), instance.gauge.read().unwrap_or_default());
    Node {
        id: instance.node.clone(),
        service_instance_id: instance.id.to_string(),
        cluster_id: instance.cluster.to_string(),
        version: env!("CARGO_PKG_VERSION").into(),
        // The binary does not record its commit.
        commit: String::new(),
        status: if instance.ready.borrow().is_ok() { NodeStatus::Ready } else { NodeStatus::Connecting },
        sandbox_count: running.sandboxes,
        sandbox_starting_count: starting.sandboxes,
        sandbox_paused_count: paused.sandboxes,
        create_successes: instance.created.load(Relaxed),
        create_fails: instance.not_created.load(Relaxed),
        machine_info: MachineInfo {
            cpu_architecture: std::env::consts::ARCH.into(),
            cpu_family: cpu_field(&cpu, "cpu family").into(),
            cpu_model: cpu_field(&cpu, "model").into(),
            cpu_model_name: cpu_field(&cpu, "model name").into(),
        },
        metrics: NodeMetrics {
            allocated_cpu: running.vcpus + starting.vcpus + builders.vcpus,
            allocated_memory_bytes: running.bytes + starting.bytes + builders.bytes,
            paused_allocated_cpu: paused.vcpus,
            paused_allocated_memory_bytes: paused.bytes,
            cpu_count: std::thread::available_parallelism().map_or(1, usize::from),
            cpu_percent: instance.cpu_percent(),
            memory_total_bytes: memory.total << 20,
            memory_used_bytes: memory.total.saturating_sub(memory.available) << 20,
            disks: Vec::from_iter(disk(&instance.layers)),
        },
        cached_builds: None,
    }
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
fn disk(path: &Path) -> Option<NodeDisk> {
    let (path, mounts) = (path.canonicalize().ok()?, read("/proc/self/mounts"));
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some((fields.next()?, fields.next()?.replace("\\040", " "), fields.next()?))
    });
    let (device, point, kind) =
        mounts.filter(|(_, point, _)| path.starts_with(point)).max_by_key(|(_, point, _)| point.len())?;
    let size = rustix::fs::statvfs(&path).ok()?;
    Some(NodeDisk {
        mount_point: point,
        device: device.into(),
        filesystem_type: kind.into(),
        used_bytes: size.f_blocks.saturating_sub(size.f_bfree) * size.f_frsize,
        total_bytes: size.f_blocks * size.f_frsize,
    })
}
