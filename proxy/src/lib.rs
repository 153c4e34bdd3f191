//! Routing by header, and streaming a request to its target.
//!
//! [`route`] says which sandbox and port a request is for. An [`Upstream`] carries requests to
//! one VM, and fails them all when that VM is gone. [`Refusal`] is what the proxy answers itself.

mod connection;
mod refusal;
mod route;
mod upstream;

pub use refusal::Refusal;
pub use route::{Target, route};
pub use upstream::Upstream;
