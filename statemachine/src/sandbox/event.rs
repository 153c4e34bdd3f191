//! What happens to a sandbox, and which transition each event is.

use super::{capture, create, fork, kill, pause, resume, rewind, save, sleep, snapshot};
use crate::{
    Afterwards, Destination, Egress, Failure, Finished, Idempotency, Idle, Image, Incident, LayerId, OpId,
    Owner, Part, Phase, Sandbox, SandboxId, Seconds, SnapshotId, SnapshotName, Spec, State, Template,
    Timestamp, VmmStamp, is_default,
};

#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum PauseCause {
    Requested,
    Expired,
    Shutdown,
    Move,
}

#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    Requested,
    Expired,
    /// The guest powered off, rebooted or panicked.
    GuestStopped,
    /// Its first VM did not start.
    StartFailed,
    VmCrashed,
    /// The host's kernel killed its VMM for memory.
    HostOutOfMemory,
    /// The host restarted while it ran.
    HostRestarted,
    /// The block daemon died, and its devices could not be recovered.
    BlockDaemonLost,
    /// It stopped, or its VMM died, after a read or write of its disk or memory had failed.
    StorageFailed,
}

impl EndReason {
    /// Whether the platform is to blame, and not the client or the code in the guest.
    pub fn is_platform_fault(self) -> bool {
        !matches!(self, Self::Requested | Self::Expired | Self::GuestStopped)
    }
}

/// A sandbox's transition. With `disk_only`, an operation leaves memory out.
#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SandboxEvent {
    /// A sandbox begins, from `template`'s image or, without a template, from `image`.
    CreateRequested {
        sandbox: SandboxId,
        op: OpId,
        template: Option<Template>,
        image: Option<Box<Image>>,
        spec: Box<Spec>,
        ttl: Seconds,
        key: Option<Idempotency>,
        #[serde(skip_serializing_if = "is_default")]
        owner: Owner,
    },
    /// A created or forked sandbox runs.
    Started { sandbox: SandboxId, op: OpId, deadline: Timestamp },
    /// Its first VM did not start, and the sandbox has ended.
    StartFailed { sandbox: SandboxId, op: OpId, reason: EndReason, failure: Failure },
    /// A pause begins.
    PauseRequested {
        sandbox: SandboxId,
        op: OpId,
        cause: PauseCause,
        #[serde(skip_serializing_if = "is_default")]
        disk_only: bool,
        /// Whether the node's next start resumes it.
        #[serde(skip_serializing_if = "is_default")]
        until_restart: bool,
    },
    /// The guest is saved. From here the pause cannot fail.
    PauseCaptured { sandbox: SandboxId, op: OpId, vmm: VmmStamp },
    /// The VM is gone.
    Paused { sandbox: SandboxId, op: OpId },
    /// A resume begins.
    ResumeRequested {
        sandbox: SandboxId,
        op: OpId,
        ttl: Seconds,
        #[serde(skip_serializing_if = "is_default")]
        disk_only: bool,
    },
    /// A resumed or rewound sandbox runs.
    Resumed { sandbox: SandboxId, op: OpId, deadline: Timestamp },
    /// The sandbox stays paused.
    ResumeFailed { sandbox: SandboxId, op: OpId, failure: Failure },
    /// A snapshot begins.
    SnapshotRequested {
        sandbox: SandboxId,
        op: OpId,
        name: Option<SnapshotName>,
        key: Option<Idempotency>,
        #[serde(skip_serializing_if = "is_default")]
        disk_only: bool,
    },
    /// The snapshot exists, in place of any other of its name.
    SnapshotTaken {
        sandbox: SandboxId,
        op: OpId,
        snapshot: SnapshotId,
        name: Option<SnapshotName>,
        vmm: VmmStamp,
    },
    /// A fork begins. Those of its children that are in `moves` are to start on other nodes.
    ForkRequested {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        ttl: Seconds,
        key: Option<Idempotency>,
        #[serde(skip_serializing_if = "is_default")]
        moves: Vec<(SandboxId, Destination)>,
    },
    /// The children exist and are starting. `vmm` is absent when the parent was paused or asleep.
    Forked { sandbox: SandboxId, op: OpId, children: Vec<SandboxId>, vmm: Option<VmmStamp> },
    /// A pause, snapshot, fork or sleep failed, and the guest runs on.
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
    /// The sandbox's egress policy is replaced.
    EgressSet { sandbox: SandboxId, egress: Box<Egress>, offline: bool },
    /// How long the sandbox is kept once paused is replaced.
    RetentionSet { sandbox: SandboxId, retention: Option<Seconds> },
    /// One layer takes the place of a run in one of the sandbox's chains.
    Compacted { sandbox: SandboxId, run: Vec<LayerId>, merged: LayerId },
    /// The VM has let go of the layers that compaction took out of this disk.
    Unpinned { sandbox: SandboxId, disk: u8 },
    /// A save begins.
    SaveRequested { sandbox: SandboxId, op: OpId },
    /// The sandbox has a new checkpoint, and runs on.
    Saved { sandbox: SandboxId, op: OpId, vmm: VmmStamp },
    /// Something has harmed or held up the guest.
    Incident {
        sandbox: SandboxId,
        #[serde(flatten)]
        incident: Incident,
    },
    /// The sandbox is to give its memory back.
    SleepRequested { sandbox: SandboxId, op: OpId },
    /// The guest is saved. From here the sleep cannot fail. Unless it is `idle`, it wakes as soon as there is room.
    SleepCaptured {
        sandbox: SandboxId,
        op: OpId,
        vmm: VmmStamp,
        #[serde(skip_serializing_if = "is_default")]
        idle: Option<Idle>,
    },
    /// Its VMM is gone.
    Slept { sandbox: SandboxId, op: OpId },
    /// A wake begins.
    WakeRequested { sandbox: SandboxId, op: OpId },
    /// The guest is loaded, and may run.
    Woke { sandbox: SandboxId, op: OpId },
    /// The sandbox stays asleep.
    WakeFailed { sandbox: SandboxId, op: OpId, failure: Failure },
}

