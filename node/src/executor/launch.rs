//! Starting a VM: devices and network, then the VMM, then the guest's identity, and last its way out.
//!
//! No traffic reaches the guest before the launch is journalled, so a launch that a crash cut
//! short is removed and done again.

use std::{fs, io, os::unix::fs::symlink, sync::Arc, time::Duration};

use aenv_protocol::agent::{Init, VERSION};
use aenv_statemachine::{Command, Failure, FailureKind, Launch, LayerId, VmId, VmmStamp};
use aenv_ublkd::{ClientError, DeviceSpec, Frontend, Role};
use futures_util::future::join_all;
use http::StatusCode;
use sha2::{Digest, Sha256};

use super::{
    Executor, Kind, Unfinished, Vm,
    agent::{self, AgentError},
    block::Daemon,
    blocking,
    egress::EgressError,
    ending, failpoint, failure,
    network::Network,
    process::Process,
    vm::{Manifest, disk_device, process_name},
    vmm::{self, Installed, Plan, Start, VmmError},
};
use crate::secrets::{SecretsError, random};

/// After this a launch lets the next one in, so that guests which never answer hold up nobody.
const LONGEST_TURN: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
enum LaunchError {
    #[error("it was saved by {} {} on {}, which this host cannot run", .0.kind, .0.version, .0.cpu)]
    Incompatible(VmmStamp),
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
}

impl Executor {
    pub(super) async fn launch(self: &Arc<Self>, launch: &Launch) -> Result<Command, Unfinished> {
        let (sandbox, id) = (launch.sandbox, launch.vm);
        let turn = self.launching.acquire().await;
        let daemon = self.block.daemon();
        let mut starting = std::pin::pin!(self.start(launch, daemon.clone()));
        let in_turn = tokio::time::timeout(LONGEST_TURN, &mut starting).await;
        drop(turn);
        let result = match in_turn {
            Ok(result) => result,
            Err(_) => starting.await,
        };
        let error = match result {
            Ok(vm) => {
                failpoint::reached("launch-initialised");
                self.watch(sandbox, vm);
                return Ok(Command::Launched { sandbox, vm: id });
            }
            Err(error) => error,
        };
        let Failure { mut kind, message } = failure(&error);
        match error {
            LaunchError::Incompatible(_) => kind = FailureKind::Incompatible,
            LaunchError::Agent(AgentError::Refused { status: StatusCode::BAD_REQUEST, .. }) => {
                kind = FailureKind::Invalid
            }
            _ => {}
        }
        let message = format!("cannot start the sandbox: {message}{}", ending::last_words(&self.home.vm(id)));
        tracing::warn!(%sandbox, "{message}");
        self.release(id).await?;
        if daemon.is_lost().await && self.block.replaces(&daemon).await {
            return Err(ClientError::Lost.into());
        }
        Ok(Command::LaunchFailed { sandbox, vm: id, failure: Failure { kind, message } })
    }

    async fn start(&self, launch: &Launch, daemon: Arc<Daemon>) -> Result<Arc<Vm>, LaunchError> {
        let env = self.secrets.unseal(launch.env.as_ref())?;
        let plan = Arc::new(self.plan(launch)?);
        fs::create_dir(&plan.dir).map_err(LaunchError::Directory)?;
        let (devices, network) =
            tokio::join!(self.link_devices(&daemon, launch, &plan), blocking(Network::create));
        devices?;
        let network = network.map_err(LaunchError::Network)?;
        failpoint::reached("launch-devices");

        // This goes on while the VMM starts.
        let outlet = self.outlet(launch.sandbox, &network);
        let gate = tokio::spawn(outlet.clone().prepare());
        let spawning = (plan.clone(), network.clone());
        let process = blocking(move || spawn(&spawning.0, &spawning.1)).await.map_err(LaunchError::Spawn)?;
        failpoint::reached("launch-spawned");
        let Installed { kind, ref stamp, .. } = plan.installed;
        let manifest = Manifest::new(launch.sandbox, &process, kind, stamp.clone(), &daemon, launch.vm);
        let vm = Vm::new(launch.vm, plan.dir.clone(), manifest, process, network, outlet, daemon);

        let init = || Init {
            version: VERSION,
            sandbox_id: launch.sandbox.to_string(),
            template_id: launch.template.as_ref().map(|template| template.id.to_string()).unwrap_or_default(),
            access_token: launch.secure.then(|| self.secrets.access_token(launch.sandbox)),
            env,
            unix_nanos: agent::unix_nanos(),
            entropy: random(),
        };
        let run = async {
            let starting = vm.clone();
            blocking(move || {
                starting.manifest.write(&plan.dir).map_err(LaunchError::Directory)?;
                Ok::<_, LaunchError>(kind.vmm().start(&plan, &|| starting.process.has_exited())?)
            })
            .await?;
            let gate = gate.await.map_err(|error| LaunchError::Network(error.into()))??;
            agent::initialise(&vm.network, init, agent::setup(launch.context.as_deref())).await?;
            Ok(gate.open().await?)
        };
        let result = tokio::select! {
            result = run => result,
            status = vm.process.exited() => Err(LaunchError::Exited(status.unwrap_or_else(|| "exited".into()))),
            () = tokio::time::sleep(self.boot.timeout) => Err(LaunchError::TimedOut(self.boot.timeout)),
        };
        if result.is_err() {
            vm.process.kill();
            vm.process.exited().await;
            tokio::spawn(vm.outlet.clone().close());
        }
        result.map(|()| vm)
    }

