//! A sandbox's logs: its history, in the shapes of E2B's two log routes.

use std::collections::BTreeMap;

use aenv_journal::Lsn;
use aenv_protocol::api::{
    self, LONGEST_SEARCH, Level, LogLimit, LogLine, LogLines, LogRange, LogSearch, Logs,
    SandboxLogEntry as Entry, Verbatim, word,
};
use aenv_statemachine::{Decoded, Event, MoveEvent, SandboxEvent, Timestamp};

use super::*;
use crate::history::Direction;

pub(super) async fn v1(
    caller: Caller,
    source: Part<Events>,
    id: Id,
    Query(LogRange { start, limit }): Query<LogRange>,
) -> Result<Json<LogLines>> {
    let search = LogSearch { cursor: start, limit, ..LogSearch::default() };
    let Json(Logs { logs: log_entries }) = v2(caller, source, id, Query(search)).await?;
    let line = |entry: &Verbatim<Entry>| {
        let mut line = entry.fields.clone();
        line.extend([("level".into(), word(&entry.level)), ("message".into(), entry.message.clone())]);
        LogLine { timestamp: entry.timestamp, line: serde_json::to_string(&line).unwrap_or_default() }.into()
    };
    Ok(Json(LogLines { logs: log_entries.iter().map(line).collect(), log_entries }))
}

pub(super) async fn v2(
    caller: Caller,
    source: Part<Events>,
    Id(id): Id,
    Query(LogSearch { cursor, direction, level, search, limit }): Query<LogSearch>,
) -> Result<Json<Logs>> {
    check_length("search", &search, LONGEST_SEARCH)?;
    let cursor = cursor.map(|at| render::time(Timestamp(at)));
    let backward = direction == Some(api::Direction::Backward);
    let keep = move |it: &Entry| {
        it.level >= level.unwrap_or(Level::Debug)
            && search.as_ref().is_none_or(|search| it.message.contains(search))
            && cursor
                .is_none_or(|cursor| if backward { it.timestamp <= cursor } else { it.timestamp >= cursor })
    };
    let direction = if backward { Direction::Backward } else { Direction::Forward };
    let kept = move |lsn, record: &Decoded| Some(entry(lsn, record)).filter(&keep).map(Verbatim::from);
    let logs =
        events::history(source.0, caller.view.owner(), id, direction, LogLimit::or_most(limit), kept).await?;
    Ok(Json(Logs { logs }))
}

fn entry(lsn: Lsn, record: &Decoded) -> Entry {
    let described = aenv_replay::describe(lsn, record);
    let mut fields = BTreeMap::from([("logger".to_owned(), "lifecycle".to_owned())]);
    for name in ["kind", "cause", "reason", "detail", "deadline", "snapshot"] {
        fields.extend(described[name].as_str().map(|text| (name.into(), text.into())));
    }
    let info = |message: &str| (Level::Info, message.to_owned());
    let (level, message) = match &record.event {
        Some(Event::Sandbox(SandboxEvent::Started { .. })) => info("Sandbox started"),
        Some(Event::Sandbox(SandboxEvent::Paused { .. })) => info("Sandbox paused"),
        Some(Event::Sandbox(SandboxEvent::Resumed { .. })) => info("Sandbox resumed"),
        Some(Event::Sandbox(SandboxEvent::SnapshotTaken { .. })) => info("Snapshot taken"),
        Some(Event::Sandbox(SandboxEvent::Forked { .. })) => info("Sandbox forked"),
        Some(Event::Sandbox(SandboxEvent::Rewound { .. })) => info("Sandbox rewound"),
        Some(Event::Sandbox(SandboxEvent::EgressSet { .. })) => info("Network policy replaced"),
        Some(Event::Move(MoveEvent::MovedOut { to, .. })) => info(&format!("Sandbox moved to node {to}")),
        Some(Event::Move(MoveEvent::MovedIn { arrival, .. })) => {
            info(&format!("Sandbox moved from node {}", arrival.release.from))
        }
        Some(Event::Move(MoveEvent::MoveFailed { failure, .. })) => {
            (Level::Warn, format!("Sandbox not moved: {}", failure.message))
        }
        Some(Event::Sandbox(SandboxEvent::Killed { reason, .. })) => {
            let level = if reason.is_platform_fault() { Level::Error } else { Level::Info };
            (level, format!("Sandbox ended: {}", described["reason"].as_str().unwrap_or_default()))
        }
        Some(Event::Sandbox(SandboxEvent::Incident { incident, .. })) => (
            if incident.cause.is_platform_fault() { Level::Error } else { Level::Warn },
            incident.detail.clone(),
        ),
        Some(Event::Sandbox(SandboxEvent::StartFailed { failure, .. }))
        | Some(Event::Sandbox(SandboxEvent::ResumeFailed { failure, .. }))
        | Some(Event::Sandbox(SandboxEvent::CaptureFailed { failure, .. })) => {
            (Level::Error, failure.message.clone())
        }
        _ => (Level::Debug, record.envelope.kind.replace('_', " ")),
    };
    Entry { timestamp: render::time(record.envelope.at), level, message, fields }
}
