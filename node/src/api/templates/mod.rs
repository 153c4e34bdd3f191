//! Templates: their builds, tags and lists.

use std::sync::Arc;

use axum::{Router, routing::delete};

use super::Api;

/// The routes that need the API key.
pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new().route("/templates/{reference}", delete(super::snapshots::delete))
}

/// The routes that carry their own authority.
pub(super) fn open_routes() -> Router<Arc<Api>> {
    Router::new()
}
