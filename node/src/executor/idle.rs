//! Finding the guests that are idle.
//!
//! The agent says whether its programs all wait, and until when. That stays true for as long as the guest takes no
//! packet, and the tap counts those. So a guest that is stopped with the same count is still idle, however long
//! after. Any other sleeps as one does for want of memory, and is woken again as soon as there is room.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use aenv_protocol::probe::{Activity, Question};
use aenv_statemachine::{
    HostCommand, Idle, IncidentCause, LARGE_MIB, Lull, Millis, Room, SandboxId, Timestamp,
};
use parking_lot::Mutex;

use super::{Executor, Vm};
use crate::{engine::now, secrets::new_id};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// A guest that was not idle is asked again after the first of these, and then after twice as long each time.
const ASK_AGAIN: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(16)];
/// A guest that stays awake gives back its cache this often, while it has no traffic.
const TRIM_EVERY: Duration = Duration::from_secs(20);
/// The packets of one request of the node's to the agent.
const PACKETS_OF_A_CALL: u64 = 8;
/// A timer that is further off than this many milliseconds is one that is never meant to go off.
const NEVER: u64 = 365 * 86_400_000;
const LATE: Millis = Millis(5000);

#[derive(Default)]
pub(super) struct Idling {
    /// The latest reading.
    pub(super) room: Mutex<Option<Room>>,
    /// Whether the VMM has refused to move a guest's clock on.
    pub(super) clocks_stand_still: AtomicBool,
}

/// What is known of one VMM's guest.
#[derive(Default)]
pub(super) struct Quiet {
    /// The count of packets at which it is idle, and its next timer.
    idle_at: Mutex<Option<(u64, Option<Timestamp>)>>,
    own_packets: AtomicU64,
}

impl Vm {
    /// Such calls keep no guest awake.
    pub(crate) fn note_own_call(&self) {
        self.quiet.own_packets.fetch_add(PACKETS_OF_A_CALL, Relaxed);
    }

    /// For a guest that is stopped.
    pub(super) fn idleness(&self) -> Option<Idle> {
        let ((packets, until), since) = (self.quiet.idle_at.lock().take()?, self.stopped_at()?);
        (self.process.packets_taken() == Some(packets) && until.is_none_or(|it| since < it))
            .then_some(Idle { since, until })
    }
}

impl Executor {
    /// Runs until it is dropped, or the guest's agent turns out to be too old to ask.
    pub(super) async fn report_lulls(&self, sandbox: SandboxId, vm: &Arc<Vm>) {
        let (mut packets, mut own, mut quiet_since) = (0, 0, Instant::now());
        let (mut asked, mut trimmed, mut again) = (quiet_since, quiet_since, Duration::ZERO);
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let room = *self.idling.room.lock();
            let wait = room.and_then(|room| self.engine.state().quiet_before_sleep(sandbox, room));
            let Some((room, wait)) = room.zip(wait.map(Duration::from)) else { continue };
            let Some(count) = vm.process.packets_taken() else { continue };
            let new = count.saturating_sub(std::mem::replace(&mut packets, count));
            own = if new == 0 { 0 } else { own } + vm.quiet.own_packets.swap(0, Relaxed);
            if new > own {
                (quiet_since, again) = (Instant::now(), Duration::ZERO);
            }
            own = own.saturating_sub(new);
            let is_due = quiet_since.elapsed() >= wait && asked.elapsed() >= again;
            // Clients' captures come first, and a guest that queued would be the likelier to be disturbed.
            if !is_due || !vm.should_run() || vm.is_held() || self.capturing.taken() >= self.cores {
                continue;
            }

            let private_mib = vm.process.private_kib().unwrap_or(0) >> 10;
            let trim = private_mib >= LARGE_MIB && quiet_since.max(trimmed).elapsed() >= TRIM_EVERY;
            trimmed = if trim { Instant::now() } else { trimmed };
            let began = now();
            let answer = vm.probe(Question { idle: true, trim }, PROBE_PATIENCE).await;
            (asked, again, packets) =
                (Instant::now(), (2 * again).clamp(ASK_AGAIN[0], ASK_AGAIN[1]), count + 1);
            match answer.map(|it| it.activity) {
                Some(None) => return,
                Some(Some(Activity::Idle(millis))) if !trim && (millis > NEVER || self.moves_clock(vm)) => {
                    let (quiet, until) =
                        (quiet_since.elapsed(), (millis <= NEVER).then(|| began + Millis(millis)));
                    *vm.quiet.idle_at.lock() = Some((packets, until));
                    let quiet = Millis(quiet.as_millis().try_into().unwrap_or(u64::MAX));
                    if vm.process.packets_taken() == Some(packets) {
                        let lull = Lull { sandbox, quiet, until, private_mib, room };
                        self.engine.report(HostCommand::Idle { lull, op: new_id() });
                    }
                }
                activity => tracing::debug!(%sandbox, ?activity, "a quiet guest stays awake"),
            }
        }
    }

    fn moves_clock(&self, vm: &Vm) -> bool {
        !self.idling.clocks_stand_still.load(Relaxed) && vm.manifest.vmm.moves_clocks(&vm.manifest.stamp)
    }

    /// How far the clock of a guest that is about to wake is to be moved on. Past its next timer, two might go off as one.
    pub(super) fn time_slept(&self, sandbox: SandboxId) -> Option<Duration> {
        let (Idle { since, until }, now) = (self.engine.state().sandbox(sandbox)?.idle?, now());
        let time = Duration::from_millis(until.map_or(now, |it| it.min(now)).0.saturating_sub(since.0));
        (!self.idling.clocks_stand_still.load(Relaxed)).then_some(time)
    }

    pub(super) fn report_lateness(&self, sandbox: SandboxId, vm: &Vm) {
        let until = self.engine.state().sandbox(sandbox).and_then(|it| it.idle?.until);
        if let Some(late) = until.map(|it| now().0.saturating_sub(it.0)).filter(|it| *it > LATE.0) {
            let detail = format!("the guest was woken {} s after its timer", late / 1000);
            vm.report(&self.engine, IncidentCause::VmmUnresponsive, detail);
        }
    }
}
