//! What a sandbox's VM is owed.

use crate::{Context, Image, LayerId, OpId, Phase, Sandbox, SandboxId, Sealed, Template, VmId};

/// A step for the sandboxes' executor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SandboxEffect {
    /// Start a VM. Report `Launched` or `LaunchFailed`.
    Launch(Launch),
    /// Save a VM. Report `Captured` or `CaptureFailed`.
    Capture(Capture),
    /// Remove whatever is left of a VM, or for a sleep, all but its network. Report `Released`.
    Release { sandbox: SandboxId, vm: VmId, keeps_network: bool },
}

/// The details of [`SandboxEffect::Launch`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub sandbox: SandboxId,
    pub vm: VmId,
    pub image: Image,
    pub template: Option<Template>,
    pub secure: bool,
    pub env: Option<Sealed>,
    pub context: Option<Box<Context>>,
    /// Whether the guest goes on from a sleep. It keeps its identity, and must not run before the report is journalled.
    pub wakes: bool,
}

/// The details of [`SandboxEffect::Capture`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capture {
    pub sandbox: SandboxId,
    pub vm: VmId,
    /// The operation, which names the new layers.
    pub op: OpId,
    /// The last checkpoint, on which the new layers go.
    pub base: Image,
    /// Disk layers that failed captures sealed since then. They must be made durable too.
    pub loose: Vec<LayerId>,
    /// Whether the VMM's record of changed pages cannot be trusted.
    pub full: bool,
    /// Whether the guest goes on afterwards. After a failure it always does.
    pub keep_running: bool,
    /// Whether memory is left out. The VMM's record of changed pages must then stay as it is.
    pub disk_only: bool,
}

impl Sandbox {
    /// The step that it is waiting for.
    pub fn owed(&self) -> Option<SandboxEffect> {
        let (id, vm) = (self.id, self.vm?);
        if let Some(op) = self.phase.capture() {
            return Some(SandboxEffect::Capture(Capture {
                sandbox: id,
                vm,
                op,
                base: self.checkpoint.clone(),
                loose: self.loose.clone(),
                full: self.capture_full,
                keep_running: !matches!(self.phase, Phase::Pausing { .. } | Phase::Sleeping { .. }),
                disk_only: self.disk_only,
            }));
        }
        match self.phase {
            Phase::Creating { .. } | Phase::Resuming { .. } | Phase::Waking { .. } => {
                Some(SandboxEffect::Launch(Launch {
                    sandbox: id,
                    vm,
                    image: if self.disk_only { self.disks_alone() } else { self.checkpoint.clone() },
                    template: self.template.clone(),
                    secure: self.spec.secure,
                    env: self.spec.env.clone(),
                    context: self.spec.context.clone(),
                    wakes: self.asleep,
                }))
            }
            Phase::Pausing { .. } | Phase::Rewinding { .. } | Phase::Killing { .. } => {
                Some(SandboxEffect::Release { sandbox: id, vm, keeps_network: false })
            }
            Phase::Sleeping { .. } => Some(SandboxEffect::Release { sandbox: id, vm, keeps_network: true }),
            _ => None,
        }
    }
}
