//! Compaction: one layer takes the place of a run of them, in one sandbox's chain.
//!
//! Snapshots keep the chains that they were taken with. A VM's open devices still read the run,
//! so it is pinned until they have let go of it, or the VM is gone.

use crate::{Decided, Decision, LayerId, Part, Refusal, Sandbox, SandboxEvent, SandboxId, State, VmId};

/// With `shared`, `merged` is a layer that another sandbox holds. Otherwise it is new.
pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    run: Vec<LayerId>,
    merged: LayerId,
    shared: bool,
) -> Decided {
    if state.needs(merged) != shared || state.stored.garbage.contains(&merged) || run.contains(&merged) {
        return Err(Refusal::BadIds);
    }
    let has_run = |stretch: &Stretch| {
        stretch.part == merged.part
            && !run.is_empty()
            && stretch.layers.windows(run.len()).any(|it| it == run)
    };
    if !state.settled(sandbox)?.stretches().iter().any(has_run) {
        return Err(Refusal::Stale);
    }
    Ok(Decision::done([SandboxEvent::Compacted { sandbox, run, merged }]))
}

pub(crate) fn decide_unpin(state: &State, sandbox: SandboxId, vm: VmId, disk: u8) -> Decided {
    state.running_in(sandbox, vm)?;
    Ok(Decision::done([SandboxEvent::Unpinned { sandbox, disk }]))
}

/// Consecutive layers of one chain, any run of which may be merged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub part: Part,
    /// The layers, lowest first.
    pub layers: Vec<LayerId>,
}

impl Sandbox {
    /// The layers that may be merged. They leave out an image's layers, and the top of each chain,
    /// by which an open device finds its place in the shorter one. None crosses the checkpoint.
    pub fn stretches(&self) -> Vec<Stretch> {
        let below_top = |part, mut layers: Vec<LayerId>| {
            layers.pop();
            Stretch { part, layers }
        };
        let mut stretches = Vec::new();
        for (index, disk) in (0..=u8::MAX).zip(&self.checkpoint.disks) {
            let part = Part::Disk(index);
            let counts = self.spec.context.as_ref().map(|context| &context.image_layers);
            let shared = counts.and_then(|counts| counts.get(usize::from(index))).map_or(1, |n| *n as usize);
            stretches.push(below_top(part, disk.layers.iter().skip(shared).copied().collect()));
            stretches
                .push(below_top(part, self.loose.iter().filter(|it| it.part == part).copied().collect()));
        }
        let memory = self.checkpoint.memory.as_ref();
        stretches.extend(memory.map(|memory| below_top(Part::Memory, memory.own_pages().to_vec())));
        stretches
    }

    /// Every sealed layer of a disk, lowest first.
    pub fn disk_chain(&self, disk: u8) -> Vec<LayerId> {
        self.disks_alone().disks.into_iter().nth(disk.into()).map(|disk| disk.layers).unwrap_or_default()
    }

    pub(crate) fn compact(&mut self, run: &[LayerId], merged: LayerId) {
        match merged.part {
            Part::Disk(_) if self.has_devices() => self.pinned.extend(run),
            Part::Disk(_) => {}
            Part::Memory | Part::VmState => self.pin_memory(),
        }
        let disks = self.checkpoint.disks.iter_mut().map(|disk| &mut disk.layers);
        let memory = self.checkpoint.memory.iter_mut().map(|memory| &mut memory.layers);
        for chain in disks.chain(memory).chain([&mut self.loose]) {
            if let Some(first) = chain.iter().position(|layer| Some(layer) == run.first()) {
                chain[first] = merged;
                chain.retain(|layer| !run.contains(layer));
            }
        }
    }

