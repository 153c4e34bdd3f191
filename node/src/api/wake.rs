//! Resuming a paused sandbox for its traffic. All the requests that find it paused share one attempt.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use aenv_proxy::Refusal;
use aenv_statemachine::{Actor, Millis, Outcome, SandboxCommand, SandboxId, Seconds};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::*;

/// What the journal has in place of an API key's name.
const KEY_NAME: &str = "traffic";

type Resuming = BoxFuture<'static, Result<(), Refusal>>;

pub(super) struct Waker {
    engine: Handle,
    /// How long a resume may wait for room.
    pub(super) patience: Duration,
    /// Closed when the node begins to stop.
    requests: TaskTracker,
    /// By sandbox, and by whether they wait for room. One that still waits ends with its last caller.
    attempts: Mutex<HashMap<(SandboxId, bool), WeakShared<Resuming>>>,
}

impl Waker {
    pub(super) fn new(parts: &Parts, requests: TaskTracker) -> Self {
        let patience = Duration::from_secs(parts.settings.orchestrator.start_wait_secs.into());
        Self { engine: parts.engine.clone(), patience, requests, attempts: Mutex::default() }
    }

    /// Succeeds once the sandbox is worth another look.
    pub(super) async fn wake(
        &self,
        sandbox: SandboxId,
        ttl: Seconds,
        peer: SocketAddr,
        is_hurried: bool,
    ) -> Result<(), Refusal> {
        let deadline = Instant::now() + if is_hurried { Duration::ZERO } else { self.patience };
        // A resume would undo the pauses with which a node stops.
        while !self.requests.is_closed() {
            let left = (deadline - Instant::now()).as_millis().try_into().unwrap_or(u64::MAX);
            let patience = (left > 0).then_some(Millis(left));
            let (attempt, is_own) =
                self.share((sandbox, patience.is_some()), || self.resume(sandbox, ttl, peer, patience));
            match attempt.await {
                // It was an earlier request's time that ran out, or a stop has ended the wait.
                Err(Refusal::NoRoom) if patience.is_some() && (!is_own || self.requests.is_closed()) => {}
                result => return result,
            }
        }
        // The server is about to have the front ask the next node.
        std::future::pending().await
    }

    /// The attempt that is under way, or else a new one, and whether it is new.
    fn share(&self, key: (SandboxId, bool), begin: impl FnOnce() -> Resuming) -> (Shared<Resuming>, bool) {
        let under_way = |it: &WeakShared<Resuming>| it.upgrade().filter(|it| it.peek().is_none());
        let mut attempts = self.attempts.lock();
        if let Some(attempt) = attempts.get(&key).and_then(under_way) {
            return (attempt, false);
        }
        attempts.retain(|_, it| under_way(it).is_some());
        let attempt = begin().shared();
        attempts.extend(attempt.downgrade().map(|it| (key, it)));
        (attempt, true)
    }

    fn resume(
        &self,
        sandbox: SandboxId,
        ttl: Seconds,
        peer: SocketAddr,
        patience: Option<Millis>,
    ) -> Resuming {
        let actor = Actor::Client { key: KEY_NAME.into(), peer: peer.to_string() };
        let command = SandboxCommand::Resume { sandbox, op: new_id(), ttl, disk_only: false };
        let reply = self.engine.submit_patiently(actor, command, patience);
        Box::pin(reply.map(|reply| match reply {
            Ok(Outcome::Failed(_)) | Err(EngineError::Journal(_)) => Err(Refusal::ResumeFailed),
            Err(EngineError::Refused(aenv_statemachine::Refusal::NoRoom(_))) => Err(Refusal::NoRoom),
            Err(EngineError::Stopped) => Err(Refusal::Changing),
            // A refusal means that somebody else has resumed or killed it.
            Ok(_) | Err(EngineError::Refused(_)) => Ok(()),
        }))
    }
}
