//! Running totals of what a node's sandboxes take.

use crate::{Afterwards, Phase, Sandbox, State};

/// What a node's sandboxes take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    /// Those that are not paused, and the children that forks under way are about to start.
    pub active: u64,
    /// The memory that is promised to the active ones.
    pub memory_mib: u64,
    pub paused: u64,
}

impl Occupancy {
    fn of(sandbox: &Sandbox) -> Self {
        let active = match &sandbox.phase {
            Phase::Paused | Phase::Moving { afterwards: Afterwards::Rest | Afterwards::Start(_), .. } => 0,
            Phase::Forking { children, .. } => 1 + children.len() as u64,
            _ => 1,
        };
        let memory_mib = active * u64::from(sandbox.checkpoint.machine.memory_mib);
        Self { active, memory_mib, paused: (active == 0).into() }
    }

    pub(crate) fn add(&mut self, sandbox: &Sandbox) {
        let one = Self::of(sandbox);
        self.active += one.active;
        self.memory_mib += one.memory_mib;
        self.paused += one.paused;
    }

    pub(crate) fn remove(&mut self, sandbox: &Sandbox) {
        let one = Self::of(sandbox);
        self.active -= one.active;
        self.memory_mib -= one.memory_mib;
        self.paused -= one.paused;
    }
}

impl State {
    /// What its sandboxes take, without a look at each.
    pub fn occupancy(&self) -> Occupancy {
        self.index.occupancy
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn children_count_from_the_moment_that_their_fork_is_accepted() {
        let mut world = World::new();
        let counts = |world: &World| (world.state.occupancy().active, world.state.occupancy().paused);
        world.create_paused();
        let parent = world.create();
        let (children, fork) = world.fork_command(parent, false);
        world.submit(fork).unwrap();
        let all = 1 + children.len() as u64;
        assert_eq!(counts(&world), (all, 1));
        world.settle();
        world.kill(parent);
        assert_eq!(counts(&world), (all - 1, 1));
        let each = u64::from(world.sandbox(children[0]).checkpoint.machine.memory_mib);
        assert_eq!(world.state.occupancy().memory_mib, (all - 1) * each);
    }
}
