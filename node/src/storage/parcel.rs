//! A moving sandbox's image in the repository. It is stored as a snapshot is, under an ID that no
//! snapshot can have, so no client can list, start or delete it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aenv_layerstore::{
    Pointer,
    repository::{Found, Key},
};
use aenv_statemachine::{LayerId, OpId, Part, Sandbox, Snapshot};
use tokio::time::timeout;

use super::{Incoming, SnapshotStore, StorageError, record::check_versions};
use crate::blocking;

/// A node that has just started may not have heard from the repository yet.
const INTRODUCTION: Duration = Duration::from_secs(10);

/// One of the two records that a move may write. It displays as its ID in the repository.
#[derive(Clone, Copy, derive_more::Display)]
pub(crate) enum Parcel {
    /// Written while the sandbox goes on, and never read: it keeps layers there for the other.
    #[display("move-{_0}-ahead")]
    Ahead(OpId),
    /// The sandbox as it is released.
    #[display("move-{_0}")]
    Whole(OpId),
}

/// A parcel whose layers are in place here.
pub(crate) struct Unpacked {
    /// Its image, environment and context.
    pub(crate) contents: Snapshot,
    /// The layers that this node had already.
    pub(crate) shared: Vec<LayerId>,
    pub(crate) incoming: Incoming,
}

impl SnapshotStore {
    /// The ID of the repository, unless it is this node's alone.
    pub(crate) async fn await_shared_repository(&self) -> Result<Option<&str>, StorageError> {
        if self.is_shared {
            timeout(INTRODUCTION, self.await_repository_id())
                .await
                .map_err(|_| StorageError::RepositoryAway)?;
        }
        Ok(self.shared_repository_id())
    }

    /// Writes a sandbox's checkpoint to the repository. A parcel that is there stays as it is.
    pub(crate) async fn pack(self: &Arc<Self>, parcel: Parcel, of: Sandbox) -> Result<(), StorageError> {
        let mut contents = Snapshot::new(0.into(), of.id, of.created_at, of.checkpoint);
        if matches!(parcel, Parcel::Whole(_)) {
            (contents.env, contents.context) = (of.spec.env, of.spec.context);
        }
        let store = self.clone();
        let mut record = blocking(move || store.describe(&contents)).await?;
        record.id = parcel.to_string();
        Ok(self.repository.commit(&record).await?)
    }

    /// Takes both of an operation's parcels out. The next sweep frees what only they held.
    pub(crate) async fn discard(&self, op: OpId) -> Result<(), StorageError> {
        for parcel in [Parcel::Ahead(op), Parcel::Whole(op)].into_iter().filter(|_| self.is_shared) {
            self.repository.withdraw(&parcel.to_string()).await?;
        }
        Ok(())
    }

    /// Reads an operation's parcel, and pins its layers.
    pub(crate) async fn find_parcel(&self, op: OpId) -> Result<Found, StorageError> {
        self.await_shared_repository().await?;
        let id = Parcel::Whole(op).to_string();
        let found = self.repository.find(Key::Id(&id)).await?;
        let mut found = found.ok_or(StorageError::Record { id, problem: "it is not there".into() })?;
        // From here on it is read as a snapshot's record.
        found.record.id = op.to_string();
        check_versions(&found.record).map(|()| found)
    }

    /// With `share`, a layer that something here already points at is used again. A fork's children
    /// then have one memory device, and so one page cache. Blocks.
    pub(crate) fn unpack(&self, found: &Found, share: bool) -> Result<Unpacked, StorageError> {
        let mut held = HashMap::<_, Vec<_>>::new();
        if share {
            let (pointers, state) = (self.layers.pointers.lock(), self.engine.state());
            for (layer, digest) in pointers.iter().filter(|(layer, _)| state.needs(**layer)) {
                held.entry((*digest, layer.part)).or_default().push(*layer);
            }
        }
        held.values_mut().for_each(|layers| layers.sort_unstable());
        let mut shared = Vec::new();
        // Each is given out once, since no chain may have a layer twice.
        let reuse = |pointer: &Pointer, part: Part| {
            held.get_mut(&(pointer.digest(), part))?.pop().inspect(|layer| shared.push(*layer))
        };
        let (contents, incoming) = self.take_in(&found.record, reuse)?;
        Ok(Unpacked { contents, shared, incoming })
    }
}
