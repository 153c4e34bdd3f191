//! Moving a sandbox to another node, with never two owners and never none.
//!
//! ```text
//!           move_requested    pause, or move_held     moved_out            move_confirmed
//! source:   -------------> intended -----------> held ---------> departed ---------------> (forgotten)
//!                              |                  |                  |  repeated until confirmed
//!                              +-- move_failed ---+                  v
//! target:                        (as it was)                      moved_in
//! ```
//!
//! `moved_out` is the release. Before it the source owns the sandbox and may give up. After it
//! the sandbox is the target's, whether or not the target knows yet, and nothing takes that back.

pub(crate) mod arrive;
mod command;
mod event;
pub(crate) mod leave;
mod offer;
pub(crate) mod spread;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use arrive::Arrival;
pub(crate) use arrive::Taken;
pub use command::MoveCommand;
pub use event::MoveEvent;
pub(crate) use leave::fail_interrupted;
pub(crate) use offer::lapse;
pub use steps::MoveEffect;
pub(crate) use steps::{Progress, decide_timer, due, follow, owed, owed_parcel};

use crate::{Image, LayerId, OpId, SandboxId, Seconds, Spec, State, Summary, Template, Timestamp};

/// The node that a sandbox goes to.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// Its ID. No other node may take the sandbox.
    pub node: String,
    pub url: String,
}

/// What becomes of a sandbox when its move is over.
#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Afterwards {
    /// It stays paused.
    Rest,
    /// It runs on, for the time that it had left when it was paused.
    Resume,
    /// It is a fork's child, and starts for the first time, with this lifetime.
    Start(Seconds),
}

/// All that goes with a sandbox but its image.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Passport {
    pub sandbox: SandboxId,
    /// Its epoch at its destination.
    pub epoch: u64,
    /// What it, or its ancestor, was created from.
    pub template: Option<Template>,
    pub spec: Spec,
    pub created_at: Timestamp,
    /// When it was to expire.
    pub deadline: Timestamp,
    pub paused_at: Option<Timestamp>,
    /// Whether it runs on arrival.
    pub afterwards: Afterwards,
}

/// One sandbox's move from this node.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub sandbox: SandboxId,
    /// The operation, which names its parcel in the repository. A fork's children share one.
    pub op: OpId,
    /// Its next owner.
    pub to: Destination,
    /// Present from the release on.
    pub departure: Option<Box<Departure>>,
}

/// A sandbox that has been released, and that its new owner has not yet confirmed.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Departure {
    /// Higher than that of every earlier release by this node.
    pub serial: u64,
    /// What its new owner is told.
    pub passport: Passport,
    /// Its layers here, which are kept until the confirmation.
    pub image: Image,
}

impl Departure {
    pub(crate) fn summary(&self) -> Summary {
        let Passport { sandbox, template, spec, .. } = &self.passport;
        Summary { id: *sandbox, template: template.clone(), machine: self.image.machine, secure: spec.secure }
    }
}

/// Names a release, so that its target takes it once.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Release {
    /// The ID of the node that made it.
    pub from: String,
    /// As in [`Departure`].
    pub serial: u64,
    /// The target has confirmed all of that node's releases to it below this serial.
    pub confirmed_below: u64,
}

/// The part of the stored state that is about moves.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mobility {
    /// Of the sandboxes here that have moved.
    pub(crate) epochs: BTreeMap<SandboxId, u64>,
    pub(crate) moves: BTreeMap<SandboxId, Move>,
    /// The operations that may have something in the repository.
    pub(crate) parcels: BTreeSet<OpId>,
    pub(crate) last_serial: u64,
    /// By the node that they came from.
    pub(crate) taken: BTreeMap<String, Taken>,
}

impl Mobility {
    pub(crate) fn layers(&self) -> impl Iterator<Item = LayerId> {
        self.moves.values().flat_map(|it| &it.departure).flat_map(|departure| departure.image.layers())
    }
}

impl State {
    /// How often a sandbox that is here has moved.
    pub fn epoch(&self, sandbox: SandboxId) -> u64 {
        self.stored.mobility.epochs.get(&sandbox).copied().unwrap_or_default()
    }

    /// A sandbox's move from this node, until it fails or is confirmed.
    pub fn move_of(&self, sandbox: SandboxId) -> Option<&Move> {
        self.stored.mobility.moves.get(&sandbox)
    }

    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.stored.mobility.moves.values()
    }

    /// Where a sandbox has been released to, until that node has confirmed it.
    pub fn departure(&self, sandbox: SandboxId) -> Option<(&Destination, &Departure)> {
        self.move_of(sandbox).and_then(|it| Some((&it.to, it.departure.as_deref()?)))
    }

    /// The operations that owe moves, or else the removal of their parcels from the repository.
    pub fn parcels(&self) -> impl Iterator<Item = OpId> {
        self.stored.mobility.parcels.iter().copied()
    }

    pub(crate) fn open_move(&mut self, sandbox: SandboxId, op: OpId, to: &Destination) {
        let mobility = &mut self.stored.mobility;
        mobility.parcels.insert(op);
        mobility.moves.insert(sandbox, Move { sandbox, op, to: to.clone(), departure: None });
    }
}
