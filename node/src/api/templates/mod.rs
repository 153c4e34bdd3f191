//! Templates: their builds, tags and lists.
//!
//! A template is the snapshots and builds that share a name, and that name is also its ID. So an
//! ID outlasts rebuilds, and means the same on every node.

pub(super) mod builds;
mod catalog;
pub(super) mod inspect;
pub(super) mod listing;
pub(super) mod status;
pub(super) mod tags;
pub(super) mod uploads;

use aenv_statemachine::BuildId;
pub(super) use catalog::Catalog;

use super::*;

/// The Python SDK parses a build's ID as a UUID.
pub(super) fn as_uuid(id: BuildId) -> String {
    uuid::Uuid::parse_str(&id.to_string()).unwrap_or_default().to_string()
}
