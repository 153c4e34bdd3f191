//! Moves between nodes. The rules are in `aenv_statemachine`; this does the work that they owe.
//!
//! ```text
//! source                                                target
//! move_requested     -- Offer ----------------------->  checks, and keeps room
//! saves, publishes ahead, then holds and publishes
//!                    -- Offer, packed --------------->  reads the parcel, and pins it
//! moved_out          -- Delivery, until answered ---->  moved_in
//! move_confirmed    <-- Confirmation
//! withdraws the parcel, move_cleared
//! ```
//!
//! The source's next step is read off the durable state, so a restart is nothing special. Before
//! `moved_in` the target has only promises, in memory, and safety rests on none of them.

mod courier;
mod leave;
mod receive;
mod wire;

use std::{collections::BTreeSet, sync::Arc};

use aenv_statemachine::{Afterwards, Command, Failure, FailureKind, OpId, Phase, SandboxId, State};
pub(crate) use courier::{Courier, CourierError};
use tokio::{sync::Semaphore, task::JoinSet};
pub(crate) use wire::{Confirmation, Delivery, Lifetimes, Offer, Retraction};

use crate::{
    engine::{EngineError, Handle},
    executor::Executor,
    secrets::Secrets,
    storage::{Storage, StorageError},
};

/// Sandboxes mostly share their large layers, which the later ones then find uploaded.
const AHEAD_AT_ONCE: usize = 2;

pub(crate) struct Mobility {
    engine: Handle,
    executor: Arc<Executor>,
    storage: Arc<Storage>,
    courier: Courier,
    /// Equal on nodes that derive the same tokens, and no help in deriving any.
    seed_mark: String,
    publishing_ahead: Semaphore,
    reception: receive::Reception,
}

impl Mobility {
    pub(crate) fn new(
        engine: Handle,
        executor: Arc<Executor>,
        storage: Arc<Storage>,
        secrets: &Secrets,
        courier: Courier,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine,
            executor,
            storage,
            courier,
            seed_mark: hex::encode(secrets.fingerprint(b"the mark of this seed")),
            publishing_ahead: Semaphore::new(AHEAD_AT_ONCE),
            reception: receive::Reception::default(),
        })
    }

    /// Gives each operation that owes moves a task of its own.
    pub(crate) async fn run(self: Arc<Self>) {
        let (mut tasks, mut conducted) = (JoinSet::new(), BTreeSet::<OpId>::new());
        loop {
            let unconducted = |state: &State| state.parcels().find(|op| !conducted.contains(op));
            tokio::select! {
                owed = self.engine.until(unconducted) => {
                    let Some(op) = owed else { return };
                    conducted.insert(op);
                    let mobility = self.clone();
                    tasks.spawn(async move { mobility.conduct(op).await.map(|()| op) });
                }
                Some(Ok(Some(op))) = tasks.join_next() => drop(conducted.remove(&op)),
            }
        }
    }

    /// Gives up the moves that have not been released, so that no sandbox stays held while nothing
    /// drives its move. A fork's children are left to the next node. [`Mobility::run`] must have ended.
    pub(crate) async fn stop(&self) {
        let open: Vec<_> = {
            let state = self.engine.state();
            state.moves().filter(|it| !is_child(&state, it.sandbox)).map(|it| (it.sandbox, it.op)).collect()
        };
        let stopping = || failure(FailureKind::Unreachable, "the node that has the sandbox is stopping");
        let abandoning = open.into_iter().map(|(sandbox, op)| self.abandon(sandbox, op, stopping()));
        futures_util::future::join_all(abandoning).await;
    }

    /// Returns once the move is over, or turns out to have been released.
    async fn abandon(&self, sandbox: SandboxId, op: OpId, failure: Failure) {
        // As a report, it may use the journal's reserve, and is repeated until it is taken.
        self.engine.report(Command::Abandon { sandbox, op, failure });
        self.engine.until(|state| (!is_unreleased(state, sandbox, op)).then_some(())).await;
    }
}

fn is_unreleased(state: &State, sandbox: SandboxId, op: OpId) -> bool {
    state.move_of(sandbox).is_some_and(|it| it.op == op && it.departure.is_none())
}

/// Whether a sandbox with a move is a fork's child that has not started, or is not even born.
fn is_child(state: &State, sandbox: SandboxId) -> bool {
    state
        .sandbox(sandbox)
        .is_none_or(|it| matches!(it.phase, Phase::Moving { afterwards: Afterwards::Start(_), .. }))
}

fn failure(kind: FailureKind, message: impl ToString) -> Failure {
    Failure { kind, message: message.to_string() }
}

fn storage_failure(error: StorageError) -> Failure {
    let kind = match &error {
        StorageError::RepositoryAway => FailureKind::Unreachable,
        StorageError::Repository(cause) if !cause.is_permanent() => FailureKind::Unreachable,
        StorageError::Record { .. } => FailureKind::Incompatible,
        StorageError::Io { cause, .. } if cause.kind() == std::io::ErrorKind::StorageFull => {
            FailureKind::DiskFull
        }
        _ => FailureKind::Internal,
    };
    failure(kind, error)
}

fn engine_failure(error: EngineError) -> Failure {
    let is_full =
        matches!(&error, EngineError::Journal(cause) if matches!(**cause, aenv_journal::AppendError::Full));
    failure(if is_full { FailureKind::DiskFull } else { FailureKind::Internal }, error)
}
