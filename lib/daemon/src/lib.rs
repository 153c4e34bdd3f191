//! What the block daemon and the front have in common. Each outlives the node that started it, and is two
//! processes that keep each other alive: a server, which does the work, and a supervisor. Both hold the
//! descriptors that must survive the death of either.

mod descriptors;
mod detach;
mod link;
mod log;
mod supervision;

pub use descriptors::{receive, send};
pub use detach::detach;
pub use link::{Link, Part, PeerEnd, inherited};
pub use log::{Log, include_warnings, log};
pub use supervision::{BACK_OFF, GaveUp, Supervisor, supervise};
