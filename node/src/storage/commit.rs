//! Keeping the repository in step with the journal: commit, withdraw, pin, collect.
//!
//! One task does these in turn, so a withdrawal never overtakes its snapshot's commit.

use std::{
    collections::HashMap,
    fs, io,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_fs::unless_missing;
use aenv_layerstore::{
    Pointer,
    repository::{Holdings, RepositoryError},
};
use aenv_statemachine::{Actor, Command, Publication, SnapshotId};
use futures_util::{FutureExt, StreamExt, future::select, stream};

use super::{Storage, StorageError, pace::Pace};
use crate::{
    engine::EngineError,
    executor::{blocking, failpoint},
};

const SETTLE: Duration = Duration::from_millis(200);
/// How often other nodes' deletions, and what their pins have let go of, are looked for.
const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// How many snapshots are committed before deletions get their turn.
const BATCH: usize = 32;
const WITHDRAWALS_AT_ONCE: usize = 8;
const RETRY_TRANSIENT: Duration = Duration::from_secs(2);
const RETRY_PERMANENT: Duration = Duration::from_secs(600);
/// The SDKs give up on a request after a minute.
const COMMIT_PATIENCE: Duration = Duration::from_secs(40);
/// Deleting from a repository starts with small writes, for which this is given up on a full disk.
const RESERVE: usize = 512 << 10;

/// What the chore remembers between looks. All of it is made good at start.
#[derive(Default)]
struct Backlog {
    /// The pins may be out of date.
    hold: bool,
    /// Something may have become garbage.
    collect: bool,
    swept: Option<Instant>,
    /// When each snapshot whose commit failed is tried again, so that it holds up no other.
    retry_at: HashMap<SnapshotId, Instant>,
}

impl Storage {
    /// Where nodes share the repository, waits a while for a snapshot to be usable on all of them.
    pub(crate) async fn await_commit(&self, id: SnapshotId) {
        if self.is_shared {
            self.hurry.notify_one();
            let committed = self.engine.until(|state| {
                let is_there = matches!(state.publication(id), Some(Publication::Committed(_)));
                (is_there || state.snapshot(id).is_none()).then_some(())
            });
            let _ = tokio::time::timeout(COMMIT_PATIENCE, self.stopping.run_until_cancelled(committed)).await;
        }
    }

    /// As [`Storage::await_commit`], for snapshots that have been deleted.
    pub(crate) async fn await_withdrawal(&self, ids: &[SnapshotId]) {
        if self.is_shared {
            self.hurry.notify_one();
            let gone = self
                .engine
                .until(|state| ids.iter().all(|id| state.publication(*id).is_none()).then_some(()));
            let _ = tokio::time::timeout(SETTLE * 25, self.stopping.run_until_cancelled(gone)).await;
        }
    }

    pub(super) async fn keep_committed(self: Arc<Self>) {
        let mut pace = Pace::new(&self.engine, SETTLE, SWEEP_EVERY);
        let mut backlog = Backlog::default();
        loop {
            match self.catch_up(&mut backlog).await {
                Ok(true) => {
                    let retry = backlog.retry_at.values().min().copied();
                    let retry =
                        tokio::time::sleep_until(retry.unwrap_or(Instant::now() + SWEEP_EVERY).into());
                    pace.next(select(pin!(self.hurry.notified()), pin!(retry)).map(drop)).await;
                }
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(%error, "the snapshot repository is behind, and will be tried again");
                    tokio::select! {
                        () = pace.back_off() => {}
                        () = self.hurry.notified() => {}
                    }
                }
            }
        }
    }

    /// Returns whether nothing is left to do.
    async fn catch_up(self: &Arc<Self>, backlog: &mut Backlog) -> Result<bool, StorageError> {
        let repository = self.recover().await?;
        if backlog.swept.is_none_or(|at| self.is_shared && at.elapsed() >= SWEEP_EVERY) {
            self.follow_deletions().await?;
            (backlog.swept, backlog.hold, backlog.collect) = (Some(Instant::now()), true, true);
        }
        let (mut owed, deleted): (Vec<_>, Vec<_>) = {
            let state = self.engine.state();
            let owed = state.owed_commits(repository).map(|it| (it.name.is_none(), it.created_at, it.id));
            (owed.collect(), state.owed_withdrawals().collect())
        };
        backlog.retry_at.retain(|id, at| *at > Instant::now() && owed.iter().any(|owed| owed.2 == *id));
        owed.retain(|(_, _, id)| !backlog.retry_at.contains_key(id));
        owed.sort_unstable();
        // Named snapshots go before deletions, so that a name that moves is never without a holder.
        for &(_, _, snapshot) in owed.iter().take(BATCH) {
            backlog.hold = true;
            let Err(error) = self.commit(snapshot, repository).await else { continue };
            let is_permanent = matches!(&error, StorageError::Repository(cause) if cause.is_permanent());
            let wait = if is_permanent { RETRY_PERMANENT } else { RETRY_TRANSIENT };
            backlog.retry_at.insert(snapshot, Instant::now() + wait);
            if !is_permanent {
                // The next one would most likely fail too.
                self.free(&deleted, backlog).await?;
                return Err(error);
            }
            tracing::error!(%snapshot, %error, "cannot commit a snapshot, which stays usable on this node");
        }
        self.free(&deleted, backlog).await.map(|()| owed.len() <= BATCH)
    }

    async fn free(
        self: &Arc<Self>,
        deleted: &[SnapshotId],
        backlog: &mut Backlog,
    ) -> Result<(), StorageError> {
        let reserve = self.home.reserve();
        loop {
            match self.withdraw_all(deleted, backlog).await.and(self.release(backlog).await) {
                Err(_) if (backlog.collect || !deleted.is_empty()) && fs::remove_file(&reserve).is_ok() => {}
                Ok(()) if !reserve.exists() => return fs::write(&reserve, vec![1; RESERVE]).or(Ok(())),
                result => return result,
            }
        }
    }

    async fn recover(self: &Arc<Self>) -> Result<&str, StorageError> {
        if let Some(id) = self.repository_id.get() {
            return Ok(id);
        }
        let storage = self.clone();
        blocking(move || storage.find_pointers()).await.map_err(StorageError::at("look through layers/"))?;
        let id = self.repository.recover().await?;
        self.acquaintance.iter().try_for_each(|acquaintance| acquaintance.remember(&id))?;
        Ok(self.repository_id.get_or_init(|| id))
    }

    fn find_pointers(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.home.layers())? {
            let entry = entry?;
            let Some(layer) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            match Pointer::read(&entry.path()) {
                Ok(pointer) => pointer.iter().for_each(|pointer| self.note_pointer(layer, pointer)),
                // It names nothing that could be pinned, and whoever opens it hears of the damage.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Err(error) => unless_missing(Err(error))?,
            }
        }
        Ok(())
    }

    async fn commit(self: &Arc<Self>, snapshot: SnapshotId, repository: &str) -> Result<(), StorageError> {
        let committing = async {
            self.engine.submit(Actor::Node, Command::BeginCommit { snapshot }).await?;
            failpoint::reached("commit-begun");
            let Some(saved) = self.engine.state().snapshot(snapshot).cloned() else { return Ok(()) };
            let storage = self.clone();
            self.repository.commit(&blocking(move || storage.describe(&saved)).await?).await?;
            failpoint::reached("commit-written");
            self.engine
                .submit(Actor::Node, Command::Committed { snapshot, repository: repository.into() })
                .await?;
            Ok(())
        };
        match committing.await {
            // It was deleted meanwhile, and its files with it.
            Err(_) if self.engine.state().snapshot(snapshot).is_none() => Ok(()),
            Err(StorageError::Repository(RepositoryError::Withdrawn { .. })) => {
                self.drop_copy(snapshot).await
            }
            result => result,
        }
    }

    async fn withdraw_all(&self, owed: &[SnapshotId], backlog: &mut Backlog) -> Result<(), StorageError> {
        (backlog.hold, backlog.collect) =
            (backlog.hold || !owed.is_empty(), backlog.collect || !owed.is_empty());
        let withdraw = |snapshot: SnapshotId| async move {
            self.repository.withdraw(&snapshot.to_string()).await?;
            failpoint::reached("withdraw-written");
            self.surveys.forget(snapshot);
            // As a report, it may use the journal's reserve, and is repeated until it is taken.
            self.engine.report(Command::Withdrawn { snapshot });
            Ok(())
        };
        let results: Vec<_> =
            stream::iter(owed.to_vec()).map(withdraw).buffer_unordered(WITHDRAWALS_AT_ONCE).collect().await;
        results.into_iter().collect()
    }

    /// Deletes this node's copies of the snapshots that another node has deleted.
    async fn follow_deletions(&self) -> Result<(), StorageError> {
        for id in self.repository.withdrawn().await?.iter().filter_map(|id| id.parse().ok()) {
            self.drop_copy(id).await?;
        }
        Ok(())
    }

    pub(super) async fn drop_copy(&self, id: SnapshotId) -> Result<(), StorageError> {
        match self.engine.submit(Actor::Node, Command::DeleteSnapshots { snapshots: vec![id] }).await {
            Ok(_) | Err(EngineError::Refused(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Brings this node's pins up to date, and frees what nobody needs.
    async fn release(self: &Arc<Self>, backlog: &mut Backlog) -> Result<(), StorageError> {
        let unknown: Vec<_> = {
            let (pointers, state) = (self.pointers.lock(), self.engine.state());
            pointers.keys().copied().filter(|layer| !state.knows_layer(*layer)).collect()
        };
        // One that the state does not know may also be on its way in.
        for layer in
            unknown.into_iter().filter(|layer| self.home.layer(*layer).try_exists().is_ok_and(|is| !is))
        {
            self.pointers.lock().remove(&layer);
            (backlog.hold, backlog.collect) = (true, true);
        }
        if backlog.hold {
            let storage = self.clone();
            self.repository.hold(move || Ok(storage.holdings())).await?;
            backlog.hold = false;
        }
        if backlog.collect {
            failpoint::reached("collect-begun");
            self.repository.collect().await?;
            backlog.collect = false;
        }
        Ok(())
    }

    fn holdings(&self) -> Holdings {
        let layers = self.pointers.lock().values().copied().collect();
        let state = self.engine.state();
        let published = state.snapshots().filter(|snapshot| state.publication(snapshot.id).is_some());
        Holdings { layers, snapshots: published.map(|snapshot| snapshot.id.to_string()).collect() }
    }
}
