//! What all nodes have committed to a shared repository, for lists.
//!
//! A list waits for a survey that began after it was asked for, so it shows every commit and deletion
//! that has been answered. Lists share surveys, and surveys rest in between, which bounds the traffic.
//! While the repository is slow or away, lists make do with the last survey.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_statemachine::{Snapshot, SnapshotId, State};
use futures_util::{StreamExt, stream};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{SnapshotStore, StorageError, record};

const PATIENCE: Duration = Duration::from_secs(2);
const SHORTEST_REST: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(30);
const READS_AT_ONCE: usize = 16;

/// The repository's snapshots, without their layers and settings. A name is on one of them at most.
#[derive(Clone, Default)]
pub(crate) struct Committed(Arc<BTreeMap<SnapshotId, Arc<Snapshot>>>);

impl Committed {
    /// Those that this node does not have, has not deleted, and has not displaced from their names.
    pub(crate) fn elsewhere<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Snapshot> {
        self.0.values().map(Arc::as_ref).filter(|it| {
            let holder = it.name.as_ref().and_then(|name| state.snapshot_named(name));
            state.snapshot(it.id).is_none()
                && state.publication(it.id).is_none()
                && holder.is_none_or(|holder| holder.owner.is_client() && age(holder) < age(it))
        })
    }

    fn of<'a>(snapshots: impl Iterator<Item = &'a Arc<Snapshot>>) -> Self {
        let mut snapshots = Vec::from_iter(snapshots);
        snapshots.sort_unstable_by_key(|it| age(it));
        // A later one takes the place of its namesake.
        let holders: BTreeMap<_, _> =
            snapshots.into_iter().map(|it| (it.name.as_ref().ok_or(it.id), it)).collect();
        Self(Arc::new(holders.into_values().map(|it| (it.id, it.clone())).collect()))
    }
}

fn age(snapshot: &Snapshot) -> impl Ord + use<> {
    (snapshot.created_at, snapshot.id)
}

#[derive(Default)]
struct Latest {
    committed: Committed,
    began: Option<Instant>,
    /// Whether the next survey is not worth waiting for.
    is_slow: bool,
}

#[derive(Default)]
pub(super) struct Surveys {
    wanted: Notify,
    latest: watch::Sender<Latest>,
}

impl Surveys {
    /// For a snapshot that this node has withdrawn, in case the next list cannot wait for a survey.
    pub(super) fn forget(&self, id: SnapshotId) {
        self.latest.send_modify(|latest| drop(Arc::make_mut(&mut latest.committed.0).remove(&id)));
    }
}

/// Each snapshot that has been read, or nothing for one that this release cannot use.
type Outlines = HashMap<String, Option<Arc<Snapshot>>>;

impl SnapshotStore {
    /// Empty unless the repository is shared. It never fails, and waits for 2 s at most.
    pub(crate) async fn committed(&self) -> Committed {
        let (asked, mut latest) = (Some(Instant::now()), self.surveys.latest.subscribe());
        if self.is_shared {
            self.surveys.wanted.notify_one();
            let surveyed = latest.wait_for(|latest| latest.is_slow || latest.began >= asked);
            let _ = timeout(PATIENCE, self.stopping.run_until_cancelled(surveyed)).await;
        }
        latest.borrow().committed.clone()
    }

    pub(crate) async fn keep_surveying(self: Arc<Self>) {
        let (Surveys { wanted, latest }, mut outlines) = (&self.surveys, Outlines::new());
        loop {
            wanted.notified().await;
            let (began, mut survey) = (Instant::now(), pin!(self.survey(&mut outlines)));
            let outcome = match timeout(PATIENCE, &mut survey).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    latest.send_modify(|latest| latest.is_slow = true);
                    survey.await
                }
            };
            let took = began.elapsed();
            let rest = match outcome {
                Ok(committed) => {
                    latest.send_replace(Latest { committed, began: Some(began), is_slow: took > PATIENCE });
                    took.clamp(SHORTEST_REST, LONGEST_REST)
                }
                Err(error) => {
                    tracing::warn!(%error, "lists may lack other nodes' latest snapshots");
                    latest.send_modify(|latest| latest.is_slow = true);
                    PATIENCE
                }
            };
            sleep(rest).await;
        }
    }

    async fn survey(&self, outlines: &mut Outlines) -> Result<Committed, StorageError> {
        let listing = self.repository.list().await?;
        self.drop_copies(listing.withdrawn.iter().filter_map(|id| id.parse().ok()).collect()).await?;
        outlines.retain(|id, _| listing.committed.contains(id));
        // The rest are the parcels of sandboxes that are moving.
        let is_new = |id: &String| id.parse::<SnapshotId>().is_ok() && !outlines.contains_key(id);
        let unread: Vec<_> = listing.committed.into_iter().filter(is_new).collect();
        let read = |id: String| async { (self.repository.outline(&id, record::MANIFEST).await, id) };
        let mut reads = stream::iter(unread).map(read).buffer_unordered(READS_AT_ONCE);
        while let Some((outline, id)) = reads.next().await {
            let snapshot = match outline {
                Ok(None) => continue,
                Ok(Some(outline)) => record::outlined(&id, outline),
                Err(error) if error.is_permanent() => Err(error.to_string()),
                Err(error) => return Err(error.into()),
            };
            let snapshot =
                snapshot.inspect_err(|problem| tracing::warn!(id, problem, "lists leave a snapshot out"));
            outlines.insert(id, snapshot.ok().map(Arc::new));
        }
        Ok(Committed::of(outlines.values().flatten()))
    }
}

#[cfg(test)]
mod tests {
    use aenv_statemachine::{CommitCommand, SandboxCommand, SnapshotCommand, SnapshotName, Timestamp};

    use super::*;
    use crate::{engine::rig::Rig, secrets::new_id};

    #[test]
    fn name_is_listed_once_for_its_newest_holder_and_a_deleted_snapshot_never() {
        let mut rig = Rig::new();
        let (sandbox, name) = (rig.start(), |name: &str| SnapshotName { name: name.into(), tag: "t".into() });
        rig.ask(SandboxCommand::Snapshot {
            sandbox,
            op: new_id(),
            name: Some(name("own")),
            key: None,
            disk_only: false,
        })
        .unwrap();
        let own = rig.state().snapshot_named(&name("own")).unwrap().clone();
        let other = |id: u128, called: Option<&str>, at| {
            let mut snapshot = Snapshot::new(id.into(), sandbox, Timestamp(at), own.image.clone());
            snapshot.name = called.map(name);
            Arc::new(snapshot)
        };
        let listed = |rig: &Rig, all: &[Arc<Snapshot>]| -> Vec<_> {
            Committed::of(all.iter()).elsewhere(rig.state()).map(|it| it.id).collect()
        };
        let all = [other(1, Some("a"), 9), other(2, Some("a"), 8), other(3, None, 0), other(4, None, 0)];
        assert_eq!(listed(&rig, &all), [1, 3, 4].map(SnapshotId::from));
        assert_eq!(listed(&rig, &[other(5, Some("own"), 0)]), []);
        assert_eq!(listed(&rig, &[other(5, Some("own"), 9)]), [5.into()]);

        rig.ask(CommitCommand::Connected { repository: "a".into() }).unwrap();
        rig.tick(Timestamp(1000));
        rig.ask(SnapshotCommand::Delete { snapshots: vec![own.id], names: Vec::new() }).unwrap();
        assert_eq!(listed(&rig, &[Arc::new(own.clone())]), []);
    }
}
