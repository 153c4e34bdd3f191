//! The source's work. Whatever fails before the release abandons the move; after it, nothing does.

use std::{pin::pin, time::Duration};

use aenv_layerstore::repository::RepositoryError;
use aenv_statemachine::{
    Actor, Afterwards, Command, Destination, Failure, FailureKind, OpId, Outcome, Passport, Phase, Refusal,
    Sandbox, SandboxId, State,
};
use futures_util::future::join_all;
use tokio::{sync::OnceCell, time::sleep};

use super::{
    Delivery, Lifetimes, Mobility, Offer, Retraction, engine_failure, failure, is_child, is_unreleased,
    storage_failure, wire::VERSION,
};
use crate::{
    engine::EngineError,
    executor::failpoint,
    secrets::new_id,
    storage::{Parcel, StorageError},
};

/// The longest that a sandbox is held. The SDKs give up on a request that waits for it after a minute.
const LONGEST_HOLD: Duration = Duration::from_secs(45);
/// How long a fork waits for the confirmation of a child that it has released.
const CHILD_PATIENCE: Duration = Duration::from_secs(45);
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
/// For the messages that may as well be lost.
const HINT_PATIENCE: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

/// A fork's children have one parcel, which the first of them to get that far writes.
type Packed = OnceCell<Result<(), Failure>>;

impl Mobility {
    /// Sees all of an operation's moves to their ends. Returns nothing if the engine ends first.
    pub(super) async fn conduct(&self, op: OpId) -> Option<()> {
        let born = |state: &State| -> Option<Vec<_>> {
            let exists = |id| state.sandbox(id).is_some() || state.departure(id).is_some();
            state
                .moves()
                .filter(|it| it.op == op)
                .map(|it| exists(it.sandbox).then_some(it.sandbox))
                .collect()
        };
        let (sandboxes, packed) = (self.engine.until(born).await?, Packed::new());
        failpoint::reached("move-requested");
        let moves = sandboxes.into_iter().map(|sandbox| self.see_off(sandbox, op, &packed));
        join_all(moves).await.into_iter().collect::<Option<()>>()?;

        let mut pauses = pauses();
        while let Err(error) = self.storage.discard(op).await {
            tracing::warn!(%op, %error, "cannot take a move's parcel out of the repository yet");
            sleep(pauses.next()?).await;
        }
        failpoint::reached("move-discarded");
        self.engine.report(Command::Cleared { op });
        self.engine.until(|state| state.parcels().all(|it| it != op).then_some(())).await
    }

    async fn see_off(&self, sandbox: SandboxId, op: OpId, packed: &Packed) -> Option<()> {
        let to = self.engine.state().move_of(sandbox).map(|it| it.to.clone());
        if is_unreleased(&self.engine.state(), sandbox, op) {
            let give_up = async |failure: Failure| {
                tracing::warn!(%sandbox, error = failure.message, "a move has failed");
                self.abandon(sandbox, op, failure).await;
            };
            let mut releasing = pin!(self.release(sandbox, op, packed));
            let is_released = tokio::select! {
                result = &mut releasing => match result {
                    Ok(()) => true,
                    Err(failure) => {
                        give_up(failure).await;
                        false
                    }
                },
                failure = self.overheld(sandbox, op) => {
                    give_up(failure).await;
                    // A commit that is under way must not land after its parcel has been discarded.
                    releasing.await.is_ok()
                }
            };
            if let Some(to) = to.filter(|_| !is_released) {
                let _ = self.courier.send(&to, &Retraction { sandbox, op }, HINT_PATIENCE).await;
            }
        }
        let overdue = async {
            sleep(CHILD_PATIENCE).await;
            // It is stale unless a fork waits for this sandbox.
            self.engine.report(Command::Overdue { sandbox });
            std::future::pending().await
        };
        let is_over = |state: &State| state.move_of(sandbox).is_none_or(|it| it.op != op).then_some(());
        tokio::select! {
            biased;
            over = self.engine.until(is_over) => over,
            never = async { self.deliver(sandbox, op).await; std::future::pending().await } => never,
            never = overdue => never,
        }
    }

    /// Resolves if a sandbox that its clients may be waiting for stays held for too long.
    async fn overheld(&self, sandbox: SandboxId, op: OpId) -> Failure {
        let is_held = |state: &State| {
            let held = matches!(state.sandbox(sandbox)?.phase, Phase::Moving { op: it, .. } if it == op);
            (held && !is_child(state, sandbox)).then_some(())
        };
        self.engine.until(is_held).await;
        sleep(LONGEST_HOLD).await;
        let message = format!("the sandbox was not in the repository within {LONGEST_HOLD:?} of its pause");
        failure(FailureKind::Unreachable, message)
    }

    async fn release(&self, id: SandboxId, op: OpId, packed: &Packed) -> Result<(), Failure> {
        self.offer(id, op, false).await?;
        if self.leaving(id, op)?.phase.op() != Some(op) {
            self.publish_ahead(id, op).await?;
            failpoint::reached("move-ahead");
            // That may have taken long, and the pause should not be for nothing.
            self.offer(id, op, false).await?;
            self.submit(Command::Hold { sandbox: id, op }).await?;
        }
        let is_pausing =
            |state: &State| state.sandbox(id).is_some_and(|it| it.vm.is_some() && it.phase.op() == Some(op));
        self.engine.until(|state| (!is_pausing(state)).then_some(())).await;
        let held = Some(self.leaving(id, op)?).filter(|it| it.vm.is_none()).ok_or_else(over)?;
        failpoint::reached("move-held");
        let pack = async || self.storage.pack(Parcel::Whole(op), held).await.map_err(storage_failure);
        packed.get_or_init(pack).await.clone()?;
        failpoint::reached("move-packed");
        self.offer(id, op, true).await?;
        failpoint::reached("move-offered");
        self.submit(Command::Release { sandbox: id, op }).await?;
        failpoint::reached("move-released");
        Ok(())
    }

