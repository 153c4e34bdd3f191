//! What is made ahead of a request, so that a launch finds it done.
//!
//! | Warm pool of | Serves | Holds |
//! |---|---|---|
//! | A [`slot`] | Any launch | A namespace with its tap, rules and link, and a blank Firecracker |
//! | A [`standby`] | A create from its template | A whole VM with its devices, restored and stopped |
//!
//! The journal knows of neither. After a crash they are strays, which adoption removes.

mod demand;
mod slot;
mod standby;
mod trial;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_vmm::Reading;
use parking_lot::Mutex;
pub(super) use slot::Slot;
pub(super) use standby::Standby;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::demand::Limits;
use super::{Executor, memory::room};
use crate::config;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Pools {
    settings: config::Pool,
    limits: Limits,
    slots: Mutex<slot::Slots>,
    standbys: Mutex<standby::Standbys>,
    trials: Mutex<trial::Trials>,
    /// Something was used, made or lost.
    changed: Notify,
    stopping: CancellationToken,
    /// Each standby has a task, which ends only once its VM is handed over or removed. So has a slot that comes or goes.
    tasks: TaskTracker,
}

impl Pools {
    pub(super) fn new(settings: &config::Settings) -> Self {
        // A slot holds an address, of which real sandboxes must not run short.
        let addresses = settings.network.addresses().saturating_sub(1);
        let pool = settings.pool.clone();
        let high = pool.high_watermark.min(addresses / 8) as usize;
        let idle = Duration::from_secs(pool.idle_secs.into());
        Self {
            limits: Limits { low: high.min(pool.low_watermark as usize), high, idle },
            settings: pool,
            slots: Mutex::default(),
            standbys: Mutex::default(),
            trials: Mutex::default(),
            changed: Notify::new(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }
}

/// How much of its memory the host has left.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Headroom {
    Plenty,
    /// Nothing more is made.
    Little,
    /// The pools are emptied.
    None,
}

impl Headroom {
    fn of(memory: Option<Reading>) -> Self {
        match memory.map(room) {
            Some(room) if room.is_short() => Self::None,
            Some(room) if room.free >= 6 * room.margin => Self::Plenty,
            _ => Self::Little,
        }
    }
}

impl Executor {
    /// Fills and trims the pools until they are stopped.
    pub(crate) fn keep_pools(self: &Arc<Self>) {
        if !self.pools.settings.enabled {
            return;
        }
        let executor = self.clone();
        self.pools.tasks.spawn(async move {
            let pools = &executor.pools;
            while !pools.stopping.is_cancelled() {
                let (now, room) = (Instant::now(), Headroom::of(executor.memory()));
                executor.tend_standbys(now, room);
                executor.tend_slots(now, room);
                let woken = tokio::time::timeout(LOOK_EVERY, pools.changed.notified());
                pools.stopping.run_until_cancelled(woken).await;
            }
            executor.drop_slots();
        });
    }

    /// How many entries each pool has ready.
    pub(crate) fn spares(&self) -> [(&'static str, usize); 2] {
        let networks = self.pools.slots.lock().ready.len();
        [("network", networks), ("sandbox", self.pools.standbys.lock().ready())]
    }

    /// Removes every entry. A successor must not find one half made.
    pub(crate) async fn stop_pools(&self) {
        self.pools.stopping.cancel();
        self.pools.tasks.close();
        self.pools.tasks.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_stop_growing_and_then_give_way_as_the_host_fills() {
        let room = |room| Headroom::of(Some(Reading { budget: 3200, room, ..Reading::default() }));
        assert_eq!(
            [600, 599, 400, 399].map(room),
            [Headroom::Plenty, Headroom::Little, Headroom::Little, Headroom::None]
        );
        assert_eq!(Headroom::of(None), Headroom::Little);
    }
}
