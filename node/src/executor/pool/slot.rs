//! The part of a VM that does not depend on its guest.

use std::{collections::VecDeque, fs, io, time::Instant};

use aenv_network::{Network, Uplink};
use aenv_statemachine::VmId;
use aenv_vmm::{Cell, DIRECTORY_MODE, Plan, Process, set_mode};

use super::{Headroom, demand::Demand};
use crate::{
    blocking,
    executor::{
        Executor,
        vm::{Manifest, process_name, twin},
    },
    secrets::new_id,
};

pub(in crate::executor) struct Slot {
    pub(in crate::executor) network: Network,
    /// Absent on a host that gives guests no egress, and in a slot that is made on demand.
    pub(in crate::executor) uplink: Option<Uplink>,
    /// The preferred VMM, if it can be started before it is given a guest.
    pub(in crate::executor) blank: Option<(Process, Cell)>,
}

pub(super) struct ReadySlot {
    slot: Slot,
    /// Names the directory of its blank VMM.
    id: VmId,
    made_at: Instant,
}

#[derive(Default)]
pub(super) struct Slots {
    pub(super) ready: VecDeque<ReadySlot>,
    demand: Demand,
}

impl Executor {
    /// Makes the plan's directory, and returns a slot if one is wanted and ready. Its VMM then runs in that directory.
    pub(in crate::executor) fn settle_in(&self, plan: &Plan, wants_slot: bool) -> io::Result<Option<Slot>> {
        let pools = &self.pools;
        let fits = |entry: &mut ReadySlot| {
            let is_preferred = plan.installed.is_same_program(&self.host.preferred);
            entry.slot.blank.as_ref().is_none_or(|(blank, _)| is_preferred && !blank.has_exited())
        };
        let take = || {
            let mut slots = pools.slots.lock();
            let entry = slots.ready.pop_back_if(fits);
            slots.demand.asked(Instant::now(), entry.is_some(), pools.limits);
            let outcome = if entry.is_some() { "aenv_pool_hits_total" } else { "aenv_pool_misses_total" };
            metrics::counter!(outcome, "pool" => "network").increment(1);
            entry
        };
        match wants_slot.then(take).flatten() {
            Some(entry) if entry.slot.blank.is_some() => {
                match fs::rename(self.home.vm(entry.id), &plan.dir) {
                    Ok(()) => Ok(Some(entry.slot)),
                    Err(error) => {
                        pools.slots.lock().ready.push_front(entry);
                        Err(error)
                    }
                }
            }
            entry => {
                fs::create_dir(&plan.dir)?;
                set_mode(&plan.dir, DIRECTORY_MODE).map(|()| entry.map(|entry| entry.slot))
            }
        }
    }

    /// Has the pools refilled. A launch does so at its end, so that this takes no time from it.
    pub(in crate::executor) fn top_up(&self) {
        self.pools.changed.notify_one();
    }

    /// Makes or removes one slot, and returns whether it did.
    pub(super) async fn tend_slots(&self, now: Instant, room: Headroom) -> bool {
        let pools = &self.pools;
        let (surplus, lacking) = {
            let Slots { ready, demand } = &mut *pools.slots.lock();
            let is_surplus = |entry: &ReadySlot| {
                room == Headroom::None
                    || now >= entry.made_at + pools.limits.idle
                    || entry.slot.blank.as_ref().is_some_and(|(blank, _)| blank.has_exited())
            };
            let surplus = ready.iter().position(is_surplus).and_then(|index| ready.remove(index));
            surplus.iter().for_each(|_| demand.went_unused(pools.limits));
            (surplus, demand.lacks(ready.len(), now, pools.limits))
        };
        if let Some(entry) = surplus {
            self.drop_slot(entry).await;
            return true;
        }
        if lacking == 0
            || room != Headroom::Plenty
            || !pools.settings.network.enabled
            || self.idle_cores() == 0
        {
            return false;
        }
        let id = new_id();
        let made = self.make_slot(id).await;
        if let Err(error) = &made {
            tracing::warn!(%error, "cannot ready a network ahead of its sandbox");
            let _ = self.release(id).await;
        }
        let Slots { ready, demand } = &mut *pools.slots.lock();
        match made {
            Ok(slot) => {
                demand.made();
                ready.push_back(ReadySlot { slot, id, made_at: Instant::now() });
            }
            Err(_) => demand.failed(Instant::now()),
        }
        true
    }

    async fn make_slot(&self, id: VmId) -> io::Result<Slot> {
        let (host_network, installed) = (self.host_network.clone(), self.host.preferred.clone());
        let (dir, daemon) = (self.home.vm(id), self.block.daemon());
        let confinement = self.confinement.clone();
        let blank = installed.kind.vmm().blank().filter(|_| self.pools.settings.firecracker.enabled);
        blocking(move || {
            let network = Network::create()?;
            let uplink =
                host_network.map(|it| Uplink::usual(&it, &network)).transpose().map_err(io::Error::other)?;
            let start = |command: aenv_vmm::Blank| {
                fs::create_dir(&dir)?;
                let program = command(&installed, &dir, &process_name(id))?;
                let process = confinement.spawn(program, &id.to_string(), &dir, &network, None)?;
                Manifest::new(twin(id), &process, &installed, &daemon, id).write(&dir).map(|()| process)
            };
            Ok(Slot { blank: blank.map(start).transpose()?, network, uplink })
        })
        .await
    }

    async fn drop_slot(&self, entry: ReadySlot) {
        if let Some((blank, _)) = &entry.slot.blank {
            blank.kill();
            blank.exited().await;
            // What this leaves is a stray, which the next start removes.
            let _ = self.release(entry.id).await;
        }
        blocking(move || drop(entry)).await;
    }

    pub(super) async fn drop_slots(&self) {
        let ready = std::mem::take(&mut self.pools.slots.lock().ready);
        futures_util::future::join_all(ready.into_iter().map(|entry| self.drop_slot(entry))).await;
    }
}
