//! Sleep: a running sandbox gives all of its memory back, and keeps its network, and so its connections.
//!
//! It is saved as for a pause, and its VMM is ended. To clients it stays running. A wake loads the guest
//! stopped, and lets it run only once that is journalled. So while a sandbox is `asleep`, its checkpoint is
//! its present: any VMM of it may be removed, and a pause, snapshot or fork needs no guest, but to keep its time.

use crate::{
    Finished, IncidentCause, Millis, OpId, Phase, Refusal, Sandbox, SandboxId, State, Timestamp, VmmStamp,
};

/// A guest that was saved with all of its programs waiting. Unless a packet comes, none would run before `until`.
#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Idle {
    /// When it was stopped.
    pub since: Timestamp,
    /// Its next timer, if it has one.
    pub until: Option<Timestamp>,
}

pub(crate) fn captured(
    state: &mut State,
    id: SandboxId,
    op: OpId,
    vmm: &VmmStamp,
    idle: Option<Idle>,
) -> Finished {
    state.amend(id, |sandbox| {
        sandbox.advance_checkpoint(op, vmm);
        sandbox.idle = idle;
        (sandbox.phase, sandbox.asleep) = (Phase::Sleeping { op, captured: true }, true);
    })
}

pub(crate) fn slept(state: &mut State, id: SandboxId) -> Finished {
    state.amend(id, |sandbox| {
        sandbox.phase = Phase::Running;
        sandbox.pinned.clear();
    })
}

/// The next attempt leaves its clocks as they are, and nothing has to wait for it any more.
pub(crate) fn wake_failed(state: &mut State, id: SandboxId) -> Finished {
    state.amend(id, |sandbox| (sandbox.phase, sandbox.idle) = (Phase::Running, None))
}

pub(crate) fn woke(state: &mut State, at: Timestamp, id: SandboxId) -> Finished {
    state.amend(id, |sandbox| {
        (sandbox.phase, sandbox.asleep) = (Phase::Running, false);
        sandbox.last_sleep = sandbox.idle.take().map(|it| Millis(at.0.saturating_sub(it.since.0)));
        // The new VMM's console and devices count from nothing.
        let counted_anew =
            sandbox.incidents.iter_mut().filter(|(cause, _)| **cause != IncidentCause::MemoryShort);
        counted_anew.for_each(|(_, count)| *count = 0);
    })
}

impl Sandbox {
    /// Whether its present lives in its VM, so that losing the VM loses something.
    pub fn has_guest(&self) -> bool {
        self.phase.is_live() && !self.asleep
    }

    /// Whether it runs, and its guest answers.
    pub fn takes_traffic(&self) -> bool {
        self.stays_running() && !self.asleep && !matches!(self.phase, Phase::Sleeping { .. })
    }

    /// Whether it has a VM that may have its layers open.
    pub(crate) fn has_devices(&self) -> bool {
        self.vm.is_some() && !self.asleep
    }

    /// Has it woken first if a timer of its is running, since only a wake counts the time that it has slept.
    pub(crate) fn keeping_time(&self) -> Result<&Self, Refusal> {
        if self.idle.is_some_and(|it| it.until.is_some()) { Err(Refusal::Busy(self.id)) } else { Ok(self) }
    }

    /// What saved it, if it is asleep.
    pub(crate) fn sleeps_as(&self) -> Option<VmmStamp> {
        self.checkpoint.memory.as_ref().filter(|_| self.asleep).map(|it| it.vmm.clone())
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    fn asleep() -> (World, SandboxId) {
        let mut world = World::new();
        let sandbox = world.create();
        world.finish(rebalance(0, 1, [(sandbox, 200)]));
        assert!(world.sandbox(sandbox).asleep && world.sandbox(sandbox).phase == Phase::Running);
        (world, sandbox)
    }

    #[test]
    fn snapshot_and_fork_of_a_sleeping_sandbox_are_its_checkpoint_and_do_not_wake_it() {
        let (mut world, sandbox) = asleep();
        let checkpoint = world.sandbox(sandbox).checkpoint.clone();
        let snapshot = world.snapshot(sandbox, None);
        let (children, fork) = world.fork_command(sandbox, false);
        world.finish(fork);
        let parent = world.sandbox(sandbox);
        assert_eq!((&parent.phase, parent.asleep, &parent.checkpoint), (&Phase::Running, true, &checkpoint));
        assert_eq!(world.state.snapshot(snapshot).unwrap().image, checkpoint);
        assert!(world.sandbox(children[0]).has_guest());
        assert_eq!(world.sandbox(children[0]).checkpoint, checkpoint);
    }

    #[test]
    fn incident_after_a_wake_is_not_taken_for_one_before_it() {
        let (mut world, sandbox) = asleep();
        let incident = Incident { cause: IncidentCause::GuestOutOfMemory, count: 1, detail: String::new() };
        let vm = world.sandbox(sandbox).vm.unwrap();
        world.finish(SandboxCommand::Incident { sandbox, vm, incident: incident.clone() });
        world.finish(rebalance(1 << 20, 2, []));
        assert!(world.sandbox(sandbox).is_news(&incident));
    }

    #[test]
    fn pause_of_a_sleeping_sandbox_only_ends_its_network() {
        let (mut world, sandbox) = asleep();
        world.begin_pause(sandbox);
        let owed = world.sandbox(sandbox).owed();
        assert!(matches!(owed, Some(SandboxEffect::Release { keeps_network: false, .. })), "{owed:?}");
        world.settle();
        assert_eq!((&world.sandbox(sandbox).phase, world.sandbox(sandbox).asleep), (&Phase::Paused, false));
    }

    #[test]
    fn saving_the_disks_alone_wakes_the_guest_to_flush_them() {
        let (mut world, sandbox) = asleep();
        let pause =
            SandboxCommand::Pause { sandbox, op: world.id(), cause: PauseCause::Requested, disk_only: true };
        assert_eq!(world.submit(pause.clone()).err(), Some(Refusal::Busy(sandbox)));
        world.finish(rebalance(MARGIN + 64, 2, []));
        assert_eq!(world.finish(pause), Outcome::Done);
    }

    #[test]
    fn sleeping_sandbox_has_no_vm_to_lose_and_a_failed_wake_leaves_it_asleep() {
        let (mut world, sandbox) = asleep();
        let lost = world.lost_command(sandbox, EndReason::HostRestarted);
        assert_eq!(world.submit(lost).err(), Some(Refusal::Stale));
        world.submit(rebalance(1 << 20, 2, [])).unwrap();
        world.perform(Lane::Sandbox(sandbox), true);
        world.finish(rebalance(1 << 20, 3, []));
        assert!(world.sandbox(sandbox).asleep, "the next attempt waits");
        world.restart();
        world.finish(rebalance(1 << 20, 4, []));
        assert!(world.sandbox(sandbox).takes_traffic());
    }
}