    /// Called before the memory chain loses layers. The VM maps the chain that it started from,
    /// which the chain includes the first time, so later times have nothing to add.
    pub(crate) fn pin_memory(&mut self) {
        if self.has_devices() && !self.pinned.iter().any(|layer| layer.part == Part::Memory) {
            self.pinned.extend(self.checkpoint.memory.iter().flat_map(|memory| &memory.layers));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    /// A running sandbox with four captures of its own, and no snapshot that holds them.
    fn deep(world: &mut World) -> SandboxId {
        let sandbox = world.create();
        let snapshots = (0..4).map(|_| world.snapshot(sandbox, None)).collect();
        world.finish(SnapshotCommand::Delete { snapshots, names: Vec::new() });
        sandbox
    }

    #[test]
    fn merged_disk_layers_are_freed_once_the_device_has_let_go() {
        let mut world = World::new();
        let sandbox = deep(&mut world);
        let before = world.sandbox(sandbox).disk_chain(0);
        let (run, merged, compact) = world.compact_command(sandbox, Part::Disk(0));
        world.finish(compact);
        assert_eq!(world.sandbox(sandbox).disk_chain(0), [before[0], before[1], merged, before[5]]);
        assert!(world.state.needs(run[0]));
        let vm = world.sandbox(sandbox).vm.unwrap();
        assert_eq!(
            world.submit(SandboxCommand::Unpin { sandbox, vm: 1.into(), disk: 0 }).unwrap_err(),
            Refusal::Stale
        );
        world.finish(SandboxCommand::Unpin { sandbox, vm, disk: 0 });
        assert!(!world.state.needs(run[0]));
    }

    #[test]
    fn memory_that_a_vm_maps_is_kept_until_the_vm_is_gone() {
        let mut world = World::new();
        let sandbox = deep(&mut world);
        let (run, _, compact) = world.compact_command(sandbox, Part::Memory);
        world.finish(compact);
        assert!(world.state.needs(run[0]));
        world.begin_pause(sandbox);
        world.settle();
        assert!(!world.state.needs(run[0]));
    }

    #[test]
    fn long_chains_take_turns_and_each_waits_out_its_own_failures() {
        let mut world = World::new();
        world.configure(Policy { long_stretch: Some(3), ..Policy::default() });
        let [first, second] = [(); 2].map(|()| deep(&mut world));
        let next = |world: &World| {
            if let Effect::Compact(id, it) = world.owed(Lane::Compaction)? {
                Some((id, it.part))
            } else {
                None
            }
        };
        for chain in [first, second].into_iter().flat_map(|id| [(id, Part::Disk(0)), (id, Part::Memory)]) {
            assert_eq!(next(&world), Some(chain));
            world.perform(Lane::Compaction, true);
        }
        assert_eq!(next(&world), None);
        world.now = world.now + Seconds(1);
        world.kill(second);
        for part in [Part::Disk(0), Part::Memory] {
            assert_eq!(next(&world), Some((first, part)));
            let compact = world.compact_command(first, part).2;
            world.finish(compact);
            world.finish(HostCommand::CompactionEnded { sandbox: first, part, has_failed: false });
        }
        assert_eq!(next(&world), None);
    }

    fn next_run(world: &World) -> Option<(SandboxId, Stretch)> {
        if let Effect::Compact(id, it) = world.owed(Lane::Compaction)? { Some((id, it)) } else { None }
    }

    #[test]
    fn fork_merges_only_what_it_has_written_itself() {
        let mut world = World::new();
        let parent = deep(&mut world);
        let (op, children) = (world.id(), vec![world.id(), world.id()]);
        let child = children[0];
        world.finish(SandboxCommand::Fork {
            sandbox: parent,
            op,
            children,
            moves: Vec::new(),
            ttl: TTL,
            allow_paused: false,
            key: None,
        });
        let history = world.sandbox(parent).layers();
        for _ in 0..7 {
            world.snapshot(child, None);
        }
        world.configure(Policy { long_stretch: Some(6), ..Policy::default() });
        let (id, stretch) = next_run(&world).unwrap();
        assert_eq!((id, stretch.layers.len()), (child, 6));
        assert!(!stretch.layers.iter().any(|it| history.contains(it)));
    }

    #[test]
    fn short_chain_is_looked_at_once_after_a_capture_for_the_layers_that_nothing_else_holds() {
        let mut world = World::new();
        let sandbox = world.create();
        world.snapshot(sandbox, None);
        let kept = world.sandbox(sandbox).layers();
        let snapshots = (0..2).map(|_| world.snapshot(sandbox, None)).collect();
        world.finish(SnapshotCommand::Delete { snapshots, names: Vec::new() });
        world.configure(Policy { long_stretch: Some(24), ..Policy::default() });
        let op = world.begin_pause(sandbox);
        assert_eq!(next_run(&world), None);
        world.finish(SandboxCommand::Captured { sandbox, op, vmm: stamp() });
        for part in [Part::Disk(0), Part::Memory] {
            let (_, stretch) = next_run(&world).unwrap();
            assert_eq!((stretch.part, stretch.layers.len()), (part, 2));
            assert!(!stretch.layers.iter().any(|it| kept.contains(it)));
            world.finish(HostCommand::CompactionEnded { sandbox, part, has_failed: false });
        }
        assert_eq!(next_run(&world), None);
    }

    #[test]
    fn run_that_the_chain_no_longer_has_is_refused() {
        let mut world = World::new();
        let sandbox = deep(&mut world);
        let first = world.compact_command(sandbox, Part::Memory).2;
        let second = world.compact_command(sandbox, Part::Memory).2;
        world.finish(first);
        assert_eq!(world.submit(second).unwrap_err(), Refusal::Stale);
    }
}
