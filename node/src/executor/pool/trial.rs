//! Whether a template's memory runs here. One from another platform is tried out, as a standby that nobody gets,
//! so that no create has to fail to find that out.

use std::{collections::HashMap, sync::Arc};

use aenv_protocol::cluster::Platform;
use aenv_statemachine::{LayerId, Snapshot};
use aenv_vmm::Incompatible;
use tokio::sync::OnceCell;

use crate::{
    executor::{Executor, ending, launch::LaunchError, platform},
    secrets::new_id,
};

type Verdict = Result<(), Incompatible>;

/// By the saved state, and the platform that it was tried on. One that fails for another reason has no verdict.
pub(super) type Trials = HashMap<(LayerId, Platform), Arc<OnceCell<Option<Verdict>>>>;

impl Executor {
    /// Only a template that `can_boot` in place of its memory is worth a trial. Any other is left to its creates.
    pub(crate) async fn check_memory(
        self: &Arc<Self>,
        template: &Snapshot,
        can_boot: impl Fn() -> bool,
    ) -> Verdict {
        let Some(memory) = &template.image.memory else { return Ok(()) };
        let here = self.restorer(&memory.vmm)?.stamp.platform();
        if here == platform(&memory.vmm) || !can_boot() {
            return Ok(());
        }
        let key = (memory.vm_state, here);
        let trial = self.pools.trials.lock().entry(key.clone()).or_default().clone();
        if let Some(Some(verdict)) = trial.get() {
            return verdict.clone();
        }
        let (executor, template) = (self.clone(), template.clone());
        // In a task of its own, since a client that hangs up must leave no VM behind.
        let tried = self.pools.tasks.spawn(async move {
            let verdict = trial.get_or_init(async || executor.try_out(&template).await.ok()).await.clone();
            executor.pools.trials.lock().retain(|it, cell| *it != key || !matches!(cell.get(), Some(None)));
            verdict
        });
        // A trial that failed for another reason leaves it to the create to say why.
        tried.await.ok().flatten().unwrap_or(Ok(()))
    }

    async fn try_out(&self, template: &Snapshot) -> Result<Verdict, LaunchError> {
        if self.pools.stopping.is_cancelled() {
            return Err(LaunchError::Dismissed);
        }
        let (id, daemon) = (new_id(), self.block.daemon());
        let verdict = match self.launching.take(self.warm_up(id, template, &self.pools.stopping)).await {
            Ok(standby) => {
                standby.vm.end().await;
                Ok(Ok(()))
            }
            Err(error) if daemon.is_lost().await => Err(error),
            Err(LaunchError::SlowRehearsal(_)) => Ok(Ok(())),
            Err(error) => match self.blame_platform(&template.image, error, !self.is_short_of_disk()) {
                LaunchError::Incompatible(why) => {
                    let said = ending::last_words(&self.home.vm(id));
                    tracing::warn!(template = %template.id, "a template will be booted from its disks: {why}{said}");
                    Ok(Err(why))
                }
                other => Err(other),
            },
        };
        self.remove_unused(id).await;
        verdict
    }
}
