//! The API's 404 and the proxy's 502 for a sandbox that has ended say why it has.

use std::time::Duration;

use aenv_statemachine::{Decoded, SandboxId};
use axum::{
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use tokio::{sync::Semaphore, time::timeout};

use super::*;
use crate::history::Direction;

/// How long a refusal of traffic waits for its turn to read the journal, before it goes without a reason.
const TURN: Duration = Duration::from_secs(1);

pub(super) struct Endings {
    executor: Arc<Executor>,
    events: Arc<Events>,
    owner: Owner,
    /// Anyone can send traffic for any ID, so reading on their behalf gets one core at most.
    reading: Semaphore,
}

struct Ending {
    /// With whose fault it was.
    reason: String,
    detail: Option<String>,
}

impl Endings {
    pub(super) fn new(executor: Arc<Executor>, events: Arc<Events>, owner: Owner) -> Self {
        Self { executor, events, owner, reading: Semaphore::new(1) }
    }

    /// For one who has shown no key, and so is told no detail, which may be about the host.
    pub(super) async fn public_reason(self: &Arc<Self>, id: SandboxId) -> Option<String> {
        self.has_ended(id).await.then_some(())?;
        let this = self.clone();
        // A hang-up does not stop the reading, so it must not end the turn.
        let reading = tokio::spawn(async move {
            let _turn = timeout(TURN, this.reading.acquire()).await.ok()?;
            this.read(id).await
        });
        Some(reading.await.ok()??.reason)
    }

    /// Waits for an ending that is under way to be journalled.
    async fn has_ended(&self, id: SandboxId) -> bool {
        self.executor.await_ending(id).await;
        self.events.engine.state().sandbox(id).is_none()
    }

    async fn read(&self, id: SandboxId) -> Option<Ending> {
        let describe = |lsn, record: &Decoded| Some(aenv_replay::describe(lsn, record));
        let last =
            events::history(self.events.clone(), self.owner, id, Direction::Backward, 1, describe).await;
        let last = last.ok()?.pop()?;
        let blame = if last["platform_fault"].as_bool()? { ", a fault of the platform" } else { "" };
        let detail = last["detail"].as_str().or(last["failure"]["message"].as_str()).map(String::from);
        Some(Ending { reason: format!("{}{blame}", last["reason"].as_str()?), detail })
    }
}

/// For the routes of one sandbox. Its last event is in the journal before the answer is given.
pub(super) async fn name_the_reason(endings: Part<Endings>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    if response.status() == StatusCode::NOT_FOUND
        && let Some(id) = uri.path().split('/').find_map(|segment| segment.parse().ok())
        && endings.has_ended(id).await
        && let Some(Ending { reason, detail }) = endings.read(id).await
    {
        let detail = detail.map(|it| format!(": {it}")).unwrap_or_default();
        return ApiError::not_found(format!("sandbox {id} was not found: it ended as {reason}{detail}"))
            .into_response();
    }
    response
}
