//! What a node asks a guest's agent about its kernel: one datagram of JSON each way, on
//! [`CONTROL_PORT`](crate::agent::CONTROL_PORT).
//!
//! A connection has packets of its own that trail its answer. A datagram has none, so a node that counts the
//! packets which a guest has taken knows whether it has had any other since. An agent that is too old has no such
//! port.

use serde::{Deserialize, Serialize};

/// The most bytes in a datagram.
pub const LONGEST: usize = 512;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    /// Whether to find out if the guest is idle.
    pub idle: bool,
    /// Whether to give back the page cache that has not been used since the last such question, after answering.
    pub trim: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    /// The physical address at which the kernel describes its own structures.
    pub vmcoreinfo: Option<u64>,
    pub activity: Option<Activity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// Unless a packet comes, nothing that a program could notice happens for this many milliseconds.
    Idle(u64),
    /// Why not, for a person.
    Busy(String),
}
