//! The engine's thread, with the real clock, and the handle through which the node reaches it.
//!
//! Requests that arrive during one `fdatasync` make up the next batch. That is the group commit.

use std::{
    fmt::Display,
    io, mem,
    ops::Bound::{self, Excluded, Unbounded},
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use aenv_journal::{FsDisk, Lsn};
use aenv_statemachine::{
    Actor, Backoff, Command, Effect, Lane, Live, Millis, Sandbox, SandboxCommand, Timestamp,
};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};

use super::{
    Engine, EngineError, Origin, Reply, Request, Task,
    catalog::{Age, Catalog, Facet},
    checkpoints::Checkpoints,
    observe,
};
use crate::secrets::new_id;

/// The weight of a request whose records may be as large as a request's body. Others weigh 1.
const HEAVY: usize = 8;
/// Keeps a batch of the largest requests within the journal's limit.
const HEAVIEST_BATCH: usize = 128 * HEAVY;
/// How many sandboxes a scan looks at before it lets a commit through.
const SCAN_STRETCH: usize = 128;
/// Deadlines are in wall-clock time, which can jump while the thread sleeps.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

type Caller = oneshot::Sender<Reply>;

enum Message {
    Request(Box<Request<Caller>>),
    Unfinished(Lane),
    Finish,
}

pub(crate) fn now() -> Timestamp {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Timestamp(since_epoch.as_millis().try_into().unwrap_or(u64::MAX))
}

#[derive(Clone)]
pub(crate) struct Handle {
    messages: Sender<Message>,
    durable: Arc<RwLock<Live>>,
    catalog: Arc<RwLock<Catalog>>,
    committed: watch::Receiver<Lsn>,
    /// Only ever closes. Waiting for that on `committed` would mean waking at each commit.
    alive: watch::Receiver<()>,
}

/// An engine that takes requests, and decides none until it is started.
pub(crate) struct Driver {
    engine: Engine<Caller, FsDisk>,
    messages: Receiver<Message>,
    committed: watch::Sender<Lsn>,
    _alive: watch::Sender<()>,
}

impl Engine<Caller, FsDisk> {
    pub(crate) fn into_driver(self) -> (Driver, Handle) {
        let (sender, messages) = mpsc::channel();
        let committed = watch::Sender::new(self.last());
        let (_alive, alive) = watch::channel(());
        let handle = Handle {
            alive,
            catalog: self.catalog.clone(),
            messages: sender,
            durable: self.durable.clone(),
            committed: committed.subscribe(),
        };
        (Driver { engine: self, messages, committed, _alive }, handle)
    }
}

impl Driver {
    pub(crate) fn start(self, tasks: UnboundedSender<(Task, Effect)>) -> io::Result<()> {
        let checkpoints = Checkpoints::start((**self.engine.state()).clone())?;
        thread::Builder::new().name("engine".into()).spawn(move || self.run(&tasks, checkpoints)).map(drop)
    }

    fn run(mut self, tasks: &UnboundedSender<(Task, Effect)>, mut checkpoints: Checkpoints<FsDisk>) {
        let mut inbox = Inbox::default();
        self.engine.working.reprieve(now());
        // The first step must know of every VM that adoption found lost, or it would expire them.
        self.messages.try_iter().for_each(|message| inbox.take(message));
        loop {
            self.engine.is_finishing = inbox.finishing;
            let (start, at) = (Instant::now(), now());
            inbox.unfinished.drain(..).for_each(|lane| self.engine.unfinished(lane, at));
            self.engine.starts.forget(Caller::is_closed);
            // Requests wait for offers too, which leave no record.
            let is_news = inbox.requests.iter().any(|it| matches!(it.command, Command::Move(_)));
            let output = self.engine.step(at, new_id, inbox.empty());
            let (last, took) = (self.engine.last(), start.elapsed());
            self.committed.send_if_modified(|lsn| mem::replace(lsn, last) != last || is_news);
            // A caller that has hung up cancels nothing, and executors go only when the node does.
            output.tasks.into_iter().for_each(|task| drop(tasks.send(task)));
            output.replies.into_iter().for_each(|(caller, reply)| drop(caller.send(reply)));
            observe::committed(&output.records, took);
            checkpoints.push(output.records, output.checkpoint);
            if inbox.finishing && self.engine.scheduler.is_idle() {
                break;
            }

            let until_due =
                self.engine.wake_at().map(|at| Duration::from_millis(at.0.saturating_sub(now().0)));
            match self.messages.recv_timeout(until_due.map_or(Duration::MAX, |wait| wait.min(LONGEST_SLEEP)))
            {
                Ok(message) => inbox.take(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            while inbox.weight < HEAVIEST_BATCH
                && let Ok(message) = self.messages.try_recv()
            {
                inbox.take(message);
            }
        }
        checkpoints.finish();
        // The journal's lock goes before the channels whose closing announces the end.
        drop(self.engine);
    }
}

/// What the engine is told when a task ends, even by a panic.
struct Ending(Sender<Message>, Option<Message>);

impl Ending {
    fn report(&mut self, request: Request<Caller>) {
        self.1 = Some(Message::Request(Box::new(request)));
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|message| drop(self.0.send(message)));
    }
}

/// What has arrived for the next step.
#[derive(Default)]
struct Inbox {
    requests: Vec<Request<Caller>>,
    unfinished: Vec<Lane>,
    weight: usize,
    finishing: bool,
}

impl Inbox {
    fn take(&mut self, message: Message) {
        use SandboxCommand::{Create, SetEgress};
        let request = match message {
            Message::Request(request) => request,
            Message::Unfinished(lane) => return self.unfinished.push(lane),
            Message::Finish => return self.finishing = true,
        };
        self.weight += match request.command {
            Command::Sandbox(Create { .. } | SetEgress { .. }) => HEAVY,
            Command::Sandbox(_) => 1,
            _ => HEAVY,
        };
        self.requests.push(*request);
    }

