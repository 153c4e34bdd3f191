//! What runs a guest, and the stamp that says so once the guest is saved.

use std::{path::PathBuf, sync::Arc};

use aenv_protocol::platform::Platform;
use serde::{Deserialize, Serialize};

use crate::{Kind, cpu_template::CpuTemplate};

/// Ends the kind of a QEMU guest that has a balloon. QEMU restores a guest only into the devices
/// that it was saved with.
pub(crate) const WITH_BALLOON: &str = "-balloon";
/// In the kind of a guest that has the disk of its kernel's modules.
pub(crate) const WITH_MODULES: &str = "-modules";
/// In the kind of a guest that began as a saved kernel. It says what the memory's layers are, and asks nothing of a VMM.
pub(crate) const PREBOOTED: &str = "-prebooted";

/// What runs a guest, and so where that guest can be restored once it is saved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// The VMM, its accelerator and its optional devices, such as `qemu-kvm-balloon`.
    pub kind: String,
    pub version: String,
    /// The [`aenv_protocol::platform::Processor`] that the guest sees.
    pub cpu: String,
}

impl Stamp {
    pub fn has_modules(&self) -> bool {
        self.kind.contains(WITH_MODULES)
    }

    pub fn is_prebooted(&self) -> bool {
        self.kind.contains(PREBOOTED)
    }

    /// As much of a stamp as decides who can restore it.
    pub fn platform(&self) -> Platform {
        Platform::new(&self.kind.replace(PREBOOTED, ""), &self.version, &self.cpu)
    }
}

/// A VMM that can be run here.
#[derive(Clone, Debug)]
pub struct Installed {
    pub kind: Kind,
    pub kvm: bool,
    /// What the guests that it saves are marked with.
    pub stamp: Stamp,
    pub(crate) binary: PathBuf,
    /// For a guest that boots. One that is restored has its processor in its saved state.
    pub(crate) cpu_template: Option<Arc<CpuTemplate>>,
}

impl Installed {
    /// Whether a process of the one will do for the other, before it has been given any device.
    pub fn is_same_program(&self, other: &Self) -> bool {
        (self.kind, self.kvm, &self.binary) == (other.kind, other.kvm, &other.binary)
    }

    /// Whether QEMU is to have a balloon. Firecracker finds its devices in the saved state.
    pub(crate) fn has_balloon(&self) -> bool {
        self.stamp.kind.ends_with(WITH_BALLOON)
    }

    /// For a guest that begins as a saved kernel, or once did.
    pub fn prebooted(mut self) -> Self {
        let balloon = if self.has_balloon() { WITH_BALLOON.len() } else { 0 };
        self.stamp.kind.insert_str(self.stamp.kind.len() - balloon, PREBOOTED);
        self
    }

    /// With the optional devices that are wanted, of those that its kind can name.
    pub(crate) fn with_devices(mut self, modules: bool, balloon: bool) -> Self {
        self.stamp.kind.extend(modules.then_some(WITH_MODULES));
        self.stamp.kind.extend((balloon && self.kind == Kind::Qemu).then_some(WITH_BALLOON));
        self
    }
}
