//! A node without guests, for benchmarks of the control plane.
//!
//! It starts, serves and stops as any node does, daemons and chores included. Only its
//! executor differs: every step succeeds at once, and no VM is ever lost. Nothing but [`node`]
//! turns that on, so no setting or flag of `aenv serve` leads here.

mod commits;

use std::{fs, io, path::Path};

use aenv_overlaybd::LayerWriter;
use aenv_statemachine::{Capture, Part, Phase, SandboxCommand, SandboxEffect, VmmStamp};
pub use commits::Commits;

use crate::{Config, Node, SpawnDaemon, engine::Handle, home::Home};

const DISK_BYTES: u64 = 1 << 30;

/// A node whose steps are simulated. It fills the deps' directory with stand-ins, if there is none.
pub fn node(mut config: Config, daemons: SpawnDaemon) -> io::Result<Node> {
    let deps = &config.deps;
    if !deps.try_exists()? {
        fs::create_dir_all(deps.join("kernel/initramfs"))?;
        fs::create_dir_all(deps.join("base"))?;
        for (file, contents) in [("kernel/format", "1"), ("kernel/vmlinux", ""), ("base/format", "1")] {
            fs::write(deps.join(file), contents)?;
        }
        empty_layer(&deps.join("base/rootfs.lsmt"), DISK_BYTES)?;
    }
    config.settings.vmm.simulated = true;
    config.settings.block.disks = crate::config::FrontendChoice::Fuse;
    config.settings.pool.enabled = false;
    Ok(Node::new(config, &[], daemons))
}

/// Says that a step is done.
pub(crate) fn perform(effect: SandboxEffect, engine: &Handle, home: &Home, vmm: &VmmStamp) -> SandboxCommand {
    match effect {
        SandboxEffect::Launch(launch) => SandboxCommand::Launched { sandbox: launch.sandbox, vm: launch.vm },
        SandboxEffect::Capture(capture) => {
            let Capture { sandbox, op, .. } = capture;
            // The storage chores open a snapshot's files, and no others.
            if engine
                .state()
                .sandbox(sandbox)
                .is_some_and(|it| matches!(it.phase, Phase::Snapshotting { .. }))
            {
                write_snapshot(&capture, home).expect("a benchmark's home is writable");
            }
            SandboxCommand::Captured { sandbox, op, vmm: vmm.clone() }
        }
        SandboxEffect::Release { sandbox, vm, .. } => SandboxCommand::Released { sandbox, vm },
    }
}

fn write_snapshot(Capture { base, op, .. }: &Capture, home: &Home) -> io::Result<()> {
    base.capture_layers(*op).try_for_each(|layer| match layer.part {
        Part::Disk(_) => empty_layer(&home.layer(layer), DISK_BYTES),
        Part::Memory => empty_layer(&home.layer(layer), u64::from(base.machine.memory_mib) << 20),
        Part::VmState => fs::write(home.layer(layer), "simulated"),
    })
}

fn empty_layer(path: &Path, bytes: u64) -> io::Result<()> {
    LayerWriter::create(path, bytes).and_then(LayerWriter::finish).map_err(io::Error::other)
}
