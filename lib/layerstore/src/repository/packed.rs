//! Layers that are packed on their node.
//!
//! A repository that is shared gets them unpacked, so that other nodes need no bases. A node's own
//! links to the packed files, as it does to plain ones, and says so in [`layout::PACKED`]. If it is
//! then shared after all, that node unpacks them before any other may use it.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use tokio::sync::OnceCell;

use super::{
    Inner, Repository,
    commit::Needed,
    error::{RepositoryError, Result, joined},
    layout,
    snapshot::Layer,
};
use crate::packed::Remotes;

#[derive(Default)]
pub(super) struct Packing {
    settings: OnceLock<(Remotes, bool)>,
    marked: OnceCell<()>,
}

impl Packing {
    pub(super) fn remotes(&self) -> Remotes {
        self.settings.get().map_or_else(Remotes::none, |(remotes, _)| remotes.clone())
    }

    /// Whether packed files are stored as they are.
    pub(super) fn is_own(&self) -> bool {
        self.settings.get().is_some_and(|(_, is_own)| *is_own)
    }
}

impl Repository {
    /// Says how to read packed layers' remote bases, and whether the repository is this node's alone.
    /// Call it before the others.
    pub fn read_packed_with(&self, remotes: Remotes, is_own: bool) {
        self.0.packing.settings.get_or_init(|| (remotes, is_own));
    }

    /// Stores the layer at `path` anew, if the repository has it, since its file has been replaced.
    /// No other node may be using the repository.
    pub async fn refresh(&self, path: PathBuf) -> Result<()> {
        self.run(|inner| inner.refresh(path)).await
    }

    /// Makes a repository fit for sharing. `packed` lists this node's packed layers, and may block.
    pub async fn unpack(
        &self,
        packed: impl FnOnce() -> io::Result<Vec<PathBuf>> + Send + 'static,
    ) -> Result<()> {
        self.run(|inner| async move {
            match inner.store.read::<String>(layout::PACKED).await? {
                None => return Ok(()),
                Some(node) if node != inner.node => return Err(RepositoryError::Packed { node }),
                Some(_) => {}
            }
            for path in
                joined(tokio::task::spawn_blocking(packed)).await?.map_err(RepositoryError::Holdings)?
            {
                inner.clone().refresh(path).await?;
            }
            inner.store.delete(vec![layout::PACKED.into()]).await
        })
        .await
    }
}

impl Inner {
    async fn refresh(self: Arc<Self>, path: PathBuf) -> Result<()> {
        let (inner, read) = (self.clone(), path.clone());
        let source = tokio::task::spawn_blocking(move || inner.sources.read(&read, &inner.packing));
        let source =
            joined(source).await?.map_err(|cause| RepositoryError::Layer { path: path.clone(), cause })?;
        let Layer::Stored(stored) = source.layer else { return Ok(()) };
        // Otherwise a collection could delete it in between, and none would come for it again.
        let _no_collection = self.manifests.lock().await;
        if self.store.exists(&layout::layer(stored.digest)).await? {
            self.upload(Needed { stored, path, chunks: source.chunks }).await?;
        }
        Ok(())
    }

    /// Before a packed file is stored.
    pub(super) async fn mark_packed(&self) -> Result<()> {
        self.packing.marked.get_or_try_init(|| self.store.write(layout::PACKED, &self.node)).await.copied()
    }
}
