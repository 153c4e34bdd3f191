//! The rules of every resource, as a pure reducer: no I/O, clock, randomness or threads.
//!
//! [`Live::decide`] turns a [`Command`] into events or refuses it. [`apply`] folds an event into the
//! [`State`], so replaying a journal always gives the state that wrote it. What must happen in the
//! world, and when, is read off the state with [`Live::owed`] and [`Live::due`], which makes recovery
//! the normal path.
//!
//! Each folder is one resource, with its commands, events, state, rules and effects. The files
//! beside them are what they share. A sandbox's life:
//!
//! ```text
//!             +--> Snapshotting, Forking --+       or Sleeping, and later Waking
//!             |                            |
//! Creating -> Running <--------------------+       any settled state -> Killing -> (ended)
//!             |   ^ \
//!       Pausing   |  +--> Rewinding
//!             |   |          |
//!        Paused -> Resuming <+
//! ```
//!
//! An ended sandbox leaves the state. Its history stays in the journal. So does one that is
//! released to another node, from `Moving`, which it enters when it is paused.

mod answers;
mod build;
mod command;
mod commit;
mod context;
mod event;
mod format;
mod host;
mod ids;
mod image;
mod invariants;
mod lane;
mod live;
mod mobility;
mod modules;
mod outcome;
mod owner;
mod packing;
mod receipt;
mod reducer;
mod released;
mod retry;
mod sandbox;
mod snapshot;
mod state;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

pub use build::{
    Build, BuildCommand, BuildEffect, BuildEvent, BuildPolicy, BuildStatus, IMAGE_PREFIX, Identity, Order,
    Product, RESIZED_PREFIX, Wait, is_inspects, is_on_demand,
};
pub(crate) use command::Decided;
pub use command::{Command, Refusal};
pub use commit::{CommitCommand, CommitEffect, CommitEvent, Publication};
pub use context::{Context, Drive};
pub use event::{Actor, Event, Record};
pub use format::{DecodeError, Decoded, Envelope};
pub use host::{HostCommand, HostEvent, LARGE_MIB, Lull, NoRoom, Policy, Room, Usage, occupancy::Occupancy};
pub use ids::{BadId, BuildId, Millis, OpId, RecipeId, SandboxId, Seconds, SnapshotId, Timestamp, VmId};
pub use image::{Disk, Image, LayerId, Machine, Memory, Part, VmmStamp};
pub use lane::{Effect, Lane, Owed, Round};
pub(crate) use live::Volatile;
pub use live::{Live, Opaque};
pub use mobility::{
    Afterwards, Arrival, Departure, Destination, Move, MoveCommand, MoveEffect, MoveEvent, Passport, Release,
};
pub(crate) use outcome::Decision;
pub use outcome::{Answer, Child, Failure, FailureKind, Outcome, Summary};
pub use owner::Owner;
pub use packing::{PackCommand, PackEvent, ToPack};
pub use receipt::Idempotency;
pub(crate) use reducer::Finished;
pub use reducer::{Impossible, apply};
pub use retry::{Backoff, Retry};
pub use sandbox::{
    OnTimeout, Phase, Sandbox, Sealed, Spec, Template,
    command::{SandboxCommand, Source},
    compact::Stretch,
    effect::{Capture, Launch, SandboxEffect},
    event::{EndReason, PauseCause, SandboxEvent},
    incident::{Incident, IncidentCause},
    network::{Egress, Ingress, NetworkPolicy},
    sleep::Idle,
};
pub use snapshot::{Snapshot, SnapshotCommand, SnapshotEvent, SnapshotName};
pub use state::State;

/// An audit export is checked against the journal, so a field that an event gains is left out of its
/// JSON while it has its default.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
