//! Deleting a snapshot. Its tombstone is the deletion; a collection finishes the rest if need be.

use std::{collections::BTreeSet, sync::atomic::Ordering::SeqCst};

use bytes::Bytes;

use super::{
    Inner,
    error::{RepositoryError, Result},
    layout,
    names::Claim,
    snapshot::Manifest,
};

impl Inner {
    pub(super) async fn is_withdrawn(&self, id: &str) -> Result<bool> {
        self.store.exists(&layout::tombstone(id)).await
    }

    pub(super) async fn withdrawn(&self) -> Result<BTreeSet<String>> {
        let tombstones = self.store.list(layout::WITHDRAWN).await?;
        Ok(tombstones.into_iter().map(|entry| entry.name).filter(|id| layout::is_id(id)).collect())
    }

    /// The tombstone comes first, because it goes only after the manifest has.
    pub(super) async fn is_live(&self, id: &str) -> Result<bool> {
        Ok(!self.is_withdrawn(id).await? && self.store.exists(&layout::manifest(id)).await?)
    }

    pub(super) async fn withdraw(&self, id: &str) -> Result<()> {
        let claim = self.claim_of(id).await?;
        // If its commit was cut short, the name would otherwise fall back to the one it displaced.
        if let Some(claim) = &claim {
            self.settle(&claim.name).await?;
        }
        self.bury(id, claim).await
    }

    /// Withdraws a snapshot whose name is settled.
    pub(super) async fn retire(&self, id: &str) -> Result<()> {
        self.bury(id, self.claim_of(id).await?).await
    }

    /// A damaged snapshot can be withdrawn, and a collection finds its claim. A newer one cannot.
    async fn claim_of(&self, id: &str) -> Result<Option<Claim>> {
        match Manifest::read(&self.store, id).await {
            Err(RepositoryError::Damaged { .. }) => Ok(None),
            manifest => Ok(manifest?.as_ref().and_then(Claim::of)),
        }
    }

    async fn bury(&self, id: &str, claim: Option<Claim>) -> Result<()> {
        let outcome = self.erase(id, claim).await;
        // Even a withdrawal that failed may have written its tombstone.
        self.pins.has_let_go.store(true, SeqCst);
        outcome
    }

    async fn erase(&self, id: &str, claim: Option<Claim>) -> Result<()> {
        // A displaced snapshot is withdrawn twice in a moment, which is too often to write one key.
        if self.is_withdrawn(id).await? {
            self.store.sync(layout::WITHDRAWN).await?;
        } else {
            self.store.put(&layout::tombstone(id), Bytes::new()).await?;
        }
        // First, so that a manifest that is there has all of its files.
        self.store.delete(vec![layout::manifest(id)]).await?;
        let files = self.store.list(&layout::snapshot(id)).await?;
        let files = files.into_iter().map(|entry| layout::file(id, &entry.name));
        let keys = files.chain(claim.as_ref().map(Claim::key)).collect();
        self.store.delete(keys).await
    }
}
