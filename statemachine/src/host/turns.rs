//! Guests take turns in a memory that is too small for them all.
//!
//! *Room* is what VMMs may still take before the kernel would kill one, and is counted in *margins*.
//!
//! | Room, in margins | What happens |
//! |---|---|
//! | Under 4 | The warm pools empty, and the node begins to measure its guests |
//! | Under 3 | Large idle guests sleep. They wake at once, with their pages on disk |
//! | Under 2 | Starts wait. Busy guests sleep too, those first that have been awake longest |
//! | Under 1 | Guests that grow are held still. That cannot wait for a journal, so it is no rule of ours |
//!
//! A sleeper wakes when there is room for what it had, when it is needed, or after [`LONGEST_SLEEP`]. One that is
//! [idle](super::idle) has no turn to wait for until it is needed.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::admission::STARTING_MIB;
use crate::{
    Backoff, Event, Incident, IncidentCause, Lane, Millis, OpId, Phase, Retry, Sandbox, SandboxEvent,
    SandboxId, State, Timestamp, Volatile,
};

/// Within the SDKs' request timeout, for a request that the guest had taken and not answered.
const LONGEST_SLEEP: Millis = Millis(40_000);
/// A guest that has woken stays awake this long, unless it has to be held.
const SHORTEST_TURN: Millis = Millis(5000);
/// For this long after a wake, room is kept for the guest to grow back.
const REGROWTH: Millis = Millis(10_000);
/// A VMM that has less gives little back by sleeping.
pub const LARGE_MIB: u64 = 96;
/// Starts wait while the sleepers need this many times the memory that there is.
const MOST_OVERCOMMIT: u64 = 4;
/// A guest that has lost this much time has an incident.
const NOTICEABLE_SECONDS: u64 = 5;
/// A longer time between two looks was not seen, and is not counted.
const LONGEST_LOOK: u64 = 5000;

/// The memory for VMMs, in MiB.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub free: u64,
    pub margin: u64,
    pub total: u64,
}

impl Room {
    /// Whether the host is filling, so that guests are worth measuring.
    pub fn is_short(self) -> bool {
        self.free < 4 * self.margin
    }

    /// What starts may take.
    pub fn spare(self) -> u64 {
        self.free.saturating_sub(2 * self.margin)
    }
}

/// What an awake guest uses.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Its VMM's memory that is in no file.
    pub private_mib: u64,
    pub is_busy: bool,
    pub is_held: bool,
}

#[derive(Clone, Debug, Default)]
struct Turn {
    /// When it last began to sleep, or woke.
    since: Timestamp,
    /// What it had then, and will want again if it was busy.
    had_mib: u64,
    need_mib: u64,
    is_wanted: bool,
    /// Whether it began to sleep for being idle, which costs it no time.
    is_voluntary: bool,
    /// After a sleep or a wake that failed.
    backoff: Option<Backoff>,
    lost_millis: u64,
}

impl Turn {
    /// Whether its sandbox stands still, and would run if it could.
    fn waits(&self, of: &Sandbox) -> bool {
        !of.takes_traffic() && (self.is_wanted || of.idle.is_none())
    }
}

