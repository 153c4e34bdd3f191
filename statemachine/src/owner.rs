//! Whose a sandbox or snapshot is. What is not a client's is hidden from clients, and ends with its owner.

use crate::{BuildId, Event, RecipeId, SandboxEvent, SnapshotEvent, State};

/// Who a sandbox runs for. Its snapshots and children have the same owner.
#[derive(serde::Serialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[serde(tag = "type", content = "id", rename_all = "snake_case")]
pub enum Owner {
    #[default]
    Client,
    /// The making of the built-in template, from these ingredients.
    Base(RecipeId),
    /// A template's build. Its snapshots outlast it, as the cache of steps.
    Build(BuildId),
    /// The flushing of a snapshot's disks, for use without its memory.
    Flush,
}

impl Owner {
    /// Whether clients may see and use what it owns.
    pub fn is_client(self) -> bool {
        self == Self::Client
    }
}

impl State {
    /// The owner of what an event is about, before it is applied.
    pub fn owner_of(&self, event: &Event) -> Owner {
        match event {
            Event::Sandbox(SandboxEvent::CreateRequested { owner, .. }) => Some(*owner),
            Event::Sandbox(it) => self.sandbox(it.sandbox()).map(|it| it.owner),
            Event::Snapshot(SnapshotEvent::SnapshotDeleted { snapshot }) => {
                self.snapshot(*snapshot).map(|it| it.owner)
            }
            _ => None,
        }
        .unwrap_or_default()
    }
}