impl SandboxEvent {
    pub fn sandbox(&self) -> SandboxId {
        let (Self::CreateRequested { sandbox, .. }
        | Self::Started { sandbox, .. }
        | Self::StartFailed { sandbox, .. }
        | Self::PauseRequested { sandbox, .. }
        | Self::PauseCaptured { sandbox, .. }
        | Self::Paused { sandbox, .. }
        | Self::ResumeRequested { sandbox, .. }
        | Self::Resumed { sandbox, .. }
        | Self::ResumeFailed { sandbox, .. }
        | Self::SnapshotRequested { sandbox, .. }
        | Self::SnapshotTaken { sandbox, .. }
        | Self::ForkRequested { sandbox, .. }
        | Self::Forked { sandbox, .. }
        | Self::CaptureFailed { sandbox, .. }
        | Self::RewindRequested { sandbox, .. }
        | Self::Rewound { sandbox, .. }
        | Self::TimeoutSet { sandbox, .. }
        | Self::KillRequested { sandbox, .. }
        | Self::Killed { sandbox, .. }
        | Self::EgressSet { sandbox, .. }
        | Self::RetentionSet { sandbox, .. }
        | Self::Compacted { sandbox, .. }
        | Self::Unpinned { sandbox, .. }
        | Self::SaveRequested { sandbox, .. }
        | Self::Incident { sandbox, .. }
        | Self::SleepRequested { sandbox, .. }
        | Self::SleepCaptured { sandbox, .. }
        | Self::Slept { sandbox, .. }
        | Self::WakeRequested { sandbox, .. }
        | Self::Woke { sandbox, .. }
        | Self::WakeFailed { sandbox, .. }
        | Self::Saved { sandbox, .. }) = *self;
        sandbox
    }

