//! Moving names from one snapshot to another.

use std::collections::BTreeMap;

use crate::{BuildId, Event, OpId, Owner, Refusal, Snapshot, SnapshotEvent, SnapshotName, State, Timestamp};

/// A tag is a snapshot of its own, which shares every layer with the one it was made from.
pub(crate) fn copies(
    state: &State,
    now: Timestamp,
    original: &Snapshot,
    seed: OpId,
    names: impl IntoIterator<Item = SnapshotName>,
) -> Result<Vec<Event>, Refusal> {
    let names = Vec::from_iter(names);
    let tags = names.iter().map(|name| (original, name.clone()));
    let copy = |(n, (original, name)): (_, (&Snapshot, _))| {
        state.refuse_built_in(&name)?;
        let id = seed.nth(n).snapshot();
        let snapshot =
            Snapshot { id, name: Some(name), created_at: now, owner: Owner::Client, ..original.clone() };
        Ok(SnapshotEvent::SnapshotAdded { snapshot: Box::new(snapshot) }.into())
    };
    // The retained ones have the lower IDs, and so reach a repository before their tags move there.
    untagged(state, original, &names).into_iter().chain(tags).enumerate().map(copy).collect()
}

/// The builds' results that have no tag left once `names` point at `target`, with the names to retain them by.
fn untagged<'a>(
    state: &'a State,
    target: &Snapshot,
    names: &[SnapshotName],
) -> Vec<(&'a Snapshot, SnapshotName)> {
    let displaced = names.iter().filter_map(|name| state.snapshot_named(name));
    let mut losers = BTreeMap::from_iter(displaced.filter_map(|it| Some((it.build?, it))));
    let keeps_tag =
        |it: &Snapshot| !it.is_retained() && it.name.as_ref().is_some_and(|it| !names.contains(it));
    losers.retain(|build, _| target.build != Some(*build) && !state.results(*build).any(keeps_tag));
    let retained = |(build, it): (BuildId, &'a Snapshot)| {
        Some((it, SnapshotName { name: it.name.as_ref()?.name.clone(), tag: build.to_string() }))
    };
    losers.into_iter().filter_map(retained).collect()
}
