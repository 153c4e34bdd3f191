//! This node's side of the snapshot repository.

use std::sync::{Arc, OnceLock};

use aenv_layerstore::{RepositorySettings, packed::Remotes, repository::Repository};
use tokio_util::sync::CancellationToken;

use super::{
    Layers, StorageError,
    adopt::Adopting,
    identity::{self, RepositoryIdFile},
    survey::Surveys,
};
use crate::{engine::Handle, secrets::Secrets};

pub(crate) struct SnapshotStore {
    pub(super) layers: Arc<Layers>,
    pub(super) engine: Handle,
    pub(super) secrets: Arc<Secrets>,
    node_id: String,
    pub(super) repository: Repository,
    /// Whether other nodes may be using the repository.
    pub(super) is_shared: bool,
    /// Absent for the home's own repository, which has nothing that the home lacks.
    pub(super) expected_id: Option<RepositoryIdFile>,
    /// Known once the repository has answered.
    pub(super) repository_id: OnceLock<String>,
    pub(super) adopting: Adopting,
    pub(super) surveys: Surveys,
    pub(super) stopping: CancellationToken,
    linking: tokio::sync::Mutex<()>,
}

impl SnapshotStore {
    pub(super) fn open(
        layers: Arc<Layers>,
        secrets: Arc<Secrets>,
        place: &RepositorySettings,
        is_shared: bool,
        remotes: Remotes,
    ) -> Result<Self, StorageError> {
        let node_id = identity::node_id(&layers.home).map_err(StorageError::at("read or write node-id"))?;
        let repository = Repository::new(place, &node_id)?;
        repository.read_packed_with(remotes, !is_shared);
        let expected_id = is_shared.then(|| RepositoryIdFile::with(&layers.home, place));
        if let Some(id) = expected_id.as_ref().map(RepositoryIdFile::recall).transpose()?.flatten() {
            repository.expect(&id);
        }
        Ok(Self {
            engine: layers.engine.clone(),
            layers,
            secrets,
            node_id,
            repository,
            is_shared,
            expected_id,
            repository_id: OnceLock::new(),
            adopting: Adopting::default(),
            surveys: Surveys::default(),
            stopping: CancellationToken::new(),
            linking: Default::default(),
        })
    }

    /// Keeps a commit to the home's own repository from linking a plain file that packing has just replaced.
    pub(super) async fn own_turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if self.is_shared { None } else { Some(self.linking.lock().await) }
    }

    /// What this node is called in a repository, for as long as its home lasts.
    pub(crate) fn node_id(&self) -> &str {
        &self.node_id
    }

    /// The ID of a repository that other nodes may be using, once it has answered.
    pub(crate) fn shared_repository_id(&self) -> Option<&str> {
        self.repository_id.get().filter(|_| self.is_shared).map(String::as_str)
    }
}
