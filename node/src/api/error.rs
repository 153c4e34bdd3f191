//! The statuses that the engine's refusals and an operation's failures get.

use aenv_journal::AppendError;
use aenv_protocol::api::{ApiError, NO_ROOM, WAIT_FOR_BUILD};
use aenv_statemachine::{Failure, FailureKind, NoRoom, Refusal};
use http::StatusCode;

use super::templates::as_uuid;
use crate::engine::EngineError;

pub(super) fn stopping() -> ApiError {
    ApiError::unavailable("the node is stopping or being replaced: ask again")
}

impl From<EngineError> for ApiError {
    fn from(error: EngineError) -> Self {
        let refusal = match &error {
            EngineError::Refused(refusal) => refusal,
            EngineError::Journal(cause) if matches!(**cause, AppendError::Full) => {
                return Self::new(StatusCode::INSUFFICIENT_STORAGE, error);
            }
            EngineError::Journal(_) | EngineError::Stopped => return Self::internal(error),
        };
        match refusal {
            Refusal::NoSandbox(_) | Refusal::NoSnapshot(_) => Self::not_found(error),
            Refusal::NoBuild(_) | Refusal::NoTemplate(_) => Self::not_found(error),
            // The SDKs would take a 409 on pause to mean that the sandbox is safely paused.
            Refusal::Killing(_) => Self::not_found(error),
            Refusal::ForeignSnapshot(_) | Refusal::BuiltIn(_) => Self::invalid(error),
            Refusal::KeyMismatch => Self::conflict(error).coded("idempotency_request_mismatch"),
            Refusal::IdenticalBuild(id) => Self::conflict(format!("{error}{WAIT_FOR_BUILD}{}", as_uuid(*id))),
            Refusal::TooManyBuilds(_) => Self::new(StatusCode::TOO_MANY_REQUESTS, error),
            Refusal::Stopping => stopping(),
            Refusal::NoRoom(NoRoom::Draining) => Self::unavailable(error).coded(NO_ROOM),
            // Harbor would wait on a 429 until its time is up. By the code, a gateway still tries others.
            Refusal::NoRoom(NoRoom::TooLarge { .. }) => Self::invalid(error).coded(NO_ROOM),
            Refusal::NoRoom(_) => Self::no_room(error),
            _ => Self::conflict(error),
        }
    }
}

pub(super) fn failed(Failure { kind, message }: Failure) -> ApiError {
    match kind {
        FailureKind::DiskFull => ApiError::new(StatusCode::INSUFFICIENT_STORAGE, message),
        FailureKind::NoRoom => ApiError::unavailable(message).coded(NO_ROOM),
        FailureKind::Unreachable => ApiError::new(StatusCode::BAD_GATEWAY, message),
        FailureKind::Ended => ApiError::not_found(message),
        FailureKind::Invalid => ApiError::invalid(message),
        FailureKind::Incompatible => ApiError::conflict(message).coded("sandbox_no_compatible_node"),
        _ => ApiError::internal(message),
    }
}
