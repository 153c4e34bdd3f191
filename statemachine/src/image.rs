//! What a VM starts from: chains of layers for its disks and its memory.

use std::str::FromStr;

use derive_more::Display;
use serde_with::SerializeDisplay;

use crate::{BadId, OpId};

/// Which of an operation's files a layer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display(rename_all = "lowercase")]
pub enum Part {
    /// Changes to the disk with this index.
    #[display("disk{_0}")]
    Disk(u8),
    Memory,
    /// The VMM's own state: registers and devices.
    VmState,
}

/// An immutable file, named after the operation that made it. Displays as its file name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, SerializeDisplay)]
#[display("{op}.{part}")]
pub struct LayerId {
    pub op: OpId,
    pub part: Part,
}

impl OpId {
    /// The layer that this operation makes for `part`.
    pub fn layer(self, part: Part) -> LayerId {
        LayerId { op: self, part }
    }
}

impl FromStr for LayerId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let (op, part) = text.split_once('.').ok_or(BadId)?;
        let part = match part {
            "memory" => Part::Memory,
            "vmstate" => Part::VmState,
            disk => Part::Disk(disk.strip_prefix("disk").and_then(|n| n.parse().ok()).ok_or(BadId)?),
        };
        Ok(op.parse::<OpId>()?.layer(part))
    }
}

#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    pub vcpus: u32,
    pub memory_mib: u32,
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Its size as the guest sees it.
    pub bytes: u64,
    /// Its layers, lowest first.
    pub layers: Vec<LayerId>,
}

/// What captured a guest's memory, and so where it can be restored.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct VmmStamp {
    /// The VMM and its accelerator, such as `qemu-kvm`.
    pub kind: String,
    pub version: String,
    /// The processor that the guest saw.
    pub cpu: String,
}

/// A guest stopped in mid-run.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Memory {
    /// Its pages, lowest layer first.
    pub layers: Vec<LayerId>,
    /// Its registers and devices.
    pub vm_state: LayerId,
    /// What wrote them.
    pub vmm: VmmStamp,
}

/// Everything needed to start a VM.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Image {
    pub machine: Machine,
    /// Its disks, the root first.
    pub disks: Vec<Disk>,
    /// Its memory. Without it, the VM boots.
    pub memory: Option<Memory>,
}

impl Image {
    /// Every file that it needs.
    pub fn layers(&self) -> impl Iterator<Item = LayerId> {
        let disks = self.disks.iter().flat_map(|disk| &disk.layers);
        let memory = self.memory.iter().flat_map(|memory| memory.layers.iter().chain([&memory.vm_state]));
        disks.chain(memory).copied()
    }

    /// The files that operation `op` writes when it captures a VM started from this image.
    pub fn capture_layers(&self, op: OpId) -> impl Iterator<Item = LayerId> {
        let disks = (0..=u8::MAX).take(self.disks.len()).map(Part::Disk);
        disks.chain([Part::Memory, Part::VmState]).map(move |part| op.layer(part))
    }

    /// Puts a sealed disk layer on top of its disk. Other parts are not disk layers, and are skipped.
    pub(crate) fn push_disk_layer(&mut self, layer: LayerId) {
        if let Part::Disk(index) = layer.part
            && let Some(disk) = self.disks.get_mut(usize::from(index))
        {
            disk.layers.push(layer);
        }
    }
}
