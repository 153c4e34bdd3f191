//! What can be asked of a sandbox, and which rule decides it.

use super::{
    capture, compact, create, expire, fork, incident, kill, network, pause, resume, rewind, snapshot,
};
use crate::{
    Actor, Decided, Decision, Destination, Egress, EndReason, Failure, Idempotency, Idle, Image, Incident,
    LayerId, OpId, Owner, PauseCause, Phase, Refusal, SandboxEvent, SandboxId, Seconds, SnapshotId,
    SnapshotName, Spec, State, Timestamp, VmId, VmmStamp,
};

/// What a new sandbox starts from.
#[derive(Clone, Debug)]
pub enum Source {
    /// A snapshot or template.
    Snapshot(SnapshotId),
    /// Layers that are already in place.
    Image(Image),
}

/// A request or report about a sandbox. With `disk_only`, a guest is saved without its memory, or
/// booted from its disks.
#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "the largest is also the most common")]
pub enum SandboxCommand {
    /// Start a new sandbox, which lives for `ttl` once it runs.
    Create {
        sandbox: SandboxId,
        op: OpId,
        owner: Owner,
        source: Source,
        spec: Spec,
        ttl: Seconds,
        key: Option<Idempotency>,
    },
    /// Save a running sandbox and end its VM.
    Pause { sandbox: SandboxId, op: OpId, cause: PauseCause, disk_only: bool },
    /// Have the sandbox run for at least `ttl`, resuming it if it is paused.
    Connect { sandbox: SandboxId, op: OpId, ttl: Seconds, disk_only: bool },
    /// Resume a paused sandbox, and refuse a running one.
    Resume { sandbox: SandboxId, op: OpId, ttl: Seconds, disk_only: bool },
    /// Have a running sandbox run for at least `ttl`, and refuse a paused one.
    Refresh { sandbox: SandboxId, ttl: Seconds },
    /// Replace a running sandbox's deadline.
    SetTimeout { sandbox: SandboxId, ttl: Seconds },
    /// Save a running sandbox as a snapshot.
    Snapshot {
        sandbox: SandboxId,
        op: OpId,
        name: Option<SnapshotName>,
        key: Option<Idempotency>,
        disk_only: bool,
    },
    /// Start copies of a sandbox, those in `moves` on other nodes. A paused one is forked, unwoken,
    /// only if `allow_paused`.
    Fork {
        sandbox: SandboxId,
        op: OpId,
        children: Vec<SandboxId>,
        moves: Vec<(SandboxId, Destination)>,
        ttl: Seconds,
        allow_paused: bool,
        key: Option<Idempotency>,
    },
    /// Take a sandbox back to one of its own snapshots.
    Rewind { sandbox: SandboxId, op: OpId, snapshot: SnapshotId },
    /// End a sandbox.
    Kill { sandbox: SandboxId, op: OpId },
    /// Replace a running sandbox's egress policy.
    SetEgress { sandbox: SandboxId, egress: Egress, offline: bool },
    /// Replace how long a sandbox is kept once paused. Without a limit it is kept for ever.
    SetRetention { sandbox: SandboxId, retention: Option<Seconds> },
    /// `merged` is durable, and reads as `run` does. With `shared`, another sandbox holds it already.
    Compact { sandbox: SandboxId, run: Vec<LayerId>, merged: LayerId, shared: bool },
    /// The VM's device for this disk reads the disk's present chain, and no other layer.
    Unpin { sandbox: SandboxId, vm: VmId, disk: u8 },
    /// The VM runs, and its agent has its identity. For a wake, the guest is loaded and stopped.
    Launched { sandbox: SandboxId, vm: VmId },
    /// The VM did not start, and nothing of it remains.
    LaunchFailed { sandbox: SandboxId, vm: VmId, failure: Failure },
    /// All of the operation's layers are durable.
    Captured { sandbox: SandboxId, op: OpId, vmm: VmmStamp },
    /// The same for a sleep, of a guest that was idle when it was stopped.
    CapturedIdle { sandbox: SandboxId, op: OpId, vmm: VmmStamp, idle: Idle },
    /// The capture failed and the guest runs on. The disk layers in `sealed` were made all the same.
    CaptureFailed { sandbox: SandboxId, op: OpId, failure: Failure, sealed: Vec<LayerId> },
    /// Nothing of the VM remains.
    Released { sandbox: SandboxId, vm: VmId },
    /// Something has harmed or held up the guest.
    Incident { sandbox: SandboxId, vm: VmId, incident: Incident },
    /// The VM, or something it cannot run without, is gone.
    VmLost { sandbox: SandboxId, vm: VmId, op: OpId, reason: EndReason, detail: Option<String> },
}

