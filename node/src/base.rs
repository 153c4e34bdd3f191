//! The template `base`: booted once and snapshotted, by the same commands that a client would use.
//!
//! It is built again when anything that went into it changes. Until then the old one serves, if it can.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_fs::{link_or_copy, sync};
use aenv_protocol::api::reference::DEFAULT_TAG;
use aenv_statemachine::{
    Disk, Image, LayerId, Machine, OpId, Owner, Part, Retry, Seconds, SnapshotName, Source, Spec,
};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::{
    blocking,
    engine::{Handle, Hidden, HiddenError},
    executor::Executor,
    home::Home,
};

pub(crate) const NAME: &str = "base";

const BUILD_TTL: Seconds = Seconds(900);

/// `Ok` once `base` can start. Until then, why it cannot.
pub(crate) type Readiness = Result<(), String>;

#[derive(Debug, thiserror::Error)]
enum BuildError {
    #[error("cannot take its root filesystem into the home: {0}")]
    Import(#[from] io::Error),
    #[error(transparent)]
    Sandbox(#[from] HiddenError),
    #[error("{0}")]
    Guest(String),
}

/// What goes into `base`.
pub(crate) struct Recipe {
    rootfs: PathBuf,
    /// Named after the root filesystem, so that builds share it and an interrupted import is redone.
    layer: LayerId,
    disk_bytes: u64,
    machine: Machine,
    /// Has a fingerprint of all of it.
    owner: Owner,
}

impl Recipe {
    /// `boot` is whatever else shapes the guest: its initramfs and its VMM.
    pub(crate) fn new(rootfs: PathBuf, machine: Machine, boot: &[&[u8]]) -> io::Result<Self> {
        let file = fs::metadata(&rootfs)?;
        let identity = Sha256::digest(format!("{} {}.{}", file.len(), file.mtime(), file.mtime_nsec()));
        let op = OpId::from(u128::from_be_bytes(std::array::from_fn(|index| identity[index])));
        let all = Sha256::new()
            .chain_update(identity)
            .chain_update(format!("{} {}", machine.vcpus, machine.memory_mib));
        let all = boot.iter().fold(all, Sha256::chain_update).finalize();
        let owner = Owner::Base(u128::from_be_bytes(std::array::from_fn(|index| all[index])).into());
        let disk_bytes = aenv_overlaybd::Layer::open(&rootfs).map_err(io::Error::other)?.size();
        Ok(Self { rootfs, layer: op.layer(Part::Disk(0)), disk_bytes, machine, owner })
    }
}

pub(crate) struct Builder {
    pub(crate) recipe: Recipe,
    pub(crate) home: Home,
    pub(crate) engine: Handle,
    pub(crate) executor: Arc<Executor>,
}

pub(crate) fn name() -> SnapshotName {
    SnapshotName { name: NAME.into(), tag: DEFAULT_TAG.into() }
}

impl Builder {
    /// Whether the `base` that the journal has can start here, at the configured size.
    pub(crate) fn readiness(&self) -> Readiness {
        let state = self.engine.state();
        let image = state.snapshot_named(&name()).map(|base| &base.image);
        let memory = image
            .filter(|image| image.machine == self.recipe.machine)
            .and_then(|image| image.memory.as_ref());
        let restorer = memory.and_then(|memory| self.executor.restorer(&memory.vmm).ok());
        let preferred = &self.executor.host.preferred;
        let usable = restorer.is_some_and(|it| (it.kind, it.kvm) == (preferred.kind, preferred.kvm));
        if usable { Ok(()) } else { Err("the template base is being built".into()) }
    }

    pub(crate) async fn run(self, ready: watch::Sender<Readiness>) {
        let mut wait = None;
        while let Err(error) = self.build().await {
            let problem = format!("cannot build the template base: {error}");
            tracing::error!("{problem}");
            ready.send_modify(|ready| *ready = ready.clone().map_err(|_| problem));
            tokio::time::sleep((*wait.insert(Retry::COSTLY.wait(wait))).into()).await;
        }
        ready.send_modify(|ready| *ready = Ok(()));
        tracing::info!("ready");
    }

    async fn build(&self) -> Result<(), BuildError> {
        let Recipe { ref rootfs, layer, disk_bytes, machine, owner } = self.recipe;
        self.await_clean_up().await;
        if self.engine.state().snapshot_named(&name()).is_some_and(|base| base.owner == owner) {
            return Ok(());
        }
        tracing::info!("booting a guest for the template base");
        let (from, home) = (rootfs.clone(), self.home.clone());
        blocking(move || import(&from, &home, layer)).await?;

        let (hidden, disks) =
            (Hidden::new(&self.engine), vec![Disk { bytes: disk_bytes, layers: vec![layer] }]);
        hidden
            .create(owner, Source::Image(Image { machine, disks, memory: None }), Spec::default(), BUILD_TTL)
            .await?;
        self.warm(&hidden).await?;
        hidden.snapshot(Some(name()), false).await?;
        hidden.kill().await?;
        self.engine.until(|state| state.garbage().next().is_none().then_some(())).await;
        Ok(())
    }

    async fn warm(&self, hidden: &Hidden) -> Result<(), BuildError> {
        #[cfg(feature = "simulated")]
        if self.executor.host.is_simulated() {
            return Ok(());
        }
        let vm = self.engine.state().sandbox(hidden.id).and_then(|sandbox| self.executor.vm(sandbox.vm?));
        let vm = vm.ok_or_else(|| BuildError::Guest("its VM is gone".into()))?;
        vm.warm().await.map_err(|error| BuildError::Guest(error.to_string()))
    }

    /// An earlier attempt's guest, and its copy of the layer, may still be on their way out.
    async fn await_clean_up(&self) {
        let layer = self.recipe.layer;
        self.engine
            .until(|state| state.sandboxes().all(|it| !matches!(it.owner, Owner::Base(_))).then_some(()))
            .await;
        self.engine.until(|state| state.garbage().all(|it| it != layer).then_some(())).await;
    }
}

/// Gives the home a file of its own, so that what is stored there never depends on the deps.
fn import(rootfs: &Path, home: &Home, layer: LayerId) -> io::Result<()> {
    let path = home.layer(layer);
    link_or_copy(rootfs, &path)?;
    sync(&path).and_then(|()| sync(&home.layers()))
}