    fn empty(&mut self) -> Vec<Request<Caller>> {
        self.weight = 0;
        mem::take(&mut self.requests)
    }
}

impl Handle {
    /// The durable state. Never hold it across an `await`.
    pub(crate) fn state(&self) -> RwLockReadGuard<'_, Live> {
        self.durable.read()
    }

    /// Gives `list`, oldest first, every sandbox in `range` that has all the facets, among others that may not.
    pub(crate) fn with_candidates<T>(
        &self,
        facets: &[Facet],
        range: (Bound<Age>, Bound<Age>),
        list: impl FnOnce(&mut dyn DoubleEndedIterator<Item = &Sandbox>) -> T,
    ) -> T {
        let (state, catalog) = (self.state(), self.catalog.read());
        list(&mut catalog.candidates(&state, facets, range))
    }

    /// Visits every sandbox without holding up commits, and so not all at one moment.
    pub(crate) fn scan(&self, mut visit: impl FnMut(&Sandbox)) {
        let mut after = Some(Unbounded);
        while let Some(from) = after.take() {
            for sandbox in self.state().sandboxes_by_age((from, Unbounded)).take(SCAN_STRETCH) {
                visit(sandbox);
                after = Some(Excluded((sandbox.created_at, sandbox.id)));
            }
        }
    }

    /// The position of the last durable record. It closes when the engine ends.
    pub(crate) fn committed(&self) -> watch::Receiver<Lsn> {
        self.committed.clone()
    }

    /// Submits a command now. The future resolves when its outcome is durable.
    pub(crate) fn submit<C: Into<Command>>(
        &self,
        actor: Actor,
        command: C,
    ) -> impl Future<Output = Reply> + use<C> {
        self.submit_patiently(actor, command, None)
    }

    /// The same, but a start for which there is no room waits up to `patience`, unless the future is dropped.
    pub(crate) fn submit_patiently<C: Into<Command>>(
        &self,
        actor: Actor,
        command: C,
        patience: Option<Millis>,
    ) -> impl Future<Output = Reply> + use<C> {
        let patience = patience.map(|wait| Backoff { wait, until: now() + wait });
        let ((caller, reply), command) = (oneshot::channel(), command.into());
        let (operation, start) = (observe::operation(&command), Instant::now());
        self.send(Request { command, actor, origin: Origin::Caller(caller), patience });
        async move {
            let reply = reply.await.unwrap_or(Err(EngineError::Stopped));
            operation.inspect(|operation| observe::answered(operation, &reply, start.elapsed()));
            reply
        }
    }

    /// Submits an executor's report, which the engine retries until it is journalled or stale.
    pub(crate) fn report(&self, command: impl Into<Command>) {
        self.send(Request::of_node(Origin::Report, command.into()));
    }

    /// Has a task's work run by itself, and tells the engine how it went. Work that fails is still
    /// owed, and is tried again.
    pub(crate) fn spawn<R: Into<Command>, E: Display>(
        &self,
        Task { lane, failures, unwanted, .. }: Task,
        work: impl Future<Output = Result<R, E>> + Send + 'static,
    ) {
        let mut ending = Ending(self.messages.clone(), Some(Message::Unfinished(lane)));
        tokio::spawn(async move {
            match unwanted.run_until_cancelled(work).await {
                Some(Ok(report)) => ending.report(Request::of_node(Origin::Step(lane), report.into())),
                Some(Err(error)) if (failures + 1).is_power_of_two() => {
                    tracing::warn!(?lane, attempt = failures + 1, %error, "a step is unfinished, and will be tried again");
                }
                Some(Err(_)) | None => {}
            }
        });
    }

    fn send(&self, request: Request<Caller>) {
        // If the engine has ended, the caller is dropped, and the next node sees for itself.
        drop(self.messages.send(Message::Request(Box::new(request))));
    }

    /// Waits until `find` finds something in the durable state, or the engine ends.
    pub(crate) async fn until<T>(&self, mut find: impl FnMut(&Live) -> Option<T>) -> Option<T> {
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
        let _ = self.alive.clone().changed().await;
    }
}
