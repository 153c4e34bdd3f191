//! A record of version 3, and of version 2, which has only the first 35 events.

use rkyv::{Archive, Deserialize};
use serde::Serialize;

use super::*;

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
pub(crate) struct Record {
    pub(crate) at: Timestamp,
    pub(crate) actor: Actor,
    pub(crate) event: Event,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Actor {
    Node,
    Client { key: String, peer: String },
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PauseCause {
    Requested,
    Expired,
    Shutdown,
    Move,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EndReason {
    Requested,
    Expired,
    GuestStopped,
    StartFailed,
    VmCrashed,
    HostOutOfMemory,
    HostRestarted,
    BlockDaemonLost,
}

#[derive(Archive, Deserialize, Serialize, Clone, Debug)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Event {
    CreateRequested {
        sandbox: SandboxId,
        op: OpId,
        template: Option<Template>,
        image: Option<Box<Image>>,
        spec: Box<Spec>,
        ttl: Seconds,
        key: Option<Idempotency>,
    },
    Started {
        sandbox: SandboxId,
        op: OpId,
        deadline: Timestamp,
    },
    StartFailed {
        sandbox: SandboxId,
        op: OpId,
        reason: EndReason,
        failure: Failure,
    },
    PauseRequested {
        sandbox: SandboxId,
        op: OpId,
        cause: PauseCause,
    },
    PauseCaptured {
        sandbox: SandboxId,
        op: OpId,
        vmm: VmmStamp,
    },
    Paused {
        sandbox: SandboxId,
        op: OpId,
    },
    ResumeRequested {
        sandbox: SandboxId,
        op: OpId,
        ttl: Seconds,
    },
    Resumed {
        sandbox: SandboxId,
        op: OpId,
        deadline: Timestamp,
    },
    ResumeFailed {
        sandbox: SandboxId,
        op: OpId,
        failure: Failure,
    },
    SnapshotRequested {
        sandbox: SandboxId,
        op: OpId,
        name: Option<SnapshotName>,
        key: Option<Idempotency>,
    },
    SnapshotTaken {
        sandbox: SandboxId,
        op: OpId,
        snapshot: SnapshotId,
        name: Option<SnapshotName>,
        vmm: VmmStamp,
    },
    ForkRequested {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        ttl: Seconds,
        key: Option<Idempotency>,
    },
    Forked {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        vmm: Option<VmmStamp>,
    },
    CaptureFailed {
        sandbox: SandboxId,
        op: OpId,
        failure: Failure,
        sealed: Vec<LayerId>,
    },
    RewindRequested {
        sandbox: SandboxId,
        op: OpId,
        snapshot: SnapshotId,
    },
    Rewound {
        sandbox: SandboxId,
        op: OpId,
    },
    TimeoutSet {
        sandbox: SandboxId,
        deadline: Timestamp,
    },
    KillRequested {
        sandbox: SandboxId,
        op: OpId,
        reason: EndReason,
        detail: Option<String>,
    },
    Killed {
        sandbox: SandboxId,
        op: OpId,
        reason: EndReason,
        detail: Option<String>,
        kept: Option<SnapshotId>,
    },
    SnapshotDeleted {
        snapshot: SnapshotId,
    },
    LayersUnlinked {
        layers: Vec<LayerId>,
    },
    MemoryWaived {
        sandbox: SandboxId,
        op: OpId,
    },
    EgressSet {
        sandbox: SandboxId,
        egress: Box<Egress>,
        offline: bool,
    },
    RetentionSet {
        sandbox: SandboxId,
        retention: Option<Seconds>,
    },
    Compacted {
        sandbox: SandboxId,
        run: Vec<LayerId>,
        merged: LayerId,
    },
    Unpinned {
        sandbox: SandboxId,
        disk: u8,
    },
    SnapshotAdded {
        #[serde(flatten, serialize_with = "as_event")]
        snapshot: Box<Snapshot>,
    },
    CommitRequested {
        snapshot: SnapshotId,
    },
    SnapshotCommitted {
        snapshot: SnapshotId,
        repository: String,
    },
    SnapshotWithdrawn {
        snapshot: SnapshotId,
    },
    BuildRequested {
        build: BuildId,
        order: Box<Order>,
    },
    BuildStarted {
        build: BuildId,
    },
    BuildFinished {
        build: BuildId,
    },
    BuildFailed {
        build: BuildId,
        step: Option<String>,
        message: String,
    },
    BuildsForgotten {
        builds: Vec<BuildId>,
    },
    SaveRequested {
        sandbox: SandboxId,
        op: OpId,
    },
    Saved {
        sandbox: SandboxId,
        op: OpId,
        vmm: VmmStamp,
    },
    MoveRequested {
        sandbox: SandboxId,
        op: OpId,
        to: Destination,
    },
    SpreadRequested {
        sandbox: SandboxId,
        op: OpId,
        moves: Vec<(SandboxId, Destination)>,
    },
    MoveHeld {
        sandbox: SandboxId,
        op: OpId,
    },
    MoveFailed {
        sandbox: SandboxId,
        op: OpId,
        failure: Failure,
    },
    MoveReaddressed {
        sandbox: SandboxId,
        op: OpId,
        url: String,
    },
    MovedOut {
        sandbox: SandboxId,
        op: OpId,
        epoch: u64,
        to: String,
        serial: u64,
    },
    MoveOverdue {
        sandbox: SandboxId,
        op: OpId,
    },
    MoveConfirmed {
        sandbox: SandboxId,
        op: OpId,
        failure: Option<Failure>,
    },
    MoveCleared {
        op: OpId,
    },
    MovedIn {
        op: OpId,
        #[serde(flatten)]
        arrival: Box<Arrival>,
    },
}

/// An event's JSON calls a snapshot's ID `snapshot`, as every other event does.
fn as_event<S: serde::Serializer>(of: &Snapshot, serializer: S) -> Result<S::Ok, S::Error> {
    use serde::ser::SerializeStruct;
    let mut fields = serializer.serialize_struct("Snapshot", 5)?;
    fields.serialize_field("snapshot", &of.id)?;
    fields.serialize_field("name", &of.name)?;
    fields.serialize_field("source", &of.source)?;
    fields.serialize_field("build", &of.build)?;
    fields.serialize_field("image", &of.image)?;
    fields.end()
}

impl Event {
    pub(crate) fn kind(&self) -> &'static str {
        self.header().0
    }
    pub(crate) fn sandboxes(&self) -> Vec<SandboxId> {
        let children = match self {
            Self::Forked { children, .. } => children.as_slice(),
            _ => &[],
        };
        self.header().1.into_iter().chain(children).copied().collect()
    }

    fn header(&self) -> (&'static str, Option<&SandboxId>) {
        match self {
            Self::CreateRequested { sandbox, .. } => ("create_requested", Some(sandbox)),
            Self::Started { sandbox, .. } => ("started", Some(sandbox)),
            Self::StartFailed { sandbox, .. } => ("start_failed", Some(sandbox)),
            Self::PauseRequested { sandbox, .. } => ("pause_requested", Some(sandbox)),
            Self::PauseCaptured { sandbox, .. } => ("pause_captured", Some(sandbox)),
            Self::Paused { sandbox, .. } => ("paused", Some(sandbox)),
            Self::ResumeRequested { sandbox, .. } => ("resume_requested", Some(sandbox)),
            Self::Resumed { sandbox, .. } => ("resumed", Some(sandbox)),
            Self::ResumeFailed { sandbox, .. } => ("resume_failed", Some(sandbox)),
            Self::SnapshotRequested { sandbox, .. } => ("snapshot_requested", Some(sandbox)),
            Self::SnapshotTaken { sandbox, .. } => ("snapshot_taken", Some(sandbox)),
            Self::ForkRequested { sandbox, .. } => ("fork_requested", Some(sandbox)),
            Self::Forked { sandbox, .. } => ("forked", Some(sandbox)),
            Self::CaptureFailed { sandbox, .. } => ("capture_failed", Some(sandbox)),
            Self::RewindRequested { sandbox, .. } => ("rewind_requested", Some(sandbox)),
            Self::Rewound { sandbox, .. } => ("rewound", Some(sandbox)),
            Self::TimeoutSet { sandbox, .. } => ("timeout_set", Some(sandbox)),
            Self::KillRequested { sandbox, .. } => ("kill_requested", Some(sandbox)),
            Self::Killed { sandbox, .. } => ("killed", Some(sandbox)),
            Self::SnapshotDeleted { .. } => ("snapshot_deleted", None),
            Self::LayersUnlinked { .. } => ("layers_unlinked", None),
            Self::MemoryWaived { sandbox, .. } => ("memory_waived", Some(sandbox)),
            Self::EgressSet { sandbox, .. } => ("egress_set", Some(sandbox)),
            Self::RetentionSet { sandbox, .. } => ("retention_set", Some(sandbox)),
            Self::Compacted { sandbox, .. } => ("compacted", Some(sandbox)),
            Self::Unpinned { sandbox, .. } => ("unpinned", Some(sandbox)),
            Self::SnapshotAdded { .. } => ("snapshot_added", None),
            Self::CommitRequested { .. } => ("commit_requested", None),
            Self::SnapshotCommitted { .. } => ("snapshot_committed", None),
            Self::SnapshotWithdrawn { .. } => ("snapshot_withdrawn", None),
            Self::BuildRequested { .. } => ("build_requested", None),
            Self::BuildStarted { .. } => ("build_started", None),
            Self::BuildFinished { .. } => ("build_finished", None),
            Self::BuildFailed { .. } => ("build_failed", None),
            Self::BuildsForgotten { .. } => ("builds_forgotten", None),
            Self::SaveRequested { sandbox, .. } => ("save_requested", Some(sandbox)),
            Self::Saved { sandbox, .. } => ("saved", Some(sandbox)),
            Self::MoveRequested { sandbox, .. } => ("move_requested", Some(sandbox)),
            Self::SpreadRequested { sandbox, .. } => ("spread_requested", Some(sandbox)),
            Self::MoveHeld { sandbox, .. } => ("move_held", Some(sandbox)),
            Self::MoveFailed { sandbox, .. } => ("move_failed", Some(sandbox)),
            Self::MoveReaddressed { sandbox, .. } => ("move_readdressed", Some(sandbox)),
            Self::MovedOut { sandbox, .. } => ("moved_out", Some(sandbox)),
            Self::MoveOverdue { sandbox, .. } => ("move_overdue", Some(sandbox)),
            Self::MoveConfirmed { sandbox, .. } => ("move_confirmed", Some(sandbox)),
            Self::MoveCleared { .. } => ("move_cleared", None),
            Self::MovedIn { arrival, .. } => ("moved_in", Some(&arrival.passport.sandbox)),
        }
    }
}
