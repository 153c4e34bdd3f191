//! The snapshot repository: committed snapshots and their layers, in a directory or a bucket.
//!
//! Several nodes may share one, and any may be killed at any instant. There are no locks and no
//! compare-and-swap. Safety rests on two rules, which `docs/repository.md` explains:
//!
//! - A snapshot exists from when its `snapshot.json` is written, and while that file is there, so
//!   are its layers.
//! - Whoever needs a layer and whoever would delete it each write first and then read what the
//!   other wrote, so at least one of them sees the other.
//!
//! ```text
//! commit, find:   write a pin        -> wait out the lists that name it -> see what is there
//! collect:        write a draft      -> read pins, then snapshots
//!                 -> write the list  -> read pins                       -> delete -> remove both
//! ```

mod blobs;
mod collect;
mod commit;
mod condemned;
mod document;
mod error;
mod find;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod layout;
mod listing;
mod names;
mod packed;
mod pins;
mod snapshot;
mod source;
mod store;
mod survey;
#[cfg(test)]
mod tests;
mod withdraw;

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, atomic::Ordering::SeqCst},
    time::Duration,
};

use aenv_oci::{Digest, digest::ChunkHashes};
pub(crate) use blobs::Blobs;
pub use error::RepositoryError;
pub use find::{Found, Key};
pub use listing::{Listing, Outline};
pub use pins::Holdings;
use serde::{Deserialize, Serialize};
pub use snapshot::StoredSnapshot;
pub use survey::Usage;
use tokio::sync::{Mutex, OnceCell};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{condemned::Leases, error::Result, pins::Pins, source::Sources, store::Store};
use crate::{RepositorySettings, memo::Memo};

/// A deletion that was sent in time has to be over before its lease is: see [`Leases`].
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// One node's view of the repository. It is cheap to clone.
///
/// A call that changes anything runs to its end even if its future is dropped, so that no write of
/// an abandoned call lands after a later one.
#[derive(Clone)]
pub struct Repository(Arc<Inner>);

struct Inner {
    store: Store,
    node: String,
    /// The repository's, once this run has recovered.
    id: OnceCell<String>,
    /// The ID that it must have, if this node has used it before.
    expected: OnceLock<String>,
    calls: TaskTracker,
    closed: CancellationToken,
    pins: Pins,
    leases: Leases,
    sources: Sources,
    packing: packed::Packing,
    /// For each layer, a snapshot that named it.
    witnesses: Memo<Digest, Arc<str>>,
    /// By the digest that manifests give them.
    chunk_hashes: Memo<Digest, ChunkHashes>,
    /// Locked for the whole of a collection.
    manifests: Mutex<survey::Manifests>,
}

#[derive(Serialize, Deserialize)]
struct Marker {
    id: String,
}

impl Repository {
    /// Sends no request. `node` is the same at every start, and no two nodes have the same.
    pub fn new(settings: &RepositorySettings, node: &str) -> Result<Self> {
        layout::check_id(node)?;
        Ok(Self(Arc::new(Inner {
            store: Store::new(settings, node, REQUEST_TIMEOUT)?,
            node: node.into(),
            id: OnceCell::new(),
            expected: OnceLock::new(),
            calls: TaskTracker::new(),
            closed: CancellationToken::new(),
            pins: Pins::new(node),
            leases: Leases::default(),
            sources: Sources(Memo::new(1 << 16)),
            packing: packed::Packing::default(),
            witnesses: Memo::new(1 << 16),
            chunk_hashes: Memo::new(32 << 20),
            manifests: Mutex::default(),
        })))
    }

    /// Refuses any repository but the one with this ID, and creates none. Call it before the others.
    pub fn expect(&self, id: &str) {
        self.0.expected.get_or_init(|| id.into());
    }

    /// Cuts every call short, as a kill would, and refuses later ones, so that a successor can start.
    pub async fn close(&self) {
        self.0.closed.cancel();
        self.0.calls.close();
        self.0.calls.wait().await;
    }

    /// Creates or checks the repository, removes what this node's killed uploads and collections
    /// left, and returns the repository's ID. Every other call does this first, until it succeeds.
    pub async fn recover(&self) -> Result<String> {
        match self.0.id.get() {
            Some(id) => Ok(id.clone()),
            None => {
                let inner = self.0.clone();
                let once = async move { inner.id.get_or_try_init(|| inner.recover()).await.cloned() };
                self.spawn(once).await
            }
        }
    }

    /// Publishes a snapshot, all or nothing. Each path holds a layer or a [`Pointer`](crate::Pointer).
    ///
    /// It is safe to repeat. It fails with [`RepositoryError::Withdrawn`] if the snapshot has been
    /// withdrawn, or if a newer one has its name, which withdraws it.
    pub async fn commit(&self, record: &StoredSnapshot<PathBuf>) -> Result<()> {
        record.check()?;
        let record = record.clone();
        self.run(|inner| async move { inner.commit(record).await }).await
    }

