//! `GET /aenv/commands`, and `GET /aenv/commands/{pid or tag}`.

use std::time::Duration;

use aenv_protocol::envd::Timestamp;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::StatusCode;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::{CommandId, History, LoggedCommand, State};
use crate::web::{self, HttpError, Response, bad_request};

/// In the order of a record's tails.
const STREAMS: [&str; 3] = ["stdout", "stderr", "pty"];
const MAX_WAIT_MS: u64 = 60_000;

pub(crate) fn list(history: &History) -> Response {
    #[derive(Serialize)]
    struct Listing<'a> {
        commands: Vec<Command<'a>>,
    }
    let state = history.0.lock();
    let commands = state.records.iter().map(|(id, record)| Command::new(*id, record, None)).collect();
    web::json(StatusCode::OK, &Listing { commands })
}

pub(crate) async fn read(history: &History, name: &str, query: &str) -> Result<Response, HttpError> {
    let name = percent_decode_str(name).decode_utf8_lossy();
    let Query { mut id, offsets, wait } = Query::parse(query)?;
    let until = Instant::now() + wait;
    loop {
        let changed = {
            let state = history.0.lock();
            let (found, record) = find(&state, &name, id)?;
            // A command that takes the same pid or tag during the wait is not the one asked for.
            id = Some(found);
            if has_news(record, offsets)? || Instant::now() >= until {
                return Ok(web::json(StatusCode::OK, &Command::new(found, record, Some(offsets))));
            }
            record.changed.clone().notified_owned()
        };
        let _ = timeout_at(until, changed).await;
    }
}

/// The command with that ID, else the newest that runs, else the newest.
fn find<'a>(
    state: &'a State,
    name: &str,
    id: Option<CommandId>,
) -> Result<(CommandId, &'a LoggedCommand), HttpError> {
    let pid = name.parse::<u32>().ok();
    let candidates = id.map_or_else(|| state.records.range(..), |id| state.records.range(id..=id));
    candidates
        .filter(|(_, record)| pid.map_or(record.tag.as_deref() == Some(name), |pid| record.pid == pid))
        .max_by_key(|(_, record)| record.end.is_none())
        .map(|(id, record)| (*id, record))
        .ok_or_else(|| {
            let kind = if pid.is_some() { "pid" } else { "tag" };
            let id = id.map(|id| format!(" and id {}", id.0)).unwrap_or_default();
            let message = format!("no command has {kind} {name:?}{id}: it never ran, or finished long ago");
            HttpError::new(StatusCode::NOT_FOUND, message)
        })
}

fn has_news(record: &LoggedCommand, offsets: [Option<u64>; 3]) -> Result<bool, HttpError> {
    let mut has_news = record.end.is_some();
    for ((name, tail), offset) in STREAMS.iter().zip(&record.tails).zip(offsets) {
        let (Some(offset), next) = (offset, tail.next()) else { continue };
        if offset > next {
            let message = format!("{name}={offset} is past the {next} bytes that the command has written");
            return Err(bad_request(message));
        }
        has_news |= offset < next;
    }
    Ok(has_news)
}

#[derive(Default)]
struct Query {
    id: Option<CommandId>,
    offsets: [Option<u64>; 3],
    wait: Duration,
}

impl Query {
    fn parse(text: &str) -> Result<Self, HttpError> {
        let mut query = Self::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            let number = |limit: u64| {
                value
                    .parse()
                    .ok()
                    .filter(|number| *number <= limit)
                    .ok_or_else(|| bad_request(format!("{name} must be a whole number up to {limit}")))
            };
            match (&*name, STREAMS.iter().position(|stream| *stream == name)) {
                (_, Some(stream)) => query.offsets[stream] = Some(number(u64::MAX)?),
                ("id", _) => query.id = Some(CommandId(number(u64::MAX)?)),
                ("waitMs", _) => query.wait = Duration::from_millis(number(MAX_WAIT_MS)?),
                _ => {
                    let message =
                        format!("unknown parameter {name:?}: use stdout, stderr, pty, waitMs or id");
                    return Err(bad_request(message));
                }
            }
        }
        Ok(query)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Command<'a> {
    /// Text, since JavaScript's numbers are too short for it.
    id: String,
    pid: u32,
    tag: Option<&'a str>,
    cmd: &'a str,
    args: &'a [String],
    started_at: Timestamp,
    stdout: Stream,
    stderr: Stream,
    pty: Stream,
    end: Option<End<'a>>,
}

#[derive(Serialize)]
struct Stream {
    offset: u64,
    next: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<String>,
}

/// The process service's end event, with no field left out.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct End<'a> {
    exit_code: i32,
    exited: bool,
    status: &'a str,
    error: Option<&'a str>,
    at: Timestamp,
}

impl<'a> Command<'a> {
    /// Holds output only if there are `offsets`.
    fn new(id: CommandId, record: &'a LoggedCommand, offsets: Option<[Option<u64>; 3]>) -> Self {
        let [stdout, stderr, pty] = std::array::from_fn(|index| {
            let tail = &record.tails[index];
            let offset = offsets.and_then(|offsets| offsets[index]).unwrap_or(0).max(tail.first());
            let data = offsets.map(|_| BASE64_STANDARD.encode(tail.since(offset)));
            Stream { offset, next: tail.next(), data }
        });
        Self {
            id: id.0.to_string(),
            pid: record.pid,
            tag: record.tag.as_deref(),
            cmd: &record.cmd,
            args: &record.args,
            started_at: record.started_at,
            stdout,
            stderr,
            pty,
            end: record.end.as_ref().map(|(end, at)| End {
                exit_code: end.exit_code,
                exited: end.exited,
                status: &end.status,
                error: end.error.as_deref(),
                at: *at,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_protocol::envd::process::ProcessInfo;

    use super::*;

    #[test]
    fn a_reused_pid_names_the_newest_command_and_an_id_names_the_older() {
        let history = History::default();
        let [old, new] = [(); 2].map(|()| history.begin(&ProcessInfo { pid: 7, ..Default::default() }));
        history.finish(old, Default::default());
        history.finish(new, Default::default());
        let found = |name, id| find(&history.0.lock(), name, id).ok().map(|(id, _)| id.0);
        assert_eq!(
            [found("7", None), found("7", Some(old)), found("8", Some(old))],
            [Some(new.0), Some(old.0), None]
        );
    }
}
