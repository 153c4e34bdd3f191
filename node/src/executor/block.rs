//! The node's side of the block daemon: which VMs use which devices, and a new daemon if it is lost.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use aenv_layerstore::{Access, lazy::Lazy};
use aenv_statemachine::VmId;
use aenv_ublkd::{Client, ClientError, DeviceSpec, Frontend};
use aenv_vmm::Process;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Frontends;
use crate::{DaemonKind, SpawnDaemon};

const ATTACH_RETRY: Duration = Duration::from_secs(1);
const EXIT_PATIENCE: Duration = Duration::from_millis(500);
const REPLACEMENT_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Block {
    pub(super) frontends: Frontends,
    dir: PathBuf,
    /// Reads layers in this process, through the daemon's cache.
    pub(crate) lazy: Arc<Lazy>,
    access: Option<Access>,
    spawn: SpawnDaemon,
    daemon: watch::Sender<Arc<Daemon>>,
}

impl Block {
    /// Without `access`, a running daemon's settings are left as they are.
    pub(crate) async fn attach(
        dir: PathBuf,
        spawn: SpawnDaemon,
        frontends: Frontends,
        access: Option<Access>,
    ) -> Result<Self, ClientError> {
        let daemon = watch::Sender::new(Daemon::attach(&dir, spawn, access.as_ref()).await?);
        let lazy = Arc::new(Lazy::reading(access.clone().unwrap_or_default()));
        Ok(Self { frontends, dir, lazy, access, spawn, daemon })
    }

    pub(super) fn daemon(&self) -> Arc<Daemon> {
        self.daemon.borrow().clone()
    }

    /// Whether a successor to `lost` appears soon enough to be waited for.
    pub(super) async fn replaces(&self, lost: &Arc<Daemon>) -> bool {
        let mut daemons = self.daemon.subscribe();
        let replaced = daemons.wait_for(|daemon| !Arc::ptr_eq(daemon, lost));
        tokio::time::timeout(REPLACEMENT_PATIENCE, replaced).await.is_ok()
    }

    /// Replaces the daemon whenever it is lost. Calls `doom` on each VM that loses a device alone.
    pub(super) async fn supervise(&self, doom: impl Fn(VmId)) {
        loop {
            let daemon = self.daemon();
            tokio::select! {
                () = daemon.client.lost() => {}
                _ = async { tokio::join!(daemon.close_broken(&doom), daemon.save(self.access.as_ref())) } => {}
            }
            tracing::error!("the block daemon is gone, with the disks of all running sandboxes");
            daemon.lost.cancel();
            let successor = loop {
                match Daemon::attach(&self.dir, self.spawn, self.access.as_ref()).await {
                    Ok(successor) => break successor,
                    Err(error) => tracing::error!(%error, "cannot replace the block daemon"),
                }
                tokio::time::sleep(ATTACH_RETRY).await;
            };
            self.daemon.send_replace(successor);
        }
    }

    /// Has devices let go of the files that were at these paths. It fails if the daemon cannot read packed ones.
    pub(crate) async fn reopen(&self, layers: &[PathBuf]) -> Result<(), ClientError> {
        self.daemon().client.reopen(layers).await
    }

    pub(crate) async fn shut_down(&self) -> Result<(), ClientError> {
        self.daemon().client.shutdown().await
    }
}

/// One daemon, for as long as its devices can survive.
pub(super) struct Daemon {
    pub(super) client: Client,
    pub(super) lost: CancellationToken,
    /// Whether it could write down its settings when it was first told them.
    is_saved: bool,
    /// All VMs from one snapshot share its memory device, and so one page cache.
    users: Mutex<HashMap<String, BTreeSet<VmId>>>,
    /// Keeps the closing of a device from overtaking its next opening.
    turns: [tokio::sync::Mutex<()>; 64],
    hasher: RandomState,
}

impl Daemon {
    async fn attach(
        dir: &Path,
        spawn: SpawnDaemon,
        access: Option<&Access>,
    ) -> Result<Arc<Self>, ClientError> {
        let client = Client::attach(dir, spawn(DaemonKind::Block, dir)).await?;
        let mut is_saved = true;
        if let Some(access) = access {
            match client.configure(access).await {
                // A node must start on a full disk, where it is needed to kill.
                Err(ClientError::DiskFull(_)) => is_saved = false,
                other => other?,
            }
        }
        Ok(Arc::new(Self {
            client,
            is_saved,
            lost: CancellationToken::new(),
            users: Mutex::default(),
            turns: std::array::from_fn(|_| tokio::sync::Mutex::new(())),
            hasher: RandomState::new(),
        }))
    }

