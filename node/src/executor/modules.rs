//! The disk of a guest's kernel modules.
//!
//! A booting VM links the node's layer into its own directory, where a later `aenv setup` cannot
//! change it. The first capture of its memory links it into `layers/`, and from then on the journal
//! holds it. Restored VMs share one read-only device.

use std::{fs, io, path::Path};

use aenv_deps::Deps;
use aenv_fs::{link_or_copy, unless_missing};
use aenv_statemachine::{Capture, Image, LayerId, Memory, Part, VmId};
use aenv_ublkd::{DeviceSpec, Frontend, Role};
use aenv_vmm::Plan;

use super::{Executor, Vm};
use crate::blocking;

const BOOTED_WITH: &str = "modules.layer";

impl Executor {
    /// The device, if the guest is to have one.
    pub(super) async fn modules_device(
        &self,
        vm: VmId,
        image: &Image,
        plan: &Plan,
    ) -> io::Result<Option<DeviceSpec>> {
        let (name, layer) = match (image.memory.as_ref().map(Memory::modules), &self.boot.modules) {
            (Some(Some(layer)), _) => (format!("{layer}.modules"), self.home.layer(layer)),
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

    /// Gives the layer its name, if this capture is the one to. Making that durable is up to the caller.
    pub(super) async fn place_modules(&self, vm: &Vm, capture: &Capture) -> io::Result<()> {
        if capture.base.memory.is_some() || !vm.manifest.stamp.has_modules() {
            return Ok(());
        }
        let (from, to) = (vm.dir.join(BOOTED_WITH), self.home.layer(capture.op.modules_layer()));
        blocking(move || link_or_copy(&from, &to)).await
    }

    /// What the captures that were to write `garbage` may have placed, and the journal never named.
    pub(super) fn orphaned_modules(&self, garbage: &[LayerId]) -> Vec<LayerId> {
        let state = self.engine.state();
        let captures = garbage.iter().filter(|layer| layer.part == Part::Memory);
        captures.map(|layer| layer.op.modules_layer()).filter(|layer| !state.needs(*layer)).collect()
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
