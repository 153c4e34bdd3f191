//! An idle guest sleeps whatever room there is, and stays asleep until it is wanted or its next timer is near.

use super::{Room, turns::LARGE_MIB};
use crate::{
    Decided, Decision, Live, Millis, OpId, Phase, Refusal, Sandbox, SandboxEvent, SandboxId, State,
    Timestamp, Volatile,
};

/// The least that a guest is quiet before it sleeps.
const SHORTEST_QUIET: Millis = Millis(1000);
/// It is woken this long before its timer, so that it is loaded by then.
const LEAD: Millis = Millis(1000);
/// No shorter sleep pays for itself.
const SHORTEST_SLEEP: Millis = Millis(3000);
/// Nor does one that is short for all that the guest may have to write.
const MILLIS_PER_MIB: u64 = 20;

/// A guest whose programs all wait, as an executor has found it.
#[derive(Clone, Copy, Debug)]
pub struct Lull {
    pub sandbox: SandboxId,
    /// How long it has had no traffic.
    pub quiet: Millis,
    /// Its next timer.
    pub until: Option<Timestamp>,
    pub private_mib: u64,
    pub room: Room,
}

impl Volatile {
    /// The setting, for as long as half of the memory is free. From there it falls with the room.
    fn idle_time(&self, room: Room) -> Option<Millis> {
        let (Millis(set), half) = (self.policy.idle_sleep?.into(), (room.total / 2).max(1));
        Some(Millis(set * room.spare().min(half) / half).max(SHORTEST_QUIET))
    }

    /// A client that has kept its sandbox waiting that long is likely to do so again.
    fn quiet_before_sleep(&self, of: &Sandbox, room: Room) -> Option<Millis> {
        let time = self.idle_time(room).filter(|_| of.owner.is_client() && !self.is_stopping)?;
        Some(if of.last_sleep >= Some(time) { SHORTEST_QUIET } else { time })
    }
}

impl Live {
    /// How long a guest must have had no traffic for a [`Lull`] to count. Nothing, if none does.
    pub fn quiet_before_sleep(&self, sandbox: SandboxId, room: Room) -> Option<Millis> {
        self.volatile.quiet_before_sleep(self.sandbox(sandbox)?, room)
    }
}

pub(super) fn decide_sleep(
    state: &State,
    volatile: &mut Volatile,
    now: Timestamp,
    lull: Lull,
    op: OpId,
) -> Decided {
    let Lull { sandbox, quiet, until, private_mib, room } = lull;
    let of =
        state.sandbox(sandbox).filter(|it| it.phase == Phase::Running && !it.asleep).ok_or(Refusal::Stale)?;
    // A wait is expected to be as long as the last, or else to go on for as long as it has lasted.
    let cost = Millis(private_mib.saturating_mul(MILLIS_PER_MIB));
    let is_due = volatile.quiet_before_sleep(of, room).is_some_and(|time| quiet >= time)
        && (private_mib < LARGE_MIB || Some(quiet).max(of.last_sleep) >= Some(cost));
    let shortest = volatile.idle_time(room).unwrap_or(cost).max(cost).max(SHORTEST_SLEEP);
    let pays = until.is_none_or(|it| it >= now + shortest);
    // Guests' writes are held at the reserve, and sleeps that nobody needs must not bring that on.
    let needed_mib = 2 * volatile.policy.reserved_disk_mib + private_mib + volatile.turns.falling_mib(state);
    let fits = volatile.host.free_disk_mib.is_none_or(|free| free >= needed_mib);
    let sleeps = is_due && pays && fits && volatile.turns.volunteer(sandbox, private_mib, now);
    Decision::report(sleeps.then_some(SandboxEvent::SleepRequested { sandbox, op }))
}

/// One that is wanted and finds no room waits for its turn.
pub(crate) fn wake_due(volatile: &Volatile, of: &Sandbox, now: Timestamp) -> Option<Timestamp> {
    if of.phase != Phase::Running || !of.asleep {
        return None;
    }
    match volatile.turns.wanted_from(of.id, now) {
        Some(from) => volatile.host.has_spare().then_some(from),
        None => {
            of.idle?.until.filter(|_| !volatile.is_stopping).map(|it| Timestamp(it.0.saturating_sub(LEAD.0)))
        }
    }
}

