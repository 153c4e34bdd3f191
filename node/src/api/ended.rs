//! The 404 of a sandbox that has ended says why it has.

use aenv_statemachine::{Decoded, SandboxId};
use axum::{
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::StatusCode;

use super::*;
use crate::history::Direction;

/// For the routes of one sandbox. Its last event is in the journal before the answer is given.
pub(super) async fn name_the_reason(State(app): State<App>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let response = next.run(request).await;
    if response.status() != StatusCode::NOT_FOUND {
        return response;
    }
    let Some(id) = uri.path().split('/').find_map(|segment| segment.parse().ok()) else { return response };
    app.0.executor.await_ending(id).await;
    match reason(&app, id).await {
        Some(reason) => {
            ApiError::not_found(format!("sandbox {id} was not found: it ended as {reason}")).into_response()
        }
        None => response,
    }
}

async fn reason(App(app): &App, id: SandboxId) -> Option<String> {
    if app.engine.state().sandbox(id).is_some() {
        return None;
    }
    let describe = |lsn, record: &Decoded| Some(aenv_replay::describe(lsn, record));
    let last =
        events::history(app.events.clone(), app.view.owner(), id, Direction::Backward, 1, describe).await;
    let last = last.ok()?.pop()?;
    let blame = if last["platform_fault"].as_bool()? { ", a fault of the platform" } else { "" };
    let detail = last["detail"].as_str().or(last["failure"]["message"].as_str()).map(|it| format!(": {it}"));
    Some(format!("{}{blame}{}", last["reason"].as_str()?, detail.unwrap_or_default()))
}
