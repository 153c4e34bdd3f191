//! Templates: their builds, tags and lists.
//!
//! A template is the snapshots and builds that share a name, and that name is also its ID. So an
//! ID outlasts rebuilds, and means the same on every node.

mod builds;
mod catalog;
pub(super) mod inspect;
mod listing;
mod status;
mod tags;
mod uploads;

use std::sync::Arc;

use aenv_statemachine::BuildId;
use axum::{
    Router,
    extract::{FromRequestParts, Path},
    routing::{delete, get, post, put},
};
use http::request::Parts;

use super::{Api, ApiError, input::Caller};

/// The routes that need the API key.
pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/templates", get(listing::all))
        .route("/v2/templates", get(listing::page))
        .route("/v3/templates", post(builds::request))
        .route("/templates/aliases/{name}", get(listing::alias))
        .route("/templates/tags", post(tags::assign).delete(tags::remove))
        .route(
            "/templates/{reference}",
            get(listing::with_builds).patch(listing::update).delete(super::snapshots::delete),
        )
        .route("/v2/templates/{reference}", get(listing::detail).patch(listing::update))
        .route("/templates/{reference}/tags", get(tags::list))
        .route("/templates/{reference}/files/{hash}", get(uploads::link))
        .route("/templates/{reference}/builds", get(listing::builds))
        .route("/v2/templates/{reference}/builds/{build}", post(builds::start))
        .route("/templates/{reference}/builds/{build}/status", get(status::get))
        .route("/aenv/build-cache", delete(builds::empty_cache))
}

/// The routes that carry their own authority.
pub(super) fn open_routes() -> Router<Arc<Api>> {
    Router::new().route("/aenv/build-files/{hash}", put(uploads::put))
}

/// The two variable segments of the path, decoded.
struct Segments(String, String);

impl<S: Send + Sync> FromRequestParts<S> for Segments {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let Path((first, second)) =
            Path::from_request_parts(parts, state).await.map_err(ApiError::invalid)?;
        Ok(Self(first, second))
    }
}

/// The Python SDK parses a build's ID as a UUID.
pub(super) fn as_uuid(id: BuildId) -> String {
    uuid::Uuid::parse_str(&id.to_string()).unwrap_or_default().to_string()
}

fn refuse_key(caller: &Caller) -> Result<(), ApiError> {
    match caller.idempotency(&())? {
        Some(_) => Err(ApiError::invalid("aenv does not support Idempotency-Key on this route")),
        None => Ok(()),
    }
}
