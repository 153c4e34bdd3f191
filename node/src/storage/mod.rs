//! Where layers come from, and where they go.
//!
//! ```text
//! registry, archive --pull--> images/ --link--+
//!                                             v
//!        a VM's workspace ------seal------> layers/ --commit--> repository
//!                                           |  ^  ^                 |
//!                            compact, pack  +--+  +--adopt, evict---+
//! ```
//!
//! A file in `layers/` holds a layer, plain or packed, or a pointer to one that is read on demand. They all
//! read the same. No operation waits for a compaction, for packing or for an eviction.

mod adopt;
mod commit;
mod compact;
mod disk;
mod evict;
mod flush;
mod identity;
mod images;
mod imports;
mod incoming;
mod layers;
mod pack;
mod parcel;
mod peers;
mod push;
mod record;
mod snapshots;
mod survey;
mod usage;

use std::{io, sync::Arc};

use aenv_layerstore::{
    packed::{Packer, Remotes},
    repository::{Repository, RepositoryError},
};
use aenv_oci::{image::PullError, registry::Client};
use aenv_peers::Peers;
use aenv_statemachine::PackCommand;

pub(crate) use self::{
    adopt::Wanted,
    compact::{Compactor, LONG},
    evict::Evictor,
    images::{Attached, ImageCache, Root, Size, Staged},
    incoming::Incoming,
    layers::Layers,
    pack::LayerPacker,
    parcel::{Parcel, Unpacked},
    snapshots::SnapshotStore,
    survey::Committed,
};
use crate::{
    blocking,
    config::Settings,
    engine::{EngineError, Handle, HiddenError},
    executor::Executor,
    home::Home,
    secrets::{Secrets, SecretsError},
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StorageError {
    #[error("cannot {step}: {cause}")]
    Io { step: &'static str, cause: io::Error },
    #[error(transparent)]
    Pull(#[from] PullError),
    #[error(transparent)]
    Repository(#[from] RepositoryError),
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Block(#[from] aenv_ublkd::ClientError),
    #[error(transparent)]
    Hidden(#[from] HiddenError),
    #[error(transparent)]
    Secrets(#[from] SecretsError),
    #[error(transparent)]
    Peers(#[from] peers::PeersError),
    #[error("the upload {0} is unknown, or has expired: send it again")]
    NoUpload(String),
    #[error("the image {image} needs a disk of at least {least_mib} MiB")]
    DiskTooSmall { image: String, least_mib: u64 },
    #[error("snapshot {id} in the repository cannot be used: {problem}")]
    Record { id: String, problem: String },
    #[error("the snapshot repository does not answer")]
    RepositoryAway,
    #[error("{0}")]
    Guest(String),
}

impl StorageError {
    fn at(step: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { step, cause }
    }
}

/// Starts and stops the parts, none of which knows it.
pub(crate) struct Storage {
    pub(crate) layers: Arc<Layers>,
    pub(crate) images: Arc<ImageCache>,
    pub(crate) snapshots: Arc<SnapshotStore>,
    pub(crate) peers: Option<Peers>,
    pub(crate) compactor: Arc<Compactor>,
    pub(crate) packer: Arc<LayerPacker>,
    pub(crate) evictor: Arc<Evictor>,
}

impl Storage {
    /// Refuses settings that `open` would, and touches nothing.
    pub(crate) fn check_settings(home: &Home, settings: &Settings) -> Result<(), StorageError> {
        peers::check(settings)?;
        let access = settings.access(home);
        Client::new(access.registries).map_err(PullError::from)?;
        Ok(Repository::new(&access.repository, "any").map(drop)?)
    }

    /// The journal's lock must be held.
    pub(crate) fn open(
        home: &Home,
        settings: &Settings,
        engine: Handle,
        executor: Arc<Executor>,
        secrets: Arc<Secrets>,
    ) -> Result<Arc<Self>, StorageError> {
        let (layers, access) = (Arc::new(Layers::open(home.clone(), engine.clone())?), settings.access(home));
        let is_shared = settings.shares_repository();
        let remotes = Remotes::from((*executor.block.lazy).clone());
        let snapshots = Arc::new(SnapshotStore::open(
            layers.clone(),
            secrets.clone(),
            &access.repository,
            is_shared,
            remotes.clone(),
        )?);
        let packer = Arc::new(LayerPacker {
            layers: layers.clone(),
            store: snapshots.clone(),
            executor: executor.clone(),
            packer: Packer::new(remotes),
            reserved_bytes: access.reserved_bytes,
        });
        if let Some(after) = settings.pack_after() {
            engine.report(PackCommand::Enable { after: after.into() });
        }
        let images = Arc::new(ImageCache::open(layers.clone(), access, secrets)?);
        let evictor = Arc::new(Evictor {
            layers: layers.clone(),
            cache: images.clone(),
            store: snapshots.clone(),
            capacity: settings.cache_capacity(),
        });
        let compactor =
            Arc::new(Compactor { layers: layers.clone(), engine, executor, merged: Default::default() });
        let peers = peers::start(home, settings)?;
        Ok(Arc::new(Self { layers, images, snapshots, peers, compactor, packer, evictor }))
    }

    /// Ends what the chores have left running, since a successor has the same name in the repository.
    pub(crate) async fn stop(&self) {
        self.snapshots.stopping.cancel();
        self.snapshots.repository.close().await;
        if let Some(peers) = &self.peers {
            peers.stop().await;
        }
        let layers = self.layers.clone();
        blocking(move || drop(layers.swapping.lock())).await;
    }
}