    /// Uploads all that the sandbox has so far, while it goes on.
    async fn publish_ahead(&self, id: SandboxId, op: OpId) -> Result<(), Failure> {
        // Its new owner must find the snapshots that it can be rewound to.
        let own: Vec<_> = {
            let state = self.engine.state();
            state.snapshots().filter(|it| it.source == id).map(|it| it.id).collect()
        };
        join_all(own.into_iter().map(|snapshot| self.storage.await_commit(snapshot))).await;

        let _turn = self.publishing_ahead.acquire().await;
        self.leaving(id, op)?;
        match self.engine.submit(Actor::Node, Command::Save { sandbox: id, op: new_id() }).await {
            Ok(Outcome::Failed(failure)) => return Err(failure),
            Ok(_) | Err(EngineError::Refused(Refusal::Paused(_))) => {}
            Err(error) => return Err(engine_failure(error)),
        }
        match self.storage.pack(Parcel::Ahead(op), self.leaving(id, op)?).await {
            // The sandbox is not held, so a compaction or a capture may have taken a file away.
            Err(StorageError::Repository(RepositoryError::Layer { .. }) | StorageError::Io { .. }) => Ok(()),
            result => result.map_err(storage_failure),
        }
    }

    async fn offer(&self, id: SandboxId, op: OpId, packed: bool) -> Result<(), Failure> {
        let repository = self.storage.await_shared_repository().await.map_err(storage_failure)?;
        let unshared = "sandboxes move through a shared repository, and this node has none configured";
        let repository = repository.ok_or_else(|| failure(FailureKind::Incompatible, unshared))?.into();
        let (to, offer) = {
            let state = self.engine.state();
            let to = state.move_of(id).filter(|it| it.op == op).ok_or_else(over)?.to.clone();
            let (sandbox, passport) = state.sandbox(id).zip(state.passport(id)).ok_or_else(over)?;
            let offer = Offer {
                version: VERSION,
                to: to.node.clone(),
                op,
                repository,
                seed_mark: self.seed_mark.clone(),
                passport: lightened(passport),
                machine: sandbox.checkpoint.machine,
                vmm: sandbox.checkpoint.memory.as_ref().map(|memory| memory.vmm.clone()),
                packed,
            };
            (to, offer)
        };
        self.courier.send(&to, &offer, ANSWER_PATIENCE).await
    }

    /// Tells the new owner, for as long as it takes.
    async fn deliver(&self, sandbox: SandboxId, op: OpId) {
        for (attempt, pause) in (1u32..).zip(pauses()) {
            let Some((to, delivery)) = self.delivery(sandbox, op) else { return };
            let error = match self.courier.send(&to, &delivery, ANSWER_PATIENCE).await {
                Ok(it) if (&it.node, it.serial) == (&to.node, delivery.release.serial) => {
                    failpoint::reached("move-answered");
                    let is_child = matches!(delivery.passport.afterwards, Afterwards::Start(_));
                    let failure = it.failure.filter(|_| is_child);
                    return self.engine.report(Command::Confirmed { sandbox, op, failure });
                }
                Ok(_) => format!("the answer from {} is about something else", to.url),
                Err(failure) => failure.message,
            };
            if attempt.is_power_of_two() {
                tracing::warn!(%sandbox, attempt, error, "a released sandbox has not reached its new owner");
            }
            sleep(pause).await;
        }
    }

    fn delivery(&self, sandbox: SandboxId, op: OpId) -> Option<(Destination, Delivery)> {
        let state = self.engine.state();
        let (to, departure) =
            state.move_of(sandbox).filter(|it| it.op == op).and(state.departure(sandbox))?;
        let release = state.release_of(sandbox, self.storage.node_id())?;
        let passport = lightened(departure.passport.clone());
        Some((to.clone(), Delivery { version: VERSION, to: to.node.clone(), op, release, passport }))
    }

    /// Starts the lifetimes of a fork's children on one node. If that fails, they live a little longer.
    pub(crate) async fn begin_lifetimes(&self, to: &Destination, lifetimes: Lifetimes) {
        if !lifetimes.sandboxes.is_empty() {
            let _ = self.courier.send(to, &lifetimes, HINT_PATIENCE).await;
        }
    }

    fn leaving(&self, id: SandboxId, op: OpId) -> Result<Sandbox, Failure> {
        let state = self.engine.state();
        state.sandbox(id).filter(|_| is_unreleased(&state, id, op)).cloned().ok_or_else(over)
    }

    async fn submit(&self, command: Command) -> Result<(), Failure> {
        self.engine.submit(Actor::Node, command).await.map(drop).map_err(engine_failure)
    }
}

/// Without what is in the parcel.
fn lightened(mut passport: Passport) -> Passport {
    (passport.spec.env, passport.spec.context) = (None, None);
    passport
}

/// The journal has the real reason already.
fn over() -> Failure {
    failure(FailureKind::Internal, "the sandbox has ended, or could not be paused")
}

fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(FIRST_RETRY), |pause| Some(SLOWEST_RETRY.min(*pause * 2)))
}