    /// The operation that it is the first event of, if a client can ask for that.
    pub fn begins(&self) -> Option<OpId> {
        match *self {
            Self::CreateRequested { op, .. }
            | Self::PauseRequested { op, .. }
            | Self::ResumeRequested { op, .. }
            | Self::SnapshotRequested { op, .. }
            | Self::ForkRequested { op, .. }
            | Self::RewindRequested { op, .. }
            | Self::KillRequested { op, .. } => Some(op),
            _ => None,
        }
    }

    pub(crate) fn is_possible(&self, state: &State) -> bool {
        let Some(Sandbox { phase, vm, asleep, .. }) = state.sandbox(self.sandbox()) else {
            let Self::CreateRequested { template, image, .. } = self else { return false };
            return image.is_some() || template.as_ref().is_some_and(|it| state.snapshot(it.id).is_some());
        };
        let is_settled = phase.op().is_none();
        let of = |op: &OpId| phase.op() == Some(*op);
        match (self, phase) {
            (Self::Started { op, .. } | Self::StartFailed { op, .. }, Phase::Creating { .. })
            | (Self::StartFailed { op, .. }, Phase::Moving { afterwards: Afterwards::Start(_), .. })
            | (Self::PauseCaptured { op, .. }, Phase::Pausing { captured: false, .. })
            | (Self::Paused { op, .. }, Phase::Pausing { captured: true, .. })
            | (Self::Resumed { op, .. } | Self::ResumeFailed { op, .. }, Phase::Resuming { .. })
            | (Self::SnapshotTaken { op, .. }, Phase::Snapshotting { .. })
            | (Self::Forked { op, .. }, Phase::Forking { .. })
            | (Self::Rewound { op, .. }, Phase::Rewinding { .. })
            | (Self::Killed { op, .. }, Phase::Killing { .. })
            | (Self::SleepCaptured { op, .. }, Phase::Sleeping { captured: false, .. })
            | (Self::Slept { op, .. }, Phase::Sleeping { captured: true, .. })
            | (Self::Woke { op, .. } | Self::WakeFailed { op, .. }, Phase::Waking { .. })
            | (Self::Saved { op, .. }, Phase::Saving { .. }) => of(op),
            (Self::CaptureFailed { op, .. }, _) => phase.capture() == Some(*op),
            (
                Self::PauseRequested { disk_only, .. } | Self::SnapshotRequested { disk_only, .. },
                Phase::Running,
            ) => !(*disk_only && *asleep),
            (Self::SaveRequested { .. } | Self::SleepRequested { .. }, Phase::Running) => !asleep,
            (Self::WakeRequested { .. }, Phase::Running) => *asleep,
            (Self::ResumeRequested { .. }, Phase::Paused) => true,
            (Self::RewindRequested { snapshot, .. }, _) => is_settled && state.snapshot(*snapshot).is_some(),
            (Self::ForkRequested { .. } | Self::KillRequested { .. }, _)
            | (Self::RetentionSet { .. } | Self::Compacted { .. }, _) => is_settled,
            (Self::TimeoutSet { .. } | Self::EgressSet { .. }, _) => phase.is_live(),
            (Self::Unpinned { .. } | Self::Incident { .. }, _) => vm.is_some(),
            _ => false,
        }
    }