pub(crate) fn decide_wake(state: &State, volatile: &mut Volatile, sandbox: SandboxId, op: OpId) -> Decided {
    volatile.want(state, sandbox);
    if !volatile.host.has_spare() {
        return Ok(Decision::noted());
    }
    volatile.host.take(1);
    Ok(Decision::done([SandboxEvent::WakeRequested { sandbox, op }]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::*, *};

    const SET: Seconds = Seconds(10);
    const PLENTY: HostCommand = HostCommand::Observe { spare_mib: TOTAL, starting: 0 };

    fn sleepy() -> (World, SandboxId) {
        let mut world = World::new();
        world.configure(Policy { idle_sleep: Some(SET), reserved_disk_mib: 100, ..Policy::default() });
        world.finish(PLENTY);
        let sandbox = world.create();
        (world, sandbox)
    }

    fn room(free: u64) -> Room {
        Room { free, margin: MARGIN, total: TOTAL }
    }

    /// Whether a guest that has been quiet, and has a timer in so many seconds or with 0 none, falls asleep.
    fn falls_asleep(world: &mut World, sandbox: SandboxId, quiet: u32, timer: u32) -> bool {
        let (op, until) = (world.id(), (timer > 0).then(|| world.now + Seconds(timer)));
        let lull = Lull { sandbox, quiet: Seconds(quiet).into(), until, private_mib: 50, room: room(TOTAL) };
        if world.submit(HostCommand::Idle { lull, op }).is_err() {
            return false;
        }
        let idle = Idle { since: world.now, until };
        world.submit(SandboxCommand::CapturedIdle { sandbox, op, vmm: stamp(), idle }).unwrap();
        world.settle();
        world.sandbox(sandbox).asleep
    }

    fn is_awake_at(world: &mut World, sandbox: SandboxId, time: Timestamp) -> bool {
        world.tick(time);
        world.settle();
        world.sandbox(sandbox).takes_traffic()
    }

    #[test]
    fn guest_sleeps_if_it_has_been_quiet_its_timer_is_far_and_the_disk_has_room_to_spare() {
        for (quiet, timer, free_mib, sleeps) in
            [(10, 10, 250, true), (9, 10, 250, false), (10, 9, 250, false), (10, 10, 249, false)]
        {
            let (mut world, sandbox) = sleepy();
            world.finish(HostCommand::ObserveDisk { free_mib, holders: None });
            assert_eq!(falls_asleep(&mut world, sandbox, quiet, timer), sleeps, "{quiet} {timer} {free_mib}");
        }
    }

    #[test]
    fn wait_is_shorter_on_a_fuller_host_and_after_a_long_sleep() {
        let (mut world, sandbox) = sleepy();
        let wait = |world: &World, free| world.state.quiet_before_sleep(sandbox, room(free)).unwrap().0;
        assert_eq!([TOTAL, 1200, 700, 0].map(|free| wait(&world, free)), [10_000, 10_000, 5000, 1000]);
        for (slept, next) in [(SET, 1000), (Seconds(9), 10_000)] {
            assert!(falls_asleep(&mut world, sandbox, 10, 50));
            world.now = world.now + slept;
            world.finish(HostCommand::Want { sandbox });
            let now = world.now;
            assert!(is_awake_at(&mut world, sandbox, now));
            assert_eq!(wait(&world, TOTAL), next);
        }
    }

    #[test]
    fn sleeper_stays_asleep_across_a_restart_and_wakes_just_before_its_timer_with_no_incident() {
        let (mut world, sandbox) = sleepy();
        assert!(falls_asleep(&mut world, sandbox, 10, 50));
        let alarm = world.now + Seconds(49);
        world.restart();
        world.finish(PLENTY);
        assert!(!world.state.has_sleepers());
        for n in 1..12 {
            world.now.0 += 4000;
            world.finish(rebalance(TOTAL, n, []));
        }
        assert!(!is_awake_at(&mut world, sandbox, Timestamp(alarm.0 - 1)));
        assert!(is_awake_at(&mut world, sandbox, alarm));
        assert!(world.sandbox(sandbox).incidents.is_empty());
    }

    #[test]
    fn sleeper_whose_timer_finds_no_room_waits_for_its_turn() {
        let (mut world, sandbox) = sleepy();
        assert!(falls_asleep(&mut world, sandbox, 10, 20));
        world.finish(HostCommand::Observe { spare_mib: 0, starting: 0 });
        let alarm = world.now + Seconds(19);
        assert!(!is_awake_at(&mut world, sandbox, alarm));
        assert!(world.next_due() > Some(alarm));
        world.finish(rebalance(2 * MARGIN, 1, []));
        assert!(world.sandbox(sandbox).takes_traffic());
    }

    #[test]
    fn sleeper_is_woken_for_a_pause_only_if_it_has_a_timer_and_its_time_is_not_up() {
        use PauseCause::{Expired, Requested, Shutdown};
        for (timer, cause, wakes) in
            [(0, Requested, false), (50, Requested, true), (50, Shutdown, true), (50, Expired, false)]
        {
            let (mut world, sandbox) = sleepy();
            assert!(falls_asleep(&mut world, sandbox, 10, timer));
            let (op, now) = (world.id(), world.now);
            let refusal = world.submit(SandboxCommand::Pause { sandbox, op, cause, disk_only: false }).err();
            assert_eq!((refusal.is_some(), is_awake_at(&mut world, sandbox, now)), (wakes, wakes));
        }
    }

    #[test]
    fn large_guest_sleeps_only_for_long_enough_to_pay_for_its_pages() {
        for (quiet, timer, sleeps) in [(40, 40, true), (39, 40, false), (40, 39, false)] {
            let (mut world, sandbox) = sleepy();
            let (op, quiet, until) = (world.id(), Seconds(quiet).into(), Some(world.now + Seconds(timer)));
            let lull = Lull { sandbox, quiet, until, private_mib: 2000, room: room(TOTAL) };
            assert_eq!(world.submit(HostCommand::Idle { lull, op }).is_ok(), sleeps);
        }
    }

    #[test]
    fn guest_that_was_disturbed_as_it_fell_asleep_is_woken_again() {
        let (mut world, sandbox) = sleepy();
        let lull = Lull { sandbox, quiet: SET.into(), until: None, private_mib: 0, room: room(TOTAL) };
        let op = world.id();
        world.finish(HostCommand::Idle { lull, op });
        assert!(world.sandbox(sandbox).asleep && world.state.has_sleepers());
        world.finish(rebalance(TOTAL, 1, []));
        assert!(world.sandbox(sandbox).takes_traffic());
    }
}
