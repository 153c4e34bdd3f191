//! A running VM: what the node holds of it, what it writes down for its successors, and its removal.

use std::{
    fmt::Display,
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use aenv_fs::unless_missing;
use aenv_network::{Firewall, Network};
use aenv_statemachine::{BadId, SandboxCommand, SandboxId, VmId};
use aenv_ublkd::ClientError;
use aenv_vmm::{Cell, Identity, Installed, Kind, Plan, Process, Stamp, VmmError};
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{
    Executor, Unfinished, block::Daemon, egress, ending, idle::Quiet, probe::Vmcoreinfo, routes::Reach,
    running::RunState, sleep::Wiring,
};
use crate::{blocking, failpoint, secrets::new_id};

const MANIFEST: &str = "vm.json";
const MANIFEST_VERSION: u32 = 1;
const TRIM_EVERY: Duration = Duration::from_secs(10);

/// What a later node needs in order to adopt a VM. It need not survive the host, as the VM does not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    version: u32,
    sandbox: String,
    #[serde(flatten)]
    pub(super) process: Identity,
    pub(super) vmm: Kind,
    pub(super) stamp: Stamp,
    /// The generation of the block daemon that serves `devices`.
    pub(super) daemon: String,
    pub(super) devices: Vec<String>,
    pub(super) cell: Cell,
}

impl Manifest {
    pub(super) fn new(
        sandbox: SandboxId,
        (process, cell): &(Process, Cell),
        installed: &Installed,
        daemon: &Daemon,
        vm: VmId,
    ) -> Self {
        Self {
            version: MANIFEST_VERSION,
            sandbox: sandbox.to_string(),
            process: process.identity.clone(),
            vmm: installed.kind,
            stamp: installed.stamp.clone(),
            daemon: daemon.client.generation().to_owned(),
            devices: daemon.held_by(vm),
            cell: cell.clone(),
        }
    }

    pub(super) fn sandbox(&self) -> Option<SandboxId> {
        self.sandbox.parse().ok()
    }

    pub(super) fn write(&self, dir: &Path) -> io::Result<()> {
        // A blank VMM's is replaced in one write, by a longer one, so that a crash leaves either.
        let path = dir.join(MANIFEST);
        let mut file = fs::File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        file.write_all(&serde_json::to_vec(self)?)
    }

    /// A crash before the VM was reported, or a power cut, can leave it missing or torn.
    pub(super) fn read(dir: &Path) -> io::Result<Option<Self>> {
        let bytes = unless_missing(fs::read(dir.join(MANIFEST)))?;
        let Ok(json) = serde_json::from_slice::<serde_json::Value>(&bytes) else { return Ok(None) };
        if json["version"] != MANIFEST_VERSION {
            let problem =
                format!("{} was written by a newer release: upgrade aenv", dir.join(MANIFEST).display());
            return Err(io::Error::other(problem));
        }
        Ok(Some(serde_json::from_value(json)?))
    }
}

/// The argument by which a VMM's process can be told from any other.
pub(super) fn process_name(vm: VmId) -> String {
    format!("aenv-{vm}")
}

/// A sandbox and its first VM have the same ID.
pub(super) fn twin<T: FromStr<Err = BadId>>(id: impl Display) -> T {
    id.to_string().parse().expect("all IDs are spelled alike")
}

/// The name under which the block daemon serves one of a VM's disks.
pub(super) fn disk_device(vm: VmId, index: usize) -> String {
    format!("{vm}.{}", aenv_vmm::disk(index))
}

/// What the end of a VMM means. Whoever says so first is right.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Ends,
    /// Its guest and its network go on without it.
    Sleeps,
}

