//! What the state owes the world. Effects are read off the state, never remembered.

use crate::{Context, Image, LayerId, OpId, Phase, SandboxId, Sealed, State, Template, VmId};

/// The most files in one [`Effect::Unlink`], which bounds the size of its event.
const UNLINK_BATCH: usize = 1024;

/// A step for an executor. Each must be safe to perform again after a crash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Start a VM. Report `Launched` or `LaunchFailed`.
    Launch(Launch),
    /// Save a VM. Report `Captured` or `CaptureFailed`.
    Capture(Capture),
    /// Remove whatever is left of a VM. Report `Released`.
    Release {
        /// Its owner.
        sandbox: SandboxId,
        /// The VM.
        vm: VmId,
    },
    /// Delete files, some of which may never have been written. Report `Unlinked`.
    Unlink(Vec<LayerId>),
}

/// The details of [`Effect::Launch`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The VM's owner.
    pub sandbox: SandboxId,
    /// The VM to start.
    pub vm: VmId,
    /// What to start it from.
    pub image: Image,
    /// What the sandbox was created from.
    pub template: Option<Template>,
    /// Whether its agent demands a token.
    pub secure: bool,
    /// Its commands' environment.
    pub env: Option<Sealed>,
    /// Its image's settings.
    pub context: Option<Box<Context>>,
}

/// The details of [`Effect::Capture`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capture {
    /// The VM's owner.
    pub sandbox: SandboxId,
    /// The VM to save.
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

impl State {
    /// The step that this sandbox is waiting for.
    pub fn owed(&self, id: SandboxId) -> Option<Effect> {
        let sandbox = self.sandbox(id)?;
        let vm = sandbox.vm?;
        if let Some(op) = sandbox.phase.capture() {
            return Some(Effect::Capture(Capture {
                sandbox: id,
                vm,
                op,
                base: sandbox.checkpoint.clone(),
                loose: sandbox.loose.clone(),
                full: sandbox.capture_full,
                keep_running: !matches!(sandbox.phase, Phase::Pausing { .. }),
                disk_only: sandbox.disk_only,
            }));
        }
        match sandbox.phase {
            Phase::Creating { .. } | Phase::Resuming { .. } => Some(Effect::Launch(Launch {
                sandbox: id,
                vm,
                image: if sandbox.disk_only { sandbox.disks_alone() } else { sandbox.checkpoint.clone() },
                template: sandbox.template.clone(),
                secure: sandbox.spec.secure,
                env: sandbox.spec.env.clone(),
                context: sandbox.spec.context.clone(),
            })),
            Phase::Pausing { .. } | Phase::Rewinding { .. } | Phase::Killing { .. } => {
                Some(Effect::Release { sandbox: id, vm })
            }
            _ => None,
        }
    }

    /// The deletion of files that nothing needs any more.
    pub fn owed_unlink(&self) -> Option<Effect> {
        let layers: Vec<_> = self.stored.garbage.iter().take(UNLINK_BATCH).copied().collect();
        (!layers.is_empty()).then_some(Effect::Unlink(layers))
    }
}
