//! Errors as E2B's clients expect them.
//!
//! The SDKs repeat a request, even a POST, after 429 and 502 to 504. So those statuses are given
//! only when nothing was done, and every other failure of ours says not to retry.

use aenv_journal::AppendError;
use aenv_protocol::{
    cluster::NO_ROOM,
    rest::{AT_CAPACITY, ErrorBody},
    templates::WAIT_FOR_BUILD,
};
use aenv_statemachine::{Failure, FailureKind, NoRoom, Refusal};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};

use super::templates::as_uuid;
use crate::engine::EngineError;

/// Messages quote what the client sent, which can be as long as a body.
const LONGEST_MESSAGE: usize = 1000;
const UNRESPONSIVE: &str = "sandbox_snapshot_guest_agent_unresponsive";

#[derive(Clone, Debug)]
pub(super) struct ApiError {
    status: StatusCode,
    message: String,
    code: Option<&'static str>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string().chars().take(LONGEST_MESSAGE).collect(), code: None }
    }

    pub(super) fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(super) fn not_ready(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(super) fn stopping() -> Self {
        Self::not_ready("the node is stopping or being replaced: ask again")
    }

    pub(super) fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message).coded("internal_server_error")
    }

    pub(super) fn unresponsive(message: impl ToString) -> Self {
        Self::not_ready(message).coded(UNRESPONSIVE)
    }

    fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(super) fn body(self) -> ErrorBody {
        ErrorBody {
            code: self.status.as_u16(),
            message: self.message,
            error_code: self.code.map(String::from),
        }
    }
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        match &error {
            EngineError::Refused(
                Refusal::NoSandbox(_) | Refusal::NoSnapshot(_) | Refusal::NoBuild(_) | Refusal::NoTemplate(_),
            ) => Self::not_found(error),
            // The SDKs would take a 409 on pause to mean that the sandbox is safely paused.
            EngineError::Refused(Refusal::Killing(_)) => Self::not_found(error),
            EngineError::Refused(Refusal::ForeignSnapshot(_) | Refusal::BuiltIn(_)) => Self::invalid(error),
            EngineError::Refused(Refusal::KeyMismatch) => {
                Self::new(StatusCode::CONFLICT, error).coded("idempotency_request_mismatch")
            }
            EngineError::Refused(Refusal::IdenticalBuild(twin)) => {
                Self::new(StatusCode::CONFLICT, format!("{error}{WAIT_FOR_BUILD}{}", as_uuid(*twin)))
            }
            EngineError::Refused(Refusal::TooManyBuilds(_)) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, error)
            }
            EngineError::Refused(Refusal::Stopping) => Self::stopping(),
            EngineError::Refused(Refusal::NoRoom(NoRoom::Draining)) => Self::not_ready(error).coded(NO_ROOM),
            // Harbor would wait on a 429 until its time is up. By the code, a gateway still tries others.
            EngineError::Refused(Refusal::NoRoom(NoRoom::TooLarge { .. })) => {
                Self::invalid(error).coded(NO_ROOM)
            }
            EngineError::Refused(Refusal::NoRoom(_)) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{AT_CAPACITY}: {error}")).coded(NO_ROOM)
            }
            EngineError::Refused(_) => Self::new(StatusCode::CONFLICT, error),
            EngineError::Journal(cause) if matches!(**cause, AppendError::Full) => {
                Self::new(StatusCode::INSUFFICIENT_STORAGE, error)
            }
            EngineError::Journal(_) | EngineError::Stopped => Self::internal(error),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(Failure { kind, message }: Failure) -> Self {
        match kind {
            FailureKind::DiskFull => Self::new(StatusCode::INSUFFICIENT_STORAGE, message),
            FailureKind::NoRoom => Self::not_ready(message).coded(NO_ROOM),
            FailureKind::Unreachable => Self::new(StatusCode::BAD_GATEWAY, message),
            FailureKind::Ended => Self::not_found(message),
            FailureKind::Invalid => Self::invalid(message),
            FailureKind::Incompatible => {
                Self::new(StatusCode::CONFLICT, message).coded("sandbox_no_compatible_node")
            }
            _ => Self::internal(message),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, code) = (self.status, self.code);
        let mut response = (status, Json(self.body())).into_response();
        let is_busy = matches!(status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS);
        if is_busy && code != Some(UNRESPONSIVE) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if status.is_server_error() {
            response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
