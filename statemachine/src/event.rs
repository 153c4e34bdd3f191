//! What the journal records. These types are a stored format: see `codec` before changing one.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    Arrival, BuildId, Destination, Egress, Failure, Idempotency, Image, LayerId, OpId, Order, SandboxId,
    Seconds, Snapshot, SnapshotId, SnapshotName, Spec, Template, Timestamp, VmmStamp,
};

/// One entry of the journal.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// When it was decided.
    pub at: Timestamp,
    /// Who asked.
    pub actor: Actor,
    /// What happened.
    pub event: Event,
}

/// Who caused an event.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Actor {
    /// The node itself: its timer, its executors, its shutdown.
    Node,
    /// A client of the API.
    Client {
        /// The name, never the value, of its API key.
        key: String,
        /// Its address.
        peer: String,
    },
}

/// Why a sandbox was paused.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum PauseCause {
    /// A client asked.
    Requested,
    /// Its time ran out.
    Expired,
    /// The node was told to stop.
    Shutdown,
    /// It is moving to another node.
    Move,
}

/// Why a sandbox ended.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    /// A client asked.
    Requested,
    /// Its time ran out.
    Expired,
    /// The guest powered off, rebooted or panicked.
    GuestStopped,
    /// Its first VM did not start.
    StartFailed,
    /// Its VMM died.
    VmCrashed,
    /// The host's kernel killed its VMM for memory.
    HostOutOfMemory,
    /// The host restarted while it ran.
    HostRestarted,
    /// The block daemon died, and its devices could not be recovered.
    BlockDaemonLost,
}

impl EndReason {
    /// Whether the platform is to blame, and not the client or the code in the guest.
    pub fn is_platform_fault(self) -> bool {
        !matches!(self, Self::Requested | Self::Expired | Self::GuestStopped)
    }
}