impl Volatile {
    /// Has a sandbox woken as soon as it can be, if it sleeps or is about to.
    pub(crate) fn want(&mut self, state: &State, id: SandboxId) {
        if let Some(sandbox) = state.sandbox(id).filter(|it| it.stays_running() && !it.takes_traffic()) {
            let turn = self.turns.turn(id);
            (turn.is_wanted, turn.is_voluntary) = (true, turn.is_voluntary || sandbox.idle.is_some());
            self.touched.insert(Lane::Sandbox(id));
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Turns {
    /// Of the sandboxes that have slept or been held, but for most that sleep idle. Every commit copies this, and few change it.
    all: Arc<BTreeMap<SandboxId, Turn>>,
    looked_at: Timestamp,
    pub(super) is_overcommitted: bool,
}

impl Turns {
    pub(crate) fn of(state: &State, since: Timestamp) -> Self {
        let resting = state.sandboxes().filter(|it| it.stays_running() && Turn::default().waits(it));
        Self {
            all: Arc::new(resting.map(|it| (it.id, Turn { since, ..Turn::default() })).collect()),
            ..Self::default()
        }
    }

    fn turn(&mut self, id: SandboxId) -> &mut Turn {
        Arc::make_mut(&mut self.all).entry(id).or_default()
    }

    /// Notes that an idle guest is to sleep, unless that has failed too lately.
    pub(super) fn volunteer(&mut self, id: SandboxId, had_mib: u64, now: Timestamp) -> bool {
        let turn = self.turn(id);
        let may = turn.backoff.is_none_or(|it| it.is_over(now));
        if may {
            *turn = Turn { since: now, had_mib, need_mib: 0, is_wanted: false, is_voluntary: true, ..*turn };
        }
        may
    }

    /// What the guests that are being saved for a sleep had.
    pub(super) fn falling_mib(&self, state: &State) -> u64 {
        let falls = |id| state.sandbox(id).is_some_and(|it| matches!(it.phase, Phase::Sleeping { .. }));
        self.all.iter().filter(|(id, _)| falls(**id)).map(|(_, turn)| turn.had_mib).sum()
    }

    pub(super) fn wanted(&self) -> impl Iterator<Item = SandboxId> {
        self.all.iter().filter_map(|(id, turn)| turn.is_wanted.then_some(*id))
    }

    /// When a sandbox that is wanted may next be woken.
    pub(super) fn wanted_from(&self, id: SandboxId, now: Timestamp) -> Option<Timestamp> {
        let turn = self.all.get(&id).filter(|it| it.is_wanted)?;
        Some(turn.backoff.map_or(Timestamp::AT_ONCE, |it| it.end(now)))
    }

    /// Takes note of an event that is about to be applied to `state`.
    pub(crate) fn follow(&mut self, state: &State, at: Timestamp, event: &Event) {
        use SandboxEvent::{CaptureFailed, Killed, Paused, Rewound, SleepCaptured, WakeFailed, Woke};
        let Event::Sandbox(event) = event else { return };
        let id = event.sandbox();
        let Some(sandbox) = state.sandbox(id).filter(|_| self.all.contains_key(&id)) else { return };
        let Turn { is_wanted, lost_millis, .. } = self.all[&id];
        let is_over = match event {
            Killed { .. } | Paused { .. } | Rewound { .. } => true,
            SleepCaptured { idle: Some(_), .. } => !is_wanted && lost_millis == 0,
            _ => false,
        };
        match (event, &sandbox.phase) {
            _ if is_over => _ = Arc::make_mut(&mut self.all).remove(&id),
            (CaptureFailed { .. }, Phase::Sleeping { .. }) | (WakeFailed { .. }, _) => {
                let turn = self.turn(id);
                turn.backoff = Some(Retry::COSTLY.back_off(turn.backoff, at));
            }
            (SandboxEvent::Slept { .. }, _) => self.turn(id).backoff = None,
            (Woke { .. }, _) => {
                let turn = self.turn(id);
                (turn.since, turn.is_wanted, turn.backoff) = (at, false, None);
            }
            _ => {}
        }
    }

    pub(super) fn has_sleepers(&self, state: &State) -> bool {
        self.all.iter().any(|(id, turn)| state.sandbox(*id).is_some_and(|it| turn.waits(it)))
    }
}

/// One look at the host's memory.
pub(super) struct Look<'a> {
    pub(super) state: &'a State,
    pub(super) now: Timestamp,
    pub(super) room: Room,
    pub(super) guests: &'a BTreeMap<SandboxId, Usage>,
    pub(super) seed: OpId,
}

impl Look<'_> {
    pub(super) fn decide(&self, volatile: &mut Volatile) -> Vec<SandboxEvent> {
        let disk_mib =
            volatile.host.free_disk_mib.map(|it| it.saturating_sub(volatile.policy.reserved_disk_mib));
        let turns = &mut volatile.turns;
        let mut events = self.count_lost_time(turns);
        // A node that is stopping only finishes the requests that it has.
        let sleeps = if volatile.is_stopping {
            Vec::new()
        } else {
            self.choose_sleeps(turns, disk_mib.unwrap_or(u64::MAX))
        };
        let mut wakes = self.choose_wakes(turns);
        wakes.retain(|id| !volatile.is_stopping || turns.all[id].is_wanted);
        let mut ops = (0..).map(|n| self.seed.nth(n));
        let sleeps = sleeps.into_iter().zip(&mut ops);
        events.extend(sleeps.map(|(sandbox, op)| SandboxEvent::SleepRequested { sandbox, op }));
        events.extend(
            wakes.into_iter().zip(ops).map(|(sandbox, op)| SandboxEvent::WakeRequested { sandbox, op }),
        );
        events
    }

    fn has_passed(&self, since: Timestamp, time: Millis) -> bool {
        Backoff { wait: time, until: since + time }.is_over(self.now)
    }

    fn count_lost_time(&self, turns: &mut Turns) -> Vec<SandboxEvent> {
        let passed = self.now.0.saturating_sub(std::mem::replace(&mut turns.looked_at, self.now).0);
        let held =
            self.guests.iter().filter(|(_, it)| it.is_held).filter_map(|(id, _)| self.state.sandbox(*id));
        let resting = turns.all.iter().filter_map(|(id, turn)| {
            let is_kept_waiting = |it: &Sandbox| self.room.is_short() && it.phase == Phase::Running;
            self.state.sandbox(*id).filter(|it| turn.waits(it) && (!turn.is_voluntary || is_kept_waiting(it)))
        });
        let stopped = Vec::from_iter(
            held.filter(|it| it.takes_traffic()).chain(resting.filter(|it| it.stays_running())),
        );
        let incident = |of: &Sandbox| {
            let turn = turns.turn(of.id);
            turn.lost_millis += if passed > LONGEST_LOOK { 0 } else { passed };
            let count = turn.lost_millis / 1000;
            let incident = (count >= NOTICEABLE_SECONDS).then(|| Incident {
                cause: IncidentCause::MemoryShort,
                count,
                detail: format!(
                    "the guest has stood still for {count} s in all, since the host is short of memory"
                ),
            })?;
            of.is_news(&incident).then_some(SandboxEvent::Incident { sandbox: of.id, incident })
        };
        stopped.into_iter().filter_map(incident).collect()
    }

    fn choose_sleeps(&self, turns: &mut Turns, mut disk_mib: u64) -> Vec<SandboxId> {
        let freeing = turns.falling_mib(self.state);
        disk_mib = disk_mib.saturating_sub(freeing);
        let mut free = self.room.free + freeing;
        let is_pressed = free < 2 * self.room.margin;
        let may_sleep = |(id, usage): &(&SandboxId, &Usage)| {
            let is_rested = turns.all.get(id).is_none_or(|turn| {
                turn.backoff.is_none_or(|it| it.is_over(self.now))
                    && (usage.is_held || self.has_passed(turn.since, SHORTEST_TURN))
            });
            let is_settled =
                self.state.sandbox(**id).is_some_and(|it| it.phase == Phase::Running && !it.asleep);
            is_settled && is_rested && (is_pressed || (usage.private_mib >= LARGE_MIB && !usage.is_busy))
        };
        let mut candidates = Vec::from_iter(self.guests.iter().filter(may_sleep));
        candidates.sort_by_key(|(id, usage)| {
            let woke = turns.all.get(id).map(|it| it.since).unwrap_or_default();
            (usage.private_mib < LARGE_MIB, usage.is_busy, woke, Reverse(usage.private_mib))
        });
        let mut chosen = Vec::new();
        for (&id, &Usage { private_mib, is_busy, .. }) in candidates {
            // Small guests go only if the large ones have not been enough.
            let goal = if private_mib < LARGE_MIB { 2 } else { 3 };
            if free < goal * self.room.margin && private_mib <= disk_mib {
                (free, disk_mib) = (free + private_mib, disk_mib - private_mib);
                let turn = turns.turn(id);
                (turn.since, turn.had_mib, turn.is_wanted) = (self.now, private_mib, false);
                (turn.need_mib, turn.is_voluntary) = (if is_busy { private_mib } else { 0 }, false);
                chosen.push(id);
            }
        }
        chosen
    }

    fn choose_wakes(&self, turns: &mut Turns) -> Vec<SandboxId> {
        let (mut free, mut kept, mut sleepers) = (self.room.free, 0, Vec::new());
        for (&id, turn) in turns.all.iter() {
            match self.state.sandbox(id).map(|it| (&it.phase, turn.waits(it))) {
                Some((Phase::Running, true)) => sleepers.push((id, turn)),
                Some((Phase::Waking { .. }, _)) => {
                    (free, kept) = (free.saturating_sub(STARTING_MIB), kept + turn.need_mib);
                }
                Some((Phase::Sleeping { .. }, _)) => {}
                _ if self.has_passed(turn.since, REGROWTH) => {}
                _ => {
                    kept += turn.need_mib.saturating_sub(self.guests.get(&id).map_or(0, |it| it.private_mib))
                }
            }
        }
        let needed: u64 = sleepers.iter().map(|(_, turn)| turn.need_mib).sum();
        sleepers.retain(|(_, turn)| turn.backoff.is_none_or(|it| it.is_over(self.now)));
        sleepers.sort_by_key(|(_, turn)| (!turn.is_wanted, turn.since));
        // One that is larger than the host wakes when it has the host to itself.
        let most = self.room.total.saturating_sub(4 * self.room.margin + STARTING_MIB);
        let mut chosen = Vec::new();
        for (id, turn) in sleepers {
            let is_due = turn.is_wanted || self.has_passed(turn.since, LONGEST_SLEEP);
            let need = turn.need_mib.min(most);
            let others = if need == 0 { 0 } else { kept };
            if free
                >= STARTING_MIB + if is_due { self.room.margin } else { 2 * self.room.margin + others + need }
            {
                (free, kept) = (free - STARTING_MIB, kept + need);
                chosen.push(id);
            }
        }
        turns.is_overcommitted = needed > MOST_OVERCOMMIT * self.room.total;
        chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::*, *};

    fn crowd<const N: usize>() -> (World, [SandboxId; N]) {
        let mut world = World::new();
        let sandboxes = [(); N].map(|()| world.create());
        (world, sandboxes)
    }

    fn sleepers(world: &World) -> Vec<SandboxId> {
        world.state.sandboxes().filter(|it| it.asleep).map(|it| it.id).collect()
    }

    #[test]
    fn idle_guest_sleeps_before_a_busy_one_and_wakes_as_soon_as_it_has_given_its_pages_back() {
        let (mut world, [busy, idle]) = crowd();
        let mut look = rebalance(3 * MARGIN - 1, 1, [(busy, 400), (idle, 200)]);
        let HostCommand::Rebalance { guests, .. } = &mut look else { panic!() };
        guests.get_mut(&idle).unwrap().is_busy = false;
        world.finish(look);
        assert_eq!(sleepers(&world), [idle]);
        world.finish(rebalance(2 * MARGIN + STARTING_MIB, 2, [(busy, 400)]));
        assert_eq!(sleepers(&world), []);
    }

    #[test]
    fn only_as_many_sleep_as_it_takes_counting_those_that_are_falling_asleep() {
        let (mut world, [a, b, c]) = crowd();
        let guests = [(a, 300), (b, 400), (c, 350)];
        (1..4).for_each(|n| drop(world.submit(rebalance(MARGIN, n, guests))));
        world.settle();
        assert_eq!(sleepers(&world), [b]);
    }

    #[test]
    fn sleeper_wakes_when_it_fits_when_it_is_wanted_or_when_its_turn_has_come_but_never_into_the_last_margin()
    {
        let little = MARGIN + STARTING_MIB;
        for (free, is_wanted, waited, wakes) in [
            (2 * MARGIN + STARTING_MIB + 400, false, 0, true),
            (2 * MARGIN + STARTING_MIB + 399, false, LONGEST_SLEEP.0 - 1, false),
            (little, true, 0, true),
            (little, false, LONGEST_SLEEP.0, true),
            (little - 1, true, LONGEST_SLEEP.0, false),
        ] {
            let (mut world, [sandbox]) = crowd();
            world.finish(rebalance(0, 1, [(sandbox, 400)]));
            is_wanted.then(|| world.finish(HostCommand::Want { sandbox }));
            world.now.0 += waited;
            world.finish(rebalance(free, 2, []));
            assert_eq!(sleepers(&world).is_empty(), wakes, "{free} {is_wanted} {waited}");
        }
    }

    #[test]
    fn guest_that_has_just_woken_keeps_its_turn_and_its_room() {
        let (mut world, [a, b, c]) = crowd();
        world.finish(rebalance(0, 1, [(a, 400)]));
        world.now.0 += 1;
        world.finish(rebalance(0, 2, [(b, 400)]));
        let fits_one = 2 * MARGIN + STARTING_MIB + 500;
        world.finish(rebalance(fits_one, 3, []));
        world.finish(rebalance(fits_one, 4, [(a, 20)]));
        assert_eq!(sleepers(&world), [b]);
        world.finish(rebalance(MARGIN, 5, [(a, 400)]));
        assert_eq!(sleepers(&world), [b]);
        world.now.0 += SHORTEST_TURN.0;
        world.finish(rebalance(MARGIN, 6, [(a, 400), (c, 300)]));
        assert_eq!(sleepers(&world), [b, c]);
    }

    #[test]
    fn nobody_sleeps_into_the_disks_reserve() {
        let (mut world, [large, small]) = crowd();
        world.configure(Policy { reserved_disk_mib: 100, ..Policy::default() });
        world.finish(HostCommand::ObserveDisk { free_mib: 350, holders: None });
        world.finish(rebalance(0, 1, [(large, 400), (small, 200)]));
        assert_eq!(sleepers(&world), [small]);
    }

    #[test]
    fn lost_time_is_an_incident_of_the_platforms() {
        let (mut world, [sandbox]) = crowd();
        world.finish(rebalance(0, 1, [(sandbox, 400)]));
        for n in 2..14 {
            world.now.0 += 1000;
            world.finish(rebalance(0, n, []));
        }
        let counts = world.journal.iter().filter_map(|it| match &it.event {
            Event::Sandbox(SandboxEvent::Incident { incident, .. }) => Some((incident.cause, incident.count)),
            _ => None,
        });
        assert_eq!(Vec::from_iter(counts), [5, 10].map(|it| (IncidentCause::MemoryShort, it)));
    }

    #[test]
    fn starts_wait_while_the_sleepers_need_several_hosts() {
        let (mut world, [sandbox]) = crowd();
        world.finish(rebalance(0, 1, [(sandbox, MOST_OVERCOMMIT * TOTAL + 1)]));
        world.finish(rebalance(0, 2, []));
        assert_eq!(world.state.has_room(1, 128), Err(NoRoom::Sleepers { wanted: 1 }));
        world.kill(sandbox);
        world.finish(rebalance(0, 3, []));
        assert_eq!(world.state.has_room(1, 128), Ok(()));
    }
}