impl SandboxCommand {
    pub fn sandbox(&self) -> SandboxId {
        let (Self::Create { sandbox, .. }
        | Self::Pause { sandbox, .. }
        | Self::Connect { sandbox, .. }
        | Self::Resume { sandbox, .. }
        | Self::Refresh { sandbox, .. }
        | Self::SetTimeout { sandbox, .. }
        | Self::Snapshot { sandbox, .. }
        | Self::Fork { sandbox, .. }
        | Self::Rewind { sandbox, .. }
        | Self::Kill { sandbox, .. }
        | Self::SetEgress { sandbox, .. }
        | Self::SetRetention { sandbox, .. }
        | Self::Compact { sandbox, .. }
        | Self::Unpin { sandbox, .. }
        | Self::Launched { sandbox, .. }
        | Self::LaunchFailed { sandbox, .. }
        | Self::Captured { sandbox, .. }
        | Self::CapturedIdle { sandbox, .. }
        | Self::CaptureFailed { sandbox, .. }
        | Self::Released { sandbox, .. }
        | Self::Incident { sandbox, .. }
        | Self::VmLost { sandbox, .. }) = *self;
        sandbox
    }

    /// The operation that it asks for, if a client can send it.
    pub fn begins(&self) -> Option<OpId> {
        match *self {
            Self::Create { op, .. }
            | Self::Pause { op, .. }
            | Self::Connect { op, .. }
            | Self::Resume { op, .. }
            | Self::Snapshot { op, .. }
            | Self::Fork { op, .. }
            | Self::Rewind { op, .. }
            | Self::Kill { op, .. } => Some(op),
            _ => None,
        }
    }

