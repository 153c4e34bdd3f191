//! Many nodes behind one URL.
//!
//! ```text
//! client --> front --asks--> scheduler <--feeds-- discovery <-- nodes, etcd, Kubernetes
//!              \------------------ forwards ------------------> node
//! ```
//!
//! Nothing here is the truth about a sandbox: its node's journal is. All that is kept can be rebuilt.

mod config;
mod discovery;
mod error;
mod front;
mod nodes;
mod scheduler;
mod serve;
#[cfg(any(test, feature = "simulation"))]
#[doc(hidden)]
pub mod simulation;

pub use config::Config;
pub use discovery::etcd::{EtcdSetupError, Registration};
pub use error::ServeError;
pub use serve::{serve_gateway, serve_scheduler};
