//! Reads a journal as history: events, the state at any moment, lineage, reports and audit logs.
//!
//! Nothing here takes a lock or writes to the journal, so all of it works offline and beside a
//! live node. A state is always rebuilt the way the node rebuilds it: a checkpoint, then `apply`.

mod describe;

pub use describe::{describe, describe_line};
