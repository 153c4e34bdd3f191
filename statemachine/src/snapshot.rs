//! Snapshots: saved guests that outlive their source. A template is a named one.

use std::{collections::BTreeMap, fmt};

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    BuildId, Context, Decision, Event, Image, OpId, Refusal, SandboxId, Sealed, SnapshotId, State, Timestamp,
};

/// A name and a tag, which together point at one snapshot.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotName {
    /// The part before the colon.
    pub name: String,
    /// The part after it.
    pub tag: String,
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.tag)
    }
}

impl serde::Serialize for SnapshotName {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for SnapshotName {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <String as serde::Deserialize>::deserialize(deserializer)?;
        let (name, tag) = text.split_once(':').ok_or_else(|| serde::de::Error::custom("a name has a tag"))?;
        Ok(Self { name: name.into(), tag: tag.into() })
    }
}

/// A saved guest that sandboxes can start from.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Its ID.
    pub id: SnapshotId,
    /// Its name, if it was given one.
    pub name: Option<SnapshotName>,
    /// The sandbox it was taken from.
    pub source: SandboxId,
    /// When.
    pub created_at: Timestamp,
    /// The guest.
    pub image: Image,
    /// The source's environment.
    pub env: Option<Sealed>,
    /// For a template that the node built, a fingerprint of what went into it.
    pub recipe: Option<String>,
    /// Its image's settings.
    pub context: Option<Box<Context>>,
    /// The build that made it.
    pub build: Option<BuildId>,
}

impl Snapshot {
    /// A snapshot with no name or settings.
    pub fn new(id: SnapshotId, source: SandboxId, created_at: Timestamp, image: Image) -> Self {
        Self {
            id,
            name: None,
            source,
            created_at,
            image,
            env: None,
            recipe: None,
            context: None,
            build: None,
        }
    }

    /// Whether it is a build's result that had lost its last tag at `created_at`. Workers that chose
    /// that build still start it by its ID.
    pub fn is_retained(&self) -> bool {
        self.name.as_ref().zip(self.build).is_some_and(|(name, build)| name.tag.parse().ok() == Some(build))
    }
}

/// An event's JSON calls a snapshot's ID `snapshot`, as every other event does.
pub(crate) fn as_event<S: serde::Serializer>(of: &Snapshot, serializer: S) -> Result<S::Ok, S::Error> {
    use serde::ser::SerializeStruct;
    let mut fields = serializer.serialize_struct("Snapshot", 5)?;
    fields.serialize_field("snapshot", &of.id)?;
    fields.serialize_field("name", &of.name)?;
    fields.serialize_field("source", &of.source)?;
    fields.serialize_field("build", &of.build)?;
    fields.serialize_field("image", &of.image)?;
    fields.end()
}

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
        let snapshot = Snapshot { id, name: Some(name), created_at: now, recipe: None, ..original.clone() };
        Ok(Event::SnapshotAdded { snapshot: Box::new(snapshot) })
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
    losers.retain(|build, _| {
        target.build != Some(*build) && !state.snapshots().any(|it| it.build == Some(*build) && keeps_tag(it))
    });
    let retained = |(build, it): (BuildId, &'a Snapshot)| {
        Some((it, SnapshotName { name: it.name.as_ref()?.name.clone(), tag: build.to_string() }))
    };
    losers.into_iter().filter_map(retained).collect()
}

pub(crate) fn decide_tag(
    state: &State,
    now: Timestamp,
    id: SnapshotId,
    seed: OpId,
    mut names: Vec<SnapshotName>,
) -> Result<Decision, Refusal> {
    let original = state.snapshot(id).ok_or(Refusal::NoSnapshot(id))?;
    names.retain(|name| original.name.as_ref() != Some(name));
    copies(state, now, original, seed, names).map(Decision::done)
}

impl State {
    pub(crate) fn refuse_built_in(&self, name: &SnapshotName) -> Result<(), Refusal> {
        let built_in = self.snapshot_named(name).filter(|holder| holder.recipe.is_some());
        built_in.map_or(Ok(()), |_| Err(Refusal::BuiltIn(name.name.clone())))
    }
}

pub(crate) fn decide_delete(state: &State, snapshots: Vec<SnapshotId>) -> Result<Decision, Refusal> {
    for &id in &snapshots {
        let snapshot = state.snapshot(id).ok_or(Refusal::NoSnapshot(id))?;
        if let (Some(name), Some(_)) = (&snapshot.name, &snapshot.recipe) {
            return Err(Refusal::BuiltIn(name.name.clone()));
        }
    }
    let events: Vec<_> = snapshots.into_iter().map(|snapshot| Event::SnapshotDeleted { snapshot }).collect();
    Ok(Decision::done(events))
}
