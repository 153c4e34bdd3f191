//! Images, the repository and disk use.

use std::sync::Arc;

use axum::Router;

use super::{Api, ApiError};

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
}

/// Brings the node up to date with the repository on this reference, and returns the one to resolve.
pub(super) async fn locate(_api: &Api, reference: &str) -> Result<String, ApiError> {
    Ok(reference.into())
}
