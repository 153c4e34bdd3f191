//! Routing by host or header, and streaming a request to its target.
//!
//! [`Domains::route`] says which sandbox and port a request is for. An [`Upstream`] carries
//! requests to one VM, and fails them all when that VM is gone. [`Refusal`] is what the proxy
//! answers itself. A [`Port`] accepts clients, [`Tls`] ends their TLS, and [`serve`] speaks HTTP to them.

mod connection;
mod cors;
mod domains;
mod headers;
mod port;
mod refusal;
mod repeat;
mod replay;
mod reset;
mod route;
mod server;
mod signals;
mod signature;
mod spool;
mod tls;
mod upstream;

pub use cors::Preflight;
pub use domains::{BadDomain, Domains};
pub use headers::{TRAFFIC_TOKEN, as_http1, forwarded, masked, strip_hop_by_hop};
pub use port::{Port, Socket};
pub use refusal::{EXPLANATION, Refusal};
pub use replay::Replay;
pub use route::{Route, Target, route};
pub use server::serve;
pub use signals::Signals;
pub use signature::{SEARCH_TURN, Signature};
pub use tls::{Certificate, Tls, TlsError};
pub use upstream::{Passage, Upstream};
