//! The front: the daemon that holds a node's port, so that clients never see the node die or be replaced.
//!
//! ```text
//! client --> server --API calls, and questions--> node      by `node.sock`
//!            |   \----streams----> guests                    by `routes/`
//!            |    \---relays-----> the internet              by `relays/`
//!         supervisor
//! ```
//!
//! Nothing that a running guest needs passes through the node, and the front holds no rule of a sandbox's life.
//! It never changes its settings. A node that has others, or is another release, starts a new front on the same
//! socket. The old one is then *retired*: it accepts nobody, and exits when its last stream has ended. So all
//! that passes between a node and a front is versioned, and a node serves any number of them.

mod api;
mod client;
mod clients;
mod control;
mod dir;
mod guard;
mod guests;
mod ingress;
mod keepers;
pub mod link;
mod node;
mod process;
mod relays;
mod routes;
mod server;
mod settings;
mod traffic;

pub use client::Front;
pub use dir::Dir;
pub use keepers::Keeping;
pub use process::run;
pub use routes::{Access, Route};
pub use settings::Settings;

/// Of the control calls, the questions to the node, and the files in `routes/`, `relays/` and `keepers/`.
const VERSION: u32 = 1;
