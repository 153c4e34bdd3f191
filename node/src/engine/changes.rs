//! Which sandboxes and snapshots have lately come or gone, by position in the journal.
//!
//! The engine writes here while it holds the durable state's lock. So whoever holds that lock to read
//! sees the state, its position and the changes up to it all at one moment.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use aenv_journal::Lsn;
use aenv_statemachine::{
    Event, MoveEvent, Sandbox, SandboxEvent, SandboxId, Snapshot, SnapshotEvent, SnapshotId, State,
};
use parking_lot::Mutex;

/// The epoch at which the node owns a sandbox, unless clients may not see it.
pub(crate) fn listed_epoch(state: &State, sandbox: &Sandbox) -> Option<u64> {
    sandbox.owner.is_client().then(|| state.epoch(sandbox.id))
}

/// What the node has of one thing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holding {
    Sandbox(SandboxId, Option<u64>),
    Template(SnapshotId, bool),
    /// It had not released this sandbox. The state forgets a release, and a late reader must not.
    Unreleased(SandboxId),
}

impl Holding {
    fn sandbox(state: &State, id: SandboxId) -> Self {
        Self::Sandbox(id, state.sandbox(id).and_then(|it| listed_epoch(state, it)))
    }

    fn template(state: &State, id: SnapshotId) -> Self {
        Self::Template(id, state.snapshot(id).is_some_and(Snapshot::is_template))
    }

    /// All that `event` may bring or take away, as it is now.
    pub(super) fn at_stake(state: &State, event: &Event) -> Vec<Self> {
        let (snapshot, name) = match event {
            Event::Sandbox(SandboxEvent::SnapshotTaken { snapshot, name, .. }) => {
                (Some(*snapshot), name.as_ref())
            }
            Event::Snapshot(SnapshotEvent::SnapshotAdded { snapshot }) => {
                (Some(snapshot.id), snapshot.name.as_ref())
            }
            Event::Snapshot(SnapshotEvent::SnapshotDeleted { snapshot }) => (Some(*snapshot), None),
            Event::Sandbox(SandboxEvent::Killed { kept, .. }) => (*kept, None),
            _ => (None, None),
        };
        let displaced = name.and_then(|name| state.snapshot_named(name)).map(|holder| holder.id);
        let templates = snapshot.into_iter().chain(displaced).map(|id| Self::template(state, id));
        let released =
            if let Event::Move(MoveEvent::MovedOut { sandbox, .. }) = event { Some(*sandbox) } else { None };
        let sandboxes = event.sandboxes().map(|id| Self::sandbox(state, id));
        sandboxes.chain(templates).chain(released.map(Self::Unreleased)).collect()
    }

    fn is_so(self, state: &State) -> bool {
        self == match self {
            Self::Sandbox(id, _) => Self::sandbox(state, id),
            Self::Template(id, _) => Self::template(state, id),
            Self::Unreleased(_) => return false,
        }
    }
}

/// What has come or gone since some position. The state says which of the two.
#[derive(Default)]
pub(crate) struct Changed {
    /// Each with the highest epoch that it had before one of its changes.
    pub(crate) sandboxes: BTreeMap<SandboxId, u64>,
    pub(crate) templates: BTreeSet<SnapshotId>,
    /// Those of the sandboxes that went to another node.
    pub(crate) released: BTreeSet<SandboxId>,
}

pub(crate) struct Changes(Mutex<Recent>);

struct Recent {
    /// What was so before each change, oldest first, under the last position of the change's batch.
    before: VecDeque<(Lsn, Holding)>,
    most: usize,
    /// Every change after this position is here.
    floor: Lsn,
    position: Lsn,
}

impl Changes {
    pub(super) fn new(position: Lsn, most: usize) -> Self {
        Self(Mutex::new(Recent { before: VecDeque::new(), most, floor: position, position }))
    }

    /// Notes those of `before` that `state` has changed, in the batch that ends at `position`.
    pub(super) fn note(&self, position: Lsn, before: Vec<Holding>, state: &State) {
        let recent = &mut *self.0.lock();
        recent.position = position;
        for holding in before.into_iter().filter(|holding| !holding.is_so(state)) {
            if recent.before.len() == recent.most
                && let Some((forgotten, _)) = recent.before.pop_front()
            {
                recent.floor = forgotten;
            }
            recent.before.push_back((position, holding));
        }
    }

    /// The durable state's position.
    pub(crate) fn position(&self) -> Lsn {
        self.0.lock().position
    }

    /// Nothing, if the changes since that position are no longer, or not yet, known.
    pub(crate) fn since(&self, seen: Lsn) -> Option<Changed> {
        let recent = self.0.lock();
        (recent.floor..=recent.position).contains(&seen).then_some(())?;
        let mut changed = Changed::default();
        for (_, holding) in recent.before.iter().rev().take_while(|(position, _)| *position > seen) {
            match *holding {
                Holding::Sandbox(id, epoch) => {
                    let highest = changed.sandboxes.entry(id).or_default();
                    *highest = epoch.unwrap_or(0).max(*highest);
                }
                Holding::Template(id, _) => drop(changed.templates.insert(id)),
                Holding::Unreleased(id) => drop(changed.released.insert(id)),
            }
        }
        Some(changed)
    }
}