    pub(crate) fn decide(self, state: &State, now: Timestamp, actor: &Actor) -> Decided {
        if let Some(again) = self.begins().and_then(|op| state.answer_again(op)) {
            return Ok(again);
        }
        if let Self::Create { key: Some(key), .. }
        | Self::Snapshot { key: Some(key), .. }
        | Self::Fork { key: Some(key), .. } = &self
            && let Some(repeat) = state.repeat(key)
        {
            return repeat;
        }
        let id = self.sandbox();
        if actor.is_client() && state.sandbox(id).is_some_and(|it| !it.owner.is_client()) {
            return Err(Refusal::NoSandbox(id));
        }
        match self {
            Self::Create { sandbox, op, owner, source, spec, ttl, key } => {
                let ((template, image), spec) = (create::decide(state, id, source)?, Box::new(spec));
                Ok(Decision::begin(
                    op,
                    [SandboxEvent::CreateRequested { sandbox, op, template, image, spec, ttl, key, owner }],
                ))
            }
            Self::Pause { op, cause, disk_only, .. } => pause::decide(state, id, op, cause, disk_only),
            Self::Connect { op, ttl, disk_only, .. } => match resume::decide_refresh(state, id, now + ttl) {
                Err(Refusal::Paused(_)) => resume::decide(state, id, op, ttl, disk_only),
                refreshed => refreshed,
            },
            Self::Resume { op, ttl, disk_only, .. } => resume::decide(state, id, op, ttl, disk_only),
            Self::Refresh { ttl, .. } => resume::decide_refresh(state, id, now + ttl),
            Self::SetTimeout { ttl, .. } => expire::decide_timeout(state, id, now + ttl),
            Self::Snapshot { op, name, key, disk_only, .. } => {
                snapshot::decide(state, id, op, name, key, disk_only)
            }
            Self::Fork { sandbox, op, children, moves, ttl, allow_paused, key } => {
                let forked = fork::decide(state, id, op, &children, &moves, allow_paused)?;
                let requested = SandboxEvent::ForkRequested { sandbox, op, children, ttl, key, moves };
                Ok(Decision::begin(op, [requested].into_iter().chain(forked)))
            }
            Self::Rewind { op, snapshot, .. } => rewind::decide(state, id, op, snapshot),
            Self::Kill { op, .. } => kill::decide(state, id, op, EndReason::Requested),
            Self::SetEgress { egress, offline, .. } => network::decide(state, id, egress, offline),
            Self::SetRetention { retention, .. } => expire::decide_retention(state, id, retention),
            Self::Compact { run, merged, shared, .. } => compact::decide(state, id, run, merged, shared),
            Self::Unpin { vm, disk, .. } => compact::decide_unpin(state, id, vm, disk),
            Self::Launched { sandbox, vm } => {
                let current = state.running_in(id, vm)?;
                Decision::report(match current.phase {
                    Phase::Creating { op, ttl } => {
                        Some(SandboxEvent::Started { sandbox, op, deadline: now + ttl })
                    }
                    Phase::Resuming { op, ttl } => Some(SandboxEvent::Resumed {
                        sandbox,
                        op,
                        deadline: ttl.map_or(current.deadline, |ttl| now + ttl),
                    }),
                    Phase::Waking { op } => Some(SandboxEvent::Woke { sandbox, op }),
                    _ => None,
                })
            }
            Self::LaunchFailed { sandbox, vm, failure } => {
                Decision::report(match state.running_in(id, vm)?.phase {
                    Phase::Creating { op, .. } => Some(create::failed(sandbox, op, failure)),
                    Phase::Resuming { op, .. } => Some(SandboxEvent::ResumeFailed { sandbox, op, failure }),
                    Phase::Waking { op } => Some(SandboxEvent::WakeFailed { sandbox, op, failure }),
                    _ => None,
                })
            }
            Self::Captured { op, vmm, .. } => Decision::report(capture::succeeded(state, id, op, vmm)),
            Self::CapturedIdle { sandbox, op, vmm, idle } => {
                let is_its =
                    state.sandbox(id).is_some_and(|it| it.phase == Phase::Sleeping { op, captured: false });
                Decision::report(is_its.then_some(SandboxEvent::SleepCaptured {
                    sandbox,
                    op,
                    vmm,
                    idle: Some(idle),
                }))
            }
            Self::CaptureFailed { op, failure, sealed, .. } => {
                Decision::report(capture::failed(state, id, op, failure, &sealed))
            }
            Self::Released { sandbox, vm } => {
                let current = state.running_in(id, vm)?;
                Decision::report(match &current.phase {
                    &Phase::Pausing { op, captured: true } => Some(SandboxEvent::Paused { sandbox, op }),
                    &Phase::Sleeping { op, captured: true } => Some(SandboxEvent::Slept { sandbox, op }),
                    &Phase::Rewinding { op, .. } => Some(SandboxEvent::Rewound { sandbox, op }),
                    Phase::Killing { op, reason, detail } => {
                        Some(kill::ending(current, *op, *reason, detail.clone()))
                    }
                    _ => None,
                })
            }
            Self::Incident { vm, incident, .. } => incident::decide(state, id, vm, incident),
            Self::VmLost { vm, op, reason, detail, .. } => {
                kill::decide_lost(state, id, vm, op, reason, detail)
            }
        }
    }
}
