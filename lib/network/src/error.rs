//! Why a guest could not be given its egress.

use std::io;

use crate::PolicyError;

#[derive(Debug, thiserror::Error)]
pub enum EgressError {
    #[error("cannot read the network policy: {0}")]
    Policy(#[from] PolicyError),
    #[error("cannot load nftables rules: {0}")]
    Rules(io::Error),
    #[error("cannot turn on forwarding: {0}")]
    Forwarding(io::Error),
    #[error("cannot link a namespace to the host: {0}")]
    Link(io::Error),
    #[error("cannot listen for the guest's DNS and web traffic: {0}")]
    Relay(io::Error),
    #[error("cannot reset the connections that a policy denies: {0}")]
    Cut(io::Error),
    #[error("the node is stopping, and the next one will enforce the policy")]
    Stopped,
}
