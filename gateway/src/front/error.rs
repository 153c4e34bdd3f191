//! The gateway's own errors, in the API's shape.
//!
//! The SDKs repeat a request, even a POST, after 429 and 502 to 504. So 429 and 503 mean that nothing was
//! done, and a request whose outcome is unknown gets 500 and `Should-Retry: false`.

use std::fmt::Display;

use aenv_protocol::{
    cluster::NO_ROOM,
    rest::{AT_CAPACITY, ErrorBody},
};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};

use crate::scheduler::SchedulerError;

/// Messages quote what the client sent, which can be as long as a body.
const LONGEST_MESSAGE: usize = 1000;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct ApiError {
    pub(super) status: StatusCode,
    message: String,
    code: Option<String>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string().chars().take(LONGEST_MESSAGE).collect(), code: None }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(super) fn no_sandbox(id: &str) -> Self {
        Self::not_found(format!("sandbox {id} was not found"))
    }

    pub(super) fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub(super) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(super) fn unreachable(message: impl Display) -> Self {
        Self::unavailable(message).coded("node_unreachable")
    }

    pub(super) fn no_room(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{AT_CAPACITY}: {message}")).coded(NO_ROOM)
    }

    pub(super) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message).coded("internal_server_error")
    }

    pub(super) fn outcome_unknown(message: impl Display) -> Self {
        Self::internal(message).coded("outcome_unknown")
    }

    /// A node's own error, as it gave it.
    pub(super) fn of_node(status: StatusCode, body: &[u8]) -> Self {
        match serde_json::from_slice::<ErrorBody>(body) {
            Ok(body) => Self { status, message: body.message, code: body.error_code },
            Err(_) => Self::internal(format!("a node answered {status}, which the API does not give here")),
        }
    }

    /// A 401 from there is about the cluster's key, and must not blame the client's.
    pub(super) fn of_cluster_route(
        node: &str,
        status: StatusCode,
        message: &str,
        code: Option<String>,
    ) -> Self {
        let status =
            if status == StatusCode::UNAUTHORIZED { StatusCode::INTERNAL_SERVER_ERROR } else { status };
        Self { code, ..Self::new(status, format!("node {node}: {message}")) }
    }

    pub(super) fn is_no_room(&self) -> bool {
        self.code.as_deref() == Some(NO_ROOM)
    }

    fn coded(self, code: &str) -> Self {
        Self { code: Some(code.into()), ..self }
    }

    pub(super) fn body(self) -> ErrorBody {
        ErrorBody { code: self.status.as_u16(), message: self.message, error_code: self.code }
    }
}

impl From<SchedulerError> for ApiError {
    fn from(error: SchedulerError) -> Self {
        match error {
            SchedulerError::NotFound => Self::not_found(error),
            SchedulerError::Unreachable { .. } => Self::unreachable(error),
            SchedulerError::NoRoom => Self::no_room(error),
            SchedulerError::NoCompatibleNode => Self::conflict(error).coded("sandbox_no_compatible_node"),
            _ => Self::unavailable(error).coded("scheduler_unavailable"),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = self.status;
        let mut response = (status, Json(self.body())).into_response();
        if matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if status.is_server_error() {
            response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