/// A transition. Each `...Requested` is durable before a VM is touched, and each result is
/// durable, with the files it names, before a client hears of it.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(missing_docs, reason = "the fields are named for their types")]
pub enum Event {
    /// A sandbox begins, from `template`'s image or, without a template, from `image`.
    CreateRequested {
        sandbox: SandboxId,
        op: OpId,
        template: Option<Template>,
        image: Option<Box<Image>>,
        spec: Box<Spec>,
        ttl: Seconds,
        key: Option<Idempotency>,
    },
    /// A created or forked sandbox runs.
    Started { sandbox: SandboxId, op: OpId, deadline: Timestamp },
    /// Its first VM did not start, and the sandbox has ended.
    StartFailed { sandbox: SandboxId, op: OpId, reason: EndReason, failure: Failure },
    /// A pause begins.
    PauseRequested { sandbox: SandboxId, op: OpId, cause: PauseCause },
    /// The guest is saved. From here the pause cannot fail.
    PauseCaptured { sandbox: SandboxId, op: OpId, vmm: VmmStamp },
    /// The VM is gone.
    Paused { sandbox: SandboxId, op: OpId },
    /// A resume begins.
    ResumeRequested { sandbox: SandboxId, op: OpId, ttl: Seconds },
    /// A resumed or rewound sandbox runs.
    Resumed { sandbox: SandboxId, op: OpId, deadline: Timestamp },
    /// The sandbox stays paused.
    ResumeFailed { sandbox: SandboxId, op: OpId, failure: Failure },
    /// A snapshot begins.
    SnapshotRequested { sandbox: SandboxId, op: OpId, name: Option<SnapshotName>, key: Option<Idempotency> },
    /// The snapshot exists, in place of any other of its name.
    SnapshotTaken {
        sandbox: SandboxId,
        op: OpId,
        snapshot: SnapshotId,
        name: Option<SnapshotName>,
        vmm: VmmStamp,
    },
    /// A fork begins.
    ForkRequested {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        ttl: Seconds,
        key: Option<Idempotency>,
    },
    /// The children exist and are starting. `vmm` is absent when the parent was paused.
    Forked { sandbox: SandboxId, op: OpId, children: Vec<SandboxId>, vmm: Option<VmmStamp> },
    /// A pause, snapshot or fork failed, and the guest runs on.
    CaptureFailed { sandbox: SandboxId, op: OpId, failure: Failure, sealed: Vec<LayerId> },
    /// A rewind begins.
    RewindRequested { sandbox: SandboxId, op: OpId, snapshot: SnapshotId },
    /// The sandbox's later state is dropped. If it ran, it now resumes.
    Rewound { sandbox: SandboxId, op: OpId },
    /// The deadline moved.
    TimeoutSet { sandbox: SandboxId, deadline: Timestamp },
    /// An ending begins.
    KillRequested { sandbox: SandboxId, op: OpId, reason: EndReason, detail: Option<String> },
    /// The sandbox has ended. After a platform fault, `kept` is a snapshot of its last checkpoint.
    Killed {
        sandbox: SandboxId,
        op: OpId,
        reason: EndReason,
        detail: Option<String>,
        kept: Option<SnapshotId>,
    },
    /// A snapshot is deleted. Sandboxes started from it keep its layers.
    SnapshotDeleted { snapshot: SnapshotId },
    /// Files that nothing needed are deleted.
    LayersUnlinked { layers: Vec<LayerId> },
    /// The pause, snapshot or resume that was just requested leaves memory out.
    MemoryWaived { sandbox: SandboxId, op: OpId },
    /// The sandbox's way out is replaced.
    EgressSet { sandbox: SandboxId, egress: Box<Egress>, offline: bool },
    /// How long the sandbox is kept once paused is replaced.
    RetentionSet { sandbox: SandboxId, retention: Option<Seconds> },
    /// One layer takes the place of a run in one of the sandbox's chains.
    Compacted { sandbox: SandboxId, run: Vec<LayerId>, merged: LayerId },
    /// The VM has let go of the layers that compaction took out of this disk.
    Unpinned { sandbox: SandboxId, disk: u8 },
    /// A snapshot that was built, tagged or adopted exists, in place of any other of its name.
    SnapshotAdded {
        #[serde(flatten, serialize_with = "crate::snapshot::as_event")]
        snapshot: Box<Snapshot>,
    },
    /// A snapshot's way into the repository begins.
    CommitRequested { snapshot: SnapshotId },
    /// The repository with this ID has all of the snapshot.
    SnapshotCommitted { snapshot: SnapshotId, repository: String },
    /// A deleted snapshot is out of the repository.
    SnapshotWithdrawn { snapshot: SnapshotId },
    /// A build exists, and waits for its files.
    BuildRequested { build: BuildId, order: Box<Order> },
    /// Work on a build begins.
    BuildStarted { build: BuildId },
    /// A build is ready. Its snapshots were added just before.
    BuildFinished { build: BuildId },
    /// A build made nothing.
    BuildFailed { build: BuildId, step: Option<String>, message: String },
    /// The records of builds are dropped.
    BuildsForgotten { builds: Vec<BuildId> },
    /// A save begins.
    SaveRequested { sandbox: SandboxId, op: OpId },
    /// The sandbox has a new checkpoint, and runs on.
    Saved { sandbox: SandboxId, op: OpId, vmm: VmmStamp },
    /// A move begins. The sandbox goes on as it was.
    MoveRequested { sandbox: SandboxId, op: OpId, to: Destination },
    /// These children of the fork that was just requested are to start on other nodes.
    SpreadRequested { sandbox: SandboxId, op: OpId, moves: Vec<(SandboxId, Destination)> },
    /// A paused sandbox is held for its move. A running one is, from the move's own `Paused`.
    MoveHeld { sandbox: SandboxId, op: OpId },
    /// The sandbox stays here. If the move had paused it, it now resumes.
    MoveFailed { sandbox: SandboxId, op: OpId, failure: Failure },
    /// The node that the sandbox goes to has another URL.
    MoveReaddressed { sandbox: SandboxId, op: OpId, url: String },
    /// The release: the sandbox is no longer this node's, and node `to` alone may take it, at `epoch`.
    MovedOut { sandbox: SandboxId, op: OpId, epoch: u64, to: String, serial: u64 },
    /// A fork names this child, though its node has not yet confirmed it.
    MoveOverdue { sandbox: SandboxId, op: OpId },
    /// The new owner has journalled the sandbox. With a `failure`, it did not start there.
    MoveConfirmed { sandbox: SandboxId, op: OpId, failure: Option<Failure> },
    /// Nothing of an operation's moves is in the repository any more.
    MoveCleared { op: OpId },
    /// A sandbox has come from another node. Unless it was paused there, it now starts.
    MovedIn {
        op: OpId,
        #[serde(flatten)]
        arrival: Box<Arrival>,
    },
}

impl Event {
    /// The event's name, as in its JSON form.
    pub fn kind(&self) -> &'static str {
        self.header().0
    }

    /// The sandbox that the event is about, and the children of a fork once they exist.
    pub fn sandboxes(&self) -> Vec<SandboxId> {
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
