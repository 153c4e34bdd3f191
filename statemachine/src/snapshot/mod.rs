//! Snapshots: saved guests that outlive their source. A template is a named one.

pub(crate) mod tags;

use std::collections::BTreeSet;

use crate::{
    Answer, BuildId, Context, Decided, Decision, Finished, Image, NetworkPolicy, OpId, Outcome, Owner,
    Refusal, SandboxId, Sealed, SnapshotId, State, Timestamp, is_default,
};

/// A name and a tag, which together point at one snapshot.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display, serde_with::SerializeDisplay,
)]
#[display("{name}:{tag}")]
pub struct SnapshotName {
    pub name: String,
    pub tag: String,
}

impl<'de> serde::Deserialize<'de> for SnapshotName {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <String as serde::Deserialize>::deserialize(deserializer)?;
        let (name, tag) = text.split_once(':').ok_or_else(|| serde::de::Error::custom("a name has a tag"))?;
        Ok(Self { name: name.into(), tag: tag.into() })
    }
}

/// A saved guest that sandboxes can start from.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub name: Option<SnapshotName>,
    /// The sandbox it was taken from.
    pub source: SandboxId,
    pub created_at: Timestamp,
    pub image: Image,
    /// The source's environment.
    pub env: Option<Sealed>,
    /// Its source's owner, unless a build or a tag has made it a client's.
    pub owner: Owner,
    /// Its image's settings.
    pub context: Option<Box<Context>>,
    /// The build that made it.
    pub build: Option<BuildId>,
    /// Its source's, which its sandboxes have unless their create gives another.
    #[serde(skip_serializing_if = "is_default")]
    pub network: NetworkPolicy,
}

impl Snapshot {
    /// A snapshot with no name or settings.
    pub fn new(id: SnapshotId, source: SandboxId, created_at: Timestamp, image: Image) -> Self {
        let (owner, network) = (Owner::Client, NetworkPolicy::default());
        Self {
            id,
            name: None,
            source,
            created_at,
            image,
            env: None,
            owner,
            context: None,
            build: None,
            network,
        }
    }

    /// Whether clients can start it, as they cannot the step of a build.
    pub fn is_template(&self) -> bool {
        self.owner.is_client() || self.name.is_some()
    }

    fn refuse_built_in(&self) -> Result<(), Refusal> {
        let name = self.name.as_ref().filter(|_| !self.owner.is_client());
        name.map_or(Ok(()), |it| Err(Refusal::BuiltIn(it.name.clone())))
    }

    /// Whether it is a build's result that had lost its last tag at `created_at`. Workers that chose
    /// that build still start it by its ID.
    pub fn is_retained(&self) -> bool {
        self.name.as_ref().zip(self.build).is_some_and(|(name, build)| name.tag.parse().ok() == Some(build))
    }
}

/// An event's JSON calls a snapshot's ID `snapshot`, as every other event does.
fn as_event<S: serde::Serializer>(of: &Snapshot, serializer: S) -> Result<S::Ok, S::Error> {
    use serde::ser::SerializeStruct;
    let mut fields = serializer.serialize_struct("Snapshot", 5)?;
    fields.serialize_field("snapshot", &of.id)?;
    fields.serialize_field("name", &of.name)?;
    fields.serialize_field("source", &of.source)?;
    fields.serialize_field("build", &of.build)?;
    fields.serialize_field("image", &of.image)?;
    fields.end()
}

#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
pub enum SnapshotCommand {
    /// Give a snapshot's guest more names, in place of their holders. The new IDs derive from `seed`.
    Tag { snapshot: SnapshotId, seed: OpId, names: Vec<SnapshotName> },
    /// Delete those that exist of these snapshots, and of the holders of these names.
    Delete { snapshots: Vec<SnapshotId>, names: Vec<SnapshotName> },
}

/// The beginning or end of a snapshot that is no transition of a sandbox.
#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SnapshotEvent {
    /// A snapshot that was built, tagged or adopted exists, in place of any other of its name.
    SnapshotAdded {
        #[serde(flatten, serialize_with = "as_event")]
        snapshot: Box<Snapshot>,
    },
    /// A snapshot is deleted. Sandboxes started from it keep its layers.
    SnapshotDeleted { snapshot: SnapshotId },
}

impl SnapshotCommand {
    pub(crate) fn decide(self, state: &State, now: Timestamp) -> Decided {
        match self {
            Self::Tag { snapshot, seed, mut names } => {
                let original = state.snapshot(snapshot).ok_or(Refusal::NoSnapshot(snapshot))?;
                names.retain(|name| original.name.as_ref() != Some(name));
                tags::copies(state, now, original, seed, names).map(Decision::done)
            }
            Self::Delete { snapshots, names } => {
                let named = names.iter().filter_map(|name| state.snapshot_named(name));
                decide_delete(snapshots.into_iter().filter_map(|id| state.snapshot(id)).chain(named))
            }
        }
    }
}

/// All or none.
pub(crate) fn decide_delete<'a>(snapshots: impl Iterator<Item = &'a Snapshot>) -> Decided {
    let ids: BTreeSet<_> =
        snapshots.map(|it| it.refuse_built_in().map(|()| it.id)).collect::<Result<_, _>>()?;
    let events = ids.iter().map(|&snapshot| SnapshotEvent::SnapshotDeleted { snapshot });
    Ok(Decision {
        answer: Answer::Now(Outcome::Deleted(ids.iter().copied().collect())),
        ..Decision::done(events)
    })
}

impl SnapshotEvent {
    pub(crate) fn is_possible(&self, state: &State) -> bool {
        match self {
            Self::SnapshotAdded { snapshot } => state.snapshot(snapshot.id).is_none(),
            Self::SnapshotDeleted { snapshot } => state.snapshot(*snapshot).is_some(),
        }
    }

    pub(crate) fn apply(&self, state: &mut State, _: Timestamp) -> Finished {
        match self {
            Self::SnapshotAdded { snapshot } => state.insert_snapshot((**snapshot).clone()),
            Self::SnapshotDeleted { snapshot } => state.remove_snapshot(*snapshot),
        }
        None
    }
}

impl State {
    pub(crate) fn refuse_built_in(&self, name: &SnapshotName) -> Result<(), Refusal> {
        self.snapshot_named(name).map_or(Ok(()), Snapshot::refuse_built_in)
    }
}
