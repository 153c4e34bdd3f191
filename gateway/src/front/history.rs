//! A sandbox's events, logs and samples. Each node keeps those of the time that the sandbox spent there.

use axum::{Json, response::Response};
use serde_json::{Value, json};

use super::{
    ApiError, Front,
    call::{Call, Reply},
    lists::millis,
};

const MOST_LOG_ENTRIES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Record {
    Events,
    Logs,
    Samples,
}

impl Front {
    pub(super) async fn history(&self, id: &str, record: Record, call: &Call) -> Result<Response, ApiError> {
        let owner = match self.trail(id).await {
            Ok(trail) => self.residence(id, &trail.at).await?,
            // It may have ended on a node that does answer.
            Err(_) => None,
        };
        let gathered = match owner {
            Some(unmoved) if unmoved.epoch == 0 => {
                self.ask_these(vec![unmoved.owner], <_>::default(), call).await
            }
            _ => self.ask_all(call).await?,
        };
        let (replies, missing) = gathered.successes(|missing| {
            missing.rule_out(&format!("sandbox {id}")).err().unwrap_or_else(|| ApiError::no_sandbox(id))
        })?;
        let merged = match record {
            Record::Events => {
                let mut events = in_order(replies.iter().flat_map(events), "time");
                // An earlier owner may hear late that its move is done. The ending stays the last event.
                events.sort_by_key(|event| event.get("platform_fault").is_some());
                json!(events)
            }
            Record::Samples => json!(in_order(replies.iter().flat_map(Reply::rows), "timestamp")),
            Record::Logs => logs(&replies, call),
        };
        Ok(missing.mark(Json(merged)))
    }
}

/// An event's position counts in its own node's journal, so it is given with that node.
fn events(reply: &Reply) -> Vec<Value> {
    let mut events = reply.rows();
    for event in events.iter_mut().filter_map(Value::as_object_mut) {
        event.insert("node".into(), reply.node.as_str().into());
    }
    events
}

fn in_order(rows: impl Iterator<Item = Value>, time: &str) -> Vec<Value> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_cached_key(|row| millis(&row[time]));
    rows
}

fn logs(replies: &[Reply], call: &Call) -> Value {
    let limit = call.parameter("limit").and_then(|limit| limit.parse().ok()).unwrap_or(MOST_LOG_ENTRIES);
    let sign = if call.parameter("direction").as_deref() == Some("backward") { -1 } else { 1 };
    let answers = Vec::from_iter(replies.iter().map(Reply::json));
    let lists = ["logs", "logEntries"].into_iter().filter(|list| answers[0][list].is_array());
    let merged = lists.map(|list| {
        let mut entries = Vec::from_iter(answers.iter().filter_map(|it| it[list].as_array()).flatten());
        entries.sort_by_cached_key(|entry| sign * millis(&entry["timestamp"]));
        entries.truncate(limit);
        (list, json!(entries))
    });
    merged.collect()
}
