//! The rules of a sandbox's life, as a pure reducer: no I/O, clock, randomness or threads.
//!
//! [`decide`] turns a [`Command`] into events or refuses it. [`apply`] folds an event into the
//! [`State`] and cannot fail, so replaying a journal always gives the state that wrote it.
//! What must happen in the world is read off the state with [`State::owed`], which makes
//! recovery the normal path.
//!
//! ```text
//!             +--> Snapshotting, Forking --+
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

mod build;
mod codec;
mod command;
mod context;
mod effect;
mod event;
mod ids;
mod image;
mod invariants;
mod mobility;
mod modules;
mod occupancy;
mod outcome;
mod publish;
mod receipt;
mod reducer;
mod sandbox;
mod snapshot;
mod state;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

pub use build::{Build, BuildStatus, Order, Product};
pub use codec::{DecodeError, FORMAT_VERSION};
pub use command::{Command, Refusal, Source};
pub use context::{Context, Drive};
pub use effect::{Capture, Effect, Launch};
pub use event::{Actor, EndReason, Event, PauseCause, Record};
pub use ids::{BadId, BuildId, OpId, SandboxId, Seconds, SnapshotId, Timestamp, VmId};
pub use image::{Disk, Image, LayerId, Machine, Memory, Part, VmmStamp};
pub use mobility::{Afterwards, Departure, Destination, Move, Passport, Release, arrive::Arrival};
pub use occupancy::Occupancy;
pub use outcome::{Answer, Child, Decision, Failure, FailureKind, Outcome, Summary};
pub use publish::Publication;
pub use receipt::Idempotency;
pub use reducer::{apply, decide};
pub use sandbox::{
    OnTimeout, Phase, Sandbox, Sealed, Spec, Template,
    compact::Stretch,
    network::{Egress, Ingress},
};
pub use snapshot::{Snapshot, SnapshotName};
pub use state::State;
