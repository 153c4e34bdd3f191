//! Wire types: E2B's REST API, E2B's envd protocol, and the node's private protocol with its agent.

pub mod agent;
#[cfg(feature = "api")]
pub mod api;
#[cfg(feature = "api")]
pub mod cluster;
pub mod connect;
pub mod envd;
#[cfg(feature = "cluster")]
pub mod etcd;
pub mod expand;
#[cfg(feature = "api")]
pub mod platform;
pub mod probe;
#[cfg(feature = "cluster")]
pub mod scheduler;
pub mod step;
pub mod templates;
