//! A sandbox. Each transition's rule is in a file of its own.

pub(crate) mod capture;
pub(crate) mod command;
pub(crate) mod compact;
pub(crate) mod create;
pub(crate) mod disk_only;
pub(crate) mod effect;
pub(crate) mod event;
pub(crate) mod expire;
pub(crate) mod fork;
pub(crate) mod incident;
pub(crate) mod kill;
pub(crate) mod network;
pub(crate) mod pause;
pub(crate) mod restart;
pub(crate) mod resume;
pub(crate) mod rewind;
pub(crate) mod save;
pub(crate) mod sleep;
pub(crate) mod snapshot;

use std::collections::BTreeMap;

use crate::{
    Afterwards, Backoff, Context, Egress, EndReason, Finished, Idle, Image, IncidentCause, Ingress, LayerId,
    Millis, OpId, Owner, Refusal, SandboxId, Seconds, SnapshotId, SnapshotName, State, Summary, Timestamp,
    VmId, is_default,
};

/// A secret, encrypted with a key that is kept outside the journal. It is never printed.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("[sealed]")]
pub struct Sealed(pub Vec<u8>);

impl serde::Serialize for Sealed {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("[sealed]")
    }
}

/// What happens when a sandbox's time runs out.
#[derive(serde::Serialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    #[default]
    Pause,
    Kill,
}

/// What its creator chose for a sandbox. Forks inherit it.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Spec {
    /// The client's labels.
    pub metadata: BTreeMap<String, String>,
    /// Its commands' environment.
    pub env: Option<Sealed>,
    pub on_timeout: OnTimeout,
    /// Whether its agent demands a token.
    pub secure: bool,
    /// Whether its creator forbade it the internet.
    pub offline: bool,
    /// Its image's settings. A sandbox that is created without any takes its template's.
    #[serde(skip_serializing_if = "is_default")]
    pub context: Option<Box<Context>>,
    /// Its egress policy, unless it is `offline`, which denies all that is not allowed here.
    #[serde(skip_serializing_if = "is_default")]
    pub egress: Egress,
    /// Who may reach it.
    #[serde(skip_serializing_if = "is_default")]
    pub ingress: Ingress,
    /// If traffic resumes it, how long it then lives.
    #[serde(skip_serializing_if = "is_default")]
    pub auto_resume: Option<Seconds>,
    /// Whether the pause at its deadline saves its disks alone.
    #[serde(skip_serializing_if = "is_default")]
    pub expires_to_disk: bool,
    /// How long it is kept once paused, if not for ever.
    #[serde(skip_serializing_if = "is_default")]
    pub retention: Option<Seconds>,
}

/// The snapshot that a sandbox was created from, which may since have been deleted.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Template {
    pub id: SnapshotId,
    /// Its name at the time.
    pub name: Option<SnapshotName>,
}

/// Where a sandbox is in its life. Every phase but `Running`, `Paused` and `Moving` owes a step.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Phase {
    /// Its first VM is starting.
    Creating { op: OpId, ttl: Seconds },
    /// Its VM runs, unless it is asleep.
    Running,
    /// Its guest is being saved, and once `captured`, its VM removed.
    Pausing { op: OpId, captured: bool },
    /// It has no VM.
    Paused,
    /// A VM is starting from its checkpoint. Without a `ttl` the deadline stays.
    Resuming { op: OpId, ttl: Option<Seconds> },
    /// Its guest is being saved as a snapshot.
    Snapshotting { op: OpId, name: Option<SnapshotName> },
    /// Its guest is being saved for children to start from.
    Forking { op: OpId, children: Vec<SandboxId>, ttl: Seconds },
    /// Its VM is being removed, so that another can start from `target`.
    Rewinding { op: OpId, target: Box<Image> },
    /// Its VM is being removed for good.
    Killing { op: OpId, reason: EndReason, detail: Option<String> },
    /// Its guest is being saved as its checkpoint.
    Saving { op: OpId },
    /// It has no VM, and is held as it is until it is released to another node, or its move fails.
    Moving { op: OpId, afterwards: Afterwards },
    /// Its guest is being saved, and once `captured`, its VMM ended.
    Sleeping { op: OpId, captured: bool },
    /// A VMM is loading its checkpoint, into the network that it has kept.
    Waking { op: OpId },
}

impl Phase {
    /// The operation under way.
    pub fn op(&self) -> Option<OpId> {
        match *self {
            Self::Running | Self::Paused => None,
            Self::Creating { op, .. }
            | Self::Pausing { op, .. }
            | Self::Resuming { op, .. }
            | Self::Snapshotting { op, .. }
            | Self::Forking { op, .. }
            | Self::Rewinding { op, .. }
            | Self::Killing { op, .. }
            | Self::Saving { op }
            | Self::Sleeping { op, .. }
            | Self::Waking { op }
            | Self::Moving { op, .. } => Some(op),
        }
    }

    /// Whether the sandbox has started, and no operation has stopped it for good yet.
    pub fn is_live(&self) -> bool {
        matches!(self, Self::Running | Self::Sleeping { .. } | Self::Waking { .. })
            || self.capture().is_some()
    }

    /// The operation that is saving the guest.
    pub(crate) fn capture(&self) -> Option<OpId> {
        match *self {
            Self::Pausing { op, captured: false }
            | Self::Sleeping { op, captured: false }
            | Self::Snapshotting { op, .. }
            | Self::Forking { op, .. }
            | Self::Saving { op } => Some(op),
            _ => None,
        }
    }
}

