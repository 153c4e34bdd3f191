//! Using another node's snapshot: it is taken in at its first use, as pointers, and read on demand.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_layerstore::repository::Key;
use aenv_statemachine::{Actor, CommitCommand, Publication, Refusal, SnapshotId, SnapshotName, State};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{SnapshotStore, StorageError};
use crate::{blocking, engine::EngineError};

/// For this long after a check, a snapshot is taken not to have been deleted on another node.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// A repository that is away must not keep a snapshot that is here from starting.
const CHECK_PATIENCE: Duration = Duration::from_millis(500);
const RECHECK_AWAY: Duration = Duration::from_secs(10);
const FIND_PATIENCE: Duration = Duration::from_secs(30);

/// How a client named a snapshot.
#[derive(derive_more::Display)]
pub(crate) enum Wanted {
    Id(SnapshotId),
    Name(SnapshotName),
}

impl Wanted {
    fn find(&self, state: &State) -> Option<SnapshotId> {
        match self {
            Self::Id(id) => state.snapshot(*id),
            Self::Name(name) => state.snapshot_named(name),
        }
        .map(|snapshot| snapshot.id)
    }
}

#[derive(Default)]
pub(super) struct Adopting {
    /// A burst of creates from one snapshot asks the repository once.
    turns: [tokio::sync::Mutex<()>; 32],
    hasher: RandomState,
    fresh_until: Mutex<HashMap<SnapshotId, Instant>>,
}

impl SnapshotStore {
    /// The snapshot that is meant, once this node has it. Counts as a use of it.
    pub(crate) async fn locate(self: &Arc<Self>, wanted: Wanted) -> Result<Option<SnapshotId>, StorageError> {
        let text = wanted.to_string();
        let here = || wanted.find(&self.engine.state());
        let mut found = here();
        if self.is_shared && !found.is_some_and(|id| self.is_fresh(id)) {
            let turn = usize::from(self.adopting.hasher.hash_one(&text).to_le_bytes()[0]);
            let locating = async {
                let _turn = self.adopting.turns[turn % self.adopting.turns.len()].lock().await;
                match here() {
                    Some(id) if self.is_fresh(id) || self.check(id).await? => Ok(Some(id)),
                    _ if matches!(wanted, Wanted::Id(_)) => self.adopt(Key::Id(&text)).await,
                    _ => self.adopt(Key::Name(&text)).await,
                }
            };
            let patience = if found.is_some() { CHECK_PATIENCE * 4 } else { FIND_PATIENCE };
            found = match timeout(patience, locating).await {
                Ok(located) => located?,
                Err(_) => Some(here().ok_or(StorageError::RepositoryAway)?),
            };
        }
        found.inspect(|id| self.layers.mark_used(*id));
        Ok(found)
    }

    /// Before these names move. Only a node that has a build's result can retain it.
    pub(crate) async fn adopt_holders(self: &Arc<Self>, names: Vec<SnapshotName>) {
        for name in names {
            if let Err(error) = self.locate(Wanted::Name(name)).await {
                return tracing::warn!(%error, "another node's build may not be retained when its tag moves");
            }
        }
    }

    fn is_fresh(&self, id: SnapshotId) -> bool {
        !matches!(self.engine.state().publication(id), Some(Publication::Committed(_)))
            || self.adopting.fresh_until.lock().get(&id).is_some_and(|until| *until > Instant::now())
    }

    /// Returns whether the snapshot stays, as it does unless another node is known to have deleted it.
    async fn check(&self, id: SnapshotId) -> Result<bool, StorageError> {
        let fresh_for = match timeout(CHECK_PATIENCE, self.repository.is_withdrawn(&id.to_string())).await {
            Ok(Ok(true)) => return Ok(self.drop_copies(vec![id]).await.map(|()| false)?),
            Ok(Ok(false)) => FRESH_FOR,
            _ => RECHECK_AWAY,
        };
        let (mut fresh_until, now) = (self.adopting.fresh_until.lock(), Instant::now());
        fresh_until.retain(|_, until| *until > now);
        fresh_until.insert(id, now + fresh_for);
        Ok(true)
    }

    pub(super) async fn await_repository_id(&self) -> &str {
        loop {
            match self.repository_id.get() {
                Some(id) => return id,
                None => tokio::time::sleep(CHECK_PATIENCE / 10).await,
            }
        }
    }

    async fn adopt(self: &Arc<Self>, key: Key<'_>) -> Result<Option<SnapshotId>, StorageError> {
        let repository = self.await_repository_id().await.to_owned();
        let Some(found) = self.repository.find(key).await? else { return Ok(None) };
        let known = found.record.id.parse().ok().filter(|id| self.engine.state().snapshot(*id).is_some());
        if known.is_some() {
            return Ok(known);
        }
        let store = self.clone();
        // `found` pins the layers and the snapshot, until the node's own holdings have them.
        let ((snapshot, incoming), _found) =
            blocking(move || store.take_in(&found.record, |_, _| None).map(|taken| (taken, found))).await?;
        let id = snapshot.id;
        // The one that has its name here has most likely been displaced by it.
        let holder =
            snapshot.name.as_ref().and_then(|name| Some(self.engine.state().snapshot_named(name)?.id));
        if let Some(holder) = holder {
            self.check(holder).await?;
        }
        let command = CommitCommand::Adopt { snapshot: Box::new(snapshot), repository };
        match incoming.submit(Actor::Node, command).await {
            // The second is a request that named it in the other way, and came first.
            Ok(_) | Err(EngineError::Refused(Refusal::BadIds)) => Ok(Some(id)),
            Err(EngineError::Refused(_)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
