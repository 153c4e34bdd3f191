//! What the reducer can be asked, and how it says no.

use crate::{
    Arrival, BuildId, Destination, Egress, EndReason, Failure, Idempotency, Image, LayerId, OnTimeout, OpId,
    Order, PauseCause, Product, SandboxId, Seconds, Snapshot, SnapshotId, SnapshotName, Spec, VmId, VmmStamp,
};

/// What a new sandbox starts from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A snapshot or template.
    Snapshot(SnapshotId),
    /// Layers that are already in place.
    Image(Image),
}

/// A client's request, the passing of time, or an executor's report. New IDs must be random.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are named for their types")]
#[allow(clippy::large_enum_variant, reason = "boxing `Create`'s fields would break its callers")]
pub enum Command {
    /// Start a new sandbox, which lives for `ttl` once it runs.
    Create {
        sandbox: SandboxId,
        op: OpId,
        source: Source,
        spec: Spec,
        ttl: Seconds,
        key: Option<Idempotency>,
    },
    /// Save a running sandbox and end its VM.
    Pause { sandbox: SandboxId, op: OpId, cause: PauseCause },
    /// Have the sandbox run for at least `ttl`, resuming it if it is paused.
    Connect { sandbox: SandboxId, op: OpId, ttl: Seconds },
    /// Resume a paused sandbox, and refuse a running one.
    Resume { sandbox: SandboxId, op: OpId, ttl: Seconds },
    /// Replace a running sandbox's deadline.
    SetTimeout { sandbox: SandboxId, ttl: Seconds },
    /// Save a running sandbox as a snapshot.
    Snapshot { sandbox: SandboxId, op: OpId, name: Option<SnapshotName>, key: Option<Idempotency> },
    /// Start copies of a sandbox. A paused one is forked, unwoken, only if `allow_paused`.
    Fork {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        ttl: Seconds,
        allow_paused: bool,
        key: Option<Idempotency>,
    },
    /// Take a sandbox back to one of its own snapshots.
    Rewind { sandbox: SandboxId, op: OpId, snapshot: SnapshotId },
    /// End a sandbox.
    Kill { sandbox: SandboxId, op: OpId },
    /// Delete snapshots, all or none.
    DeleteSnapshots { snapshots: Vec<SnapshotId> },
    /// Time has passed: expire whoever is due for `action`. Their operations' IDs derive from `seed`.
    Tick { seed: OpId, action: OnTimeout },
    /// The VM runs, and its agent has its identity.
    Launched { sandbox: SandboxId, vm: VmId },
    /// The VM did not start, and nothing of it remains.
    LaunchFailed { sandbox: SandboxId, vm: VmId, failure: Failure },
    /// All of the operation's layers are durable.
    Captured { sandbox: SandboxId, op: OpId, vmm: VmmStamp },
    /// The capture failed and the guest runs on. The disk layers in `sealed` were made all the same.
    CaptureFailed { sandbox: SandboxId, op: OpId, failure: Failure, sealed: Vec<LayerId> },
    /// Nothing of the VM remains.
    Released { sandbox: SandboxId, vm: VmId },
    /// The VM, or something it cannot run without, is gone.
    VmLost { sandbox: SandboxId, vm: VmId, op: OpId, reason: EndReason, detail: Option<String> },
    /// These files are deleted.
    Unlinked { layers: Vec<LayerId> },
    /// As `Pause`, but save its disks alone.
    PauseDisk { sandbox: SandboxId, op: OpId },
    /// As `Snapshot`, but save its disks alone.
    SnapshotDisk { sandbox: SandboxId, op: OpId, name: Option<SnapshotName>, key: Option<Idempotency> },
    /// As `Connect`, but boot a paused sandbox from its disks, and drop its saved memory.
    Boot { sandbox: SandboxId, op: OpId, ttl: Seconds },
    /// Replace a running sandbox's way out.
    SetEgress { sandbox: SandboxId, egress: Egress, offline: bool },
    /// Replace how long a sandbox is kept once paused. Without a limit it is kept for ever.
    SetRetention { sandbox: SandboxId, retention: Option<Seconds> },
    /// `merged` is durable, and reads as `run` does. With `shared`, another sandbox holds it already.
    Compact { sandbox: SandboxId, run: Vec<LayerId>, merged: LayerId, shared: bool },
    /// The VM's device for this disk reads the disk's present chain, and no other layer.
    Unpin { sandbox: SandboxId, vm: VmId, disk: u8 },
    /// Give a snapshot's guest more names, in place of their holders. The new IDs derive from `seed`.
    Tag { snapshot: SnapshotId, seed: OpId, names: Vec<SnapshotName> },
    /// A snapshot is about to be written to the repository.
    BeginCommit { snapshot: SnapshotId },
    /// All of a snapshot is in the repository with this ID.
    Committed { snapshot: SnapshotId, repository: String },
    /// A deleted snapshot is out of the repository.
    Withdrawn { snapshot: SnapshotId },
    /// Take in a snapshot from the repository, whose layers are in place.
    Adopt { snapshot: Box<Snapshot>, repository: String },
    /// Note a build, which waits for its files.
    RequestBuild { build: BuildId, order: Order },
    /// Work on a waiting build begins.
    StartBuild { build: BuildId },
    /// A build has succeeded. The IDs of its snapshots derive from `seed`.
    FinishBuild { build: BuildId, seed: OpId, product: Product },
    /// A build has failed, or will never start.
    FailBuild { build: BuildId, step: Option<String>, message: String },
    /// Drop the records of builds. Their snapshots stay.
    ForgetBuilds { builds: Vec<BuildId> },
    /// Make a running sandbox's present its checkpoint.
    Save { sandbox: SandboxId, op: OpId },
    /// Hand a sandbox to another node. The operation ends with the release.
    Move { sandbox: SandboxId, op: OpId, to: Destination },
    /// As `Fork`, but those of its `children` that are in `moves` start on other nodes.
    Spread {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        moves: Vec<(SandboxId, Destination)>,
        ttl: Seconds,
        allow_paused: bool,
        key: Option<Idempotency>,
    },
    /// Pause a sandbox that is to move, unless it is paused, and let nothing change it.
    Hold { sandbox: SandboxId, op: OpId },
    /// The repository has all of a held sandbox: give it up, for good.
    Release { sandbox: SandboxId, op: OpId },
    /// Give up a move before its release.
    Abandon { sandbox: SandboxId, op: OpId, failure: Failure },
    /// A released sandbox is in its new owner's journal. With a `failure`, it did not start there.
    Confirmed { sandbox: SandboxId, op: OpId, failure: Option<Failure> },
    /// A fork waits no longer for the confirmation of this child.
    Overdue { sandbox: SandboxId },
    /// Nothing of an operation's moves is in the repository any more.
    Cleared { op: OpId },
    /// Take a sandbox that was released to this node. Its layers are in place, and new unless `shared`.
    Arrive { op: OpId, arrival: Box<Arrival>, shared: Vec<LayerId> },
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// No such sandbox, or it has ended.
    #[error("sandbox {0} was not found")]
    NoSandbox(SandboxId),
    /// No such snapshot.
    #[error("snapshot {0} was not found")]
    NoSnapshot(SnapshotId),
    /// Another operation holds the sandbox. Ask again after its next event.
    #[error("sandbox {0} is busy with another operation")]
    Busy(SandboxId),
    /// The command needs a running sandbox.
    #[error("sandbox {0} is paused")]
    Paused(SandboxId),
    /// The command needs a paused sandbox.
    #[error("sandbox {0} is already running")]
    Running(SandboxId),
    /// The sandbox is on its way out.
    #[error("sandbox {0} is being killed")]
    Killing(SandboxId),
    /// A rewind named a snapshot of another sandbox.
    #[error("snapshot {0} was not taken from this sandbox")]
    ForeignSnapshot(SnapshotId),
    /// The name or snapshot belongs to a template that the node builds.
    #[error("{0} is a built-in template, and cannot be replaced or deleted")]
    BuiltIn(String),
    /// The idempotency key was first used for a different request.
    #[error("the idempotency key was already used for a different request")]
    KeyMismatch,
    /// An ID that should be new is in use, or a fork has no children.
    #[error("the command's new IDs are missing or already in use")]
    BadIds,
    /// An executor reported on a step that is no longer owed.
    #[error("the reported step is no longer owed")]
    Stale,
    /// No such build.
    #[error("build {0} was not found")]
    NoBuild(BuildId),
    /// The build is past the status that the command needs.
    #[error("build {0} has already started or ended")]
    BuildMovedOn(BuildId),
}
