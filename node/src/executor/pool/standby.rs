//! Guests of the templates in use, restored and then stopped until a create wants one.
//!
//! ```text
//! Warming --> Ready --reserve--> Reserved --its launch--> a sandbox
//!    \          |  <--refused--     |
//!     +---------+---> Leaving <-----+     it failed, died, grew old, or must give way
//! ```
//!
//! A standby has the ID of the sandbox that it will be, and the create that reserves it takes that
//! ID. So its directory, devices and process are named as any VM's, and nothing is renamed. It has
//! had no traffic, and gets its environment, the time and fresh entropy like any restored guest.
//!
//! A saved kernel counts as a template here. Its standbys serve launches that have an ID already, and are renamed.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_network::Uplink;
use aenv_statemachine::{Image, LayerId, SandboxId, Snapshot, SnapshotId, VmId};
use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Headroom, demand::Demand};
use crate::{
    executor::{Executor, Vm, kernels::SavedKernel, vm::twin},
    secrets::new_id,
};

/// How soon a standby that must go is tried again, if it could not be removed.
const REMOVE_AGAIN: Duration = Duration::from_secs(1);

/// A guest that is stopped, behind a closed gate.
pub(in crate::executor) struct Standby {
    pub(in crate::executor) vm: Arc<Vm>,
    pub(in crate::executor) uplink: Option<Uplink>,
}

/// What a standby is restored from.
enum Origin {
    Template(Box<Snapshot>),
    Kernel(Arc<SavedKernel>),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Warming,
    Ready(Instant),
    Reserved,
    Leaving,
}

struct Entry {
    template: SnapshotId,
    image: Image,
    stage: Stage,
    /// The standby's task answers with it, or hangs up once nothing of it is left.
    claim: Option<oneshot::Sender<oneshot::Sender<Standby>>>,
    dismiss: CancellationToken,
    gone: CancellationToken,
}

impl Entry {
    fn dismiss(&mut self) {
        self.stage = Stage::Leaving;
        self.dismiss.cancel();
    }
}

#[derive(Default)]
pub(super) struct Standbys {
    entries: HashMap<VmId, Entry>,
    demands: HashMap<SnapshotId, Demand>,
}

impl Standbys {
    pub(super) fn ready(&self) -> usize {
        self.entries.values().filter(|entry| matches!(entry.stage, Stage::Ready(_))).count()
    }
}

/// The ID that a create is to give its sandbox.
pub(crate) struct Reservation {
    pub(crate) sandbox: SandboxId,
    template: SnapshotId,
    was_ready: Option<Instant>,
}

impl Executor {
    /// Sets aside the template's newest standby, if it has one.
    pub(crate) fn reserve(&self, template: SnapshotId) -> Reservation {
        let mut standbys = self.pools.standbys.lock();
        let ready = standbys.entries.iter_mut().filter_map(|(id, entry)| match entry.stage {
            Stage::Ready(since) if entry.template == template => Some((since, *id, entry)),
            _ => None,
        });
        let Some((since, id, entry)) = ready.max_by_key(|(since, ..)| *since) else {
            return Reservation { sandbox: new_id(), template, was_ready: None };
        };
        entry.stage = Stage::Reserved;
        Reservation { sandbox: twin(id), template, was_ready: Some(since) }
    }

    /// Counts a create as demand, or if it made no sandbox, offers its standby again.
    pub(crate) fn settle(&self, reservation: Reservation, is_unused: bool) {
        let Reservation { sandbox, template, was_ready } = reservation;
        let mut standbys = self.pools.standbys.lock();
        if is_unused {
            let entry = standbys.entries.get_mut(&twin(sandbox)).filter(|it| it.stage == Stage::Reserved);
            entry.zip(was_ready).into_iter().for_each(|(entry, since)| entry.stage = Stage::Ready(since));
        } else if self.pools.settings.enabled && self.pools.settings.sandbox.enabled {
            let demand = standbys.demands.entry(template).or_default();
            demand.asked(Instant::now(), was_ready.is_some(), self.pools.limits);
            metrics::counter!("aenv_pool_misses_total", "pool" => "sandbox")
                .increment(was_ready.is_none().into());
            self.top_up();
        }
    }

    /// The standby with this ID, if it is alive and from this image. Otherwise nothing of it is left.
    pub(in crate::executor) async fn claim_standby(&self, id: VmId, image: &Image) -> Option<Standby> {
        let (answer, answered) = oneshot::channel();
        let gone = {
            let mut standbys = self.pools.standbys.lock();
            let entry = standbys.entries.get_mut(&id)?;
            match entry.claim.take() {
                Some(claim) if entry.image == *image => drop(claim.send(answer)),
                _ => {
                    drop(answer);
                    entry.dismiss();
                }
            }
            entry.gone.clone()
        };
        let standby = answered.await.ok();
        gone.cancelled().await;
        standby
    }

    /// Removes a standby that has lost a device.
    pub(in crate::executor) fn dismiss_standby(&self, id: VmId) {
        self.pools.standbys.lock().entries.get_mut(&id).into_iter().for_each(Entry::dismiss);
    }

    /// Removes the standbys that read any of these layers, which the journal has released.
    pub(in crate::executor) async fn dismiss_readers_of(&self, layers: &[LayerId]) {
        self.pools.trials.lock().retain(|(state, _), _| !layers.contains(state));
        let leaving: Vec<_> = {
            let mut standbys = self.pools.standbys.lock();
            let reads = |entry: &&mut Entry| entry.image.layers().any(|layer| layers.contains(&layer));
            let dismiss = |entry: &mut Entry| {
                entry.dismiss();
                entry.gone.clone().cancelled_owned()
            };
            standbys.entries.values_mut().filter(reads).map(dismiss).collect()
        };
        join_all(leaving).await;
    }

