//! A sandbox's way out, as clients state it.

use std::sync::Arc;

use aenv_protocol::rest::Other;
use aenv_statemachine::Egress;
use axum::Router;

use super::{Api, ApiError};

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new()
}

/// Takes the egress fields out of a `network` object, and leaves the others.
pub(super) fn take(_network: &mut Other, _offline: bool) -> Result<Egress, ApiError> {
    Ok(Egress::default())
}
