//! The block daemon, which serves layer stacks as FUSE files or ublk devices, and its client.
//!
//! The daemon outlives the node that started it, and is two processes that keep each other alive:
//!
//! ```text
//! Client --control socket--> server <--link--> supervisor
//!                            |    |
//!                 DIR/mnt/NAME    /dev/ublkbN
//! ```
//!
//! Both hold the FUSE connection, the listening socket and the lock on the directory, so these
//! survive the death of either. A new server rebuilds the devices from their records.

mod cache;
mod client;
mod device;
mod devices;
mod dir;
mod error;
mod faults;
mod fuse;
mod hold;
mod link;
mod protocol;
mod record;
mod remote;
mod server;
mod spec;
mod supervisor;
mod ublk;
mod write_back;

use std::path::Path;

use aenv_daemon::Part;
pub use client::{Client, ClientError};
pub use error::Error;
pub use faults::{Fault, FaultKind};
pub use spec::{DeviceSpec, Frontend, Role};
pub use ublk::{add_and_remove_ublk, ublk_available};

/// Runs the daemon for `dir` until it is shut down, after clearing what a dead one left there.
///
/// It starts its other process by running the current executable again with the same arguments,
/// which must therefore lead to this call again. It needs root.
pub fn run(dir: &Path) -> Result<(), Error> {
    match link::inherited()? {
        None => supervisor::start(dir),
        Some((Part::Supervisor, shared, link)) => supervisor::run(shared, Some(link)),
        Some((Part::Server, shared, link)) => server::run(shared, link),
    }
}
