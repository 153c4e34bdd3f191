//! The one owner of the state and the journal.
//!
//! [`Engine::step`] takes every request that has arrived, decides each against a working state,
//! journals the events as one batch, and only then publishes the state, answers, and hands out
//! the steps that are owed. It has no clock, thread or executor of its own: `driver` gives it the
//! real ones, and `simulation` gives it ones that a seed controls.

mod catalog;
mod changes;
mod checkpoints;
mod driver;
mod hidden;
mod observe;
#[cfg(test)]
pub(crate) mod rig;
mod scheduler;
#[cfg(test)]
mod simulation;
mod starts;

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
};

use aenv_journal::{AppendError, Checkpointer, Disk, Journal, Lsn, OpenError, Options, Space};
use aenv_statemachine::{
    Actor, Answer, Backoff, Command, DecodeError, Decoded, Effect, Lane, Live, Millis, OpId, Outcome, Policy,
    Record, Refusal, Retry, SandboxId, State, Timestamp, apply,
};
use catalog::Catalog;
pub(crate) use catalog::Facet;
use changes::Holding;
pub(crate) use changes::{Changes, listed_epoch};
pub(crate) use driver::{Handle, now};
pub(crate) use hidden::{Hidden, HiddenError};
use parking_lot::RwLock;
use scheduler::Scheduler;
pub(crate) use scheduler::Task;
use starts::Starts;

const LULL: Millis = Millis(250);

