//! What the journal records. The JSON of these types is the audit log's.

use crate::{
    BuildEvent, CommitEvent, HostEvent, MoveEvent, Owner, PackEvent, PauseCause, SandboxEvent, SandboxId,
    SnapshotEvent, Timestamp,
};

/// One entry of the journal.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub at: Timestamp,
    pub actor: Actor,
    /// Whose the sandbox or snapshot is that it is about.
    pub owner: Owner,
    pub event: Event,
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Actor {
    /// The node itself: its timer, its executors, its shutdown.
    Node,
    /// A client of the API.
    Client {
        /// The name, never the value, of its API key.
        key: String,
        /// Its address.
        peer: String,
    },
}

/// A transition. Each `...Requested` is durable before anything is touched, and each result is
/// durable, with the files it names, before a client hears of it.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq, derive_more::From)]
#[serde(untagged)]
pub enum Event {
    Sandbox(SandboxEvent),
    Snapshot(SnapshotEvent),
    Commit(CommitEvent),
    Build(BuildEvent),
    Move(MoveEvent),
    Host(HostEvent),
    Pack(PackEvent),
}

impl Event {
    /// The event's name, as in its JSON form.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Sandbox(it) => it.into(),
            Self::Snapshot(it) => it.into(),
            Self::Commit(it) => it.into(),
            Self::Build(it) => it.into(),
            Self::Move(it) => it.into(),
            Self::Host(it) => it.into(),
            Self::Pack(it) => it.into(),
        }
    }

    /// The sandbox that the event is about, and the children of a fork once they exist.
    pub fn sandboxes(&self) -> impl Iterator<Item = SandboxId> {
        let (own, children) = match self {
            Self::Sandbox(SandboxEvent::Forked { sandbox, children, .. }) => (Some(*sandbox), &children[..]),
            Self::Sandbox(it) => (Some(it.sandbox()), &[][..]),
            Self::Move(it) => (it.sandbox(), &[][..]),
            _ => (None, &[][..]),
        };
        own.into_iter().chain(children.iter().copied())
    }

    /// Whether it begins work that nobody waits for, and that a full disk should put off.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Sandbox(SandboxEvent::PauseRequested { cause: PauseCause::Expired, .. }))
    }
}
