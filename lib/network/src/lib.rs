//! A guest's network: a namespace of its own, and egress from it under a policy.
//!
//! ```text
//!            the sandbox's namespace            |     the host's
//! guest -- tap0 -- its policy, NAT ----- out0 --+-- aenvXXXXXXXX -- guard, NAT -- the internet
//!                    \-- the front's relay -/   |
//! ```
//!
//! The kernel holds all of it but the relay, so it outlives the node and ends with the namespace.

mod cut;
mod denied;
mod dns;
mod doorbell;
mod error;
mod firewall;
mod forwarding;
mod host;
mod link;
mod namespace;
mod netlink;
mod nftables;
mod pace;
mod passage;
mod policy;
mod probe;
mod ranges;
mod relay;
mod rules;
mod server_name;
mod settings;
mod sysctl;
mod tables;

pub use self::{
    denied::{AlwaysDenied, check_allowed},
    doorbell::{Doorbell, Missed},
    error::EgressError,
    firewall::{Firewall, Gate, TellRelay, Uplink},
    host::HostNetwork,
    namespace::{Network, TAP},
    policy::{Entries, Policy, PolicyError},
    probe::{Outlook, probe},
    ranges::NotCidr,
    relay::{Relay, RelayHost, RelaySettings},
    settings::NetworkSettings,
};
