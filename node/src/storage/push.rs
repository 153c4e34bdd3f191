//! Publishing a snapshot's root disk as an overlaybd image.
//!
//! A guest that was saved in mid-run may have had writes in its memory still. So a hidden sandbox
//! is started from it and paused without memory, which flushes them. It holds the layers meanwhile.

use aenv_image::pull::{Progress, RunConfig};
use aenv_statemachine::{
    Actor, Command, LayerId, OnTimeout, Outcome, Refusal, SandboxId, Seconds, Snapshot, Source, Spec,
};
use tokio::sync::watch;

use super::{Storage, StorageError};
use crate::{
    engine::{EngineError, Handle},
    secrets::new_id,
};

const RECIPE: &str = "push:";
const FLUSH_TTL: Seconds = Seconds(900);

/// Ends the hidden sandbox, however the push does.
struct Hidden(Handle, SandboxId);

impl Drop for Hidden {
    fn drop(&mut self) {
        self.0.report(Command::Kill { sandbox: self.1, op: new_id() });
    }
}

impl Storage {
    /// Returns the image's name, with its digest.
    pub(crate) async fn push(
        &self,
        snapshot: &Snapshot,
        target: &str,
        progress: watch::Sender<Progress>,
    ) -> Result<String, StorageError> {
        // The node flushes the guests of the templates that it builds.
        let is_flushed =
            snapshot.image.memory.is_none() || snapshot.build.is_some() || snapshot.recipe.is_some();
        let hidden = (!is_flushed).then(|| Hidden(self.engine.clone(), new_id()));
        let layers = match &hidden {
            Some(Hidden(_, sandbox)) => self.flush(snapshot, *sandbox).await?,
            None => snapshot.image.disks.first().map(|root| root.layers.clone()).unwrap_or_default(),
        };
        let (mut config, context) = (RunConfig::default(), snapshot.context.clone().unwrap_or_default());
        (config.env, config.labels) = (self.secrets.unseal(snapshot.env.as_ref())?, context.labels);
        (config.user, config.workdir) = (context.user, context.workdir);
        (config.ports, config.volumes) = (context.ports, context.volumes);
        let (lazy, paths) = (&self.executor.block.lazy, self.home.chain(&layers));
        Ok(self.images.push(lazy, &paths, &config, target, None, progress).await?)
    }

    async fn flush(&self, snapshot: &Snapshot, sandbox: SandboxId) -> Result<Vec<LayerId>, StorageError> {
        let mut spec = Spec::default();
        (spec.on_timeout, spec.secure, spec.offline) = (OnTimeout::Kill, true, true);
        spec.recipe = Some(RECIPE.into());
        let source = Source::Snapshot(snapshot.id);
        let create = Command::Create { sandbox, op: new_id(), source, spec, ttl: FLUSH_TTL, key: None };
        for command in [create, Command::PauseDisk { sandbox, op: new_id() }] {
            if let Outcome::Failed(failure) = self.engine.submit(Actor::Node, command).await? {
                return Err(StorageError::Guest(failure.message));
            }
        }
        let chain = self.engine.state().sandbox(sandbox).map(|sandbox| sandbox.disk_chain(0));
        Ok(chain.ok_or(EngineError::Refused(Refusal::NoSandbox(sandbox)))?)
    }

    /// Ends the sandboxes of the pushes that the last node did not finish.
    pub(super) fn end_old_pushes(&self) {
        let state = self.engine.state();
        let old = state.sandboxes().filter(|sandbox| sandbox.spec.recipe.as_deref() == Some(RECIPE));
        old.for_each(|sandbox| drop(Hidden(self.engine.clone(), sandbox.id)));
    }
}
