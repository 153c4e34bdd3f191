//! Snapshots and the repository.
//!
//! ```text
//! (local) --commit_requested--> Pending --committed--> Committed <--adopted from another node
//!                                  |                       |
//!                                  +--- snapshot deleted --+--withdrawn--> (forgotten)
//! ```
//!
//! An entry outlives its snapshot, so whatever may have reached the repository is taken out again.

mod order;
#[cfg(test)]
mod tests;

use crate::{
    Decided, Decision, Event, Finished, Refusal, Round, Snapshot, SnapshotEvent, SnapshotId, State,
    Timestamp, Volatile, state::Index,
};
pub use order::CommitEffect;
pub(crate) use order::{Progress, begin_round, due, follow, owed, owed_sweep};

/// How far a snapshot has got into the repository.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Publication {
    /// Some of it may be there.
    Pending,
    /// All of it is in the repository with this ID.
    Committed(String),
}

#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
pub enum CommitCommand {
    /// The repository has answered, with this ID.
    Connected { repository: String },
    /// All of a snapshot is in the repository.
    Committed { snapshot: SnapshotId },
    /// It is not. If the failure `is_permanent`, it is this snapshot's own, and holds up no other.
    CommitFailed { snapshot: SnapshotId, is_permanent: bool },
    /// These of the snapshots that were to be taken out are out. With the others that has failed.
    Withdrawn { snapshots: Vec<SnapshotId> },
    /// A [`CommitEffect::Sweep`] is over.
    Swept { round: Round },
    /// Take in a snapshot from the repository with this ID. Its layers are in place.
    Adopt { snapshot: Box<Snapshot>, repository: String },
}

/// A snapshot's way into and out of the repository.
#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CommitEvent {
    /// A snapshot's way into the repository begins.
    CommitRequested { snapshot: SnapshotId },
    /// The repository with this ID has all of the snapshot.
    SnapshotCommitted { snapshot: SnapshotId, repository: String },
    /// A deleted snapshot is out of the repository.
    SnapshotWithdrawn { snapshot: SnapshotId },
}

impl CommitCommand {
    pub(crate) fn decide(self, state: &State, volatile: &mut Volatile, now: Timestamp) -> Decided {
        let progress = &mut volatile.commits;
        match self {
            Self::Connected { repository } => {
                let is_elsewhere =
                    |it: &Publication| matches!(it, Publication::Committed(id) if *id != repository);
                let elsewhere =
                    state.snapshots().filter(|it| state.publication(it.id).is_some_and(is_elsewhere));
                let decision =
                    Decision::done(elsewhere.map(|it| CommitEvent::CommitRequested { snapshot: it.id }));
                progress.repository = Some(repository);
                Ok(decision)
            }
            Self::Committed { snapshot } => {
                let repository =
                    state.publication(snapshot).and(progress.repository.clone()).ok_or(Refusal::Stale)?;
                progress.committed(snapshot, now);
                Ok(Decision::done([CommitEvent::SnapshotCommitted { snapshot, repository }]))
            }
            Self::CommitFailed { snapshot, is_permanent } => {
                // One that was deleted meanwhile has only lost its files.
                state.snapshot(snapshot).inspect(|_| progress.commit_failed(snapshot, is_permanent, now));
                Ok(Decision::noted())
            }
            Self::Withdrawn { snapshots } => {
                progress.withdrawn(snapshots.len(), now);
                let owed = snapshots.into_iter().filter(|it| state.index.withdrawals.contains(it));
                Ok(Decision::done(owed.map(|snapshot| CommitEvent::SnapshotWithdrawn { snapshot })))
            }
            Self::Swept { round } => {
                progress.sweeps.end(round, now);
                Ok(Decision::noted())
            }
            Self::Adopt { snapshot, repository } => decide_adopt(state, snapshot, repository),
        }
    }
}

/// Takes in another node's snapshot, whose layers are new here. It displaces nothing.
fn decide_adopt(state: &State, mut snapshot: Box<Snapshot>, repository: String) -> Decided {
    let id = snapshot.id;
    if state.snapshot(id).is_some() || snapshot.image.layers().any(|layer| state.knows_layer(layer)) {
        return Err(Refusal::BadIds);
    }
    // It was deleted here, and the repository has yet to hear of that.
    if state.publication(id).is_some() {
        return Err(Refusal::NoSnapshot(id));
    }
    snapshot.name.take_if(|name| state.snapshot_named(name).is_some());
    Ok(Decision::done([
        Event::from(SnapshotEvent::SnapshotAdded { snapshot }),
        CommitEvent::SnapshotCommitted { snapshot: id, repository }.into(),
    ]))
}

impl CommitEvent {
    pub(crate) fn is_possible(&self, state: &State) -> bool {
        match *self {
            Self::CommitRequested { snapshot } => state.snapshot(snapshot).is_some(),
            Self::SnapshotCommitted { snapshot, .. } => {
                state.snapshot(snapshot).is_some() || state.publication(snapshot).is_some()
            }
            Self::SnapshotWithdrawn { snapshot } => state.index.withdrawals.contains(&snapshot),
        }
    }

    pub(crate) fn apply(&self, state: &mut State, _: Timestamp) -> Finished {
        let (id, publication) = match self {
            Self::CommitRequested { snapshot } => (*snapshot, Publication::Pending),
            Self::SnapshotCommitted { snapshot, repository } => {
                (*snapshot, Publication::Committed(repository.clone()))
            }
            Self::SnapshotWithdrawn { snapshot } => {
                state.stored.published.remove(snapshot);
                state.index.withdrawals.remove(snapshot);
                return None;
            }
        };
        if let Some(snapshot) = state.stored.snapshots.get(&id) {
            state.index.set_publication(snapshot, Some(&publication));
        }
        state.stored.published.insert(id, publication);
        None
    }
}

impl Index {
    /// A client's snapshot is in the queue until it is committed. The node's own stay local.
    pub(crate) fn set_publication(&mut self, snapshot: &Snapshot, publication: Option<&Publication>) {
        if snapshot.owner.is_client() && !matches!(publication, Some(Publication::Committed(_))) {
            self.uncommitted.insert(place(snapshot));
        } else {
            self.uncommitted.remove(&place(snapshot));
        }
    }
}

/// A snapshot's place in the queue of commits: those with names first, and then the oldest.
pub(crate) type Place = (bool, Timestamp, SnapshotId);

pub(crate) fn place(snapshot: &Snapshot) -> Place {
    (snapshot.name.is_none(), snapshot.created_at, snapshot.id)
}

impl State {
    /// How far a snapshot has got into the repository.
    pub fn publication(&self, snapshot: SnapshotId) -> Option<&Publication> {
        self.stored.published.get(&snapshot)
    }

    /// The snapshots that the repository should have, and has not, in the order of their commits.
    pub fn owed_commits(&self) -> impl Iterator<Item = &Snapshot> {
        self.index.uncommitted.iter().filter_map(|(_, _, id)| self.snapshot(*id))
    }

    /// The deleted snapshots that the repository may still have.
    pub fn owed_withdrawals(&self) -> impl Iterator<Item = SnapshotId> {
        self.index.withdrawals.iter().copied()
    }
}