pub(crate) struct Vm {
    pub(super) id: VmId,
    pub(super) dir: PathBuf,
    pub(super) manifest: Manifest,
    pub(super) process: Process,
    pub(super) fate: OnceLock<Fate>,
    /// This and the next three are its [`Wiring`], which the VMMs of a guest that sleeps share.
    pub(super) name: Identity,
    pub(super) network: Network,
    pub(super) firewall: Arc<Firewall>,
    pub(super) gone: CancellationToken,
    /// Whether an earlier VMM had that.
    pub(super) is_successor: bool,
    pub(super) daemon: Arc<Daemon>,
    pub(super) devices_lost: CancellationToken,
    pub(super) run_state: RunState,
    pub(super) reach: Mutex<Reach>,
    pub(super) vmcoreinfo: Vmcoreinfo,
    pub(super) quiet: Quiet,
}

impl Vm {
    pub(super) fn new(
        executor: &Executor,
        id: VmId,
        manifest: Manifest,
        process: Process,
        network: Network,
        daemon: Arc<Daemon>,
    ) -> Arc<Self> {
        let Wiring { name, network, firewall, gone } = executor.wiring(id, &process.identity, network);
        Arc::new(Self {
            id,
            dir: executor.home.vm(id),
            manifest,
            is_successor: name != process.identity,
            process,
            fate: OnceLock::new(),
            name,
            network,
            firewall,
            gone,
            devices_lost: daemon.lost.child_token(),
            daemon,
            reach: Mutex::default(),
            vmcoreinfo: OnceLock::new(),
            quiet: Quiet::default(),
            run_state: RunState::default(),
        })
    }

    pub(super) fn wiring(&self) -> Wiring {
        let Self { name, network, firewall, gone, .. } = self;
        Wiring {
            name: name.clone(),
            network: network.clone(),
            firewall: firewall.clone(),
            gone: gone.clone(),
        }
    }

    /// Gets its guest running.
    pub(super) async fn load(self: &Arc<Self>, plan: Plan) -> Result<(), VmmError> {
        let vm = self.clone();
        blocking(move || vm.manifest.vmm.vmm().start(&plan, &vm.process)).await
    }

    /// Moves a disk on to its compacted chain. The layers that `chain` lacks may then be removed.
    pub(crate) async fn rebase(&self, disk: u8, chain: &[PathBuf]) -> Result<(), ClientError> {
        self.daemon.client.rebase(&disk_device(self.id, disk.into()), chain).await
    }

    /// Ends a VM that was never watched. Its devices and directory are left for a release.
    pub(super) async fn end(&self) {
        self.daemon.end_vmm(self.id, &self.process).await;
        if !self.is_successor {
            self.gone.cancel();
            egress::close(self.id, self.firewall.clone());
        }
    }
}

impl Executor {
    /// Makes a VM reachable, and reports it at once if it dies without having been released.
    pub(super) fn watch(self: &Arc<Self>, sandbox: SandboxId, vm: Arc<Vm>) {
        self.vms.lock().insert(vm.id, vm.clone());
        self.open_route(sandbox, vm.clone());
        tokio::spawn(self.clone().await_end(sandbox, vm));
    }

    async fn await_end(self: Arc<Self>, sandbox: SandboxId, vm: Arc<Vm>) {
        let mut lulls = Box::pin(self.report_lulls(sandbox, &vm).fuse());
        let status = loop {
            tokio::select! {
                () = &mut lulls => {}
                status = vm.process.exited() => break status,
                () = vm.devices_lost.cancelled() => {
                    vm.process.kill();
                    break None;
                }
                () = tokio::time::sleep(TRIM_EVERY) => ending::trim_console(&vm.dir),
            }
        };
        if self.engine.has_ended() {
            // A successor has the VM now, and may have put it to sleep.
            self.vms.lock().remove(&vm.id);
            return vm.gone.cancel();
        }
        if *vm.fate.get_or_init(|| Fate::Ends) == Fate::Sleeps {
            return;
        }
        vm.gone.cancel();
        egress::close(vm.id, vm.firewall.clone());
        let is_watched = || self.vm(vm.id).is_some_and(|it| Arc::ptr_eq(&it, &vm));
        if is_watched() {
            // If this fails, the release repeats it.
            let _ = self.drop_network(vm.id).await;
            self.report_incidents(self.suspect(sandbox)).await;
            let devices_lost = vm.devices_lost.is_cancelled() || vm.daemon.is_lost().await;
            let (dir, process) = (vm.dir.clone(), vm.process.identity.clone());
            let (reason, detail) =
                blocking(move || ending::explain(&dir, &process, devices_lost, status)).await;
            if is_watched() {
                tracing::warn!(%sandbox, ?reason, detail, "a VM is lost");
                self.engine.report(SandboxCommand::VmLost {
                    sandbox,
                    vm: vm.id,
                    op: new_id(),
                    reason,
                    detail,
                });
            }
        }
    }

