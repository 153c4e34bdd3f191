//! A build's status, and its log from an offset.

use aenv_protocol::templates::LogEntry;
use aenv_statemachine::{BuildId, BuildStatus};
use axum::{Json, extract::State};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{Segments, builds, catalog::status_word};
use crate::{
    api::{Api, ApiError, Shared, input::Query},
    executor::blocking,
};

const LEVELS: [&str; 4] = ["debug", "info", "warn", "error"];

fn rank(level: &str) -> Option<usize> {
    LEVELS.iter().position(|it| *it == level)
}

pub(super) async fn get(
    State(api): Shared,
    Segments(template, build): Segments,
    mut query: Query,
) -> Result<Json<Value>, ApiError> {
    let offset = query.take("logsOffset", |text| text.parse().ok())?.unwrap_or(0);
    let least = query.take("level", rank)?.unwrap_or(0);
    let limit = query.take_limit()?;
    query.finish()?;
    let id = builds::in_path(&api, &template, &build)?;
    // The status is read before the log, so that a final one comes with a complete log.
    let status = api.engine.state().build(id).map_or(BuildStatus::Ready, |it| it.status.clone());
    if status == BuildStatus::Ready {
        await_commits(&api, id).await;
    }

    let has_failed = matches!(status, BuildStatus::Failed { .. });
    let read = move || {
        let logs = &api.builds.logs;
        // Nothing is logged below `info`, and skipping lines is cheaper than parsing them.
        let (unparsed, parsed) = if least <= 1 { (offset, 0) } else { (0, offset) };
        let entries = logs.read(id, unparsed)?.filter(|it| rank(&it.level) >= Some(least));
        let entries: Vec<LogEntry> = entries.skip(parsed).take(limit).collect();
        let last = if has_failed { logs.last(id)? } else { None };
        Ok::<_, std::io::Error>((entries, last.filter(|it| it.level == "error")))
    };
    let (entries, error) = blocking(read)
        .await
        .map_err(|error| ApiError::internal(format!("cannot read the build's log: {error}")))?;

    let mut answer = json!({
        "templateID": template,
        "buildID": build,
        "status": status_word(&status),
        "logs": [],
        "logEntries": entries,
    });
    if let BuildStatus::Failed { step, message } = status {
        // The log quotes the command that failed, and the journal does not.
        answer["reason"] = json!({ "message": error.map_or(message, |it| it.message) });
        if let Some(step) = step {
            answer["reason"]["step"] = step.into();
        }
    }
    Ok(Json(answer))
}

/// A client that has seen the build ready may go on to another node.
async fn await_commits(api: &Api, build: BuildId) {
    let made: Vec<_> = api.engine.state().results(build).map(|it| it.id).collect();
    join_all(made.into_iter().map(|snapshot| api.storage.await_commit(snapshot))).await;
}
