//! Snapshots: saved guests that outlive their source. A template is a named one.

use std::fmt;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{Decision, Event, Image, Refusal, SandboxId, Sealed, SnapshotId, State, Timestamp};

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

/// A saved guest that sandboxes can start from.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
