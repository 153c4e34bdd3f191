//! The repository's executor: commit, withdraw, pin, collect. The reducer has their order.

use std::{fs, sync::Arc, time::Duration};

use aenv_layerstore::repository::{Holdings, RepositoryError};
use aenv_statemachine::{
    Actor, CommitCommand, CommitEffect, Publication, Snapshot, SnapshotCommand, SnapshotId,
};
use futures_util::{StreamExt, stream};

use super::{SnapshotStore, StorageError};
use crate::{blocking, engine::EngineError, failpoint};

const WITHDRAWALS_AT_ONCE: usize = 8;
/// The SDKs give up on a request after a minute.
const COMMIT_PATIENCE: Duration = Duration::from_secs(40);
const WITHDRAWAL_PATIENCE: Duration = Duration::from_secs(5);
/// Deleting from a repository starts with small writes, for which this is given up on a full disk.
const RESERVE: usize = 512 << 10;

impl SnapshotStore {
    /// Where nodes share the repository, waits a while for a snapshot to be usable on all of them.
    pub(crate) async fn await_commit(&self, id: SnapshotId) {
        if self.is_shared {
            let committed = self.engine.until(|state| {
                let is_there = matches!(state.publication(id), Some(Publication::Committed(_)));
                (is_there || state.snapshot(id).is_none()).then_some(())
            });
            let _ = tokio::time::timeout(COMMIT_PATIENCE, self.stopping.run_until_cancelled(committed)).await;
        }
    }

    /// As [`SnapshotStore::await_commit`], for snapshots that have been deleted.
    pub(crate) async fn await_withdrawal(&self, ids: &[SnapshotId]) {
        if self.is_shared {
            let gone = self
                .engine
                .until(|state| ids.iter().all(|id| state.publication(*id).is_none()).then_some(()));
            let _ = tokio::time::timeout(WITHDRAWAL_PATIENCE, self.stopping.run_until_cancelled(gone)).await;
        }
    }

    pub(crate) async fn perform(
        self: Arc<Self>,
        effect: CommitEffect,
    ) -> Result<CommitCommand, StorageError> {
        Ok(match effect {
            CommitEffect::Connect => CommitCommand::Connected { repository: self.connect().await? },
            CommitEffect::Commit(saved) => {
                let snapshot = saved.id;
                let Err(error) = self.commit(*saved).await else {
                    return Ok(CommitCommand::Committed { snapshot });
                };
                let is_permanent = matches!(&error, StorageError::Repository(cause) if cause.is_permanent());
                if self.engine.state().snapshot(snapshot).is_some() {
                    tracing::warn!(%snapshot, %error, is_permanent, "cannot commit a snapshot, which stays usable on this node");
                }
                CommitCommand::CommitFailed { snapshot, is_permanent }
            }
            CommitEffect::Withdraw(owed) => {
                let warn = |error: &StorageError| tracing::warn!(%error, "a withdrawal has failed, and will be tried again");
                let withdraw =
                    async |id| self.freeing(|| self.withdraw(id)).await.inspect_err(warn).ok().map(|()| id);
                let tried = stream::iter(owed).map(withdraw).buffer_unordered(WITHDRAWALS_AT_ONCE);
                CommitCommand::Withdrawn { snapshots: tried.filter_map(std::future::ready).collect().await }
            }
            CommitEffect::Sweep { round, surveys } => {
                self.freeing(|| self.sweep(surveys)).await?;
                let reserve = self.layers.home.reserve();
                if !reserve.exists() {
                    let _ = fs::write(&reserve, vec![1; RESERVE]);
                }
                CommitCommand::Swept { round }
            }
        })
    }

    /// Takes a step that frees room, if need be with the room of the reserve.
    async fn freeing<F>(&self, step: impl Fn() -> F) -> Result<(), StorageError>
    where
        F: Future<Output = Result<(), StorageError>>,
    {
        match step().await {
            Err(_) if self.repository.may_have_garbage() => {
                // Another step may have given it up a moment ago.
                let _ = fs::remove_file(self.layers.home.reserve());
                step().await
            }
            result => result,
        }
    }

    async fn connect(self: &Arc<Self>) -> Result<String, StorageError> {
        let layers = self.layers.clone();
        blocking(move || layers.find_pointers()).await.map_err(StorageError::at("look through layers/"))?;
        let id = self.repository.recover().await?;
        self.expected_id.iter().try_for_each(|file| file.remember(&id))?;
        if self.is_shared {
            let layers = self.layers.clone();
            self.repository.unpack(move || layers.find_packed()).await?;
        }
        Ok(self.repository_id.get_or_init(|| id).clone())
    }

    async fn commit(self: &Arc<Self>, snapshot: Snapshot) -> Result<(), StorageError> {
        failpoint::reached("commit-begun");
        let (store, id, _no_swap) = (self.clone(), snapshot.id, self.own_turn().await);
        let committed = self.repository.commit(&blocking(move || store.describe(&snapshot)).await?).await;
        if matches!(committed, Err(RepositoryError::Withdrawn { .. })) {
            self.drop_copies(vec![id]).await?;
        }
        Ok(committed.inspect(|()| failpoint::reached("commit-written"))?)
    }

    async fn withdraw(&self, snapshot: SnapshotId) -> Result<(), StorageError> {
        self.repository.withdraw(&snapshot.to_string()).await?;
        failpoint::reached("withdraw-written");
        self.surveys.forget(snapshot);
        Ok(())
    }

    /// Deletes this node's copies of snapshots that another node has deleted.
    pub(super) async fn drop_copies(&self, snapshots: Vec<SnapshotId>) -> Result<(), EngineError> {
        let delete = SnapshotCommand::Delete { snapshots, names: Vec::new() };
        self.engine.submit(Actor::Node, delete).await.map(drop)
    }

    async fn sweep(self: &Arc<Self>, surveys: bool) -> Result<(), StorageError> {
        if surveys {
            let withdrawn = self.repository.withdrawn().await?;
            self.drop_copies(withdrawn.iter().filter_map(|id| id.parse().ok()).collect()).await?;
        }
        let unknown: Vec<_> = {
            let (pointers, state) = (self.layers.pointers.lock(), self.engine.state());
            pointers.keys().copied().filter(|layer| !state.knows_layer(*layer)).collect()
        };
        // One that the state does not know may also be on its way in.
        let is_gone = |layer: &_| self.layers.home.layer(*layer).try_exists().is_ok_and(|is| !is);
        for layer in unknown.into_iter().filter(is_gone) {
            self.layers.pointers.lock().remove(&layer);
        }
        let store = self.clone();
        self.repository.hold(move || Ok(store.holdings())).await?;
        if self.repository.may_have_garbage() {
            failpoint::reached("collect-begun");
            self.repository.collect().await?;
        }
        Ok(())
    }

    fn holdings(&self) -> Holdings {
        let layers = self.layers.pointers.lock().values().copied().collect();
        let state = self.engine.state();
        let published = state.snapshots().filter(|snapshot| state.publication(snapshot.id).is_some());
        Holdings { layers, snapshots: published.map(|snapshot| snapshot.id.to_string()).collect() }
    }
}
