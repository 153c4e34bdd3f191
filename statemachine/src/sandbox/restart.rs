//! What a node's stop has paused, its next start resumes, with the time that it had left.

use crate::{
    Decided, Decision, Failure, FailureKind, NoRoom, OpId, Sandbox, SandboxEvent, Seconds, State, Volatile,
};

/// Draining keeps new work away, which this is not. One that the node's new limits leave no room for stays paused,
/// but a host that is short of disk or memory only has it wait.
pub(crate) fn decide(state: &State, volatile: &Volatile, of: &Sandbox, op: OpId) -> Decided {
    let (sandbox, ttl) =
        (of.id, Seconds(of.time_left(of.deadline).0.div_ceil(1000).try_into().unwrap_or(u32::MAX)));
    let no_room = match volatile.has_room(state, 1, of.checkpoint.machine.memory_mib) {
        Ok(()) | Err(NoRoom::Draining) => None,
        Err(why @ (NoRoom::Disk { .. } | NoRoom::Host { .. } | NoRoom::Sleepers { .. })) => {
            return Err(why.into());
        }
        Err(why) => Some(why),
    };
    let failure = no_room.map(|why| Failure { kind: FailureKind::NoRoom, message: why.to_string() });
    let requested = SandboxEvent::ResumeRequested { sandbox, op, ttl, disk_only: false };
    Ok(Decision::done([requested].into_iter().chain(failure.map(|failure| SandboxEvent::ResumeFailed {
        sandbox,
        op,
        failure,
    }))))
}

#[cfg(test)]
mod tests {
    use crate::{testing::World, *};

    /// Stops the node, and lets a day pass.
    fn stop(world: &mut World, running: &[SandboxId]) {
        world.finish(HostCommand::Stop);
        for &sandbox in running {
            let op = world.id();
            world.finish(SandboxCommand::Pause {
                sandbox,
                op,
                cause: PauseCause::Shutdown,
                disk_only: false,
            });
        }
        world.tick(world.now + Seconds(86_400));
        assert_eq!(world.state.occupancy().active, 0);
    }

    #[test]
    fn start_resumes_what_the_stop_paused_with_the_time_that_it_had_left() {
        let mut world = World::new();
        let (running, paused) = (world.create(), world.create_paused());
        world.now = world.now + Seconds(7);
        let left = Millis(world.sandbox(running).deadline.0 - world.now.0);
        stop(&mut world, &[running]);
        world.restart();
        let pause = SandboxCommand::Pause {
            sandbox: running,
            op: world.id(),
            cause: PauseCause::Requested,
            disk_only: false,
        };
        assert_eq!(
            world.ask(pause).unwrap_err(),
            Refusal::Busy(running),
            "it must not be told that it is paused"
        );
        world.tick(world.now);
        world.settle();
        assert_eq!(
            (&world.sandbox(running).phase, world.sandbox(running).deadline),
            (&Phase::Running, world.now + left)
        );
        assert_eq!(world.sandbox(paused).phase, Phase::Paused);
    }

    #[test]
    fn short_disk_only_puts_it_off() {
        let mut world = World::new();
        let sandbox = world.create();
        stop(&mut world, &[sandbox]);
        world.restart();
        for (free_mib, phase) in [(0, Phase::Paused), (1000, Phase::Running)] {
            world.finish(HostCommand::ObserveDisk { free_mib, holders: None });
            world.tick(world.now);
            world.settle();
            assert_eq!(world.sandbox(sandbox).phase, phase);
        }
    }

    #[test]
    fn what_no_longer_fits_stays_paused_for_good() {
        let mut world = World::new();
        let both = [world.create(), world.create()];
        stop(&mut world, &both);
        world.configure(Policy { max_sandboxes: Some(1), ..Policy::default() });
        world.tick(world.now);
        world.settle();
        assert_eq!(both.map(|id| world.sandbox(id).phase.clone()), [Phase::Running, Phase::Paused]);
        assert_eq!(world.state.due(Lane::Sandbox(both[1]), world.now), None);
    }
}