    /// Looks a snapshot up, and pins its layers.
    pub async fn find(&self, id_or_name: Key<'_>) -> Result<Option<Found>> {
        match id_or_name {
            Key::Id(id) if layout::is_id(id) => {
                let id = id.to_owned();
                self.run(|inner| async move { inner.find(&id).await }).await
            }
            Key::Name(name) if layout::is_name(name) => {
                let name = name.to_owned();
                self.run(|inner| async move { inner.find_named(&name).await }).await
            }
            Key::Id(_) | Key::Name(_) => Ok(None),
        }
    }

    /// The pointers that may take the place of this node's copies of a snapshot's layers. Those may
    /// be the last good ones, so each stored layer is looked for.
    pub async fn pointers(&self, id: &str) -> Result<Option<Found>> {
        let Some(found) = self.find(Key::Id(id)).await? else { return Ok(None) };
        self.0.read_marker().await?;
        for pointer in found.record.chains.values().flatten().filter(|it| it.is_in_repository()) {
            let object = layout::layer(pointer.digest);
            if self.0.store.size(&object).await? != Some(pointer.size) {
                return Err(RepositoryError::damaged(&object, "it is missing or has the wrong size"));
            }
        }
        Ok(Some(found))
    }

    /// Whether the snapshot has a tombstone. It takes one request.
    pub async fn is_withdrawn(&self, id: &str) -> Result<bool> {
        layout::check_id(id)?;
        self.recover().await?;
        self.0.is_withdrawn(id).await
    }

    /// What a node asks now and then: the snapshots that have tombstones. It also keeps the time of
    /// dead collectors' lists, and takes two requests.
    pub async fn withdrawn(&self) -> Result<BTreeSet<String>> {
        self.run(|inner| async move {
            inner.live_lists().await?;
            inner.withdrawn().await
        })
        .await
    }

    /// Deletes a snapshot, leaving a tombstone for as long as any node holds it.
    ///
    /// It is safe to repeat, and for a snapshot that was committed in part or never.
    pub async fn withdraw(&self, id: &str) -> Result<()> {
        layout::check_id(id)?;
        let id = id.to_owned();
        self.run(|inner| async move { inner.withdraw(&id).await }).await
    }

    /// Replaces this node's pins with what `holdings` returns, which may block.
    ///
    /// The pins of earlier runs, of finished commits and of each dropped [`Found`] go with that,
    /// unless a collection has yet to see them. Call it at most once a second, since it rewrites an object.
    pub async fn hold(&self, holdings: impl FnOnce() -> io::Result<Holdings> + Send + 'static) -> Result<()> {
        self.run(|inner| async move {
            inner.hold(holdings).await?;
            inner.store.finish_uploads().await
        })
        .await
    }

    /// Whether a collection is this node's to make: it has started, withdrawn a snapshot, or let go of
    /// something in a [`hold`](Self::hold) since its last. Each node writes that before it collects, so
    /// the last one to let go of a layer sees that all have.
    pub fn may_have_garbage(&self) -> bool {
        self.0.pins.has_let_go.load(SeqCst)
    }

    /// Frees the layers that no snapshot and no pin names, and whatever killed nodes left. It lists the
    /// whole repository, and no other call waits for that.
    pub async fn collect(&self) -> Result<()> {
        self.run(|inner| async move { inner.collect().await }).await
    }

    /// What the repository holds, for all nodes together.
    pub async fn usage(&self) -> Result<Usage> {
        self.recover().await?;
        self.0.usage().await
    }

    /// Whether a commit links the file at `local`, so that dropping that name would free nothing.
    pub fn shares_file(&self, local: &Path) -> bool {
        self.0.store.shares_file(local)
    }

    async fn run<T, F>(&self, call: impl FnOnce(Arc<Inner>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.recover().await?;
        self.spawn(call(self.0.clone())).await
    }

    async fn spawn<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let call = self.0.closed.clone().run_until_cancelled_owned(call);
        error::joined(self.0.calls.spawn(call)).await?.ok_or(RepositoryError::Stopping)?
    }
}

impl Inner {
    async fn recover(&self) -> Result<String> {
        self.store.prepare().await?;
        if self.expected.get().is_none() && !self.store.exists(layout::MARKER).await? {
            let marker = Marker { id: layout::random_id() };
            self.store.create(layout::MARKER, document::encode(&marker).into()).await?;
        }
        let id = self.read_marker().await?;
        let lists = self.remove_dead_lists().await?;
        self.recover_pins(lists.into_iter().filter(|name| layout::is_draft(name)).collect()).await?;
        self.store.discard_uploads().await?;
        Ok(id)
    }

    async fn read_marker(&self) -> Result<String> {
        let marker: Option<Marker> = self.store.read(layout::MARKER).await?;
        match (marker.map(|it| it.id), self.id.get().or(self.expected.get())) {
            (Some(id), known) if known.is_none_or(|known| *known == id) => Ok(id),
            (_, Some(known)) => Err(RepositoryError::Replaced { id: known.clone() }),
            (_, None) => Err(RepositoryError::Missing { object: layout::MARKER.into() }),
        }
    }
}
