//! A checkpoint of version 3.

use std::collections::{BTreeMap, BTreeSet};

use rkyv::{Archive, Deserialize};

use super::*;

#[derive(Archive, Deserialize)]
pub(crate) struct Stored {
    pub(crate) sandboxes: BTreeMap<SandboxId, Sandbox>,
    pub(crate) snapshots: BTreeMap<SnapshotId, Snapshot>,
    pub(crate) forks: BTreeMap<OpId, Vec<Child>>,
    pub(crate) receipts: BTreeMap<OpId, Receipt>,
    pub(crate) garbage: BTreeSet<LayerId>,
    pub(crate) published: BTreeMap<SnapshotId, Publication>,
    pub(crate) builds: BTreeMap<BuildId, Build>,
    pub(crate) mobility: Mobility,
}

#[derive(Archive, Deserialize)]
pub(crate) struct Sandbox {
    pub(crate) id: SandboxId,
    pub(crate) phase: Phase,
    pub(crate) template: Option<Template>,
    pub(crate) spec: Spec,
    pub(crate) created_at: Timestamp,
    pub(crate) deadline: Timestamp,
    pub(crate) vm: Option<VmId>,
    pub(crate) checkpoint: Image,
    pub(crate) saved: bool,
    pub(crate) loose: Vec<LayerId>,
    pub(crate) capture_full: bool,
    pub(crate) deferred_ttl: Option<Seconds>,
    pub(crate) backoff: Option<Backoff>,
    pub(crate) paused_at: Option<Timestamp>,
    pub(crate) pinned: Vec<LayerId>,
    pub(crate) disk_only: bool,
}

#[derive(Archive, Deserialize)]
pub(crate) enum Phase {
    Creating { op: OpId, ttl: Seconds },
    Running,
    Pausing { op: OpId, captured: bool },
    Paused,
    Resuming { op: OpId, ttl: Option<Seconds> },
    Snapshotting { op: OpId, name: Option<SnapshotName> },
    Forking { op: OpId, children: Vec<SandboxId>, ttl: Seconds },
    Rewinding { op: OpId, target: Box<Image> },
    Killing { op: OpId, reason: EndReason, detail: Option<String> },
    Saving { op: OpId },
    Moving { op: OpId, afterwards: Afterwards },
}

#[derive(Archive, Deserialize)]
pub(crate) struct Backoff {
    pub(crate) wait: Seconds,
    pub(crate) until: Timestamp,
}

#[derive(Archive, Deserialize)]
pub(crate) struct Receipt {
    pub(crate) request: Idempotency,
    pub(crate) at: Timestamp,
    pub(crate) outcome: Option<Outcome>,
}

#[derive(Archive, Deserialize)]
pub(crate) enum Outcome {
    Done,
    Started(Summary),
    Running(Summary),
    Snapshot(SnapshotId, Option<SnapshotName>),
    Forked(Vec<Child>),
    Failed(Failure),
}

#[derive(Archive, Deserialize)]
pub(crate) struct Summary {
    pub(crate) id: SandboxId,
    pub(crate) template: Option<Template>,
    pub(crate) machine: Machine,
    pub(crate) secure: bool,
}

#[derive(Archive, Deserialize)]
pub(crate) enum Child {
    Starting(SandboxId),
    Started(Summary),
    Failed(Failure),
}

#[derive(Archive, Deserialize)]
pub(crate) enum Publication {
    Pending,
    Committed(String),
}

#[derive(Archive, Deserialize)]
pub(crate) struct Build {
    pub(crate) id: BuildId,
    pub(crate) order: Order,
    pub(crate) status: BuildStatus,
    pub(crate) created_at: Timestamp,
    pub(crate) updated_at: Timestamp,
}

#[derive(Archive, Deserialize)]
pub(crate) enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Failed { step: Option<String>, message: String },
}

#[derive(Archive, Deserialize, Default)]
pub(crate) struct Mobility {
    pub(crate) epochs: BTreeMap<SandboxId, u64>,
    pub(crate) moves: BTreeMap<SandboxId, Move>,
    pub(crate) parcels: BTreeSet<OpId>,
    pub(crate) last_serial: u64,
    pub(crate) taken: BTreeMap<String, Taken>,
}

#[derive(Archive, Deserialize)]
pub(crate) struct Move {
    pub(crate) sandbox: SandboxId,
    pub(crate) op: OpId,
    pub(crate) to: Destination,
    pub(crate) departure: Option<Box<Departure>>,
}

#[derive(Archive, Deserialize)]
pub(crate) struct Departure {
    pub(crate) serial: u64,
    pub(crate) passport: Passport,
    pub(crate) image: Image,
}

#[derive(Archive, Deserialize)]
pub(crate) struct Taken {
    pub(crate) all_below: u64,
    pub(crate) others: BTreeSet<u64>,
}
