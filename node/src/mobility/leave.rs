//! The source's steps.

use std::{sync::Arc, time::Duration};

use aenv_layerstore::repository::RepositoryError;
use aenv_statemachine::{Destination, Failure, FailureKind, MoveCommand, MoveEffect, Release};
use futures_util::future::join_all;

use super::{Delivery, Lifetimes, Mobility, Offer, Retraction, failure, storage_failure, wire::VERSION};
use crate::{
    failpoint,
    storage::{Parcel, StorageError},
};

const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
/// For the messages that may as well be lost.
const HINT_PATIENCE: Duration = Duration::from_secs(3);

impl Mobility {
    /// The error says why a delivery or a discarding is still owed.
    pub(crate) async fn perform(self: Arc<Self>, effect: MoveEffect) -> Result<MoveCommand, String> {
        match effect {
            MoveEffect::Offer { op, to, passport, machine, vmm, packed } => {
                failpoint::reached("move-requested");
                let sandbox = passport.sandbox;
                let offering = async {
                    let (repository, seed_mark) = (self.shared_repository().await?, self.seed_mark.clone());
                    let (node, passport) = (to.node.clone(), *passport);
                    let offer = Offer {
                        version: VERSION,
                        to: node,
                        op,
                        repository,
                        seed_mark,
                        passport,
                        machine,
                        vmm,
                        packed,
                    };
                    self.courier.send(&to, &offer, ANSWER_PATIENCE).await
                };
                let refusal = offering.await.err();
                if packed {
                    failpoint::reached("move-offered");
                }
                Ok(MoveCommand::Offered { sandbox, op, refusal })
            }
            MoveEffect::Pack { op, ahead: true, sandbox } => {
                let packed = match self.snapshots.pack(Parcel::Ahead(op), *sandbox).await {
                    // The sandbox is not held, so a compaction or a capture may have taken a file away.
                    Err(
                        StorageError::Repository(RepositoryError::Layer { .. }) | StorageError::Io { .. },
                    ) => Ok(()),
                    packed => packed,
                };
                failpoint::reached("move-ahead");
                Ok(MoveCommand::Packed { op, ahead: true, failure: packed.err().map(storage_failure) })
            }
            MoveEffect::Pack { op, ahead, sandbox } => {
                failpoint::reached("move-held");
                let packed = self.snapshots.pack(Parcel::Whole(op), *sandbox).await;
                failpoint::reached("move-packed");
                Ok(MoveCommand::Packed { op, ahead, failure: packed.err().map(storage_failure) })
            }
            MoveEffect::Deliver { op, to, passport, serial, confirmed_below } => {
                failpoint::reached("move-released");
                let release = Release { from: self.snapshots.node_id().into(), serial, confirmed_below };
                let (sandbox, passport) = (passport.sandbox, *passport);
                let delivery = Delivery { version: VERSION, to: to.node.clone(), op, release, passport };
                let answer =
                    self.courier.send(&to, &delivery, ANSWER_PATIENCE).await.map_err(|it| it.message)?;
                if (&answer.node, answer.serial) != (&to.node, serial) {
                    return Err(format!("the answer from {} is about something else", to.url));
                }
                failpoint::reached("move-answered");
                Ok(MoveCommand::Confirmed { sandbox, op, failure: answer.failure })
            }
            MoveEffect::Discard { op, retract } => {
                let courier = &self.courier;
                let tell = |(sandbox, to)| async move {
                    courier.send(&to, &Retraction { sandbox, op }, HINT_PATIENCE).await
                };
                join_all(retract.into_iter().map(tell)).await;
                self.snapshots.discard(op).await.map_err(|error| error.to_string())?;
                failpoint::reached("move-discarded");
                Ok(MoveCommand::Cleared { op })
            }
        }
    }

    async fn shared_repository(&self) -> Result<String, Failure> {
        let repository = self.snapshots.await_shared_repository().await.map_err(storage_failure)?;
        let unshared = "sandboxes move through a shared repository, and this node has none configured";
        repository.map(String::from).ok_or_else(|| failure(FailureKind::Incompatible, unshared))
    }

    /// Starts the lifetimes of a fork's children on one node. If that fails, they live a little longer.
    pub(crate) async fn begin_lifetimes(&self, to: &Destination, lifetimes: Lifetimes) {
        if !lifetimes.sandboxes.is_empty() {
            let _ = self.courier.send(to, &lifetimes, HINT_PATIENCE).await;
        }
    }
}
