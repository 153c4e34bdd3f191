//! A snapshot's disks, for use without its memory.
//!
//! A guest that was saved in mid-run may have had writes in its memory still. So a hidden sandbox
//! is started from it and paused without memory, which flushes them.

use aenv_statemachine::{
    Actor, Command, Image, OnTimeout, Outcome, Refusal, SandboxId, Seconds, Snapshot, Source, Spec,
};

use super::{Storage, StorageError};
use crate::{
    engine::{EngineError, Handle},
    secrets::new_id,
};

const RECIPE: &str = "flush:";
const TTL: Seconds = Seconds(900);

/// The hidden sandbox, which holds the flushed layers until this is dropped.
pub(crate) struct Flushed(Handle, SandboxId);

impl Drop for Flushed {
    fn drop(&mut self) {
        self.0.report(Command::Kill { sandbox: self.1, op: new_id() });
    }
}

impl Storage {
    pub(crate) async fn disks_of(
        &self,
        snapshot: &Snapshot,
    ) -> Result<(Image, Option<Flushed>), StorageError> {
        // The node flushes the guests of the templates that it builds.
        if snapshot.image.memory.is_none() || snapshot.build.is_some() || snapshot.recipe.is_some() {
            return Ok((Image { memory: None, ..snapshot.image.clone() }, None));
        }
        let (sandbox, mut spec) = (new_id(), Spec::default());
        let flushed = Flushed(self.engine.clone(), sandbox);
        (spec.on_timeout, spec.secure, spec.offline) = (OnTimeout::Kill, true, true);
        spec.recipe = Some(RECIPE.into());
        let source = Source::Snapshot(snapshot.id);
        let create = Command::Create { sandbox, op: new_id(), source, spec, ttl: TTL, key: None };
        for command in [create, Command::PauseDisk { sandbox, op: new_id() }] {
            if let Outcome::Failed(failure) = self.engine.submit(Actor::Node, command).await? {
                return Err(StorageError::Guest(failure.message));
            }
        }
        let disks = self.engine.state().sandbox(sandbox).map(|sandbox| sandbox.checkpoint.clone());
        Ok((disks.ok_or(EngineError::Refused(Refusal::NoSandbox(sandbox)))?, Some(flushed)))
    }

    /// Ends the hidden sandboxes that the last node left.
    pub(super) fn end_old_flushes(&self) {
        let state = self.engine.state();
        let old = state.sandboxes().filter(|sandbox| is_flush(sandbox.spec.recipe.as_deref()));
        old.for_each(|sandbox| drop(Flushed(self.engine.clone(), sandbox.id)));
    }
}

/// Such a sandbox must keep the chains that it gave out.
pub(super) fn is_flush(recipe: Option<&str>) -> bool {
    recipe == Some(RECIPE)
}
