//! Errors as E2B's clients expect them.
//!
//! The SDKs repeat a request, even a POST, after 429 and 502 to 504. So 429 and 503 are given only
//! when nothing was done, and every other failure of ours says not to retry.

use std::fmt::Display;

use axum_core::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};

use super::Json;

/// The `error_code` from a node that is full (429) or draining (503), and so has done nothing.
pub const NO_ROOM: &str = "sandbox_capacity_unavailable";
/// The `error_code` of a 503 that a retry would not help.
pub const UNRESPONSIVE: &str = "sandbox_snapshot_guest_agent_unresponsive";
/// The `error_code` from a front whose node is away, and for which other requests still wait.
pub const RESTARTING: &str = "node_restarting";
/// Messages quote what the client sent, which can be as long as a body.
const LONGEST_MESSAGE: usize = 1000;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

bodies! {
    #[derive(Debug, thiserror::Error)]
    #[error("{message}")]
    #[schemars(rename = "Error")]
    pub struct ApiError {
        /// The HTTP status.
        pub code: u16,
        #[schemars(length(max = LONGEST_MESSAGE))]
        pub message: String,
        #[serde(rename = "error_code")]
        pub error_code: Option<String>,
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string().chars().take(LONGEST_MESSAGE).collect();
        Self { code: status.as_u16(), message, error_code: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn no_sandbox(id: impl Display) -> Self {
        Self::not_found(format!("sandbox {id} was not found"))
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    /// Harbor waits for room only on "maximum number of concurrent", and otherwise fails its trial.
    pub fn no_room(cause: impl Display) -> Self {
        let message = format!("the maximum number of concurrent sandboxes has been reached: {cause}");
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).coded(NO_ROOM)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message).coded("internal_server_error")
    }

    pub fn outcome_unknown(message: impl Display) -> Self {
        Self::internal(message).coded("outcome_unknown")
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn unreachable(message: impl Display) -> Self {
        Self::unavailable(message).coded("node_unreachable")
    }

    pub fn coded(self, error_code: &str) -> Self {
        Self { error_code: Some(error_code.into()), ..self }
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn is_no_room(&self) -> bool {
        self.error_code.as_deref() == Some(NO_ROOM)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = self.status();
        let mut response = (status, Json::<_>(&self)).into_response();
        if matches!(self.code, 429 | 503) && self.error_code.as_deref() != Some(UNRESPONSIVE) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if status.is_server_error() {
            response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
