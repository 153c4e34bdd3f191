//! A sandbox's logs: its history, in the shapes of E2B's two log routes.

use std::{collections::BTreeMap, sync::Arc};

use aenv_journal::Lsn;
use aenv_statemachine::{Decoded, Event, MoveEvent, SandboxEvent, SandboxId};
use axum::{Json, extract::State};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Api, ApiError, Shared, events,
    input::{Id, Query, within},
    render,
};
use crate::history::Direction;

const MOST_ENTRIES: u32 = 1000;
const LONGEST_SEARCH: usize = 256;

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Serialize)]
struct Entry {
    timestamp: Timestamp,
    level: Level,
    message: String,
    fields: BTreeMap<String, String>,
}

pub(super) async fn v1(State(api): Shared, Id(id): Id, mut query: Query) -> Result<Json<Value>, ApiError> {
    let start = query.take("start", millis)?;
    let limit = take_limit(&mut query)?;
    query.finish()?;
    let keep = move |it: &Entry| start.is_none_or(|start| it.timestamp >= start);
    let entries = entries(api, id, Direction::Forward, limit, keep).await?;
    let lines = entries.iter().map(|entry| {
        let mut line = json!(entry.fields);
        (line["level"], line["message"]) = (json!(entry.level), json!(entry.message));
        json!({ "timestamp": entry.timestamp, "line": line.to_string() })
    });
    Ok(Json(json!({ "logs": lines.collect::<Vec<_>>(), "logEntries": entries })))
}

pub(super) async fn v2(State(api): Shared, Id(id): Id, mut query: Query) -> Result<Json<Value>, ApiError> {
    let cursor = query.take("cursor", millis)?;
    let backward =
        query.take("direction", |it| ["forward", "backward"].contains(&it).then_some(it == "backward"))?;
    let level = query.take("level", |text| serde_json::from_value(text.into()).ok())?.unwrap_or(Level::Debug);
    let search =
        query.take("search", |text| (text.chars().count() <= LONGEST_SEARCH).then(|| text.to_owned()))?;
    let limit = take_limit(&mut query)?;
    query.finish()?;

    let backward = backward.unwrap_or(false);
    let keep = move |it: &Entry| {
        it.level >= level
            && search.as_ref().is_none_or(|search| it.message.contains(search))
            && cursor
                .is_none_or(|cursor| if backward { it.timestamp <= cursor } else { it.timestamp >= cursor })
    };
    let direction = if backward { Direction::Backward } else { Direction::Forward };
    Ok(Json(json!({ "logs": entries(api, id, direction, limit, keep).await? })))
}

fn millis(text: &str) -> Option<Timestamp> {
    Some(render::time(aenv_statemachine::Timestamp(text.parse::<i64>().ok()?.try_into().ok()?)))
}

fn take_limit(query: &mut Query) -> Result<usize, ApiError> {
    let limit = query.take("limit", |text| text.parse().ok())?.unwrap_or(MOST_ENTRIES.into());
    Ok(within("limit", limit, 0..=MOST_ENTRIES)? as usize)
}

async fn entries(
    api: Arc<Api>,
    id: SandboxId,
    direction: Direction,
    limit: usize,
    keep: impl Fn(&Entry) -> bool + Send + 'static,
) -> Result<Vec<Entry>, ApiError> {
    events::history(api, id, direction, limit, move |lsn, record| Some(entry(lsn, record)).filter(&keep))
        .await
}

fn entry(lsn: Lsn, record: &Decoded) -> Entry {
    let described = aenv_replay::describe(lsn, record);
    let mut fields = BTreeMap::from([("logger".to_owned(), "lifecycle".to_owned())]);
    for name in ["kind", "cause", "reason", "detail", "deadline", "snapshot"] {
        fields.extend(described[name].as_str().map(|text| (name.into(), text.into())));
    }
    let (level, message) = match &record.event {
        Some(Event::Sandbox(SandboxEvent::Started { .. })) => (Level::Info, "Sandbox started".into()),
        Some(Event::Sandbox(SandboxEvent::Paused { .. })) => (Level::Info, "Sandbox paused".into()),
        Some(Event::Sandbox(SandboxEvent::Resumed { .. })) => (Level::Info, "Sandbox resumed".into()),
        Some(Event::Sandbox(SandboxEvent::SnapshotTaken { .. })) => (Level::Info, "Snapshot taken".into()),
        Some(Event::Sandbox(SandboxEvent::Forked { .. })) => (Level::Info, "Sandbox forked".into()),
        Some(Event::Sandbox(SandboxEvent::Rewound { .. })) => (Level::Info, "Sandbox rewound".into()),
        Some(Event::Move(MoveEvent::MovedOut { to, .. })) => {
            (Level::Info, format!("Sandbox moved to node {to}"))
        }
        Some(Event::Move(MoveEvent::MovedIn { arrival, .. })) => {
            (Level::Info, format!("Sandbox moved from node {}", arrival.release.from))
        }
        Some(Event::Move(MoveEvent::MoveFailed { failure, .. })) => {
            (Level::Warn, format!("Sandbox not moved: {}", failure.message))
        }
        Some(Event::Sandbox(SandboxEvent::EgressSet { .. })) => {
            (Level::Info, "Network policy replaced".into())
        }
        Some(Event::Sandbox(SandboxEvent::Killed { reason, .. })) => {
            let level = if reason.is_platform_fault() { Level::Error } else { Level::Info };
            (level, format!("Sandbox ended: {}", described["reason"].as_str().unwrap_or_default()))
        }
        Some(Event::Sandbox(SandboxEvent::StartFailed { failure, .. }))
        | Some(Event::Sandbox(SandboxEvent::ResumeFailed { failure, .. }))
        | Some(Event::Sandbox(SandboxEvent::CaptureFailed { failure, .. })) => {
            (Level::Error, failure.message.clone())
        }
        _ => (Level::Debug, record.envelope.kind.replace('_', " ")),
    };
    Entry { timestamp: render::time(record.envelope.at), level, message, fields }
}
