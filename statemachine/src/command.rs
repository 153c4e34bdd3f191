//! What the reducer can be asked, and how it says no.

use crate::{
    Actor, BuildCommand, BuildId, CommitCommand, Decision, HostCommand, Lane, MoveCommand, NoRoom, OpId,
    PackCommand, SandboxCommand, SandboxId, SnapshotCommand, SnapshotId,
};

/// A client's request, an executor's report, or the passing of time. New IDs must be random.
#[derive(Clone, Debug, derive_more::From)]
#[allow(clippy::large_enum_variant, reason = "the largest is also the most common")]
pub enum Command {
    Sandbox(SandboxCommand),
    Snapshot(SnapshotCommand),
    Commit(CommitCommand),
    Build(BuildCommand),
    Move(MoveCommand),
    Host(HostCommand),
    Pack(PackCommand),
    /// The time that [`Live::due`](crate::Live::due) gave has come. New IDs derive from `seed`.
    #[from(skip)]
    Timer {
        lane: Lane,
        seed: OpId,
    },
}

impl Command {
    /// Whether it must work on a full disk, since it gives back space or is a step towards that.
    pub fn is_urgent(&self) -> bool {
        matches!(
            self,
            Self::Sandbox(SandboxCommand::Kill { .. })
                | Self::Snapshot(SnapshotCommand::Delete { .. })
                | Self::Build(BuildCommand::DeleteTemplate { .. })
                | Self::Host(HostCommand::SetDraining { .. })
        )
    }
}

/// What a rule gives.
pub(crate) type Decided = Result<Decision, Refusal>;

impl Actor {
    pub(crate) fn is_client(&self) -> bool {
        *self != Self::Node
    }
}

/// Why a command was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("sandbox {0} was not found")]
    NoSandbox(SandboxId),
    #[error("snapshot {0} was not found")]
    NoSnapshot(SnapshotId),
    /// Another operation holds the sandbox. Ask again after its next event.
    #[error("sandbox {0} is busy with another operation")]
    Busy(SandboxId),
    #[error("sandbox {0} is paused")]
    Paused(SandboxId),
    #[error("sandbox {0} is already running")]
    Running(SandboxId),
    #[error("sandbox {0} is being killed")]
    Killing(SandboxId),
    #[error("snapshot {0} was not taken from this sandbox")]
    ForeignSnapshot(SnapshotId),
    #[error("{0} is a built-in template, and cannot be replaced or deleted")]
    BuiltIn(String),
    #[error("the idempotency key was already used for a different request")]
    KeyMismatch,
    /// An ID that should be new is in use, or a fork has no children.
    #[error("the command's new IDs are missing or already in use")]
    BadIds,
    #[error("the reported step is no longer owed")]
    Stale,
    #[error("template {0} was not found")]
    NoTemplate(String),
    #[error("build {0} was not found")]
    NoBuild(BuildId),
    #[error("build {0} has already started or ended")]
    BuildMovedOn(BuildId),
    #[error("an identical build is in flight")]
    IdenticalBuild(BuildId),
    #[error("the maximum number of concurrent builds, {0}, are waiting or building")]
    TooManyBuilds(usize),
    #[error(transparent)]
    NoRoom(#[from] NoRoom),
    /// The node takes no sandbox from another, since that would undo the pauses with which it stops.
    #[error("the node is stopping")]
    Stopping,
}
