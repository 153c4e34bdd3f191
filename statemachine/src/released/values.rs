//! What the records of versions 1 to 3 are made of.

use std::collections::BTreeMap;

use rkyv::{Archive, Deserialize};
use serde::Serialize;

use super::*;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Machine {
    pub(crate) vcpus: u32,
    pub(crate) memory_mib: u32,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Disk {
    pub(crate) bytes: u64,
    pub(crate) layers: Vec<LayerId>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct VmmStamp {
    pub(crate) kind: String,
    pub(crate) version: String,
    pub(crate) cpu: String,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Memory {
    pub(crate) layers: Vec<LayerId>,
    pub(crate) vm_state: LayerId,
    pub(crate) vmm: VmmStamp,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Image {
    pub(crate) machine: Machine,
    pub(crate) disks: Vec<Disk>,
    pub(crate) memory: Option<Memory>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug, PartialEq)]
pub(crate) struct Context {
    pub(crate) image: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) workdir: Option<String>,
    pub(crate) ports: Vec<String>,
    pub(crate) volumes: Vec<String>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) drives: Vec<Drive>,
    pub(crate) image_layers: Vec<u32>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug, PartialEq)]
pub(crate) struct Drive {
    pub(crate) id: String,
    pub(crate) image: String,
    pub(crate) mount_path: String,
    pub(crate) sub_path: Option<String>,
    pub(crate) read_only: bool,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug, Default, PartialEq)]
pub(crate) struct Egress {
    pub(crate) allow: Vec<String>,
    pub(crate) deny: Vec<String>,
    pub(crate) dns_servers: Option<Vec<String>>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug, Default, PartialEq)]
pub(crate) struct Ingress {
    pub(crate) private: bool,
    pub(crate) mask_host: Option<String>,
    pub(crate) https_ports: Vec<u16>,
    pub(crate) hide_loopback: bool,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTimeout {
    Pause,
    Kill,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) env: Option<Sealed>,
    pub(crate) on_timeout: OnTimeout,
    pub(crate) secure: bool,
    pub(crate) offline: bool,
    pub(crate) recipe: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) context: Option<Box<Context>>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) egress: Egress,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) ingress: Ingress,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) auto_resume: Option<Seconds>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) expires_to_disk: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) retention: Option<Seconds>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Template {
    pub(crate) id: SnapshotId,
    pub(crate) name: Option<SnapshotName>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Idempotency {
    pub(crate) key: String,
    #[serde(skip)]
    pub(crate) fingerprint: [u8; 32],
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) kind: FailureKind,
    pub(crate) message: String,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FailureKind {
    DiskFull,
    Incompatible,
    Internal,
    Invalid,
    NoRoom,
    Unreachable,
    Ended,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Order {
    pub(crate) name: String,
    pub(crate) tags: Vec<String>,
    pub(crate) machine: Machine,
    pub(crate) free_disk_mib: Option<u32>,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Destination {
    pub(crate) node: String,
    pub(crate) url: String,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Afterwards {
    Rest,
    Resume,
    Start(Seconds),
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Passport {
    pub(crate) sandbox: SandboxId,
    pub(crate) epoch: u64,
    pub(crate) template: Option<Template>,
    pub(crate) spec: Spec,
    pub(crate) created_at: Timestamp,
    pub(crate) deadline: Timestamp,
    pub(crate) paused_at: Option<Timestamp>,
    pub(crate) afterwards: Afterwards,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Release {
    pub(crate) from: String,
    pub(crate) serial: u64,
    pub(crate) confirmed_below: u64,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Arrival {
    #[serde(flatten)]
    pub(crate) release: Release,
    #[serde(flatten)]
    pub(crate) passport: Passport,
    pub(crate) image: Image,
}

#[derive(Archive, Deserialize, Clone, Debug)]
pub(crate) struct Snapshot {
    pub(crate) id: SnapshotId,
    pub(crate) name: Option<SnapshotName>,
    pub(crate) source: SandboxId,
    pub(crate) created_at: Timestamp,
    pub(crate) image: Image,
    pub(crate) env: Option<Sealed>,
    pub(crate) recipe: Option<String>,
    pub(crate) context: Option<Box<Context>>,
    pub(crate) build: Option<BuildId>,
}
