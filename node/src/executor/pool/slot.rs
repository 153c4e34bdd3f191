//! The part of a VM that does not depend on its guest.

use std::{collections::VecDeque, fs, io, sync::Arc, time::Instant};

use aenv_network::{Network, Uplink};
use aenv_statemachine::VmId;
use aenv_vmm::{Cell, DIRECTORY_MODE, Plan, Process, set_mode};

use super::{
    Headroom,
    demand::{Demand, Limits},
};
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
    coming: usize,
    demand: Demand,
}

impl Slots {
    /// How many more to begin, which count as coming from now on.
    fn begin(&mut self, idle_cores: usize, now: Instant, limits: Limits) -> usize {
        let lacking = self.demand.lacks(self.ready.len() + self.coming, now, limits);
        let count = lacking.min(idle_cores.saturating_sub(self.coming));
        self.coming += count;
        count
    }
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

    /// Begins to remove the slots that are surplus, and to make those that lack, side by side.
    pub(super) fn tend_slots(self: &Arc<Self>, now: Instant, room: Headroom) {
        let pools = &self.pools;
        let slots = &mut *pools.slots.lock();
        let is_surplus = |entry: &ReadySlot| {
            room == Headroom::None
                || now >= entry.made_at + pools.limits.idle
                || entry.slot.blank.as_ref().is_some_and(|(blank, _)| blank.has_exited())
        };
        let surplus: VecDeque<_>;
        (surplus, slots.ready) = slots.ready.drain(..).partition(is_surplus);
        for entry in surplus {
            slots.demand.went_unused(pools.limits);
            self.drop_slot(entry);
        }
        if room == Headroom::Plenty && pools.settings.network.enabled {
            for _ in 0..slots.begin(self.idle_cores(), now, pools.limits) {
                pools.tasks.spawn(self.clone().add_slot());
            }
        }
    }

    async fn add_slot(self: Arc<Self>) {
        let id = new_id();
        let made = self.make_slot(id).await;
        if let Err(error) = &made {
            tracing::warn!(%error, "cannot ready a network ahead of its sandbox");
            let _ = self.release(id).await;
        }
        let Slots { ready, coming, demand } = &mut *self.pools.slots.lock();
        *coming -= 1;
        match made.map(|slot| ReadySlot { slot, id, made_at: Instant::now() }) {
            Ok(entry) if self.pools.stopping.is_cancelled() => self.drop_slot(entry),
            Ok(entry) => {
                demand.made();
                ready.push_back(entry);
            }
            Err(_) => demand.failed(Instant::now()),
        }
        self.top_up();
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
                aenv_vmm::prepare_tracking(process.0.identity.pid);
                Manifest::new(twin(id), &process, &installed, &daemon, id).write(&dir).map(|()| process)
            };
            Ok(Slot { blank: blank.map(start).transpose()?, network, uplink })
        })
        .await
    }

    fn drop_slot(self: &Arc<Self>, entry: ReadySlot) {
        let executor = self.clone();
        self.pools.tasks.spawn(async move {
            if let Some((blank, _)) = &entry.slot.blank {
                blank.kill();
                blank.exited().await;
                // What this leaves is a stray, which the next start removes.
                let _ = executor.release(entry.id).await;
            }
            blocking(move || drop(entry)).await;
        });
    }

    pub(super) fn drop_slots(self: &Arc<Self>) {
        self.pools.slots.lock().ready.drain(..).for_each(|entry| self.drop_slot(entry));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_idle_core_makes_a_slot_until_enough_are_coming() {
        let (mut slots, now) = (Slots::default(), Instant::now());
        let limits = Limits { low: 2, high: 10, idle: Duration::from_secs(60) };
        (0..99).for_each(|_| slots.demand.asked(now, false, limits));
        assert_eq!([0, 4, 4, 6, 64, 64].map(|idle| slots.begin(idle, now, limits)), [0, 4, 0, 2, 4, 0]);
    }
}