/// A sandbox that has not ended.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub owner: Owner,
    #[serde(flatten)]
    pub phase: Phase,
    /// What it, or its ancestor, was created from.
    pub template: Option<Template>,
    pub spec: Spec,
    pub created_at: Timestamp,
    /// When it expires, unless it is paused.
    pub deadline: Timestamp,
    /// Its VM, from the request for one until nothing of it remains.
    pub vm: Option<VmId>,
    /// The last image that it started from or was saved to. With `loose` and `pinned`, it
    /// holds every layer that the VM's open devices read.
    pub checkpoint: Image,
    /// Whether the checkpoint is its own, and not just its template.
    pub(crate) saved: bool,
    /// Disk layers that failed or disk-only captures sealed on top of the checkpoint.
    pub(crate) loose: Vec<LayerId>,
    /// Whether a failed capture may have reset the VMM's record of changed pages.
    pub(crate) capture_full: bool,
    /// For a child that runs while its siblings still start: its lifetime, which has not begun,
    /// because its creator does not know of it yet.
    pub(crate) deferred_ttl: Option<Seconds>,
    /// How often pausing it has failed since its deadline, and when to try again.
    pub(crate) backoff: Option<Backoff>,
    /// When it was last paused, or its retention changed since.
    pub paused_at: Option<Timestamp>,
    /// Layers that have left its chains, and that its VM's devices may still read.
    pub(crate) pinned: Vec<LayerId>,
    /// Whether the operation under way leaves memory out.
    pub(crate) disk_only: bool,
    /// The counts that have been journalled since it last started or resumed.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) incidents: BTreeMap<IncidentCause, u64>,
    /// Whether a stop has paused it, or is pausing it, and the next start resumes it.
    #[serde(skip_serializing_if = "is_default")]
    pub until_restart: bool,
    /// Whether its guest has not run since its checkpoint, although clients see it running.
    #[serde(skip_serializing_if = "is_default")]
    pub asleep: bool,
    /// If it is asleep, and has nothing to do.
    #[serde(skip_serializing_if = "is_default")]
    pub idle: Option<Idle>,
    /// How long it last slept, if it was idle then.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) last_sleep: Option<Millis>,
}

impl Sandbox {
    /// What a client needs in order to use it.
    pub fn summary(&self) -> Summary {
        Summary {
            id: self.id,
            template: self.template.clone(),
            machine: self.checkpoint.machine,
            secure: self.spec.secure,
        }
    }

    /// Every file that it holds, those that an unfinished capture may write included.
    pub fn layers(&self) -> Vec<LayerId> {
        let others = self.loose.iter().chain(&self.pinned).copied();
        let mut layers: Vec<_> = self.checkpoint.layers().chain(others).collect();
        if let Some(op) = self.phase.capture() {
            layers.extend(self.checkpoint.capture_layers(op));
        }
        if let Phase::Rewinding { target, .. } = &self.phase {
            layers.extend(target.layers());
        }
        layers
    }
}

impl State {
    /// A sandbox that is running or paused, with no operation under way.
    pub(crate) fn settled(&self, id: SandboxId) -> Result<&Sandbox, Refusal> {
        let sandbox = self.sandbox(id).ok_or(Refusal::NoSandbox(id))?;
        match sandbox.phase {
            Phase::Running | Phase::Paused => Ok(sandbox),
            Phase::Killing { .. } => Err(Refusal::Killing(id)),
            _ => Err(Refusal::Busy(id)),
        }
    }

    /// A sandbox that is running, with no operation under way.
    pub(crate) fn running(&self, id: SandboxId) -> Result<&Sandbox, Refusal> {
        let sandbox = self.settled(id)?;
        match sandbox.phase {
            Phase::Paused if sandbox.until_restart => Err(Refusal::Busy(id)),
            Phase::Paused => Err(Refusal::Paused(id)),
            _ => Ok(sandbox),
        }
    }

    /// The same, if it can be saved now. Its disks alone are whole only once its guest has flushed them.
    pub(crate) fn capturable(&self, id: SandboxId, disk_only: bool) -> Result<&Sandbox, Refusal> {
        Some(self.running(id)?).filter(|it| !(disk_only && it.asleep)).ok_or(Refusal::Busy(id))
    }

    /// A sandbox that is running, and that no operation under way will stop.
    pub(crate) fn staying(&self, id: SandboxId) -> Result<&Sandbox, Refusal> {
        self.sandbox(id).filter(|sandbox| sandbox.stays_running()).map_or_else(|| self.running(id), Ok)
    }

    /// The sandbox that an executor's report is about, if that VM is still its own.
    pub(crate) fn running_in(&self, id: SandboxId, vm: VmId) -> Result<&Sandbox, Refusal> {
        self.sandbox(id).filter(|sandbox| sandbox.vm == Some(vm)).ok_or(Refusal::Stale)
    }

    pub(crate) fn enter(&mut self, id: SandboxId, phase: Phase) -> Finished {
        self.amend(id, |sandbox| sandbox.phase = phase)
    }

    /// A change to one sandbox that finishes no operation.
    pub(crate) fn amend(&mut self, id: SandboxId, change: impl FnOnce(&mut Sandbox)) -> Finished {
        self.update(id, change).and(None)
    }
}
