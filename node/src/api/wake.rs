//! Resuming a paused sandbox for its traffic. All the requests that find it paused share one attempt.

use std::{collections::HashMap, net::SocketAddr};

use aenv_proxy::Refusal;
use aenv_statemachine::{Actor, Outcome, SandboxCommand, SandboxId, Seconds};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::*;

/// What the journal has in place of an API key's name.
const KEY_NAME: &str = "traffic";

type Attempt = Shared<BoxFuture<'static, Result<(), Refusal>>>;

pub(super) struct Waker {
    engine: Handle,
    closing: CancellationToken,
    /// A stopping node waits for these before it pauses everything.
    requests: TaskTracker,
    attempts: Mutex<HashMap<SandboxId, Attempt>>,
}

impl Waker {
    pub(super) fn new(engine: Handle, closing: CancellationToken, requests: TaskTracker) -> Self {
        Self { engine, closing, requests, attempts: Mutex::default() }
    }

    /// Succeeds once the sandbox is worth another look. The attempt goes on if its callers hang up.
    pub(super) fn wake(self: &Arc<Self>, sandbox: SandboxId, ttl: Seconds, peer: SocketAddr) -> Attempt {
        let begin = || {
            let this = self.clone();
            let attempt = self.requests.spawn(async move {
                let result = this.resume(sandbox, ttl, peer).await;
                this.attempts.lock().remove(&sandbox);
                result
            });
            attempt.map(|result| result.unwrap_or(Err(Refusal::Changing))).boxed().shared()
        };
        self.attempts.lock().entry(sandbox).or_insert_with(begin).clone()
    }

    async fn resume(&self, sandbox: SandboxId, ttl: Seconds, peer: SocketAddr) -> Result<(), Refusal> {
        // It would undo the pauses with which a node stops.
        if self.closing.is_cancelled() {
            return Err(Refusal::Changing);
        }
        let actor = Actor::Client { key: KEY_NAME.into(), peer: peer.to_string() };
        let command = SandboxCommand::Resume { sandbox, op: new_id(), ttl, disk_only: false };
        match self.engine.submit(actor, command).await {
            Ok(Outcome::Failed(_)) | Err(EngineError::Journal(_)) => Err(Refusal::ResumeFailed),
            Err(EngineError::Refused(aenv_statemachine::Refusal::NoRoom(_))) => Err(Refusal::NoRoom),
            Err(EngineError::Stopped) => Err(Refusal::Changing),
            // A refusal means that somebody else has resumed or killed it.
            Ok(_) | Err(EngineError::Refused(_)) => Ok(()),
        }
    }
}
