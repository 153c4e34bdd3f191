//! Incidents: what has harmed or held up a guest without ending it.

use crate::{Decided, Decision, EndReason, Sandbox, SandboxEvent, SandboxId, State, VmId};

#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub enum IncidentCause {
    /// The guest's own kernel killed a process for memory.
    GuestOutOfMemory,
    AgentRestarted,
    /// A read or write of its disk or memory failed.
    IoError,
    /// One of its layers is not what its digest or checksums say.
    LayerDamaged,
    /// Its writes have waited for room on the host's disk.
    DiskFull,
    /// Its reads have waited for a registry or the repository.
    OriginUnreachable,
    /// It stayed stopped after a capture, or asleep past its timer.
    VmmUnresponsive,
    /// It was cut off, or stopped, because its egress policy could not be loaded.
    EgressLost,
    /// It has slept, or been held still, while the host was short of memory. Its count is in seconds.
    MemoryShort,
    /// Its network ended while it slept.
    ConnectionsLost,
}

impl IncidentCause {
    /// Whether the platform is to blame, and not the code in the guest.
    pub fn is_platform_fault(self) -> bool {
        self != Self::GuestOutOfMemory
    }
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Incident {
    pub cause: IncidentCause,
    /// How often it has happened since the sandbox last started or resumed.
    pub count: u64,
    /// The last time's particulars, for a person.
    pub detail: String,
}

pub(crate) fn decide(state: &State, sandbox: SandboxId, vm: VmId, incident: Incident) -> Decided {
    let is_news = state.running_in(sandbox, vm)?.is_news(&incident);
    Decision::report(is_news.then_some(SandboxEvent::Incident { sandbox, incident }))
}

impl Sandbox {
    /// A count is journalled again only once it has doubled, so that no guest can fill the journal.
    pub fn is_news(&self, incident: &Incident) -> bool {
        incident.count > 0
            && self.incidents.get(&incident.cause).is_none_or(|known| incident.count / 2 >= *known)
    }

    /// A guest that panics, or a VMM that dies, after its storage has failed it is not to blame.
    pub(crate) fn true_reason(&self, seen: EndReason) -> EndReason {
        let mut failures = [IncidentCause::IoError, IncidentCause::LayerDamaged].iter();
        let has_failed = failures.any(|cause| self.incidents.contains_key(cause));
        match seen {
            EndReason::GuestStopped | EndReason::VmCrashed if has_failed => EndReason::StorageFailed,
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    fn report(world: &mut World, sandbox: SandboxId, cause: IncidentCause, count: u64) -> bool {
        let vm = world.sandbox(sandbox).vm.unwrap();
        let incident = Incident { cause, count, detail: String::new() };
        world.submit(SandboxCommand::Incident { sandbox, vm, incident }).is_ok()
    }

    #[test]
    fn count_is_journalled_as_it_doubles_also_across_restarts_and_starts_anew_with_a_resume() {
        let (mut world, cause) = (World::new(), IncidentCause::GuestOutOfMemory);
        let sandbox = world.create();
        let journalled = Vec::from_iter((0..10).filter(|count| report(&mut world, sandbox, cause, *count)));
        assert_eq!(journalled, [1, 2, 4, 8]);
        world.restart();
        assert!(!report(&mut world, sandbox, cause, 9));
        assert!(report(&mut world, sandbox, IncidentCause::IoError, 1));
        world.begin_pause(sandbox);
        world.settle();
        let op = world.id();
        world.finish(SandboxCommand::Resume { sandbox, op, ttl: TTL, disk_only: false });
        assert!(report(&mut world, sandbox, cause, 1));
    }

    #[test]
    fn panic_after_an_io_error_is_the_platforms_fault_and_one_after_a_wait_is_not() {
        for (cause, expected) in [
            (IncidentCause::IoError, EndReason::StorageFailed),
            (IncidentCause::DiskFull, EndReason::GuestStopped),
        ] {
            let mut world = World::new();
            let sandbox = world.create();
            report(&mut world, sandbox, cause, 1);
            let lost = world.lost_command(sandbox, EndReason::GuestStopped);
            world.finish(lost);
            let last = &world.journal.last().unwrap().event;
            assert!(
                matches!(last, Event::Sandbox(SandboxEvent::Killed { reason, .. }) if *reason == expected)
            );
        }
    }
}
