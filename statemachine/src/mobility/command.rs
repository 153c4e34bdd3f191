//! What can be asked and told about moves, and which rule decides it.

use super::{arrive, leave, offer, steps};
use crate::{
    Arrival, Decided, Decision, Destination, Failure, LayerId, MoveEvent, OpId, Opaque, SandboxId, State,
    Timestamp, Volatile,
};

/// A request or report about a move. The last three are the target's.
#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
pub enum MoveCommand {
    /// Hand a sandbox to another node. The operation ends with the release.
    Move { sandbox: SandboxId, op: OpId, to: Destination },
    /// The target has answered an offer: it would take the sandbox, or else `refusal` says why not.
    Offered { sandbox: SandboxId, op: OpId, refusal: Option<Failure> },
    /// A parcel is in the repository, or else `failure` says why not.
    Packed { op: OpId, ahead: bool, failure: Option<Failure> },
    /// A released sandbox is in its new owner's journal. With a `failure`, it did not start there.
    Confirmed { sandbox: SandboxId, op: OpId, failure: Option<Failure> },
    /// Nothing of an operation's moves is in the repository any more.
    Cleared { op: OpId },
    /// Keep `parcel` for another node's sandbox, and room for `memory_mib` if it is to run on arrival.
    Expect { sandbox: SandboxId, op: OpId, memory_mib: Option<u32>, parcel: Option<Opaque> },
    /// An offer has come to nothing.
    Retract { sandbox: SandboxId, op: OpId },
    /// Take a sandbox that was released to this node. Its layers are in place, and new unless `shared`.
    Arrive { op: OpId, arrival: Box<Arrival>, shared: Vec<LayerId> },
}

impl MoveCommand {
    pub(crate) fn decide(self, state: &State, volatile: &mut Volatile, now: Timestamp) -> Decided {
        match self {
            Self::Move { sandbox, op, to } => leave::decide(state, sandbox, op, to),
            Self::Offered { sandbox, op, refusal: None } => steps::offered(state, volatile, now, sandbox, op),
            Self::Offered { sandbox, op, refusal: Some(why) } => {
                leave::abandon(state, sandbox, op, why).map(Decision::done)
            }
            Self::Packed { op, ahead, failure } => steps::packed(state, volatile, op, ahead, failure),
            Self::Confirmed { sandbox, op, failure } => {
                Decision::report(leave::confirm(state, sandbox, op, failure))
            }
            Self::Cleared { op } => {
                let cleared = MoveEvent::MoveCleared { op };
                Decision::report(cleared.is_possible(state).then_some(cleared))
            }
            Self::Expect { sandbox, op, memory_mib, parcel } => {
                offer::expect(state, volatile, now, sandbox, op, memory_mib, parcel)
            }
            Self::Retract { sandbox, op } => Ok(offer::retract(volatile, sandbox, op)),
            Self::Arrive { op, arrival, shared } => arrive::decide(state, volatile, op, arrival, &shared),
        }
    }
}
