//! Performs the steps that sandboxes are owed, and says how they went. Nothing here decides anything.

mod adopt;
mod agent;
mod block;
mod capture;
mod drain;
mod egress;
mod ending;
pub(crate) mod envd;
mod frontends;
mod idle;
mod incidents;
mod kernels;
mod launch;
mod memory;
mod modules;
mod pool;
mod preboot;
mod prefetch;
mod probe;
mod routes;
mod running;
mod sleep;
mod stamp;
mod turns;
mod vm;
mod warm_up;

use std::{collections::HashMap, fs, io, path::PathBuf, sync::Arc, time::Duration};

use aenv_front::Front;
use aenv_fs::unless_missing;
use aenv_network::HostNetwork;
use aenv_statemachine::{Failure, FailureKind, HostCommand, LayerId, SandboxCommand, SandboxEffect, VmId};
use aenv_telemetry::Stages;
use aenv_ublkd::ClientError;
use aenv_vmm::{Confinement, Host, settings::DiskRateLimit};
pub(crate) use block::Block;
pub(crate) use egress::policy;
pub(crate) use frontends::{FrontendError, Frontends};
pub(crate) use kernels::kernel_recipe;
pub(crate) use modules::import_modules;
use parking_lot::Mutex;
pub(crate) use stamp::platform;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub(crate) use vm::Vm;

use self::turns::Turns;
use crate::{blocking, config::Settings, engine::Handle, home::Home, secrets::Secrets};

/// Why a step has neither succeeded nor failed, and is still owed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unfinished {
    #[error("cannot {step}: {cause}")]
    Io { step: &'static str, cause: io::Error },
    #[error(transparent)]
    Block(#[from] ClientError),
}

impl Unfinished {
    fn at(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { step, cause }
    }
}

/// What a guest that has no saved memory boots from.
pub(crate) struct Boot {
    pub(crate) kernel: PathBuf,
    pub(crate) initramfs: PathBuf,
    /// The layer of the kernel's modules, if the deps have one.
    pub(crate) modules: Option<PathBuf>,
    /// Has a fingerprint of all of that. Without it, no kernel is saved.
    pub(crate) recipe: Option<[u8; 32]>,
    /// How long a boot or a restore may take.
    pub(crate) timeout: Duration,
}

pub(crate) struct Executor {
    home: Home,
    pub(crate) host: Host,
    pub(crate) block: Block,
    pub(crate) front: Arc<Front>,
    pub(crate) confinement: Arc<Confinement>,
    disk_rate_limit: Option<DiskRateLimit>,
    boot: Boot,
    secrets: Arc<Secrets>,
    engine: Handle,
    /// None on a host that cannot give guests egress.
    host_network: Option<Arc<HostNetwork>>,
    vms: Mutex<HashMap<VmId, Arc<Vm>>>,
    kept: Mutex<HashMap<VmId, Arc<sleep::Kept>>>,
    idling: idle::Idling,
    launching: Turns,
    capturing: Turns,
    expiring: Turns,
    /// Counts the launches under way, those that wait for a turn included.
    starting: TaskTracker,
    cores: usize,
    kernels: kernels::Kernels,
    pools: pool::Pools,
    prefetch: prefetch::Prefetch,
}

impl Executor {
    pub(crate) fn new(
        home: Home,
        (host, confinement): (Host, Confinement),
        (block, front): (Block, Arc<Front>),
        boot: Boot,
        secrets: Arc<Secrets>,
        engine: Handle,
        settings: &Settings,
    ) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let watched = engine.clone();
        let host_network =
            HostNetwork::open(&settings.network, &home.vms(), async move { watched.ended().await });
        Self {
            kernels: kernels::Kernels::open(home.kernels()),
            home,
            host,
            block,
            front,
            confinement: Arc::new(confinement),
            disk_rate_limit: Some(settings.machine.disk_rate_limit).filter(|limit| limit.enabled),
            boot,
            secrets,
            engine,
            host_network,
            vms: Mutex::default(),
            kept: Mutex::default(),
            idling: Default::default(),
            launching: Turns::of_launches(cores),
            capturing: Turns::of_captures(cores),
            expiring: Turns::of_expiries(cores),
            starting: TaskTracker::new(),
            cores,
            pools: pool::Pools::new(settings),
            prefetch: Default::default(),
        }
    }

    pub(crate) fn vm(&self, id: VmId) -> Option<Arc<Vm>> {
        self.vms.lock().get(&id).cloned()
    }

    fn is_short_of_disk(&self) -> bool {
        self.engine.state().has_disk().is_err()
    }

    /// One for want of disk also says what takes the space.
    fn failure(&self, kind: FailureKind, message: String) -> Failure {
        let shortage = self.engine.state().has_disk().err().filter(|_| kind == FailureKind::DiskFull);
        Failure { kind, message: message + &shortage.map(|it| format!("; {it}")).unwrap_or_default() }
    }

    /// Keeps a block daemon running, and ends the VMs whose devices are gone for good.
    pub(crate) async fn supervise_block_daemon(self: Arc<Self>) {
        let doom = |id| match self.vm(id) {
            Some(vm) => vm.devices_lost.cancel(),
            None => self.dismiss_standby(id),
        };
        self.block.supervise(doom).await;
    }

    pub(crate) async fn perform(
        self: Arc<Self>,
        effect: SandboxEffect,
        awaited: CancellationToken,
    ) -> Result<SandboxCommand, Unfinished> {
        #[cfg(feature = "simulated")]
        if self.host.is_simulated() {
            return Ok(crate::simulated::perform(effect, &self.engine, &self.home, &self.preferred_stamp()));
        }
        let (mut stages, report) = match effect {
            SandboxEffect::Launch(launch) if launch.wakes => (Stages::of("wake"), self.wake(&launch).await?),
            SandboxEffect::Launch(launch) => (Stages::of("launch"), self.launch(&launch).await?),
            SandboxEffect::Capture(capture) => {
                (Stages::of("capture"), self.capture_in_turn(&capture, &awaited).await?)
            }
            SandboxEffect::Release { sandbox, vm, keeps_network } => {
                let stages = Stages::of("release");
                self.report_incidents(self.suspect(sandbox)).await;
                if keeps_network {
                    self.put_to_sleep(sandbox, vm).await?
                } else {
                    self.release(vm).await?
                }
                (stages, SandboxCommand::Released { sandbox, vm })
            }
        };
        stages.end("all");
        Ok(report)
    }

    pub(crate) async fn unlink(self: Arc<Self>, layers: Vec<LayerId>) -> Result<HostCommand, Unfinished> {
        #[cfg(feature = "simulated")]
        if self.host.is_simulated() {
            return Ok(HostCommand::Unlinked { layers });
        }
        let mut stages = Stages::of("unlink");
        self.dismiss_readers_of(&layers).await;
        let (paths, dir) =
            (self.home.chain(&[self.orphaned_modules(&layers), layers.clone()].concat()), self.home.layers());
        let remove = move || {
            paths.iter().try_for_each(|path| unless_missing(fs::remove_file(path)))?;
            // Otherwise a power cut could bring back files that the journal has forgotten.
            aenv_fs::sync(&dir)
        };
        blocking(remove).await.map_err(Unfinished::at("delete layers"))?;
        stages.end("all");
        Ok(HostCommand::Unlinked { layers })
    }
}
