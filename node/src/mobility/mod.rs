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

mod courier;
mod leave;
mod receive;
mod wire;

use std::sync::Arc;

use aenv_statemachine::{Failure, FailureKind, Refusal};
pub(crate) use courier::{Courier, CourierError};
pub(crate) use wire::{Confirmation, Delivery, Lifetimes, Message, Offer, Retraction};

use crate::{
    engine::{EngineError, Handle},
    executor::Executor,
    secrets::Secrets,
    storage::{SnapshotStore, StorageError},
};

pub(crate) struct Mobility {
    engine: Handle,
    executor: Arc<Executor>,
    snapshots: Arc<SnapshotStore>,
    courier: Courier,
    /// Equal on nodes that derive the same tokens, and no help in deriving any.
    seed_mark: String,
    /// Arrivals take turns, so that each finds the layers of the one before.
    arriving: tokio::sync::Mutex<()>,
}

impl Mobility {
    pub(crate) fn new(
        engine: Handle,
        executor: Arc<Executor>,
        snapshots: Arc<SnapshotStore>,
        secrets: &Secrets,
        courier: Courier,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine,
            executor,
            snapshots,
            courier,
            seed_mark: hex::encode(secrets.fingerprint(b"the mark of this seed")),
            arriving: Default::default(),
        })
    }
}

fn failure(kind: FailureKind, message: impl ToString) -> Failure {
    Failure { kind, message: message.to_string() }
}

fn storage_failure(error: StorageError) -> Failure {
    let kind = match &error {
        StorageError::RepositoryAway => FailureKind::Unreachable,
        StorageError::Repository(cause) if !cause.is_permanent() => FailureKind::Unreachable,
        StorageError::Record { .. } => FailureKind::Incompatible,
        StorageError::Io { cause, .. } if aenv_fs::is_full(cause.kind()) => FailureKind::DiskFull,
        _ => FailureKind::Internal,
    };
    failure(kind, error)
}

fn engine_failure(error: EngineError) -> Failure {
    let kind = match &error {
        EngineError::Journal(cause) if matches!(**cause, aenv_journal::AppendError::Full) => {
            FailureKind::DiskFull
        }
        EngineError::Refused(Refusal::NoRoom(_)) => FailureKind::NoRoom,
        EngineError::Refused(Refusal::Stopping) => FailureKind::Unreachable,
        _ => FailureKind::Internal,
    };
    failure(kind, error)
}
