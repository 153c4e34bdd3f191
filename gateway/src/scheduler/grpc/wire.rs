//! Between the scheduler's terms and their protobuf messages.

use aenv_protocol::{
    cluster::{Address, Share},
    scheduler::{self as pb, refusal::Reason},
};
use prost::Message;
use tonic::{Code, Status};

use crate::scheduler::{NodeView, Placement, Reservation, SchedulerError};

pub(super) fn write_address(Address { node, url }: Address) -> Option<pb::Address> {
    Some(pb::Address { node, url })
}

pub(super) fn read_address(address: Option<pb::Address>) -> Option<Address> {
    address.map(|pb::Address { node, url }| Address { node, url })
}

impl From<Placement> for pb::ScheduleResponse {
    fn from(Placement { shares, reservation, claim }: Placement) -> Self {
        let share = |Share { to, count }| pb::Share { to: write_address(to), count };
        Self { shares: shares.into_iter().map(share).collect(), reservation: Some(reservation.id), claim }
    }
}

pub(super) fn read_placement(answer: pb::ScheduleResponse, via: usize) -> Option<Placement> {
    let share = |pb::Share { to, count }| Some(Share { to: read_address(to)?, count });
    let shares: Vec<_> = answer.shares.into_iter().map(share).collect::<Option<_>>()?;
    let reservation = Reservation { id: answer.reservation?, via };
    (!shares.is_empty()).then_some(Placement { shares, reservation, claim: answer.claim })
}

impl From<NodeView> for pb::Node {
    fn from(NodeView { address, status, alive, schedulable, owned }: NodeView) -> Self {
        let status = serde_json::to_string(&status).expect("a status is JSON");
        Self { address: write_address(address), status, alive, schedulable, owned }
    }
}

pub(super) fn read_node(node: pb::Node) -> Option<NodeView> {
    let pb::Node { address, status, alive, schedulable, owned } = node;
    let status = serde_json::from_str(&status).ok()?;
    Some(NodeView { address: read_address(address)?, status, alive, schedulable, owned })
}

impl From<SchedulerError> for Status {
    fn from(error: SchedulerError) -> Self {
        let message = error.to_string();
        let (code, reason, subject) = match error {
            SchedulerError::NotFound => (Code::NotFound, Reason::NotFound, String::new()),
            SchedulerError::Unreachable { node } => (Code::Unavailable, Reason::Unreachable, node),
            SchedulerError::NoRoom => (Code::ResourceExhausted, Reason::NoRoom, String::new()),
            SchedulerError::NoCompatibleNode => {
                (Code::FailedPrecondition, Reason::NoCompatibleNode, String::new())
            }
            SchedulerError::Unavailable(why) => (Code::Unavailable, Reason::Unavailable, why),
        };
        let details = pb::Refusal { reason: reason.into(), subject }.encode_to_vec();
        Self::with_details(code, message, details.into())
    }
}

/// The scheduler's own answer, if that is what this is. The transport uses the same codes.
pub(super) fn read_refusal(status: &Status) -> Option<SchedulerError> {
    let refusal = pb::Refusal::decode(Some(status.details()).filter(|it| !it.is_empty())?).ok()?;
    Some(match refusal.reason() {
        Reason::NotFound => SchedulerError::NotFound,
        Reason::Unreachable => SchedulerError::Unreachable { node: refusal.subject },
        Reason::NoRoom => SchedulerError::NoRoom,
        Reason::NoCompatibleNode => SchedulerError::NoCompatibleNode,
        Reason::Unavailable => SchedulerError::Unavailable(refusal.subject),
    })
}
