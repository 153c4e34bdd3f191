//! Nodes: as E2B shows them, as a gateway's scheduler sees them, and draining them.

use super::*;

queries! {
    pub struct ClusterFilter {
        #[serde(rename = "clusterID")]
        #[schemars(with = "Option<form::Uuid>")]
        pub cluster_id: Option<String>,
    }
}

requests! {
    pub struct MoveTarget {
        pub node: Option<String>,
    }
}

bodies! {
    pub enum NodeStatus { Ready, Connecting }

    pub struct Node {
        pub id: String,
        #[serde(rename = "serviceInstanceID")]
        #[schemars(with = "form::Uuid")]
        pub service_instance_id: String,
        #[serde(rename = "clusterID")]
        #[schemars(with = "form::Uuid")]
        pub cluster_id: String,
        pub version: String,
        pub commit: String,
        pub status: NodeStatus,
        pub sandbox_count: u64,
        pub sandbox_starting_count: u64,
        pub sandbox_paused_count: u64,
        pub create_successes: u64,
        pub create_fails: u64,
        pub machine_info: MachineInfo,
        pub metrics: NodeMetrics,
        /// The IDs of its snapshots. A list leaves them out.
        pub cached_builds: Option<Vec<String>>,
    }

    pub struct MachineInfo {
        pub cpu_architecture: String,
        pub cpu_family: String,
        pub cpu_model: String,
        pub cpu_model_name: String,
    }

    pub struct NodeMetrics {
        #[serde(rename = "allocatedCPU")]
        pub allocated_cpu: u64,
        pub allocated_memory_bytes: u64,
        #[serde(rename = "pausedAllocatedCPU")]
        pub paused_allocated_cpu: u64,
        pub paused_allocated_memory_bytes: u64,
        pub cpu_count: usize,
        pub cpu_percent: u64,
        pub memory_total_bytes: u64,
        pub memory_used_bytes: u64,
        pub disks: Vec<NodeDisk>,
    }

    pub struct NodeDisk {
        pub mount_point: String,
        pub device: String,
        pub filesystem_type: String,
        pub used_bytes: u64,
        pub total_bytes: u64,
    }

    pub struct DiskUse {
        pub kind: String,
        /// How many there are, of things that can be counted.
        #[serialize_always]
        pub count: Option<u64>,
        /// Null if the repository does not answer.
        #[serialize_always]
        pub bytes: Option<u64>,
        #[serialize_always]
        pub limit_bytes: Option<u64>,
    }

    pub enum FleetState { Ready, #[serde(rename = "not-ready")] NotReady, Draining, Unschedulable, Unreachable }

    pub struct FleetNode {
        pub id: String,
        pub url: String,
        pub state: FleetState,
        pub release: String,
        /// Its sandboxes that are not paused.
        pub running: u64,
        pub max_running: u64,
        pub paused: u64,
        /// The memory that is promised to the running ones.
        #[serde(rename = "memoryMB")]
        pub memory_mb: u64,
        #[serde(rename = "maxMemoryMB")]
        pub max_memory_mb: u64,
    }

    pub struct Moved {
        #[serde(rename = "sandboxID")]
        pub sandbox_id: String,
        pub from: String,
        pub to: String,
    }

    /// The last line has `drained` or `error`.
    #[serde(untagged, rename_all_fields = "camelCase")]
    pub enum DrainLine {
        Moved { #[serde(rename = "sandboxID")] sandbox_id: String, left: usize, to: String },
        Stuck { #[serde(rename = "sandboxID")] sandbox_id: String, left: usize, failure: ApiError },
        Waiting { waiting_for: String },
        Drained { drained: String, moved: usize },
        Failed { error: ApiError },
    }
}
