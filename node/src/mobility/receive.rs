//! The target's work. It may refuse an offer for any reason, but a delivery only for now: the
//! sandbox is this node's by then, and the source will ask again.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aenv_layerstore::repository::Found;
use aenv_statemachine::{
    Actor, Afterwards, Arrival, Command, Failure, FailureKind, OpId, Phase, Refusal, SandboxId, Seconds,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Confirmation, Delivery, Mobility, Offer, Retraction, engine_failure, failure, storage_failure,
    wire::VERSION,
};
use crate::{
    engine::{EngineError, NoRoom, Promise, Reply},
    executor::{blocking, failpoint, policy},
    secrets::new_id,
    storage::Unpacked,
};

/// How long room and pins are kept for an offer that is not renewed.
const OFFER_STANDS: Duration = Duration::from_secs(120);
/// How long a request waits for a sandbox whose release is imminent.
const IMMINENT: Duration = Duration::from_secs(10);
/// A child must not expire while its fork waits for its siblings. The source takes this back.
const FORK_GRACE: Seconds = Seconds(120);

#[derive(Default)]
pub(super) struct Reception {
    expected: Mutex<HashMap<SandboxId, Expected>>,
    /// Arrivals take turns, so that each finds the layers of the one before.
    turn: tokio::sync::Mutex<()>,
}

/// A sandbox that has been offered.
struct Expected {
    op: OpId,
    until: Instant,
    room: Option<Promise>,
    parcel: Option<Arc<Found>>,
    /// Cancelled when this is dropped, for whatever reason.
    over: CancellationToken,
    _guard: DropGuard,
}

impl Mobility {
    /// Checks all that could keep the sandbox from running here, and keeps room for it.
    pub(crate) async fn consider(self: &Arc<Self>, offer: Offer, host_mib: u32) -> Result<(), Failure> {
        self.check_address(offer.version, &offer.to)?;
        self.check_fit(&offer, host_mib).await?;
        let (id, op) = (offer.passport.sandbox, offer.op);
        let parcel = match offer.packed {
            true => Some(Arc::new(self.storage.find_parcel(op).await.map_err(storage_failure)?)),
            false => None,
        };
        let no_room = |why: NoRoom| failure(FailureKind::NoRoom, why);
        let admission = self.engine.admission();
        if admission.is_draining() {
            return Err(no_room(NoRoom::Draining));
        }
        let is_new_promise = {
            let mut expected = self.reception.expected.lock();
            let kept = expected.remove(&id).and_then(|earlier| earlier.room);
            let runs = offer.passport.afterwards != Afterwards::Rest;
            let is_new = runs && kept.is_none();
            let promise = || admission.promise(&self.engine.state(), id, offer.machine.memory_mib);
            let room = runs.then(|| kept.map_or_else(promise, Ok)).transpose().map_err(no_room)?;
            let (until, over) = (Instant::now() + OFFER_STANDS, CancellationToken::new());
            let _guard = over.clone().drop_guard();
            tokio::spawn(self.clone().lapse(id, over.clone()));
            expected.insert(id, Expected { op, until, room, parcel, over, _guard });
            is_new
        };
        if is_new_promise {
            // A command that does nothing: whatever the engine admitted before the promise is then durable.
            let barrier = Command::DeleteSnapshots { snapshots: Vec::new() };
            self.engine.submit(Actor::Node, barrier).await.map_err(engine_failure)?;
            let fits = admission.has_room(&self.engine.state(), 0, 0);
            fits.inspect_err(|_| self.retract(&Retraction { sandbox: id, op })).map_err(no_room)?;
        }
        failpoint::reached(if offer.packed { "arrival-prepared" } else { "arrival-offered" });
        Ok(())
    }

    fn check_address(&self, version: u32, to: &str) -> Result<(), Failure> {
        match self.storage.node_id() {
            _ if version > VERSION => {
                Err(incompatible(format!("the move is of version {version}: upgrade aenv")))
            }
            id if id != to => Err(incompatible(format!("this is node {id}, not {to}"))),
            _ => Ok(()),
        }
    }

