//! Where layers come from, and where they go.
//!
//! ```text
//! registry, archive --pull--> images/ --link--+
//!                                             v
//!        a VM's workspace ------seal------> layers/ --commit--> repository
//!                                           |  ^  ^                 |
//!                                  compact  +--+  +--adopt, evict---+
//! ```
//!
//! A file in `layers/` holds a layer, or a pointer to one that is read on demand. The two read the
//! same, so the journal does not tell them apart. The chores here work from the durable state, as
//! executors do, but nobody's operation waits for them.

mod adopt;
mod blank;
mod commit;
mod compact;
mod evict;
mod flush;
mod identity;
mod images;
mod incoming;
mod pace;
mod parcel;
mod peers;
mod push;
mod record;
mod survey;
mod usage;

use std::{
    collections::HashMap,
    fs, io,
    path::Path,
    sync::{Arc, OnceLock},
    time::Instant,
};

pub(crate) use adopt::Wanted;
use aenv_layerstore::{
    Pointer,
    pull::Images,
    repository::{Repository, RepositoryError},
};
use aenv_oci::{Digest, image::PullError};
use aenv_peers::Peers;
use aenv_statemachine::{LayerId, SnapshotId};
use identity::Acquaintance;
pub(crate) use images::{Attached, Root, Size, Staged};
pub(crate) use incoming::Incoming;
pub(crate) use parcel::{Parcel, Unpacked};
use parking_lot::Mutex;
pub(crate) use survey::Committed;
use tokio::{sync::Notify, task::JoinSet};
use tokio_util::sync::CancellationToken;

use crate::{
    config::Settings,
    engine::{EngineError, Handle, HiddenError},
    executor::{Executor, blocking},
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
    Hidden(#[from] HiddenError),
    #[error(transparent)]
    Secrets(#[from] SecretsError),
    #[error(transparent)]
    Peers(#[from] peers::PeersError),
    #[error("the upload {0} has been used, or has expired: send it again")]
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

pub(crate) struct Storage {
    home: Home,
    engine: Handle,
    executor: Arc<Executor>,
    secrets: Arc<Secrets>,
    node_id: String,
    images: Images,
    peers: Option<Peers>,
    /// Images that were pulled for a request that is yet to come.
    kept: Mutex<Vec<images::Kept>>,
    /// How much disk the layers that can be fetched again may take.
    capacity: u64,
    repository: Repository,
    /// Whether other nodes may be using the repository.
    is_shared: bool,
    /// Absent for the home's own repository, which has nothing that the home lacks.
    acquaintance: Option<Acquaintance>,
    /// Known once the repository has answered.
    repository_id: OnceLock<String>,
    /// The files in `layers/` that point into the repository, and so pin its layers.
    pointers: Mutex<HashMap<LayerId, Digest>>,
    adopting: adopt::Adopting,
    surveys: survey::Surveys,
    backlog: commit::Backlog,
    /// Has the eviction chore look, after a change that the journal does not see.
    pulled: Notify,
    stopping: CancellationToken,
    /// Held while layers are swapped for pointers.
    swapping: Mutex<()>,
    /// The snapshot that was last marked as used, and when.
    last_used: Mutex<Option<(SnapshotId, Instant)>>,
}

impl Storage {
    /// Refuses settings that `open` would, and touches nothing.
    pub(crate) fn check_settings(home: &Home, settings: &Settings) -> Result<(), StorageError> {
        peers::check(settings)?;
        Ok(Repository::new(&settings.access(home).repository, "any").map(drop)?)
    }

    /// The journal's lock must be held.
    pub(crate) fn open(
        home: &Home,
        settings: &Settings,
        engine: Handle,
        executor: Arc<Executor>,
        secrets: Arc<Secrets>,
    ) -> Result<Arc<Self>, StorageError> {
        Incoming::new(home.clone(), engine.clone())
            .recover()
            .map_err(StorageError::at("clear up incoming/"))?;
        let access = settings.access(home);
        let node_id = identity::node_id(home).map_err(StorageError::at("read or write node-id"))?;
        let repository = Repository::new(&access.repository, &node_id)?;
        let acquaintance = settings.shares_repository().then(|| Acquaintance::with(home, &access.repository));
        if let Some(id) = acquaintance.as_ref().map(Acquaintance::recall).transpose()?.flatten() {
            repository.expect(&id);
        }
        let images = Images::open(&home.images(), access.registries)?;
        Ok(Arc::new(Self {
            images: access.peers.into_iter().fold(images, Images::with_peers),
            peers: peers::start(home, settings)?,
            repository,
            acquaintance,
            stopping: CancellationToken::new(),
            swapping: Mutex::default(),
            last_used: Mutex::default(),
            is_shared: settings.shares_repository(),
            capacity: settings.cache_capacity(),
            home: home.clone(),
            engine,
            executor,
            secrets,
            node_id,
            kept: Mutex::default(),
            repository_id: OnceLock::new(),
            pointers: Mutex::default(),
            adopting: Default::default(),
            surveys: Default::default(),
            backlog: Default::default(),
            pulled: Notify::new(),
        }))
    }

    pub(crate) fn spawn_chores(self: &Arc<Self>, chores: &mut JoinSet<()>) {
        chores.spawn(self.clone().keep_compact());
        chores.spawn(self.clone().keep_within_capacity());
        chores.spawn(self.clone().keep_surveying());
    }

    /// Ends what the chores have left running, since a successor has the same name in the repository.
    pub(crate) async fn stop(self: &Arc<Self>) {
        self.stopping.cancel();
        self.repository.close().await;
        if let Some(peers) = &self.peers {
            peers.stop().await;
        }
        let storage = self.clone();
        blocking(move || drop(storage.swapping.lock())).await;
    }

    /// What this node is called in a repository, for as long as its home lasts.
    pub(crate) fn node_id(&self) -> &str {
        &self.node_id
    }

    /// The ID of a repository that other nodes may be using, once it has answered.
    pub(crate) fn shared_repository_id(&self) -> Option<&str> {
        self.repository_id.get().filter(|_| self.is_shared).map(String::as_str)
    }

    pub(crate) fn peers(&self) -> Option<&Peers> {
        self.peers.as_ref()
    }

    /// How much of the local disk a layer takes. Blocks.
    pub(crate) fn size_of(&self, layer: LayerId) -> u64 {
        fs::metadata(self.home.layer(layer)).map_or(0, |file| file.len())
    }

    fn incoming(&self) -> Incoming {
        Incoming::new(self.home.clone(), self.engine.clone())
    }

    /// Notes a pointer that has been put in `layers/`.
    fn note_pointer(&self, layer: LayerId, pointer: &Pointer) {
        self.pointers.lock().extend(pointer.is_in_repository().then(|| (layer, pointer.digest())));
    }
}

/// The size of the layer at `path`, and whether its bytes are elsewhere.
fn measure(path: &Path) -> io::Result<(u64, bool)> {
    Ok(match Pointer::read(path)? {
        Some(pointer) => (pointer.size(), true),
        None => (fs::metadata(path)?.len(), false),
    })
}
