//! The two layers that a guest has from its node: its kernel's modules, and its saved kernel.
//!
//! The modules are a read-only disk. They fit the kernel that is in the guest's memory, and no other. So that
//! layer is the lowest of the memory chain: it is held, committed and moved with the memory, and a boot leaves it behind.
//!
//! A guest that was restored from a saved kernel, in place of a boot, has that kernel's pages next. Each such chain
//! has its own names for both, which are links to the node's files. Rewriting either would end that sharing.

use crate::{LayerId, Memory, OpId, Part, VmmStamp};

impl VmmStamp {
    /// What the kind of a guest that has the disk includes.
    pub const WITH_MODULES: &str = "-modules";

    /// Whether the guest has the disk.
    pub fn has_modules(&self) -> bool {
        self.kind.contains(Self::WITH_MODULES)
    }

    /// What the kind of a guest that began as a saved kernel includes.
    pub const PREBOOTED: &str = "-prebooted";

    /// Whether the guest's pages lie on those of a saved kernel.
    pub fn is_prebooted(&self) -> bool {
        self.kind.contains(Self::PREBOOTED)
    }
}

impl OpId {
    /// The name of the modules, if this operation is the first to save the memory of a booted guest.
    pub fn modules_layer(self) -> LayerId {
        self.layer(Part::Disk(u8::MAX))
    }

    /// The same of the saved kernel's pages. Its part sets it apart from the layers that the operation writes.
    pub fn kernel_layer(self) -> LayerId {
        self.layer(Part::Disk(u8::MAX - 1))
    }
}

impl Memory {
    /// What the first pages that `op` saves of a booted guest go on.
    pub(crate) fn foundation(op: OpId, vmm: &VmmStamp) -> Vec<LayerId> {
        let modules = vmm.has_modules().then(|| op.modules_layer());
        modules.into_iter().chain(vmm.is_prebooted().then(|| op.kernel_layer())).collect()
    }

    /// The layer of the kernel's modules, if the guest has them.
    pub fn modules(&self) -> Option<LayerId> {
        self.layers.first().copied().filter(|_| self.vmm.has_modules())
    }

    /// The layers of the memory itself, lowest first.
    pub fn pages(&self) -> &[LayerId] {
        &self.layers[usize::from(self.modules().is_some())..]
    }

    /// The layers that all guests of one kernel share: its modules, and its saved pages.
    pub fn shared(&self) -> &[LayerId] {
        let count = usize::from(self.vmm.has_modules()) + usize::from(self.vmm.is_prebooted());
        &self.layers[..count.min(self.layers.len())]
    }

    /// The layers above those, which may be merged or rewritten.
    pub fn own_pages(&self) -> &[LayerId] {
        &self.layers[self.shared().len()..]
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    fn save(world: &mut World, sandbox: SandboxId, words: &str) -> OpId {
        let op = world.id();
        world
            .submit(SandboxCommand::Snapshot { sandbox, op, name: None, key: None, disk_only: false })
            .unwrap();
        let vmm = VmmStamp { kind: format!("test{}{words}", VmmStamp::WITH_MODULES), ..stamp() };
        world.finish(SandboxCommand::Captured { sandbox, op, vmm });
        world.finish(SnapshotCommand::Delete { snapshots: vec![op.snapshot()], names: Vec::new() });
        op
    }

    fn reboot(world: &mut World, sandbox: SandboxId) {
        let (pause, resume, cause) = (world.id(), world.id(), PauseCause::Requested);
        world.finish(SandboxCommand::Pause { sandbox, op: pause, cause, disk_only: true });
        world.finish(SandboxCommand::Connect { sandbox, op: resume, ttl: TTL, disk_only: false });
    }

    #[test]
    fn modules_last_as_long_as_the_memory_and_are_never_merged_into_it() {
        let mut world = World::new();
        let sandbox = world.create();
        reboot(&mut world, sandbox);
        let ops = [(); 3].map(|()| save(&mut world, sandbox, ""));
        let (modules, pages) = (ops[0].modules_layer(), ops.map(|op| op.layer(Part::Memory)));
        let memory = world.sandbox(sandbox).checkpoint.memory.clone().unwrap();
        assert_eq!((memory.modules(), memory.pages()), (Some(modules), &pages[..]));
        assert!(world.state.needs(modules));
        assert!(world.sandbox(sandbox).stretches().iter().all(|it| !it.layers.contains(&modules)));
        reboot(&mut world, sandbox);
        assert!(!world.state.needs(modules));
    }

    #[test]
    fn saved_kernel_lies_below_the_first_capture_and_lasts_as_long_as_the_memory() {
        let mut world = World::new();
        let sandbox = world.create();
        reboot(&mut world, sandbox);
        let ops = [(); 2].map(|()| save(&mut world, sandbox, VmmStamp::PREBOOTED));
        let (kernel, own) = (ops[0].kernel_layer(), ops.map(|op| op.layer(Part::Memory)));
        let memory = world.sandbox(sandbox).checkpoint.memory.clone().unwrap();
        assert_eq!(memory.pages(), [kernel, own[0], own[1]]);
        assert_eq!((memory.shared(), memory.own_pages()), (&[ops[0].modules_layer(), kernel][..], &own[..]));
        assert!(world.state.needs(kernel));
        reboot(&mut world, sandbox);
        assert!(!world.state.needs(kernel));
    }
}
