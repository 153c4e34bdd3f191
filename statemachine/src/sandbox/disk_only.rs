//! Pausing, snapshotting and resuming without memory. What is saved so is booted afresh.
//!
//! A sandbox is marked as `disk_only` until the operation ends, so a boot that fails leaves the saved
//! memory as it was.

use crate::{OpId, Part, Sandbox};

impl Sandbox {
    /// Takes in the disk layers that operation `op` sealed. They do not fit the checkpoint's
    /// memory, so they stay loose.
    pub(crate) fn keep_sealed(&mut self, op: OpId) {
        let sealed = self.checkpoint.capture_layers(op).filter(|layer| matches!(layer.part, Part::Disk(_)));
        self.loose.extend(sealed);
    }

    /// Makes its disks as they stand the checkpoint.
    pub(crate) fn drop_memory(&mut self) {
        self.pin_memory();
        self.checkpoint = self.disks_alone();
        self.loose.clear();
        (self.saved, self.capture_full) = (true, false);
    }

    pub(crate) fn disks_alone(&self) -> crate::Image {
        let mut image = crate::Image { memory: None, ..self.checkpoint.clone() };
        self.loose.iter().for_each(|layer| image.push_disk_layer(*layer));
        image
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    fn launch(world: &World, sandbox: SandboxId) -> Image {
        let Some(SandboxEffect::Launch(launch)) = world.sandbox(sandbox).owed() else {
            panic!("no launch is owed")
        };
        launch.image
    }

    #[test]
    fn pause_without_memory_boots_from_the_sealed_disk() {
        let mut world = World::new();
        let (sandbox, op) = (world.create(), world.id());
        world.finish(SandboxCommand::Pause { sandbox, op, cause: PauseCause::Requested, disk_only: true });
        assert!(!world.state.needs(op.layer(Part::Memory)));
        let resume = SandboxCommand::Connect { sandbox, op: world.id(), ttl: TTL, disk_only: false };
        world.submit(resume).unwrap();
        let image = launch(&world, sandbox);
        assert_eq!((image.memory, image.disks[0].layers.last()), (None, Some(&op.layer(Part::Disk(0)))));
    }

    #[test]
    fn snapshot_without_memory_leaves_the_checkpoint_whole() {
        let mut world = World::new();
        let (sandbox, op): (_, OpId) = (world.create(), world.id());
        let before = world.sandbox(sandbox).checkpoint.clone();
        world.finish(SandboxCommand::Snapshot { sandbox, op, name: None, key: None, disk_only: true });
        let image = world.state.snapshot(op.snapshot()).unwrap().image.clone();
        assert_eq!((image.memory, image.disks[0].layers.last()), (None, Some(&op.layer(Part::Disk(0)))));
        assert_eq!(world.sandbox(sandbox).checkpoint, before);
        let next = world.snapshot(sandbox, None);
        let next = &world.state.snapshot(next).unwrap().image;
        assert!(next.memory.is_some() && next.disks[0].layers.contains(&op.layer(Part::Disk(0))));
    }

    #[test]
    fn memory_is_given_up_only_once_the_boot_has_succeeded() {
        let mut world = World::new();
        let sandbox = world.create_paused();
        let boot = SandboxCommand::Connect { sandbox, op: world.id(), ttl: TTL, disk_only: true };
        world.submit(boot).unwrap();
        assert_eq!(launch(&world, sandbox).memory, None);
        world.fail(sandbox);
        assert!(world.sandbox(sandbox).checkpoint.memory.is_some());
        let boot = SandboxCommand::Connect { sandbox, op: world.id(), ttl: TTL, disk_only: true };
        world.finish(boot);
        assert_eq!(world.sandbox(sandbox).checkpoint.memory, None);
    }
}