    fn plan(&self, launch: &Launch) -> Result<Plan, LaunchError> {
        let (installed, start) = match &launch.image.memory {
            Some(memory) => (
                self.host
                    .restorer(&memory.vmm)
                    .ok_or_else(|| LaunchError::Incompatible(memory.vmm.clone()))?,
                Start::Restore { vm_state: self.home.layer(memory.vm_state) },
            ),
            None => (
                self.host.preferred.clone(),
                Start::Boot { kernel: self.boot.kernel.clone(), initramfs: self.boot.initramfs.clone() },
            ),
        };
        let (dir, name) = (self.home.vm(launch.vm), process_name(launch.vm));
        Ok(Plan {
            installed,
            dir,
            name,
            machine: launch.image.machine,
            disks: launch.image.disks.len(),
            start,
        })
    }

    /// Opens the VM's disks and memory, and links them into its directory under fixed names.
    async fn link_devices(&self, daemon: &Daemon, launch: &Launch, plan: &Plan) -> Result<(), LaunchError> {
        let Launch { vm, ref image, .. } = *launch;
        let frontends = self.block.frontends;
        let disks = image.disks.iter().enumerate().map(|(index, disk)| {
            let link = vmm::disk(index);
            let spec = DeviceSpec {
                name: disk_device(vm, index),
                size: disk.bytes,
                lowers: self.home.chain(&disk.layers),
                upper: Some(plan.dir.join(&link).with_extension("upper")),
                frontend: frontends.disks,
                role: Role::Disk,
            };
            (link, spec)
        });
        let pages = image.memory.as_ref().map_or(&[][..], |memory| &memory.layers);
        let frontend =
            if plan.installed.kind == Kind::Firecracker { Frontend::Fuse } else { frontends.memory };
        let memory = DeviceSpec {
            name: memory_device(vm, pages, frontend),
            size: u64::from(image.machine.memory_mib) << 20,
            lowers: self.home.chain(pages),
            upper: None,
            frontend,
            role: Role::Memory,
        };
        let opening = disks.chain([(vmm::MEMORY.to_owned(), memory)]).map(|(link, spec)| async move {
            let device = daemon.open(vm, spec).await?;
            symlink(device, plan.dir.join(link)).map_err(LaunchError::Directory)
        });
        // Every call runs to its end, so that a clean-up cannot overtake one.
        join_all(opening).await.into_iter().collect()
    }
}

/// VMs from one snapshot name the same device. After a compaction two chains may end in the same
/// layer, and each keeps only its own layers alive, so the name covers them all.
fn memory_device(vm: VmId, pages: &[LayerId], frontend: Frontend) -> String {
    let Some(top) = pages.last() else { return format!("{vm}.blank") };
    let chain = pages.iter().fold(Sha256::new(), |hash, layer| hash.chain_update(layer.to_string()));
    format!("{top}.{}.{frontend:?}", hex::encode(&chain.finalize()[..16])).to_lowercase()
}

fn spawn(plan: &Plan, network: &Network) -> io::Result<Process> {
    let mut command = plan.installed.kind.vmm().command(plan)?;
    // The node's environment holds the API key.
    command.current_dir(&plan.dir).env_clear();
    let process = network.inside(|| Process::spawn(command))?;
    plan.installed.kind.vmm().spawned(process.identity.pid);
    Ok(process)
}