    async fn check_fit(&self, offer: &Offer, host_mib: u32) -> Result<(), Failure> {
        let Offer { passport, machine, .. } = offer;
        let repository = self.storage.await_shared_repository().await.map_err(storage_failure)?;
        if repository != Some(&offer.repository) {
            return Err(incompatible("the two nodes do not share a repository"));
        }
        if offer.seed_mark != self.seed_mark {
            return Err(incompatible(
                "its tokens would be void here: give both nodes one AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED",
            ));
        }
        if let Some(vmm) = offer.vmm.as_ref().filter(|vmm| self.executor.restorer(vmm).is_none()) {
            let saver = format!("{} {} on {}", vmm.kind, vmm.version, vmm.cpu);
            return Err(incompatible(format!("it was saved by {saver}, which this host cannot run")));
        }
        if machine.memory_mib > host_mib {
            return Err(incompatible(format!("it has {} MiB, and this host {host_mib}", machine.memory_mib)));
        }
        if self.engine.state().sandbox(passport.sandbox).is_some() {
            return Err(incompatible("this node has a sandbox with its ID"));
        }
        policy(&passport.spec.egress, passport.spec.offline).map(drop).map_err(incompatible)
    }

    async fn lapse(self: Arc<Self>, id: SandboxId, over: CancellationToken) {
        if over.run_until_cancelled(sleep(OFFER_STANDS)).await.is_some() {
            self.reception
                .expected
                .lock()
                .retain(|it, expected| *it != id || expected.until > Instant::now());
        }
    }

    pub(crate) fn retract(&self, &Retraction { sandbox, op }: &Retraction) {
        self.reception.expected.lock().retain(|id, expected| (*id, expected.op) != (sandbox, op));
    }

    /// Whoever hears of a release may get here before its delivery does, and should not be told 404.
    pub(crate) async fn await_imminent(&self, id: SandboxId) {
        let imminent = |it: &Expected| it.parcel.as_ref().map(|_| it.over.clone());
        let over = self.reception.expected.lock().get(&id).and_then(imminent);
        if let Some(over) = over {
            let _ = timeout(IMMINENT, over.cancelled()).await;
        }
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
            let prepared = |it: &Expected| it.parcel.clone().filter(|_| it.op == op);
            let prepared = self.reception.expected.lock().get(&sandbox).and_then(prepared);
            let parcel = match prepared {
                Some(parcel) => parcel,
                None => Arc::new(self.storage.find_parcel(op).await.map_err(storage_failure)?),
            };
            let _turn = self.reception.turn.lock().await;
            let mut reply = self.journal(&actor, &delivery, parcel.clone(), true).await?;
            // A layer that it was to share has gone meanwhile.
            if matches!(reply, Err(EngineError::Refused(Refusal::BadIds))) {
                reply = self.journal(&actor, &delivery, parcel, false).await?;
            }
            reply.map_err(engine_failure)?;
            failpoint::reached("arrival-journalled");
        }
        self.retract(&Retraction { sandbox, op });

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
        let storage = self.storage.clone();
        let unpacked = blocking(move || storage.unpack(&parcel, share)).await;
        let Unpacked { contents, shared, incoming } = unpacked.map_err(storage_failure)?;
        let mut passport = delivery.passport.clone();
        (passport.spec.env, passport.spec.context) = (contents.env, contents.context);
        if let Afterwards::Start(Seconds(ttl)) = &mut passport.afterwards {
            *ttl = ttl.saturating_add(FORK_GRACE.0);
        }
        let arrival =
            Box::new(Arrival { release: delivery.release.clone(), passport, image: contents.image });
        Ok(incoming.submit(actor.clone(), Command::Arrive { op: new_id(), arrival, shared }).await)
    }
}

fn incompatible(message: impl ToString) -> Failure {
    failure(FailureKind::Incompatible, message)
}
