//! Snapshots and the repository.
//!
//! ```text
//! (local) --commit_requested--> Pending --committed--> Committed <--adopted from another node
//!                                  |                       |
//!                                  +--- snapshot deleted --+--withdrawn--> (forgotten)
//! ```
//!
//! An entry outlives its snapshot, so whatever may have reached the repository is taken out again.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{Decision, Event, Refusal, Snapshot, SnapshotId, State};

/// How far a snapshot has got into the repository.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Publication {
    /// Some of it may be there.
    Pending,
    /// All of it is in the repository with this ID.
    Committed(String),
}

pub(crate) fn decide_begin(state: &State, snapshot: SnapshotId) -> Result<Decision, Refusal> {
    state.snapshot(snapshot).ok_or(Refusal::NoSnapshot(snapshot))?;
    let is_new = state.publication(snapshot).is_none();
    Ok(Decision::done(Vec::from_iter(is_new.then_some(Event::CommitRequested { snapshot }))))
}

pub(crate) fn committed(state: &State, snapshot: SnapshotId, repository: String) -> Option<Event> {
    state.publication(snapshot).map(|_| Event::SnapshotCommitted { snapshot, repository })
}

pub(crate) fn withdrawn(state: &State, snapshot: SnapshotId) -> Option<Event> {
    let is_owed = state.publication(snapshot).is_some() && state.snapshot(snapshot).is_none();
    is_owed.then_some(Event::SnapshotWithdrawn { snapshot })
}

/// Takes in another node's snapshot, whose layers are new here. It displaces nothing.
pub(crate) fn decide_adopt(
    state: &State,
    mut snapshot: Box<Snapshot>,
    repository: String,
) -> Result<Decision, Refusal> {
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
        Event::SnapshotAdded { snapshot },
        Event::SnapshotCommitted { snapshot: id, repository },
    ]))
}

impl State {
    /// How far a snapshot has got into the repository.
    pub fn publication(&self, snapshot: SnapshotId) -> Option<&Publication> {
        self.stored.published.get(&snapshot)
    }

    /// The snapshots that this repository should have, and has not. The node's own templates and
    /// the steps of builds stay local.
    pub fn owed_commits(&self, repository: &str) -> impl Iterator<Item = &Snapshot> {
        let is_there =
            move |id| matches!(self.publication(id), Some(Publication::Committed(it)) if it == repository);
        self.snapshots().filter(move |snapshot| snapshot.recipe.is_none() && !is_there(snapshot.id))
    }

    /// The deleted snapshots that the repository may still have.
    pub fn owed_withdrawals(&self) -> impl Iterator<Item = SnapshotId> {
        self.stored.published.keys().copied().filter(|id| self.snapshot(*id).is_none())
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    fn owed(world: &World, repository: &str) -> (Vec<SnapshotId>, Vec<SnapshotId>) {
        let commits = world.state.owed_commits(repository).map(|snapshot| snapshot.id);
        (commits.collect(), world.state.owed_withdrawals().collect())
    }

    #[test]
    fn snapshot_deleted_in_mid_commit_is_withdrawn() {
        let mut world = World::new();
        let sandbox = world.create();
        let snapshot = world.snapshot(sandbox, None);
        world.finish(Command::BeginCommit { snapshot });
        assert_eq!(owed(&world, "a"), (vec![snapshot], vec![]));
        world.finish(Command::DeleteSnapshots { snapshots: vec![snapshot] });
        world.finish(Command::Committed { snapshot, repository: "a".into() });
        assert_eq!(owed(&world, "a"), (vec![], vec![snapshot]));
        world.finish(Command::Withdrawn { snapshot });
        assert_eq!(owed(&world, "a"), (vec![], vec![]));
    }

    #[test]
    fn adopted_snapshot_displaces_no_name_and_is_owed_only_to_another_repository() {
        let mut world = World::new();
        let (snapshot, adopt) = world.adopt_command(name("base"));
        world.finish(adopt.clone());
        assert_eq!(world.state.snapshot_named(&name("base")).unwrap().id, world.base);
        assert_eq!((owed(&world, "a").0, owed(&world, "b").0), (vec![], vec![snapshot]));
        assert_eq!(world.submit(adopt).unwrap_err(), Refusal::BadIds);
    }
}