    pub(super) fn tend_standbys(self: &Arc<Self>, now: Instant, room: Headroom) {
        let (pools, limits) = (&self.pools, self.pools.limits);
        let Standbys { entries, demands } = &mut *pools.standbys.lock();
        // Held to the end, so that a template's layers are not unlinked before its standby is listed.
        let state = self.engine.state();
        let kernels = self.kernels.usable();
        let kernel = |id| kernels.iter().find(|it| it.template() == id);
        let image_of = |id| state.snapshot(id).map(|it| &it.image).or_else(|| kernel(id).map(|it| &it.image));
        demands.retain(|id, demand| demand.is_current(now, limits) && image_of(*id).is_some());
        for entry in entries.values_mut().filter(|entry| matches!(entry.stage, Stage::Ready(_))) {
            if room == Headroom::None || image_of(entry.template).is_none() {
                entry.dismiss();
            }
        }
        // Making one is work for an idle processor, so real launches always come first.
        let warming = entries.values().filter(|entry| entry.stage == Stage::Warming).count();
        let turns = self.idle_cores().saturating_sub(warming);
        let turns = turns.min(limits.high.saturating_sub(entries.len()));
        for _ in 0..if room == Headroom::Plenty { turns } else { 0 } {
            let present = |template| {
                let is_coming = |it: &&Entry| matches!(it.stage, Stage::Warming | Stage::Ready(_));
                entries.values().filter(is_coming).filter(|it| it.template == template).count()
            };
            let wanted = demands.iter().filter_map(|(id, demand)| {
                let image = image_of(*id).filter(|it| it.memory.is_some())?;
                let (count, size) = (entries.len() as u64 + 1, image.machine.memory_mib);
                let fits = state.has_room(count, size).is_ok();
                (fits && demand.lacks(present(*id), now, limits) > 0).then_some((*id, image))
            });
            let Some((template, image)) = wanted.min_by_key(|(id, _)| present(*id)) else { break };
            let origin = state.snapshot(template).map(|it| Origin::Template(Box::new(it.clone())));
            let Some(origin) = origin.or_else(|| kernel(template).cloned().map(Origin::Kernel)) else {
                break;
            };
            let (id, image) = (new_id(), image.clone());
            let ((claim, claimed), dismiss) = (oneshot::channel(), pools.stopping.child_token());
            pools.tasks.spawn(self.clone().keep_standby(id, template, origin, claimed, dismiss.clone()));
            let (stage, gone) = (Stage::Warming, CancellationToken::new());
            entries.insert(id, Entry { template, image, stage, claim: Some(claim), dismiss, gone });
        }
    }

    async fn keep_standby(
        self: Arc<Self>,
        id: VmId,
        template: SnapshotId,
        origin: Origin,
        claimed: oneshot::Receiver<oneshot::Sender<Standby>>,
        dismiss: CancellationToken,
    ) {
        let limits = self.pools.limits;
        let note = |stage, tell: &dyn Fn(&mut Demand)| {
            let Standbys { entries, demands } = &mut *self.pools.standbys.lock();
            let entry = entries.get_mut(&id).filter(|entry| entry.stage != Stage::Leaving);
            entry.into_iter().for_each(|entry| entry.stage = stage);
            demands.get_mut(&template).into_iter().for_each(tell);
            self.top_up();
        };
        let failed = |demand: &mut Demand| demand.failed(Instant::now());
        let (warmed, what) = match &origin {
            Origin::Template(template) => (self.warm_up(id, template, &dismiss).await, "a standby"),
            Origin::Kernel(kernel) => (self.warm_up_kernel(id, kernel, &dismiss).await, "a kernel's standby"),
        };
        let is_taken = match warmed {
            Ok(standby) => {
                tracing::info!(vm = %id, %template, "{what} is ready");
                note(Stage::Ready(Instant::now()), &Demand::made);
                let vm = standby.vm.clone();
                let is_taken = tokio::select! {
                    biased;
                    _ = vm.process.exited() => (note(Stage::Leaving, &failed), false).1,
                    () = vm.devices_lost.cancelled() => false,
                    () = dismiss.cancelled() => false,
                    answer = claimed => answer.is_ok_and(|answer| answer.send(standby).is_ok()),
                    () = tokio::time::sleep(limits.idle) => {
                        note(Stage::Leaving, &|demand| demand.went_unused(limits));
                        false
                    }
                };
                if !is_taken {
                    note(Stage::Leaving, &|_| {});
                    vm.end().await;
                }
                is_taken
            }
            Err(error) => {
                if !dismiss.is_cancelled() {
                    tracing::warn!(%template, %error, "cannot restore a guest ahead of its create");
                }
                note(Stage::Leaving, &failed);
                false
            }
        };
        if !is_taken {
            self.remove_unused(id).await;
        }
        self.pools.standbys.lock().entries.remove(&id).inspect(|entry| entry.gone.cancel());
    }

    /// Removes a VM that the journal has never heard of.
    pub(in crate::executor) async fn remove_unused(&self, id: VmId) {
        while self.release(id).await.is_err() && !self.pools.stopping.is_cancelled() {
            tokio::time::sleep(REMOVE_AGAIN).await;
        }
    }
}
