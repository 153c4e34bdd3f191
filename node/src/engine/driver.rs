//! The engine's thread, with the real clock, and the handle through which the node reaches it.
//!
//! Requests that arrive during one `fdatasync` make up the next batch. That is the group commit.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aenv_journal::{FsDisk, Lsn};
use aenv_statemachine::{Actor, Command, Effect, State, Timestamp};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};

use super::{Admission, Engine, EngineError, Reply, Request};
use crate::secrets::new_id;

/// Keeps a batch of the largest requests within the journal's limit.
const LARGEST_BATCH: usize = 128;
/// Deadlines are in wall-clock time, which can jump while the thread sleeps.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

type Caller = oneshot::Sender<Reply>;

enum Message {
    Request(Box<Request<Caller>>),
    Finish,
}

fn now() -> Timestamp {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Timestamp(since_epoch.as_millis().try_into().unwrap_or(u64::MAX))
}

#[derive(Clone)]
pub(crate) struct Handle {
    messages: Sender<Message>,
    durable: Arc<RwLock<State>>,
    committed: watch::Receiver<Lsn>,
    admission: Arc<Admission>,
}

/// An engine that takes requests, and decides none until it is started.
pub(crate) struct Driver {
    engine: Engine<Caller, FsDisk>,
    messages: Receiver<Message>,
    committed: watch::Sender<Lsn>,
}

impl Engine<Caller, FsDisk> {
    pub(crate) fn into_driver(self) -> (Driver, Handle) {
        let (sender, messages) = mpsc::channel();
        let committed = watch::Sender::new(self.last());
        let handle = Handle {
            messages: sender,
            durable: self.durable.clone(),
            committed: committed.subscribe(),
            admission: self.admission(),
        };
        (Driver { engine: self, messages, committed }, handle)
    }
}

impl Driver {
    pub(crate) fn start(self, effects: UnboundedSender<Effect>) -> io::Result<()> {
        thread::Builder::new().name("engine".into()).spawn(move || self.run(&effects)).map(drop)
    }

    fn run(mut self, effects: &UnboundedSender<Effect>) {
        let mut checkpointing: Option<JoinHandle<()>> = None;
        let mut finishing = false;
        let mut requests = Vec::new();
        // The first step must know of every VM that adoption found lost, or it would expire them.
        let mut limit = usize::MAX;
        loop {
            for message in self.messages.try_iter().take(std::mem::replace(&mut limit, LARGEST_BATCH)) {
                finishing |= take(message, &mut requests);
            }
            if finishing {
                self.engine.stop_expiring();
            }
            let output = self.engine.step(now(), new_id, std::mem::take(&mut requests));
            let last = self.engine.last();
            self.committed.send_if_modified(|lsn| std::mem::replace(lsn, last) != last);
            // A caller that has hung up cancels nothing, and executors go only when the node does.
            output.effects.into_iter().for_each(|effect| drop(effects.send(effect)));
            output.replies.into_iter().for_each(|(caller, reply)| drop(caller.send(reply)));
            if let Some((checkpointer, state)) = output.checkpoint
                && checkpointing.as_ref().is_none_or(JoinHandle::is_finished)
            {
                let write = move || {
                    if let Err(error) = checkpointer.write(&state.encode()) {
                        tracing::warn!(%error, "a checkpoint failed; the next one will catch up");
                    }
                };
                checkpointing = thread::Builder::new().name("checkpoint".into()).spawn(write).ok();
            }
            if finishing && self.engine.is_idle() {
                break;
            }

            let until_due =
                self.engine.wake_at().map(|at| Duration::from_millis(at.0.saturating_sub(now().0)));
            match self.messages.recv_timeout(until_due.map_or(Duration::MAX, |wait| wait.min(LONGEST_SLEEP)))
            {
                Ok(message) => finishing |= take(message, &mut requests),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        drop(checkpointing.map(JoinHandle::join));
        // The journal's lock goes before `committed`, whose closing announces the end.
        drop(self.engine);
    }
}

/// Returns whether the message was [`Message::Finish`].
fn take(message: Message, requests: &mut Vec<Request<Caller>>) -> bool {
    let Message::Request(request) = message else { return true };
    requests.push(*request);
    false
}

impl Handle {
    /// The durable state. Never hold it across an `await`.
    pub(crate) fn state(&self) -> RwLockReadGuard<'_, State> {
        self.durable.read()
    }

    /// The position of the last durable record. It closes when the engine ends.
    pub(crate) fn committed(&self) -> watch::Receiver<Lsn> {
        self.committed.clone()
    }

    pub(crate) fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Submits a command now. The future resolves when its outcome is durable.
    pub(crate) fn submit(&self, actor: Actor, command: Command) -> impl Future<Output = Reply> + use<> {
        let (caller, reply) = oneshot::channel();
        self.send(Request { command, actor, caller: Some(caller) });
        async { reply.await.unwrap_or(Err(EngineError::Stopped)) }
    }

    /// Submits an executor's report, which the engine retries until it is journalled or stale.
    pub(crate) fn report(&self, command: Command) {
        self.send(Request::report(command));
    }

    fn send(&self, request: Request<Caller>) {
        // If the engine has ended, the caller is dropped, and the next node sees for itself.
        drop(self.messages.send(Message::Request(Box::new(request))));
    }

    /// Waits until `find` finds something in the durable state, or the engine ends.
    pub(crate) async fn until<T>(&self, mut find: impl FnMut(&State) -> Option<T>) -> Option<T> {
        let mut committed = self.committed();
        loop {
            committed.mark_unchanged();
            if let Some(found) = find(&self.state()) {
                return Some(found);
            }
            committed.changed().await.ok()?;
        }
    }

    /// Ends the engine once no step is being performed, and waits until the journal is unlocked.
    pub(crate) async fn finish(&self) {
        drop(self.messages.send(Message::Finish));
        self.ended().await;
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.committed.has_changed().is_err()
    }

    pub(crate) async fn ended(&self) {
        self.until(|_| None::<()>).await;
    }
}
