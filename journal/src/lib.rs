//! A segmented write-ahead log of opaque records.
//!
//! ```text
//! journal/
//!   lock                              held by the one writer
//!   00000000000000004097.segment      batches of records, from record 4097 on
//!   00000000000000004200.checkpoint   the caller's state after record 4200
//!   archive/                          segments and checkpoints that start-up does not need
//! ```
//!
//! [`Journal`] is the writer. One [`append`](Journal::append) is one batch: one write and one
//! `fdatasync`, recovered whole or not at all. Each record extends a SHA-256 chain, so one
//! [`Head`] vouches for all history before it. A [`Checkpointer`] bounds start-up time from
//! another thread. [`Reader`] and [`verify`] take no lock and work beside the writer, and
//! [`repair`] rebuilds a damaged journal without touching the original files.
//!
//! All I/O goes through [`Disk`], so that the same code runs over a simulated disk that crashes.

mod batch;
mod chain;
mod checkpoint;
mod disk;
mod error;
mod files;
mod format;
mod reader;
mod recover;
mod repair;
mod seek;
mod segment;
#[cfg(feature = "sim")]
pub mod sim;
mod verify;
mod walk;
mod writer;

pub use chain::{Entry, Hash, Head, Lsn, ParseHashError};
pub use checkpoint::{Checkpoint, Checkpointer, Retention};
pub use disk::{Access, Area, Disk, DiskFile, FsDisk, FsLock};
pub use error::{AppendError, CheckpointError, Damage, IoError, OpenError, ReadError, RepairError};
pub use reader::{Entries, Reader};
pub use recover::Recovered;
pub use repair::{Repair, plan_repair, repair};
pub use verify::{Verified, verify};
pub use writer::{Journal, Options, Space};