#[derive(Debug, thiserror::Error)]
pub(crate) enum RecoverError {
    #[error(transparent)]
    Journal(#[from] OpenError),
    #[error("cannot read the journal's {what} at position {lsn}, and nothing was changed: {cause}")]
    Decode { what: &'static str, lsn: Lsn, cause: DecodeError },
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum EngineError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the change was not made: {0}")]
    Journal(Arc<AppendError>),
    #[error("the node stopped before it could answer")]
    Stopped,
}

pub(crate) type Reply = Result<Outcome, EngineError>;

pub(crate) struct Request<C> {
    pub(crate) command: Command,
    pub(crate) actor: Actor,
    pub(crate) origin: Origin<C>,
    /// How long it may wait for room, if it starts a guest.
    pub(crate) patience: Option<Backoff>,
}

/// Who must hear what became of a request.
pub(crate) enum Origin<C> {
    Caller(C),
    /// Nobody. It is repeated until the journal takes it.
    Report,
    /// As a report, which also ends its lane's step.
    Step(Lane),
    Timer(Lane),
}

impl<C> Request<C> {
    pub(crate) fn of_node(origin: Origin<C>, command: Command) -> Self {
        Self { command, actor: Actor::Node, origin, patience: None }
    }
}

/// What a step asks of its driver.
pub(crate) struct Output<C, D: Disk> {
    pub(crate) replies: Vec<(C, Reply)>,
    pub(crate) tasks: Vec<(Task, Effect)>,
    /// What the step made durable.
    pub(crate) records: Vec<Record>,
    /// Due for the state after those records.
    pub(crate) checkpoint: Option<Checkpointer<D>>,
}

/// Decisions that are in the working state, and not yet durable.
struct Batch<C> {
    decided: Vec<Decided<C>>,
    records: Vec<Record>,
}

struct Decided<C> {
    request: Request<C>,
    answer: Answer,
    /// What its records may be written to, if it has any. The reserve is for freeing space, and for
    /// finishing what has begun.
    space: Option<Space>,
}

pub(crate) struct Engine<C, D: Disk> {
    journal: Journal<D>,
    /// Ahead of `durable` only inside a step.
    working: Live,
    durable: Arc<RwLock<Live>>,
    /// Follows `durable`, whose lock comes first.
    catalog: Arc<RwLock<Catalog>>,
    /// Callers whose operation is under way.
    waiting: BTreeMap<OpId, Vec<C>>,
    /// Requests that found their sandbox busy, to be decided again after its next event.
    parked: BTreeMap<SandboxId, Vec<Request<C>>>,
    starts: Starts<C>,
    /// Reports that the journal refused, and their wait.
    held: Vec<Request<C>>,
    hold: Option<Backoff>,
    scheduler: Scheduler,
    /// Timers wait a moment after the journal has refused one, since each refusal costs a copy of the state.
    lull: Option<Backoff>,
    /// Timers are left to the next node, so that this one can become idle.
    is_finishing: bool,
    checkpoint_records: usize,
    since_checkpoint: usize,
    changes: Option<Arc<Changes>>,
}

impl<C, D: Disk> Engine<C, D> {
    /// Replays the journal. The first step then hands out whatever that state owes.
    pub(crate) fn recover(
        disk: D,
        options: Options,
        checkpoint_records: usize,
        policy: Policy,
        now: Timestamp,
    ) -> Result<Self, RecoverError> {
        let (journal, recovered) = Journal::open(disk, options)?;
        if recovered.torn {
            tracing::info!("cut the journal's last batch, which was torn and never acknowledged");
        }
        for damage in &recovered.skipped {
            tracing::warn!(%damage, "passed over a checkpoint");
        }
        let mut state = match &recovered.checkpoint {
            Some((lsn, bytes)) => State::decode(bytes).map_err(|cause| RecoverError::Decode {
                what: "checkpoint",
                lsn: *lsn,
                cause,
            })?,
            None => State::default(),
        };
        for (lsn, bytes) in &recovered.records {
            let record = Decoded::decode(bytes).map_err(|cause| RecoverError::Decode {
                what: "record",
                lsn: *lsn,
                cause,
            })?;
            let applied = record.apply(&mut state);
            assert!(!cfg!(test) || applied.is_ok(), "{applied:?}");
            if let Err(error) = applied {
                tracing::error!(%lsn, %error, "passed over a record: run `aenv journal verify`");
            }
        }
        let (mut working, mut scheduler) = (Live::new(state, policy, now), Scheduler::default());
        scheduler.touch(working.take_touched());
        Ok(Self {
            journal,
            durable: Arc::new(RwLock::new(working.clone())),
            catalog: Arc::new(RwLock::new(Catalog::of(&working))),
            working,
            waiting: BTreeMap::new(),
            parked: BTreeMap::new(),
            starts: Starts::new(),
            held: Vec::new(),
            hold: None,
            lull: None,
            scheduler,
            is_finishing: false,
            checkpoint_records,
            since_checkpoint: recovered.records.len(),
            changes: None,
        })
    }

    /// From now on, remembers the latest `most` comings and goings.
    pub(crate) fn keep_changes(&mut self, most: usize) -> Arc<Changes> {
        self.changes.insert(Arc::new(Changes::new(self.journal.last(), most))).clone()
    }

    pub(crate) fn state(&self) -> &Live {
        &self.working
    }

    pub(crate) fn last(&self) -> Lsn {
        self.journal.last()
    }

    /// When a step is due even if no request arrives.
    pub(crate) fn wake_at(&self) -> Option<Timestamp> {
        let held = self.hold.filter(|_| !self.held.is_empty()).map(|it| it.until);
        let alarm = self.scheduler.next_alarm().filter(|_| !self.is_finishing);
        let alarm = alarm.map(|at| self.lull.map_or(at, |it| it.until.max(at)));
        [held, alarm, self.starts.next_deadline()].into_iter().flatten().min()
    }

    /// Notes a task that has ended with nothing to report. The next step has it wait, and then repeats it.
    pub(crate) fn unfinished(&mut self, lane: Lane, now: Timestamp) {
        self.scheduler.step_ended(lane, true, now);
    }

    pub(crate) fn step(
        &mut self,
        now: Timestamp,
        mut new_op: impl FnMut() -> OpId,
        requests: Vec<Request<C>>,
    ) -> Output<C, D> {
        let mut queue = VecDeque::from(requests);
        if self.hold.is_some_and(|it| it.is_over(now)) {
            queue.extend(self.held.drain(..));
        }
        self.lull.take_if(|it| it.is_over(now));
        if !self.is_finishing && self.lull.is_none() {
            // Timers come last, so that a sandbox whose VM is lost ends for that reason.
            let timer = |lane| Request::of_node(Origin::Timer(lane), Command::Timer { lane, seed: new_op() });
            queue.extend(self.scheduler.fire(&self.working, now).into_iter().map(timer));
        }

        let (mut replies, mut records) = (Vec::with_capacity(queue.len()), Vec::new());
        while !queue.is_empty() || self.starts.is_due(&self.working, now) {
            let batch = self.decide_all(now, queue);
            match self.append(&batch) {
                Ok(()) => {
                    records = self.publish(now, batch, &mut replies);
                    break;
                }
                Err(error) => queue = self.roll_back(now, batch, error, &mut replies),
            }
        }
        self.hold.take_if(|_| self.held.is_empty());
        let tasks = self.scheduler.plan(&self.working, now);
        for (task, _) in &tasks {
            if matches!(task.lane, Lane::Sandbox(sandbox) if self.is_awaited(sandbox)) {
                task.awaited.cancel();
            }
        }
        if self.is_finishing {
            self.scheduler.hurry_all();
        }
        Output { replies, tasks, records, checkpoint: self.checkpoint() }
    }

    /// Whether a request waits for its operation, or behind it.
    fn is_awaited(&self, sandbox: SandboxId) -> bool {
        let op = self.working.sandbox(sandbox).and_then(|it| it.phase.op());
        self.parked.contains_key(&sandbox) || op.is_some_and(|op| self.waiting.contains_key(&op))
    }

    fn decide_all(&mut self, now: Timestamp, mut queue: VecDeque<Request<C>>) -> Batch<C> {
        let mut batch =
            Batch { decided: Vec::with_capacity(queue.len()), records: Vec::with_capacity(queue.len()) };
        self.starts.reconsider();
        while let Some(request) = self.starts.pop(&self.working, now).or_else(|| queue.pop_front()) {
            let (records, answer) = match self.working.decide(now, &request.actor, request.command.clone()) {
                Ok(decided) => {
                    self.starts.reconsider();
                    decided
                }
                Err(Refusal::Busy(sandbox)) => {
                    self.parked.entry(sandbox).or_default().push(request);
                    self.scheduler.hurry(Lane::Sandbox(sandbox));
                    continue;
                }
                Err(Refusal::NoRoom(why)) if self.starts.takes(&request, &why, &self.working, now) => {
                    self.starts.push(request, why);
                    continue;
                }
                Err(refusal) => (Vec::new(), Answer::Refused(refusal)),
            };
            if !self.parked.is_empty() {
                // Those who have waited go before those who have just arrived.
                let changed = records.iter().flat_map(|it| it.event.sandboxes());
                let woken =
                    Vec::from_iter(changed.filter_map(|sandbox| self.parked.remove(&sandbox)).flatten());
                woken.into_iter().rev().for_each(|request| queue.push_front(request));
            }
            let is_ordinary = match request.origin {
                Origin::Caller(_) => !request.command.is_urgent(),
                _ => records.iter().any(|it| it.event.can_wait()),
            };
            let space = records.first().map(|_| if is_ordinary { Space::Ordinary } else { Space::Reserve });
            batch.records.extend(records);
            batch.decided.push(Decided { request, answer, space });
        }
        batch
    }

    fn append(&mut self, batch: &Batch<C>) -> Result<(), AppendError> {
        if batch.records.is_empty() {
            return Ok(());
        }
        let encoded: Vec<_> = batch.records.iter().map(Record::encode).collect();
        self.journal.append(&encoded, batch.space()).map(drop)
    }

    fn publish(&mut self, now: Timestamp, batch: Batch<C>, replies: &mut Vec<(C, Reply)>) -> Vec<Record> {
        for Decided { request, answer, .. } in batch.decided {
            let refusal = if let Answer::Refused(refusal) = &answer { Some(refusal) } else { None };
            match request.origin {
                Origin::Caller(caller) => match answer {
                    Answer::When(op) => self.waiting.entry(op).or_default().push(caller),
                    Answer::Now(outcome) => replies.push((caller, Ok(outcome))),
                    Answer::Refused(refusal) => replies.push((caller, Err(refusal.into()))),
                },
                Origin::Report => {}
                Origin::Step(lane) => self.scheduler.step_ended(lane, refusal.is_some(), now),
                Origin::Timer(lane) => {
                    self.scheduler.timer_ended(lane, refusal.is_some_and(|it| *it != Refusal::Stale), now)
                }
            }
        }
        self.since_checkpoint += batch.records.len();
        self.scheduler.touch(self.working.take_touched());
        let (mut durable, mut catalog) = (self.durable.write(), self.catalog.write());
        durable.catch_up(&self.working, |state| {
            for record in &batch.records {
                let watched = self.changes.as_ref().map(|it| (it, Holding::at_stake(state, &record.event)));
                let finished = apply(state, record).expect("the working state has taken it");
                record.event.sandboxes().for_each(|sandbox| catalog.update(state, sandbox));
                if let Some((changes, before)) = watched {
                    changes.note(self.journal.last(), before, state);
                }
                if let Some((op, outcome)) = finished {
                    let callers = self.waiting.remove(&op).unwrap_or_default();
                    replies.extend(callers.into_iter().map(|caller| (caller, Ok(outcome.clone()))));
                }
            }
        });
        batch.records
    }

    /// Discards the working state, and returns the requests to decide again at once.
    ///
    /// | Request | The disk is full, and the batch was ordinary | Any other failure |
    /// |---|---|---|
    /// | Made no event, or is parked | again: it may have seen what is now undone | again |
    /// | May use the reserve | again, without the ordinary ones | as below |
    /// | A client's | refused | refused |
    /// | A report | held, and repeated | held, and repeated |
    /// | A timer | fired again later | fired again later |
    fn roll_back(
        &mut self,
        now: Timestamp,
        batch: Batch<C>,
        error: AppendError,
        replies: &mut Vec<(C, Reply)>,
    ) -> VecDeque<Request<C>> {
        tracing::error!(%error, "the journal refused a batch");
        self.working = self.durable.read().clone();
        let reserve_untried = matches!(error, AppendError::Full) && batch.space() == Space::Ordinary;
        let (error, hold) = (EngineError::Journal(Arc::new(error)), Retry::STEP.back_off(self.hold, now));
        let mut again = VecDeque::new();
        for Decided { request, space, .. } in batch.decided {
            match request.origin {
                _ if space.is_none_or(|space| reserve_untried && space == Space::Reserve) => {
                    again.push_back(request)
                }
                Origin::Caller(caller) => replies.push((caller, Err(error.clone()))),
                Origin::Timer(lane) => {
                    self.scheduler.timer_ended(lane, true, now);
                    self.lull = Some(Backoff { wait: LULL, until: now + LULL });
                }
                Origin::Report | Origin::Step(_) => {
                    self.held.push(request);
                    self.hold = Some(hold);
                }
            }
        }
        again.extend(mem::take(&mut self.parked).into_values().flatten());
        again
    }

    fn checkpoint(&mut self) -> Option<Checkpointer<D>> {
        (self.since_checkpoint >= self.checkpoint_records).then(|| {
            self.since_checkpoint = 0;
            self.journal.checkpointer()
        })
    }
}

impl<C> Batch<C> {
    fn space(&self) -> Space {
        let is_ordinary = self.decided.iter().any(|it| it.space == Some(Space::Ordinary));
        if is_ordinary { Space::Ordinary } else { Space::Reserve }
    }
}
