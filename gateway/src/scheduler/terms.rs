//! What a scheduler is asked, and what it answers.

use aenv_protocol::cluster::{Address, Platform, Share, Status};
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

/// Work that needs a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Want {
    /// As the client named it.
    pub(crate) template: Option<String>,
    /// Of each sandbox. Without it, the template's, or else the node's default.
    pub(crate) memory_mib: Option<u64>,
    /// What the saved memory of a sandbox needs.
    pub(crate) platform: Option<Platform>,
    /// How many sandboxes. With 0, as for a build, one node is chosen and no room is needed.
    pub(crate) count: u32,
    /// A node that is filled first.
    pub(crate) prefer: Option<String>,
    /// For a move, a resume or a fork, the sandbox's owner. Any other node must share its repository.
    pub(crate) source: Option<String>,
    /// Nodes that are not to be chosen. If `key` is bound to one, the answer is `Unreachable`.
    pub(crate) avoid: Vec<String>,
    /// Nodes that have answered this request with `NO_ROOM`. They are avoided too, and since they
    /// cannot have served `key`, it is taken from them. A node that did not answer belongs in `avoid`.
    pub(crate) refused: Vec<String>,
    /// The idempotency key, which is bound to the first share's node before the answer is given.
    pub(crate) key: Option<String>,
}

/// Where work is to go.
#[derive(Debug)]
pub(crate) struct Placement {
    /// At least one, each on another node, the preferred one first. Their counts add up to the one wanted.
    pub(crate) shares: Vec<Share>,
    pub(crate) reservation: Reservation,
}

/// Room that is held until it is settled, or lapses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reservation {
    /// Differs with each start of a scheduler.
    pub(super) issuer: u64,
    pub(super) serial: u64,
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
