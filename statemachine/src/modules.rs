//! A guest's kernel modules, which are a read-only disk of one layer.
//!
//! They fit the kernel that is in the guest's memory, and no other. So that layer is the lowest of
//! the memory chain: it is held, committed and moved with the memory, and a boot leaves it behind.

use crate::{LayerId, Memory, OpId, Part, VmmStamp};

impl VmmStamp {
    /// What the kind of a guest that has the disk includes.
    pub const WITH_MODULES: &str = "-modules";

    /// Whether the guest has the disk.
    pub fn has_modules(&self) -> bool {
        self.kind.contains(Self::WITH_MODULES)
    }
}

impl OpId {
    /// The name of the modules, if this operation is the first to save the memory of a booted guest.
    pub fn modules_layer(self) -> LayerId {
        self.layer(Part::Disk(u8::MAX))
    }
}

impl Memory {
    /// What the first pages that `op` saves of a booted guest go on.
    pub(crate) fn foundation(op: OpId, vmm: &VmmStamp) -> Vec<LayerId> {
        Vec::from_iter(vmm.has_modules().then(|| op.modules_layer()))
    }

    /// The layer of the kernel's modules, if the guest has them.
    pub fn modules(&self) -> Option<LayerId> {
        self.layers.first().copied().filter(|_| self.vmm.has_modules())
    }

    /// The layers of the memory itself, lowest first.
    pub fn pages(&self) -> &[LayerId] {
        &self.layers[usize::from(self.modules().is_some())..]
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    fn save(world: &mut World, sandbox: SandboxId) -> OpId {
        let op = world.id();
        world
            .submit(SandboxCommand::Snapshot { sandbox, op, name: None, key: None, disk_only: false })
            .unwrap();
        let vmm = VmmStamp { kind: format!("test{}", VmmStamp::WITH_MODULES), ..stamp() };
        world.finish(SandboxCommand::Captured { sandbox, op, vmm });
        world.finish(SnapshotCommand::Delete { snapshots: vec![op.snapshot()], names: Vec::new() });
        op
    }

    #[test]
    fn modules_last_as_long_as_the_memory_and_are_never_merged_into_it() {
        let mut world = World::new();
        let sandbox = world.create();
        let reboot = |world: &mut World| {
            let (pause, resume) = (world.id(), world.id());
            world.finish(SandboxCommand::Pause {
                sandbox,
                op: pause,
                cause: PauseCause::Requested,
                disk_only: true,
            });
            world.finish(SandboxCommand::Connect { sandbox, op: resume, ttl: TTL, disk_only: false });
        };
        reboot(&mut world);
        let ops = [(); 3].map(|()| save(&mut world, sandbox));
        let (modules, pages) = (ops[0].modules_layer(), ops.map(|op| op.layer(Part::Memory)));
        let memory = world.sandbox(sandbox).checkpoint.memory.clone().unwrap();
        assert_eq!((memory.modules(), memory.pages()), (Some(modules), &pages[..]));
        assert!(world.state.needs(modules));
        assert!(world.sandbox(sandbox).stretches().iter().all(|it| !it.layers.contains(&modules)));
        reboot(&mut world);
        assert!(!world.state.needs(modules));
    }
}
