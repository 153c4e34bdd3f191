//! The layers that a guest has from its node: the disk of its kernel's modules, and its saved kernel's pages.
//!
//! A VM that has no saved memory links the node's files into its own directory, where neither a later `aenv setup`
//! nor a collection can change them. The first capture of its memory links them into `layers/`, and from then on
//! the journal holds them. Restored VMs share one read-only device of the modules.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use aenv_deps::Deps;
use aenv_fs::{link_or_copy, unless_missing};
use aenv_statemachine::{Capture, Image, LayerId, Memory, Part, VmId};
use aenv_ublkd::{DeviceSpec, Frontend, Role};
use aenv_vmm::Plan;

use super::{Executor, Vm};
use crate::blocking;

pub(super) const BOOTED_WITH: &str = "modules.layer";
pub(super) const KERNEL_PAGES: &str = "kernel.layer";

impl Executor {
    /// The device, if the guest is to have one. The files of the image's memory are in `layers`.
    pub(super) async fn modules_device(
        &self,
        vm: VmId,
        image: &Image,
        layers: &Path,
        plan: &Plan,
    ) -> io::Result<Option<DeviceSpec>> {
        let (name, layer) = match (image.memory.as_ref().map(Memory::modules), &self.boot.modules) {
            (Some(Some(layer)), _) => (format!("{layer}.modules"), layers.join(layer.to_string())),
            (None, Some(installed)) => {
                let own = plan.dir.join(BOOTED_WITH);
                let (from, to) = (installed.clone(), own.clone());
                blocking(move || link_or_copy(&from, &to)).await?;
                (format!("{vm}.modules"), own)
            }
            (Some(None), _) | (None, None) => return Ok(None),
        };
        Ok(Some(DeviceSpec {
            name,
            size: Deps::MODULES_SIZE,
            lowers: vec![layer],
            upper: None,
            // It is seldom read, and a file is much quicker to open than a block device is to add.
            frontend: Frontend::Fuse,
            role: Role::Disk,
        }))
    }

    /// The layers that a capture's pages will lie on.
    pub(super) fn pages_below(&self, vm: &Vm, capture: &Capture) -> Vec<PathBuf> {
        match &capture.base.memory {
            Some(memory) => self.home.chain(memory.pages()),
            None => Vec::from_iter(vm.manifest.stamp.is_prebooted().then(|| vm.dir.join(KERNEL_PAGES))),
        }
    }

    /// Gives the layers their names, if this capture is the one to. Making that durable is up to the caller.
    pub(super) async fn place_modules(&self, vm: &Vm, capture: &Capture) -> io::Result<()> {
        let (stamp, op) = (&vm.manifest.stamp, capture.op);
        let layers = [
            (stamp.has_modules(), BOOTED_WITH, op.modules_layer()),
            (stamp.is_prebooted(), KERNEL_PAGES, op.kernel_layer()),
        ];
        for (_, name, layer) in layers.into_iter().filter(|(has, ..)| *has && capture.base.memory.is_none()) {
            let (from, to) = (vm.dir.join(name), self.home.layer(layer));
            blocking(move || link_or_copy(&from, &to)).await?;
        }
        Ok(())
    }

    /// What the captures that were to write `garbage` may have placed, and the journal never named.
    pub(super) fn orphaned_modules(&self, garbage: &[LayerId]) -> Vec<LayerId> {
        let state = self.engine.state();
        let captures = garbage.iter().filter(|layer| layer.part == Part::Memory);
        let placed = captures.flat_map(|layer| [layer.op.modules_layer(), layer.op.kernel_layer()]);
        placed.filter(|layer| !state.needs(*layer)).collect()
    }
}

/// Gives the home the layer that `aenv setup` made. One that it has already takes no free space.
pub(crate) fn import_modules(made: &Path, kept: &Path) -> io::Result<()> {
    let identity = |path: &Path| path.metadata().and_then(|file| Ok((file.len(), file.modified()?)));
    if identity(kept).ok() == Some(identity(made)?) {
        return Ok(());
    }
    unless_missing(fs::remove_file(kept))?;
    link_or_copy(made, kept)
}