    /// Repeats the settings until the daemon has had room to write them down.
    async fn save(&self, access: Option<&Access>) {
        let Some(access) = access.filter(|_| !self.is_saved) else { return };
        while self.client.configure(access).await.is_err() {
            tokio::time::sleep(ATTACH_RETRY).await;
        }
    }

    async fn turn(&self, name: &str) -> tokio::sync::MutexGuard<'_, ()> {
        let hash = self.hasher.hash_one(name).to_le_bytes()[0];
        self.turns[usize::from(hash) % self.turns.len()].lock().await
    }

    /// Notes that `vm` uses a device, which then stays open until it lets go.
    pub(super) fn hold(&self, vm: VmId, name: &str) {
        self.users.lock().entry(name.to_owned()).or_default().insert(vm);
    }

    pub(super) async fn open(&self, vm: VmId, spec: DeviceSpec) -> Result<PathBuf, ClientError> {
        let _turn = self.turn(&spec.name).await;
        self.hold(vm, &spec.name);
        match self.client.open(&spec).await {
            // The kernel may allow no more of them. What is refused for another reason is refused again.
            Err(ClientError::Refused(why)) if spec.frontend == Frontend::Ublk => {
                let spec = DeviceSpec { frontend: Frontend::Fuse, ..spec };
                let file = self.client.open(&spec).await?;
                tracing::warn!(%vm, device = spec.name, why, "a device is on FUSE, and not on ublk");
                metrics::counter!("aenv_ublk_fallbacks_total").increment(1);
                Ok(file)
            }
            opened => opened,
        }
    }

    /// Closes a device unless another VM uses it.
    pub(super) async fn let_go(&self, vm: VmId, name: &str) -> Result<(), ClientError> {
        let _turn = self.turn(name).await;
        if let Some(users) =
            self.users.lock().get_mut(name).filter(|users| users.iter().any(|user| *user != vm))
        {
            users.remove(&vm);
            return Ok(());
        }
        match self.client.close(name).await {
            Ok(()) | Err(ClientError::Lost) => self.users.lock().remove(name),
            Err(error) => return Err(error),
        };
        Ok(())
    }

    /// Kills a VMM, and waits for its exit. One whose request is held can exit only once that device is closed.
    pub(super) async fn end_vmm(&self, vm: VmId, process: &Process) {
        process.kill();
        while tokio::time::timeout(EXIT_PATIENCE, process.exited()).await.is_err() {
            // This node holds nothing for a VM that an earlier one had begun to remove.
            let mut names = self.client.list().await.unwrap_or_default();
            names.retain(|name| name.starts_with(&format!("{vm}.")));
            for name in BTreeSet::from_iter(names.into_iter().chain(self.held_by(vm))) {
                // If this fails, the next round or the release repeats it.
                let _ = self.let_go(vm, &name).await;
            }
        }
    }

    pub(super) fn held_by(&self, vm: VmId) -> Vec<String> {
        let users = self.users.lock();
        users.iter().filter(|(_, users)| users.contains(&vm)).map(|(name, _)| name.clone()).collect()
    }

    /// Closes what an earlier node opened for VMs that were not adopted.
    pub(super) async fn close_unheld(&self) -> Result<(), ClientError> {
        for name in self.client.list().await? {
            if !self.users.lock().contains_key(&name) {
                self.client.close(&name).await?;
            }
        }
        Ok(())
    }

    /// For ever, gives up on the devices that a restarted server could not bring back.
    async fn close_broken(&self, doom: impl Fn(VmId)) {
        loop {
            for name in self.client.broken().await.unwrap_or_default() {
                tracing::error!(device = name, "the block daemon could not recover a device");
                let _turn = self.turn(&name).await;
                let users = self.users.lock().get(&name).cloned().unwrap_or_default();
                users.into_iter().for_each(&doom);
                // If this fails, the device is named again.
                let _ = self.client.close(&name).await;
            }
            tokio::time::sleep(ATTACH_RETRY).await;
        }
    }

    /// Asks, because a VMM can die of the loss before `lost` has heard of it.
    pub(super) async fn is_lost(&self) -> bool {
        self.lost.is_cancelled() || matches!(self.client.list().await, Err(ClientError::Lost))
    }
}
