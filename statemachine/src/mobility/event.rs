//! What happens in a move, and which transition each event is.

use super::{arrive, leave, spread};
use crate::{Afterwards, Arrival, Destination, Failure, Finished, OpId, Phase, SandboxId, State, Timestamp};

/// A step of a move, on its source or its target.
#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MoveEvent {
    /// A move begins. The sandbox goes on as it was.
    MoveRequested { sandbox: SandboxId, op: OpId, to: Destination },
    /// A paused sandbox is held for its move. A running one is, from the move's own `Paused`.
    MoveHeld { sandbox: SandboxId, op: OpId },
    /// The sandbox stays here. If the move had paused it, it now resumes.
    MoveFailed { sandbox: SandboxId, op: OpId, failure: Failure },
    /// The node that the sandbox goes to has another URL.
    MoveReaddressed { sandbox: SandboxId, op: OpId, url: String },
    /// The release: the sandbox is no longer this node's, and node `to` alone may take it, at `epoch`.
    MovedOut { sandbox: SandboxId, op: OpId, epoch: u64, to: String, serial: u64 },
    /// A fork names this child, though its node has not yet confirmed it.
    MoveOverdue { sandbox: SandboxId, op: OpId },
    /// The new owner has journalled the sandbox. With a `failure`, it did not start there.
    MoveConfirmed { sandbox: SandboxId, op: OpId, failure: Option<Failure> },
    /// Nothing of an operation's moves is in the repository any more.
    MoveCleared { op: OpId },
    /// A sandbox has come from another node. Unless it was paused there, it now starts.
    MovedIn {
        op: OpId,
        #[serde(flatten)]
        arrival: Box<Arrival>,
    },
}

impl MoveEvent {
    pub fn sandbox(&self) -> Option<SandboxId> {
        match self {
            Self::MoveRequested { sandbox, .. }
            | Self::MoveHeld { sandbox, .. }
            | Self::MoveFailed { sandbox, .. }
            | Self::MoveReaddressed { sandbox, .. }
            | Self::MovedOut { sandbox, .. }
            | Self::MoveOverdue { sandbox, .. }
            | Self::MoveConfirmed { sandbox, .. } => Some(*sandbox),
            Self::MovedIn { arrival, .. } => Some(arrival.passport.sandbox),
            Self::MoveCleared { .. } => None,
        }
    }

    pub(crate) fn is_possible(&self, state: &State) -> bool {
        let phase = |id, op| leave::intended(state, id, op).ok().map(|it| &it.phase);
        let open = |id, op| state.move_of(id).filter(|it| it.op == op);
        match *self {
            Self::MoveRequested { sandbox, .. } => {
                state.settled(sandbox).is_ok() && state.move_of(sandbox).is_none()
            }
            Self::MoveHeld { sandbox, op } => phase(sandbox, op) == Some(&Phase::Paused),
            Self::MoveFailed { sandbox, op, .. } => phase(sandbox, op).is_some(),
            Self::MoveReaddressed { sandbox, op, .. } => open(sandbox, op).is_some(),
            Self::MovedOut { sandbox, op, .. } => matches!(phase(sandbox, op), Some(Phase::Moving { .. })),
            Self::MoveOverdue { sandbox, op } | Self::MoveConfirmed { sandbox, op, .. } => {
                open(sandbox, op).is_some_and(|it| it.departure.is_some())
            }
            Self::MoveCleared { op } => {
                state.stored.mobility.parcels.contains(&op) && state.moves().all(|it| it.op != op)
            }
            Self::MovedIn { ref arrival, .. } => {
                state.sandbox(arrival.passport.sandbox).is_none() && !state.has_taken(&arrival.release)
            }
        }
    }

    pub(crate) fn apply(&self, state: &mut State, at: Timestamp) -> Finished {
        match *self {
            Self::MoveHeld { sandbox, op } => {
                return state.enter(sandbox, Phase::Moving { op, afterwards: Afterwards::Rest });
            }
            Self::MoveFailed { sandbox, op, ref failure } => {
                return leave::failed(state, at, sandbox, op, failure);
            }
            Self::MovedOut { sandbox, op, serial, .. } => {
                return leave::moved_out(state, sandbox, op, serial);
            }
            Self::MoveOverdue { sandbox, op } => return spread::overdue(state, at, sandbox, op),
            Self::MoveConfirmed { sandbox, op, ref failure } => {
                return leave::confirmed(state, at, sandbox, op, failure.as_ref());
            }
            Self::MoveRequested { sandbox, op, ref to } => state.open_move(sandbox, op, to),
            Self::MoveReaddressed { sandbox, ref url, .. } => {
                state.stored.mobility.moves.get_mut(&sandbox)?.to.url.clone_from(url)
            }
            Self::MoveCleared { op } => _ = state.stored.mobility.parcels.remove(&op),
            Self::MovedIn { op, ref arrival } => arrive::moved_in(state, at, op, arrival),
        }
        None
    }
}
