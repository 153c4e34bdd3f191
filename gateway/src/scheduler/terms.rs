//! What a scheduler is asked, and what it answers.

use aenv_protocol::cluster::{Address, Share, Status};
use serde::Deserialize;

/// How to choose among the nodes that could take a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Strategy {
    /// With a bounded preference for nodes that hold the template.
    #[default]
    LeastLoaded,
    RoundRobin,
    Random,
}

/// Work that needs a node. `scheduler.proto` describes its fields.
pub(crate) type Want = aenv_protocol::scheduler::ScheduleRequest;

/// Where work is to go.
#[derive(Debug)]
pub(crate) struct Placement {
    /// At least one, each on another node, the preferred one first. Their counts add up to the one wanted.
    pub(crate) shares: Vec<Share>,
    pub(crate) reservation: Reservation,
    /// What binds the work's idempotency key to the first share's node.
    pub(crate) claim: Option<String>,
}

/// Room that is held until it is settled, or lapses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reservation {
    pub(super) id: aenv_protocol::scheduler::Reservation,
    /// Which of a remote client's schedulers gave it.
    pub(super) via: usize,
}

/// A node, as the scheduler sees it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NodeView {
    pub(crate) address: Address,
    /// The last that it gave.
    pub(crate) status: Status,
    pub(crate) alive: bool,
    pub(crate) schedulable: bool,
    /// How many sandboxes it has, paused ones included.
    pub(crate) owned: u64,
}

impl NodeView {
    /// Whether it may be given something new, room aside.
    pub(crate) fn is_open(&self) -> bool {
        self.alive && self.schedulable && self.status.ready && !self.status.draining
    }
}

pub(super) type Result<T, E = SchedulerError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SchedulerError {
    #[error("no node has the sandbox")]
    NotFound,
    /// `node` is an ID, or the URL of a node that has never answered.
    #[error("node {node} is unreachable")]
    Unreachable { node: String },
    #[error("no node has room")]
    NoRoom,
    #[error("no node is compatible: none has the needed platform, repository and protocol version")]
    NoCompatibleNode,
    #[error("the scheduler is unavailable: {0}")]
    Unavailable(String),
}
