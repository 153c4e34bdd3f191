//! Reads a journal as history: events, the state at any moment, lineage, reports and audit logs.
//!
//! Nothing here takes a lock or writes to the journal, so all of it works offline and beside a
//! live node. A state is always rebuilt the way the node rebuilds it: a checkpoint, then `apply`.

mod audit;
mod describe;
mod error;
mod history;
mod lineage;
mod report;
mod verify;

pub use audit::{Anchor, BadAnchor, CheckError, Checked, Cursor, Exporter, Format, check_export};
pub use describe::{describe, describe_line};
pub use error::Error;
pub use history::{Filter, History, Moment, Point, Records};
pub use lineage::Lineage;
pub use report::Report;
pub use verify::{Verdict, verify};