    /// Removes whatever there is of a VM, in whatever state a failure or a crash has left it.
    pub(super) async fn release(&self, id: VmId) -> Result<(), Unfinished> {
        self.remove_vmm(id).await?;
        self.drop_network(id).await
    }

    /// The same, but for a network that it has kept.
    pub(super) async fn remove_vmm(&self, id: VmId) -> Result<(), Unfinished> {
        let dir = self.home.vm(id);
        self.vm(id).map_or(Ok(()), |vm| self.withdraw_route(&vm))?;
        let watched = self.vms.lock().remove(&id);
        let (unwatched, cell) = match &watched {
            Some(vm) => {
                self.note_first_touches(vm).await;
                (None, Some(vm.manifest.cell.clone()))
            }
            None => {
                let dir = dir.clone();
                blocking(move || find_process(&dir, id)).await.map_err(Unfinished::at("look for a VMM"))?
            }
        };
        let network =
            unwatched.as_ref().filter(|_| self.kept(id).is_none()).and_then(|it| it.network().ok()?);
        if let Some(process) = watched.as_ref().map(|vm| &vm.process).or(unwatched.as_ref()) {
            self.block.daemon().end_vmm(id, process).await;
        }
        network
            .into_iter()
            .for_each(|it| egress::close(id, Firewall::new(it, None, Box::new(|_, _| Ok(())))));
        failpoint::reached("release-killed");
        let (daemon, confinement) = (self.block.daemon(), self.confinement.clone());
        let devices = async {
            for name in daemon.held_by(id) {
                daemon.let_go(id, &name).await?;
            }
            Ok::<_, Unfinished>(())
        };
        let (devices, cleared) =
            tokio::join!(devices, blocking(move || confinement.clear(&id.to_string(), cell.as_ref())));
        devices?;
        cleared.map_err(Unfinished::at("remove a VM's cgroup"))?;
        let remove = move || unless_missing(fs::remove_dir_all(dir));
        blocking(remove).await.map_err(Unfinished::at("remove a VM's directory"))
    }
}

fn find_process(dir: &Path, id: VmId) -> io::Result<(Option<Process>, Option<Cell>)> {
    Ok(match Manifest::read(dir)? {
        Some(manifest) => (Process::find(&manifest.process)?, Some(manifest.cell)),
        None if dir.exists() => (Process::search(dir, &process_name(id))?, None),
        None => (None, None),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../fixtures/vm-v1.json");

    fn read(text: &str) -> io::Result<Option<Manifest>> {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(MANIFEST), text).unwrap();
        Manifest::read(dir.path())
    }

    #[test]
    fn version_1_is_read_a_torn_one_is_absent_and_a_newer_one_is_refused() {
        let manifest = read(VERSION_1).unwrap().unwrap();
        assert_eq!((manifest.vmm, manifest.devices.len()), (Kind::Qemu, 2));
        assert_eq!(read(&VERSION_1[..40]).unwrap(), None);
        let newer = read(&VERSION_1.replacen("\"version\":1", "\"version\":2", 1));
        assert!(newer.unwrap_err().to_string().contains("newer release"));
    }
}