    pub(crate) fn apply(&self, state: &mut State, at: Timestamp) -> Finished {
        let id = self.sandbox();
        if let Self::CreateRequested { op, key, .. }
        | Self::SnapshotRequested { op, key, .. }
        | Self::ForkRequested { op, key, .. } = self
        {
            state.open_receipt(*op, key.as_ref(), at);
        }
        match *self {
            Self::CreateRequested { op, ref template, ref image, ref spec, ttl, owner, .. } => {
                let origin =
                    create::Origin { template: template.clone(), image: image.as_deref().cloned(), owner };
                create::requested(state, at, id, op, origin, spec, ttl)
            }
            Self::Started { op, deadline, .. } => create::started(state, at, id, op, deadline),
            Self::StartFailed { op, ref failure, .. } => create::start_failed(state, at, id, op, failure),
            Self::PauseRequested { op, disk_only, until_restart, .. } => state.amend(id, |it| {
                (it.phase, it.disk_only, it.until_restart) =
                    (Phase::Pausing { op, captured: it.asleep }, disk_only, until_restart)
            }),
            Self::PauseCaptured { op, ref vmm, .. } => pause::captured(state, id, op, vmm),
            Self::Paused { op, .. } => pause::paused(state, at, id, op),
            Self::ResumeRequested { op, ttl, disk_only, .. } => {
                resume::requested(state, id, op, ttl, disk_only)
            }
            Self::Resumed { op, deadline, .. } => resume::resumed(state, id, op, deadline),
            Self::ResumeFailed { op, ref failure, .. } => resume::failed(state, at, id, op, failure),
            Self::SnapshotRequested { op, ref name, disk_only, .. } => state.amend(id, |it| {
                (it.phase, it.disk_only) = (Phase::Snapshotting { op, name: name.clone() }, disk_only)
            }),
            Self::SnapshotTaken { op, snapshot, ref name, ref vmm, .. } => {
                snapshot::taken(state, at, id, op, snapshot, name.clone(), vmm)
            }
            Self::ForkRequested { op, ref children, ttl, ref moves, .. } => {
                moves.iter().for_each(|(child, to)| state.open_move(*child, op, to));
                state.enter(id, Phase::Forking { op, children: children.clone(), ttl })
            }
            Self::Forked { op, ref vmm, .. } => fork::forked(state, at, id, op, vmm.as_ref()),
            Self::CaptureFailed { op, ref failure, ref sealed, .. } => {
                capture::undo(state, at, id, op, failure, sealed)
            }
            Self::RewindRequested { op, snapshot, .. } => rewind::requested(state, id, op, snapshot),
            Self::Rewound { op, .. } => rewind::rewound(state, id, op),
            Self::KillRequested { op, reason, ref detail, .. } => {
                state.enter(id, Phase::Killing { op, reason, detail: detail.clone() })
            }
            Self::Killed { op, kept, .. } => kill::killed(state, at, id, op, kept),
            Self::TimeoutSet { deadline, .. } => state.amend(id, |it| it.set_deadline(deadline)),
            Self::EgressSet { ref egress, offline, .. } => {
                state.amend(id, |it| (it.spec.egress, it.spec.offline) = ((**egress).clone(), offline))
            }
            Self::RetentionSet { retention, .. } => state.amend(id, |it| it.set_retention(retention, at)),
            Self::Compacted { ref run, merged, .. } => state.amend(id, |it| it.compact(run, merged)),
            Self::Unpinned { disk, .. } => {
                state.amend(id, |it| it.pinned.retain(|layer| layer.part != Part::Disk(disk)))
            }
            Self::SaveRequested { op, .. } => state.enter(id, Phase::Saving { op }),
            Self::Saved { op, ref vmm, .. } => save::saved(state, id, op, vmm),
            Self::SleepRequested { op, .. } => state.enter(id, Phase::Sleeping { op, captured: false }),
            Self::SleepCaptured { op, ref vmm, idle, .. } => sleep::captured(state, id, op, vmm, idle),
            Self::Slept { .. } => sleep::slept(state, id),
            Self::WakeRequested { op, .. } => state.enter(id, Phase::Waking { op }),
            Self::Woke { .. } => sleep::woke(state, at, id),
            Self::WakeFailed { .. } => sleep::wake_failed(state, id),
            Self::Incident { ref incident, .. } => {
                state.amend(id, |it| _ = it.incidents.insert(incident.cause, incident.count))
            }
        }
    }
}
