//! A sandbox that the node runs for work of its own, by the same commands that a client would use.

use aenv_statemachine::{
    Actor, OnTimeout, Outcome, Owner, Refusal, SandboxCommand, SandboxId, Seconds, SnapshotId, SnapshotName,
    Source, Spec,
};

use super::{EngineError, Handle};
use crate::secrets::new_id;

#[derive(Debug, thiserror::Error)]
pub(crate) enum HiddenError {
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("{0}")]
    Failed(String),
}

/// It ends when this is dropped. After a crash, the reducer finds it an orphan.
pub(crate) struct Hidden {
    engine: Handle,
    pub(crate) id: SandboxId,
}

impl Hidden {
    pub(crate) fn new(engine: &Handle) -> Self {
        Self { engine: engine.clone(), id: new_id() }
    }

    /// Submits the command now.
    pub(crate) fn ask(
        &self,
        command: SandboxCommand,
    ) -> impl Future<Output = Result<Outcome, HiddenError>> + use<> {
        let reply = self.engine.submit(Actor::Node, command);
        async move {
            match reply.await? {
                Outcome::Failed(failure) => Err(HiddenError::Failed(failure.message)),
                outcome => Ok(outcome),
            }
        }
    }

    pub(crate) fn create(
        &self,
        owner: Owner,
        source: Source,
        spec: Spec,
        ttl: Seconds,
    ) -> impl Future<Output = Result<Outcome, HiddenError>> + use<> {
        let spec = Spec { on_timeout: OnTimeout::Kill, secure: true, ..spec };
        self.ask(SandboxCommand::Create {
            sandbox: self.id,
            op: new_id(),
            owner,
            source,
            spec,
            ttl,
            key: None,
        })
    }

    pub(crate) async fn snapshot(
        &self,
        name: Option<SnapshotName>,
        disk_only: bool,
    ) -> Result<SnapshotId, HiddenError> {
        match self
            .ask(SandboxCommand::Snapshot { sandbox: self.id, op: new_id(), name, key: None, disk_only })
            .await?
        {
            Outcome::Snapshot(snapshot, _) => Ok(snapshot),
            other => {
                Err(HiddenError::Failed(format!("a snapshot had an outcome of another kind: {other:?}")))
            }
        }
    }

    /// Returns once it has ended.
    pub(crate) async fn kill(self) -> Result<(), HiddenError> {
        match self.ask(SandboxCommand::Kill { sandbox: self.id, op: new_id() }).await {
            Ok(_) | Err(HiddenError::Engine(EngineError::Refused(Refusal::NoSandbox(_)))) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        self.engine.report(SandboxCommand::Kill { sandbox: self.id, op: new_id() });
    }
}
