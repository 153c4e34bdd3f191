//! The target's work. It may refuse an offer for any reason, but a delivery only for now: the
//! sandbox is this node's by then, and the source will ask again.

use std::{sync::Arc, time::Duration};

use aenv_layerstore::repository::Found;
use aenv_statemachine::{
    Actor, Afterwards, Arrival, Failure, FailureKind, MoveCommand, Opaque, Phase, Refusal, SandboxId,
};
use tokio::time::timeout;

use super::{
    Confirmation, Delivery, Mobility, Offer, engine_failure, failure, storage_failure, wire::VERSION,
};
use crate::{
    blocking,
    engine::{EngineError, Reply},
    executor::policy,
    failpoint,
    secrets::new_id,
    storage::Unpacked,
};

/// How long a request waits for a sandbox whose release is imminent.
const IMMINENT: Duration = Duration::from_secs(10);

impl Mobility {
    /// Checks all that could keep the sandbox from running here, and keeps room for it.
    pub(crate) async fn consider(&self, offer: Offer, host_mib: u32) -> Result<(), Failure> {
        self.check_address(offer.version, &offer.to)?;
        self.check_fit(&offer, host_mib).await?;
        let (sandbox, op) = (offer.passport.sandbox, offer.op);
        // For as long as the reducer keeps it, it pins its layers.
        let parcel = match offer.packed {
            true => Some(Arc::new(self.snapshots.find_parcel(op).await.map_err(storage_failure)?) as Opaque),
            false => None,
        };
        let memory_mib = (offer.passport.afterwards != Afterwards::Rest).then_some(offer.machine.memory_mib);
        match self.engine.submit(Actor::Node, MoveCommand::Expect { sandbox, op, memory_mib, parcel }).await {
            Err(EngineError::Refused(Refusal::BadIds)) => {
                Err(incompatible("this node has a sandbox with its ID"))
            }
            reply => reply.map_err(engine_failure),
        }?;
        failpoint::reached(if offer.packed { "arrival-prepared" } else { "arrival-offered" });
        Ok(())
    }

    fn check_address(&self, version: u32, to: &str) -> Result<(), Failure> {
        match self.snapshots.node_id() {
            _ if version > VERSION => {
                Err(incompatible(format!("the move is of version {version}: upgrade aenv")))
            }
            id if id != to => Err(incompatible(format!("this is node {id}, not {to}"))),
            _ => Ok(()),
        }
    }

    async fn check_fit(&self, offer: &Offer, host_mib: u32) -> Result<(), Failure> {
        let Offer { passport, machine, .. } = offer;
        let repository = self.snapshots.await_shared_repository().await.map_err(storage_failure)?;
        if repository != Some(&offer.repository) {
            return Err(incompatible("the two nodes do not share a repository"));
        }
        if offer.seed_mark != self.seed_mark {
            return Err(incompatible(
                "its tokens would be void here: give both nodes one AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED",
            ));
        }
        offer.vmm.as_ref().map(|vmm| self.executor.restorer(vmm)).transpose().map_err(incompatible)?;
        if machine.memory_mib > host_mib {
            return Err(incompatible(format!("it has {} MiB, and this host {host_mib}", machine.memory_mib)));
        }
        policy(&passport.spec.egress, passport.spec.offline).map(drop).map_err(incompatible)
    }

    /// Whoever hears of a release may get here before its delivery does, and should not be told 404.
    pub(crate) async fn await_imminent(&self, id: SandboxId) {
        let _ =
            timeout(IMMINENT, self.engine.until(|state| state.imminent(id).is_none().then_some(()))).await;
    }

    /// Journals a sandbox, unless this node has done so before. For a fork's child, waits until it runs.
    pub(crate) async fn take(
        self: Arc<Self>,
        actor: Actor,
        delivery: Delivery,
    ) -> Result<Confirmation, Failure> {
        self.check_address(delivery.version, &delivery.to)?;
        let Delivery { op, ref release, ref passport, .. } = delivery;
        let sandbox = passport.sandbox;
        if !self.engine.state().has_taken(release) {
            failpoint::reached("arrival-delivered");
            let prepared =
                self.engine.state().imminent(sandbox).filter(|it| it.0 == op).map(|it| it.1.clone());
            let parcel = match prepared.and_then(|it| it.downcast().ok()) {
                Some(parcel) => parcel,
                None => Arc::new(self.snapshots.find_parcel(op).await.map_err(storage_failure)?),
            };
            let _turn = self.arriving.lock().await;
            let mut reply = self.journal(&actor, &delivery, parcel.clone(), true).await?;
            // A layer that it was to share has gone meanwhile.
            if matches!(reply, Err(EngineError::Refused(Refusal::BadIds))) {
                reply = self.journal(&actor, &delivery, parcel, false).await?;
            }
            reply.map_err(engine_failure)?;
            failpoint::reached("arrival-journalled");
        }

        let mut failed = None;
        if matches!(passport.afterwards, Afterwards::Start(_)) {
            let started = self.engine.until(|state| match state.sandbox(sandbox).map(|it| &it.phase) {
                Some(Phase::Creating { .. }) => None,
                phase => Some(phase.is_some()),
            });
            let exists = started.await.ok_or_else(|| engine_failure(EngineError::Stopped))?;
            failed =
                (!exists).then(|| failure(FailureKind::Internal, format!("sandbox {sandbox} has ended")));
        }
        Ok(Confirmation { node: delivery.to, serial: delivery.release.serial, failure: failed })
    }

    async fn journal(
        &self,
        actor: &Actor,
        delivery: &Delivery,
        parcel: Arc<Found>,
        share: bool,
    ) -> Result<Reply, Failure> {
        let snapshots = self.snapshots.clone();
        let unpacked = blocking(move || snapshots.unpack(&parcel, share)).await;
        let Unpacked { contents, shared, incoming } = unpacked.map_err(storage_failure)?;
        let mut passport = delivery.passport.clone();
        (passport.spec.env, passport.spec.context) = (contents.env, contents.context);
        let arrival =
            Box::new(Arrival { release: delivery.release.clone(), passport, image: contents.image });
        Ok(incoming.submit(actor.clone(), MoveCommand::Arrive { op: new_id(), arrival, shared }).await)
    }
}

fn incompatible(message: impl ToString) -> Failure {
    failure(FailureKind::Incompatible, message)
}
