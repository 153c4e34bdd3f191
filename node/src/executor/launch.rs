//! Starting a VM: devices and network, then the VMM, then the guest's identity, and last its egress.
//!
//! No traffic reaches the guest before the launch is journalled, so a launch that a crash cut
//! short is removed and done again.

use std::{io, os::unix::fs::symlink, path::Path, sync::Arc, time::Duration};

use aenv_fs::is_full;
use aenv_network::{EgressError, Network, Uplink};
use aenv_statemachine::{FailureKind, Image, Launch, LayerId, Memory, SandboxCommand, SandboxId, VmId};
use aenv_telemetry::Stages;
use aenv_ublkd::{ClientError, DeviceSpec, Frontend, Role};
use aenv_vmm::{self, Incompatible, Kind, Machine, Plan, Start, VmmError};
use futures_util::future::join_all;
use http::StatusCode;
use sha2::{Digest, Sha256};

use super::{
    Executor, Unfinished, Vm,
    agent::{self, AgentError},
    block::Daemon,
    capture::CaptureError,
    ending,
    pool::{Slot, Standby},
    vm::{Manifest, disk_device, process_name},
};
use crate::{blocking, failpoint, secrets::SecretsError};

const EXIT_LAG: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub(super) enum LaunchError {
    #[error(transparent)]
    Incompatible(#[from] Incompatible),
    #[error(transparent)]
    Secrets(#[from] SecretsError),
    #[error("cannot write the VM's directory: {0}")]
    Directory(io::Error),
    #[error("cannot open the VM's devices: {0}")]
    Devices(#[from] ClientError),
    #[error("cannot make the VM's network: {0}")]
    Network(io::Error),
    #[error(transparent)]
    Egress(#[from] EgressError),
    #[error("cannot spawn the VMM: {0}")]
    Spawn(io::Error),
    #[error(transparent)]
    Vmm(#[from] VmmError),
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error("the VMM {0}")]
    Exited(String),
    #[error("the guest did not answer within {} s ([envd] init_timeout_secs)", .0.as_secs())]
    TimedOut(Duration),
    #[error("the guest answered, but did not run a first program within {} s", .0.as_secs())]
    SlowRehearsal(Duration),
    #[error("the saved kernel did not answer within {} s", .0.as_secs())]
    SilentKernel(Duration),
    #[error(transparent)]
    Save(#[from] CaptureError),
    #[error("cannot store the saved kernel: {0}")]
    Store(io::Error),
    #[error("it is no longer wanted")]
    Dismissed,
}

impl LaunchError {
    pub(super) fn kind(&self) -> FailureKind {
        match self {
            Self::Incompatible(_) => FailureKind::Incompatible,
            Self::Agent(AgentError::Refused { status: StatusCode::BAD_REQUEST, .. }) => FailureKind::Invalid,
            Self::Directory(cause) | Self::Spawn(cause) if is_full(cause.kind()) => FailureKind::DiskFull,
            Self::Vmm(cause) if cause.is_disk_full() => FailureKind::DiskFull,
            Self::Devices(ClientError::DiskFull(_)) => FailureKind::DiskFull,
            _ => FailureKind::Internal,
        }
    }
}

/// A VMM that has its devices and its network, and may not have its guest yet.
pub(super) struct Spawned {
    pub(super) vm: Arc<Vm>,
    pub(super) plan: Plan,
    pub(super) uplink: Option<Uplink>,
}

impl Executor {
    pub(super) async fn launch(self: &Arc<Self>, launch: &Launch) -> Result<SandboxCommand, Unfinished> {
        let (sandbox, id, _counted) = (launch.sandbox, launch.vm, self.starting.token());
        let launched = |vm| {
            failpoint::reached("launch-initialised");
            self.watch(sandbox, vm);
            self.top_up();
            Ok(SandboxCommand::Launched { sandbox, vm: id })
        };
        if let Some(Standby { vm, uplink }) = self.claim_standby(id, &launch.image).await {
            metrics::counter!("aenv_pool_hits_total", "pool" => "sandbox").increment(1);
            match self.admit(launch, &vm, uplink, vm.set_running(true)).await {
                Ok(()) => return launched(vm),
                Err(error) => {
                    tracing::warn!(%sandbox, %error, "a standby failed, so the sandbox starts afresh")
                }
            }
            self.release(id).await?;
        }

        let daemon = self.block.daemon();
        let starting = async {
            let Spawned { vm, plan, uplink } =
                self.spawn_vm(sandbox, id, &launch.image, daemon.clone(), false).await?;
            self.admit(launch, &vm, uplink, vm.load(plan)).await?;
            self.watch_first_touches(&launch.image, &vm);
            Ok(vm)
        };
        let error = match self.on_saved_kernel_or(launch, self.launching.take(starting)).await? {
            Ok(vm) => return launched(vm),
            Err(error) => self.blame_platform(&launch.image, error, false),
        };
        let is_held = matches!(error, LaunchError::TimedOut(_)) && self.is_short_of_disk();
        let kind = if is_held { FailureKind::DiskFull } else { error.kind() };
        let message = format!("cannot start the sandbox: {error}{}", ending::last_words(&self.home.vm(id)));
        tracing::warn!(%sandbox, "{message}");
        self.release(id).await?;
        if daemon.is_lost().await && self.block.replaces(&daemon).await {
            return Err(ClientError::Lost.into());
        }
        Ok(SandboxCommand::LaunchFailed { sandbox, vm: id, failure: self.failure(kind, message) })
    }

    /// The processors that launches leave for work that can wait, which gets half of all at most.
    pub(super) fn idle_cores(&self) -> usize {
        self.cores.saturating_sub(self.launching.taken()).min(self.cores.div_ceil(2))
    }

    /// A guest that `wakes` is loaded stopped, and into the network that it has kept.
    pub(super) async fn spawn_vm(
        &self,
        sandbox: SandboxId,
        id: VmId,
        image: &Image,
        daemon: Arc<Daemon>,
        wakes: bool,
    ) -> Result<Spawned, LaunchError> {
        let layers = self.home.layers();
        let plan = Plan { slept: self.time_slept(sandbox), ..self.plan(id, image, &layers, wakes)? };
        self.spawn_planned((sandbox, id), (image, &layers), plan, daemon, !wakes).await
    }

    /// The files of the image's memory are in `layers`.
    pub(super) async fn spawn_planned(
        &self,
        (sandbox, id): (SandboxId, VmId),
        (image, layers): (&Image, &Path),
        plan: Plan,
        daemon: Arc<Daemon>,
        wants_slot: bool,
    ) -> Result<Spawned, LaunchError> {
        let mut stages = Stages::of("launch");
        let slot = self.settle_in(&plan, wants_slot).map_err(LaunchError::Directory)?;
        let slot = async {
            let bare = |network| Slot { network, uplink: None, blank: None };
            match slot.or_else(|| self.kept(id).map(|it| bare(it.wiring.network.clone()))) {
                Some(slot) => Ok(slot),
                None => blocking(Network::create).await.map(bare),
            }
        };
        let (devices, slot) = tokio::join!(self.link_devices(&daemon, id, image, layers, &plan), slot);
        let Slot { network, uplink, blank } = slot.map_err(LaunchError::Network)?;
        devices?;
        failpoint::reached("launch-devices");
        self.prefetch(image, &plan.dir);
        stages.end("devices");

        let (inside, confinement) = (network.clone(), self.confinement.clone());
        let (spawned, plan) =
            blocking(move || (plan.spawn(&confinement, &id.to_string(), &inside, blank), plan)).await;
        let spawned = spawned.map_err(LaunchError::Spawn)?;
        failpoint::reached("launch-spawned");
        stages.end("spawn");
        let manifest = Manifest::new(sandbox, &spawned, &plan.installed, &daemon, id);
        let vm = Vm::new(self, id, manifest, spawned.0, network, daemon);
        self.attend(&vm, async { vm.manifest.write(&vm.dir).map_err(LaunchError::Directory) }).await?;
        Ok(Spawned { vm, plan, uplink })
    }

    /// Makes a guest the sandbox's, once `running` has got it running.
    pub(super) async fn admit(
        &self,
        launch: &Launch,
        vm: &Arc<Vm>,
        uplink: Option<Uplink>,
        running: impl Future<Output = Result<(), VmmError>>,
    ) -> Result<(), LaunchError> {
        self.attend(vm, async {
            let env = self.secrets.unseal(launch.env.as_ref())?;
            let token = launch.secure.then(|| self.secrets.access_token(launch.sandbox));
            let init =
                || agent::identity(launch.sandbox, launch.template.as_ref().map(|it| it.id), token, env);
            let mut stages = Stages::of("launch");
            let (gate, running) = tokio::join!(self.prepare_egress(launch.sandbox, vm, uplink), running);
            running?;
            let gate = gate?;
            stages.end("restore");
            agent::initialise(&vm.network, init, agent::setup(launch.context.as_deref())).await?;
            stages.end("agent");
            if let Some(gate) = gate {
                blocking(|| gate.open()).await?;
            }
            stages.end("network");
            Ok(())
        })
        .await
    }

    /// Waits for a part of a start, for as long as that may take. If it fails, so has the VM.
    pub(super) async fn attend<T>(
        &self,
        vm: &Vm,
        work: impl Future<Output = Result<T, LaunchError>>,
    ) -> Result<T, LaunchError> {
        let result = tokio::select! {
            result = work => result,
            status = vm.process.exited() => Err(LaunchError::Exited(status.unwrap_or_else(|| "exited".into()))),
            () = tokio::time::sleep(self.boot.timeout) => Err(LaunchError::TimedOut(self.boot.timeout)),
        };
        let Err(error) = result else { return result };
        // A VMM that ends closes its socket first, and its status says more.
        let ended = match error {
            LaunchError::Vmm(VmmError::Io(_)) => {
                tokio::time::timeout(EXIT_LAG, vm.process.exited()).await.ok()
            }
            _ => None,
        };
        vm.end().await;
        Err(ended.flatten().map_or(error, LaunchError::Exited))
    }

    pub(super) fn plan(
        &self,
        id: VmId,
        image: &Image,
        layers: &Path,
        is_stopped: bool,
    ) -> Result<Plan, LaunchError> {
        let (installed, start) = match &image.memory {
            Some(memory) => (
                self.restorer(&memory.vmm)?,
                Start::Restore { vm_state: layers.join(memory.vm_state.to_string()), is_stopped },
            ),
            None => (
                self.host.booter(),
                Start::Boot { kernel: self.boot.kernel.clone(), initramfs: self.boot.initramfs.clone() },
            ),
        };
        Ok(Plan {
            installed,
            dir: self.home.vm(id),
            name: process_name(id),
            machine: Machine { vcpus: image.machine.vcpus, memory_mib: image.machine.memory_mib },
            disks: image.disks.len(),
            disk_rate_limit: self.disk_rate_limit,
            start,
            slept: None,
        })
    }

    /// Opens the VM's disks and memory, and links them into its directory under fixed names.
    async fn link_devices(
        &self,
        daemon: &Daemon,
        vm: VmId,
        image: &Image,
        layers: &Path,
        plan: &Plan,
    ) -> Result<(), LaunchError> {
        let pages = image.memory.as_ref().map_or(&[][..], Memory::pages);
        let frontend = if plan.installed.kind == Kind::Firecracker {
            Frontend::Fuse
        } else {
            self.block.frontends.memory
        };
        let memory = DeviceSpec {
            name: memory_device(vm, pages, frontend),
            size: u64::from(image.machine.memory_mib) << 20,
            lowers: pages.iter().map(|layer| layers.join(layer.to_string())).collect(),
            upper: None,
            frontend,
            role: Role::Memory,
        };
        let modules = self.modules_device(vm, image, layers, plan).await.map_err(LaunchError::Directory)?;
        let modules = modules.map(|spec| (aenv_vmm::MODULES.to_owned(), spec));
        let devices =
            self.disk_devices(vm, image).chain(modules).chain([(aenv_vmm::MEMORY.to_owned(), memory)]);
        open_and_link(daemon, vm, &plan.dir, devices.collect()).await
    }

    /// Each with the name of its link.
    pub(super) fn disk_devices(&self, vm: VmId, image: &Image) -> impl Iterator<Item = (String, DeviceSpec)> {
        image.disks.iter().enumerate().map(move |(index, disk)| {
            let link = aenv_vmm::disk(index);
            let spec = DeviceSpec {
                name: disk_device(vm, index),
                size: disk.bytes,
                lowers: self.home.chain(&disk.layers),
                upper: Some(self.home.vm(vm).join(&link).with_extension("upper")),
                frontend: self.block.frontends.disks,
                role: Role::Disk,
            };
            (link, spec)
        })
    }
}

/// A disk of no size stands in for one that comes later, and is an empty file.
pub(super) async fn open_and_link(
    daemon: &Daemon,
    vm: VmId,
    dir: &Path,
    devices: Vec<(String, DeviceSpec)>,
) -> Result<(), LaunchError> {
    let opening = devices.into_iter().map(|(link, spec)| async move {
        if spec.size == 0 {
            return aenv_vmm::writable(dir, &link).map(drop).map_err(LaunchError::Directory);
        }
        let device = daemon.open(vm, spec).await?;
        symlink(device, dir.join(link)).map_err(LaunchError::Directory)
    });
    // Every call runs to its end, so that a clean-up cannot overtake one.
    join_all(opening).await.into_iter().collect()
}

/// VMs from one snapshot name the same device. After a compaction two chains may end in the same
/// layer, and each keeps only its own layers alive, so the name covers them all.
fn memory_device(vm: VmId, pages: &[LayerId], frontend: Frontend) -> String {
    let Some(top) = pages.last() else { return format!("{vm}.blank") };
    let chain = pages.iter().fold(Sha256::new(), |hash, layer| hash.chain_update(layer.to_string()));
    format!("{top}.{}.{frontend:?}", hex::encode(&chain.finalize()[..16])).to_lowercase()
}
