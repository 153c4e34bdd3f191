//! The node's side of the block daemon: which VMs use which devices, and a new daemon if it is lost.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use aenv_layerstore::{Access, lazy::Lazy};
use aenv_statemachine::VmId;
use aenv_ublkd::{Client, ClientError, DeviceSpec, Frontend};
use aenv_vmm::Kind;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::config::{self, FrontendChoice};

const ATTACH_RETRY: Duration = Duration::from_secs(1);
const REPLACEMENT_PATIENCE: Duration = Duration::from_secs(10);

/// Gives the command that runs the block daemon in a directory.
pub(crate) type SpawnDaemon = fn(&Path) -> Command;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BlockError {
    #[error("no /dev/ublk-control: load ublk_drv, or set [block] {0} = \"fuse\"")]
    NoUblk(&'static str),
    #[error("Firecracker takes no block device as memory: set [block] memory = \"fuse\"")]
    FirecrackerOnUblk,
    #[error(transparent)]
    Attach(#[from] ClientError),
}

#[derive(Clone, Copy)]
pub(crate) struct Frontends {
    pub(crate) disks: Frontend,
    pub(crate) memory: Frontend,
}

impl Frontends {
    pub(crate) fn choose(config: &config::Block, vmm: Kind) -> Result<Self, BlockError> {
        let choose = |key, choice, prefer_ublk| match (choice, aenv_ublkd::ublk_available()) {
            (FrontendChoice::Ublk, false) => Err(BlockError::NoUblk(key)),
            (FrontendChoice::Ublk, true) => Ok(Frontend::Ublk),
            (FrontendChoice::Auto, true) if prefer_ublk => Ok(Frontend::Ublk),
            _ => Ok(Frontend::Fuse),
        };
        if (config.memory, vmm) == (FrontendChoice::Ublk, Kind::Firecracker) {
            return Err(BlockError::FirecrackerOnUblk);
        }
        Ok(Self {
            disks: choose("disks", config.disks, true)?,
            memory: choose("memory", config.memory, false)?,
        })
    }
}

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
    ) -> Result<Self, BlockError> {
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
                () = daemon.close_broken(&doom) => {}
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

    pub(crate) async fn shut_down(&self) -> Result<(), ClientError> {
        self.daemon().client.shutdown().await
    }
}

/// One daemon, for as long as its devices can survive.
pub(super) struct Daemon {
    pub(super) client: Client,
    pub(super) lost: CancellationToken,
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
        let client = Client::attach(dir, spawn(dir)).await?;
        if let Some(access) = access {
            client.configure(access).await?;
        }
        Ok(Arc::new(Self {
            client,
            lost: CancellationToken::new(),
            users: Mutex::default(),
            turns: std::array::from_fn(|_| tokio::sync::Mutex::new(())),
            hasher: RandomState::new(),
        }))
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
        self.client.open(&spec).await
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
