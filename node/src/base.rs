//! The template `base`: booted once and snapshotted, by the same commands that a client would use.
//!
//! It is built again when anything that went into it changes. Until then the old one serves, if it can.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use aenv_fs::{link_or_copy, sync};
use aenv_statemachine::{
    Actor, Command, Disk, Image, LayerId, Machine, OnTimeout, OpId, Outcome, Part, Sandbox, SandboxId,
    Seconds, SnapshotName, Source, Spec,
};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use crate::{
    engine::{EngineError, Handle},
    executor::{Executor, blocking},
    home::Home,
    secrets::new_id,
};

pub(crate) const NAME: &str = "base";
pub(crate) const DEFAULT_TAG: &str = "default";
const BUILD_TTL: Seconds = Seconds(900);
const RETRY: Duration = Duration::from_secs(10);

/// `Ok` once `base` can start. Until then, why it cannot.
pub(crate) type Readiness = Result<(), String>;

#[derive(Debug, thiserror::Error)]
enum BuildError {
    #[error("cannot take its root filesystem into the home: {0}")]
    Import(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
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
    fingerprint: String,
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
        let fingerprint = hex::encode(&boot.iter().fold(all, Sha256::chain_update).finalize()[..16]);
        let disk_bytes = aenv_overlaybd::Layer::open(&rootfs).map_err(io::Error::other)?.size();
        Ok(Self { rootfs, layer: op.layer(Part::Disk(0)), disk_bytes, machine, fingerprint })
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
        let restorer = memory.and_then(|memory| self.executor.restorer(&memory.vmm));
        let preferred = &self.executor.host.preferred;
        let usable = restorer.is_some_and(|it| (it.kind, it.kvm) == (preferred.kind, preferred.kvm));
        if usable { Ok(()) } else { Err("the template base is being built".into()) }
    }

    pub(crate) async fn run(self, ready: watch::Sender<Readiness>) {
        while let Err(error) = self.build().await {
            let problem = format!("cannot build the template base: {error}");
            tracing::error!("{problem}");
            ready.send_modify(|ready| *ready = ready.clone().map_err(|_| problem));
            tokio::time::sleep(RETRY).await;
        }
        ready.send_modify(|ready| *ready = Ok(()));
        tracing::info!("ready");
    }

    async fn build(&self) -> Result<(), BuildError> {
        self.end_builds().await?;
        let built = self.engine.state().snapshot_named(&name()).and_then(|base| base.recipe.clone());
        let Recipe { ref rootfs, layer, disk_bytes, machine, ref fingerprint } = self.recipe;
        if built.as_ref() == Some(fingerprint) {
            return Ok(());
        }
        tracing::info!("booting a guest for the template base");
        // An earlier attempt's copy of the layer may still be on its way out.
        self.engine.until(|state| state.owed_unlink().is_none().then_some(())).await;
        let (from, home) = (rootfs.clone(), self.home.clone());
        blocking(move || import(&from, &home, layer)).await?;

        let sandbox: SandboxId = new_id();
        let source = Source::Image(Image {
            machine,
            disks: vec![Disk { bytes: disk_bytes, layers: vec![layer] }],
            memory: None,
        });
        let mut spec = Spec::default();
        (spec.on_timeout, spec.secure, spec.recipe) = (OnTimeout::Kill, true, Some(fingerprint.clone()));
        self.ask(Command::Create { sandbox, op: new_id(), source, spec, ttl: BUILD_TTL, key: None }).await?;
        #[cfg(feature = "simulated")]
        if self.executor.host.is_simulated() {
            self.ask(Command::Snapshot { sandbox, op: new_id(), name: Some(name()), key: None }).await?;
            return self.end_builds().await;
        }
        let vm = self.engine.state().sandbox(sandbox).and_then(|sandbox| self.executor.vm(sandbox.vm?));
        let vm = vm.ok_or_else(|| BuildError::Guest("its VM is gone".into()))?;
        vm.warm().await.map_err(|error| BuildError::Guest(error.to_string()))?;
        self.ask(Command::Snapshot { sandbox, op: new_id(), name: Some(name()), key: None }).await?;
        self.end_builds().await?;
        self.engine.until(|state| state.owed_unlink().is_none().then_some(())).await;
        Ok(())
    }

    async fn end_builds(&self) -> Result<(), BuildError> {
        // The recipes of the node's other hidden sandboxes begin with a word and a colon.
        let is_of_base = |it: &&Sandbox| it.spec.recipe.as_ref().is_some_and(|recipe| !recipe.contains(':'));
        let builds: Vec<_> = self.engine.state().sandboxes().filter(is_of_base).map(|it| it.id).collect();
        for sandbox in builds {
            match self.engine.submit(Actor::Node, Command::Kill { sandbox, op: new_id() }).await {
                Ok(_) | Err(EngineError::Refused(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    async fn ask(&self, command: Command) -> Result<(), BuildError> {
        match self.engine.submit(Actor::Node, command).await? {
            Outcome::Failed(failure) => Err(BuildError::Guest(failure.message)),
            _ => Ok(()),
        }
    }
}

/// Gives the home a file of its own, so that what is stored there never depends on the deps.
fn import(rootfs: &Path, home: &Home, layer: LayerId) -> io::Result<()> {
    let path = home.layer(layer);
    link_or_copy(rootfs, &path)?;
    sync(&path).and_then(|()| sync(&home.layers()))
}
