//! A snapshot's disks, for use without its memory.
//!
//! A guest that was saved in mid-run may have had writes in its memory still. So a hidden sandbox
//! is started from it and paused without memory, which flushes them.

use aenv_statemachine::{Image, Owner, PauseCause, Refusal, SandboxCommand, Seconds, Snapshot, Source, Spec};

use super::{Layers, StorageError};
use crate::{
    engine::{EngineError, Hidden},
    secrets::new_id,
};

const TTL: Seconds = Seconds(900);

impl Layers {
    /// The hidden sandbox, if one is needed, holds the flushed layers.
    pub(crate) async fn disks_of(
        &self,
        snapshot: &Snapshot,
    ) -> Result<(Image, Option<Hidden>), StorageError> {
        // The node flushes the guests of the templates that it builds.
        if snapshot.image.memory.is_none() || snapshot.build.is_some() || !snapshot.owner.is_client() {
            return Ok((Image { memory: None, ..snapshot.image.clone() }, None));
        }
        let (source, spec) = (Source::Snapshot(snapshot.id), Spec { offline: true, ..Spec::default() });
        let hidden = Hidden::new(&self.engine);
        hidden.create(Owner::Flush, source, spec, TTL).await?;
        let (sandbox, cause) = (hidden.id, PauseCause::Requested);
        hidden.ask(SandboxCommand::Pause { sandbox, op: new_id(), cause, disk_only: true }).await?;
        let disks = self.engine.state().sandbox(sandbox).map(|sandbox| sandbox.checkpoint.clone());
        Ok((disks.ok_or(EngineError::Refused(Refusal::NoSandbox(sandbox)))?, Some(hidden)))
    }
}
