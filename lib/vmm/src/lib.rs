//! Firecracker and QEMU behind one trait, and their processes: confined, and found again after a restart.
//!
//! A VMM runs in its VM's directory and is given relative names only, so every VM sees the same
//! paths: Firecracker stores its drives' paths in a snapshot. Each call makes its own connection
//! and blocks, so a restarted node controls an adopted VM exactly as it does a new one.

mod brake;
mod clock;
mod confine;
mod cpu_template;
mod features;
mod firecracker;
mod found;
mod free_pages;
mod gauge;
mod holes;
mod host;
mod inject;
mod mapping;
mod pages;
mod process;
mod qemu;
mod qmp;
mod release;
pub mod settings;
mod stamp;
mod tracking;

use std::{
    io,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use aenv_layerstore::lazy::Lazy;
use aenv_network::Network;
use serde::{Deserialize, Serialize};

use self::settings::DiskRateLimit;
pub use self::{
    brake::Brake,
    clock::is_about_the_clock,
    confine::{
        Cell, ConfineError, Confinement, DIRECTORY_MODE, Lent, Program, check_capabilities, describe_cgroups,
        find_keeper, set_mode, spawn_keeper, writable,
    },
    firecracker::is_routine,
    found::{Found, HostError, KvmCpu, cpu_field, has_virtualisation},
    free_pages::Descriptors,
    gauge::{Gauge, Reading},
    host::{Host, Incompatible},
    mapping::touched,
    process::{Identity, Process},
    release::InstallError,
    stamp::{Installed, Stamp},
    tracking::prepare as prepare_tracking,
};

/// The link to a guest's memory, in its directory.
pub const MEMORY: &str = "memory";
/// The read-only disk of the kernel's modules, which comes after all others.
pub const MODULES: &str = "modules";
pub const CONSOLE: &str = "console.log";
pub const LOG: &str = "vmm.log";
const KERNEL: &str = "kernel";
const INITRAMFS: &str = "initramfs";
/// Where [`Vmm::save`] leaves registers and devices. The file has to be there.
pub const SAVED_STATE: &str = "saved.vmstate";
/// Where [`Vmm::save`] leaves changed pages.
pub const SAVED_MEMORY: &str = "saved.memory";
const SOCKET: &str = "control.sock";

/// Long enough for a full capture of a large guest, or for the block daemon to come back.
const PATIENCE: Duration = Duration::from_secs(300);
pub const BOOT_ARGUMENTS: &str = concat!(
    "console=ttyS0 quiet panic=-1 init_on_alloc=0 i8042.noaux i8042.nomux i8042.dumbkbd",
    // Pages on the processors' own free lists are never reported. Left to size themselves, those
    // lists grow to tens of MiB in a burst of use, and an idle guest does not shrink them.
    " sysctl.vm.percpu_pagelist_high_fraction=1024",
);

/// The link to a disk, in the directory of its VM.
pub fn disk(index: usize) -> String {
    format!("disk{index}")
}

#[derive(Debug, thiserror::Error)]
pub enum VmmError {
    #[error("cannot talk to the VMM: {0}")]
    Io(#[from] io::Error),
    #[error("the VMM refused {request}: {message}")]
    Refused { request: String, message: String },
    #[error("cannot read the guest's memory: {0}")]
    ReadMemory(io::Error),
    #[error("cannot write the guest's memory to a layer: {0}")]
    WriteMemory(#[from] aenv_overlaybd::Error),
}

impl VmmError {
    /// Whether the VMM has turned down what it was given, and not for want of something that may come back.
    pub fn is_final_refusal(&self) -> bool {
        let shortages = ["Cannot allocate memory", "Too many open files", "Device or resource busy"];
        matches!(self, Self::Refused { message, .. } if !shortages.iter().any(|it| message.contains(it)))
            && !self.is_disk_full()
    }

    /// Whether the host's disk is full.
    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Io(cause) | Self::ReadMemory(cause) => aenv_fs::is_full(cause.kind()),
            Self::WriteMemory(cause) => cause.is_disk_full(),
            // Neither QMP nor Firecracker's API has a code for it: both quote `strerror`.
            Self::Refused { message, .. } => {
                ["No space left on device", "Disk quota exceeded"].iter().any(|it| message.contains(it))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Qemu,
    Firecracker,
}

impl Kind {
    pub fn vmm(self) -> &'static dyn Vmm {
        match self {
            Self::Qemu => &qemu::Qemu,
            Self::Firecracker => &firecracker::Firecracker,
        }
    }

    /// Whether the VMM in `dir` writes pages at their offsets in a raw file. [`SAVED_MEMORY`] must then be a
    /// device that turns those writes into a layer. Otherwise [`Vmm::save`] writes the layer itself.
    pub fn saves_raw_memory(self, dir: &Path) -> bool {
        self == Self::Firecracker && !firecracker::is_read_from_outside(dir)
    }

    /// Whether its writes to a disk wait in the host's page cache, above the block daemon.
    pub fn buffers_disks(self) -> bool {
        self == Self::Firecracker
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub vcpus: u32,
    pub memory_mib: u32,
}

/// A VM to start. Its disks and memory are linked into `dir`.
pub struct Plan {
    pub installed: Installed,
    pub dir: PathBuf,
    /// An argument by which the process can be recognised.
    pub name: String,
    pub machine: Machine,
    /// How many it has, besides the modules.
    pub disks: usize,
    /// For each of them.
    pub disk_rate_limit: Option<DiskRateLimit>,
    pub start: Start,
    /// How far the clocks of a guest that is restored are moved on.
    pub slept: Option<Duration>,
}

impl Plan {
    /// Gives the plan to a blank VMM, or else to a new one.
    pub fn spawn(
        &self,
        confinement: &Confinement,
        cgroup: &str,
        network: &Network,
        blank: Option<(Process, Cell)>,
    ) -> io::Result<(Process, Cell)> {
        let (vmm, lent) = (self.installed.kind.vmm(), self.lend()?);
        if let Some((process, cell)) = blank {
            cell.fit(self.machine)?;
            return cell.lend(&process, &self.dir, &lent).map(|()| (process, cell));
        }
        let mut program = vmm.command(self, network)?;
        program.lent.extend(lent);
        let spawned = confinement.spawn(program, cgroup, &self.dir, network, Some(self.machine))?;
        prepare_tracking(spawned.0.identity.pid);
        Ok(spawned)
    }

    fn is_stopped(&self) -> bool {
        matches!(self.start, Start::Restore { is_stopped: true, .. })
    }

    /// Links what the guest boots from, and returns all that the VMM has to see.
    fn lend(&self) -> io::Result<Vec<Lent>> {
        let mut lent: Vec<_> = (0..self.disks).map(disk).map(Lent::to_write).collect();
        lent.push(Lent::to_read(MEMORY));
        lent.extend(self.installed.stamp.has_modules().then(|| Lent::to_read(MODULES)));
        match &self.start {
            Start::Boot { kernel, initramfs } => {
                lent.push(Lent::link(kernel, &self.dir, KERNEL)?);
                lent.push(Lent::link(initramfs, &self.dir, INITRAMFS)?);
            }
            Start::Restore { vm_state, .. } if self.installed.kind == Kind::Firecracker => {
                let copy = self.dir.join(firecracker::VM_STATE);
                std::fs::write(&copy, aenv_layerstore::packed::read(vm_state)?)?;
                set_mode(&copy, 0o444)?;
                lent.push(Lent::to_read(firecracker::VM_STATE));
            }
            Start::Restore { .. } => {}
        }
        Ok(lent)
    }
}

pub enum Start {
    Boot {
        kernel: PathBuf,
        initramfs: PathBuf,
    },
    /// With `is_stopped`, the guest does not run until it is told to.
    Restore {
        vm_state: PathBuf,
        is_stopped: bool,
    },
}

/// A stopped guest to save.
pub struct Save {
    pub dir: PathBuf,
    pub pid: i32,
    pub memory_bytes: u64,
    /// The layers that the saved pages will lie on.
    pub below: Vec<PathBuf>,
    pub lazy: Arc<Lazy>,
    /// Whether the VMM's own record of changed pages cannot be trusted.
    pub full: bool,
    /// Whether the guest is to go on, and so may be saved again.
    pub runs_on: bool,
    /// By which its free pages are left out.
    pub descriptors: Option<Descriptors>,
}

/// Gives the command of a VMM that has no guest yet, for a directory and a name as in a [`Plan`].
pub type Blank = fn(&Installed, &Path, &str) -> io::Result<Program>;

pub trait Vmm: Sync {
    /// How to spawn it ahead of its plan, if its command line says nothing of the guest.
    fn blank(&self) -> Option<Blank> {
        None
    }

    /// Its binary, to be run in `dir`, with no arguments or descriptors yet.
    fn program(&self, installed: &Installed, dir: &Path) -> io::Result<Program>;

    /// The process to spawn, in the VM's directory and network namespace.
    fn command(&self, plan: &Plan, network: &Network) -> io::Result<Program>;

    /// Gets the guest running, or only loaded, once the process is spawned. Gives up if that exits.
    fn start(&self, plan: &Plan, process: &Process) -> Result<(), VmmError>;

    /// Stops the guest's processors, or lets them go on. Either may be repeated.
    fn set_running(&self, dir: &Path, running: bool) -> Result<(), VmmError>;

    /// Has a guest that runs use the disks that are linked in `dir` now, and tells it their sizes. It must not have
    /// read those that it had.
    fn replace_disks(&self, dir: &Path, sizes: &[u64]) -> Result<(), VmmError>;

    /// Writes [`SAVED_STATE`] and [`SAVED_MEMORY`].
    fn save(&self, save: &Save) -> Result<(), VmmError>;
}

fn connect(dir: &Path) -> io::Result<UnixStream> {
    let stream = aenv_fs::socket_in(dir, SOCKET, UnixStream::connect)?;
    stream.set_read_timeout(Some(PATIENCE)).map(|()| stream)
}

fn guest_mac() -> String {
    aenv_protocol::agent::GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}
