//! Lists over all nodes, in a node's own order.
//!
//! A node's cursor is the creation time and ID of a page's last row. That means the same on every
//! node, so each is sent the client's cursor, and the first rows of all their pages are the page.

use std::collections::{BTreeMap, HashSet};

use aenv_protocol::cluster::CURSORS_HEADER;
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::HeaderValue;
use serde_json::{Map, Value, json};

use super::{
    ApiError, Front,
    call::{Call, Reply},
};

pub(super) const LARGEST_PAGE: usize = 100;
pub(super) const NEXT_TOKEN: &str = "x-next-token";

/// A row's place in its list: its creation in Unix milliseconds, and its ID.
pub(super) type Cursor = (i64, String);

pub(super) fn parse_cursor(text: &str) -> Option<Cursor> {
    let (at, id) = text.split_once('-')?;
    Some((at.parse().ok()?, id.into()))
}

pub(super) fn millis(time: &Value) -> i64 {
    time.as_str().and_then(|it| it.parse().ok()).map_or(0, jiff::Timestamp::as_millisecond)
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// The first `limit` rows, with the last one's cursor if more follow here or, with `has_more`, elsewhere.
pub(super) fn page(mut rows: Vec<(Cursor, Value)>, limit: usize, has_more: bool) -> Response {
    let has_more = has_more || rows.len() > limit;
    rows.truncate(limit);
    let next = rows.last().filter(|_| has_more).map(|((at, id), _)| [(NEXT_TOKEN, format!("{at}-{id}"))]);
    (next, Json(Vec::from_iter(rows.into_iter().map(|(_, row)| row)))).into_response()
}

/// The nodes have refused a limit that is not valid.
fn limit(call: &Call) -> usize {
    call.parameter("limit").and_then(|limit| limit.parse().ok()).unwrap_or(LARGEST_PAGE)
}

fn has_more(replies: &[Reply]) -> bool {
    replies.iter().any(|reply| reply.headers.contains_key(NEXT_TOKEN))
}

impl Front {
    pub(super) async fn list_sandboxes(&self, call: &Call, is_paged: bool) -> Result<Response, ApiError> {
        let (replies, missing) = self.collect(call).await?;
        // Two nodes can each show a sandbox that moves between their answers. It has one cursor on both.
        let rows = replies.iter().flat_map(Reply::rows);
        let rows: BTreeMap<_, _> =
            rows.map(|row| ((millis(&row["startedAt"]), text(&row["sandboxID"])), row)).collect();
        let mut rows = Vec::from_iter(rows);
        if call.parameter("order").as_deref() != Some("asc") {
            rows.reverse();
        }
        Ok(missing.mark(page(rows, if is_paged { limit(call) } else { usize::MAX }, has_more(&replies))))
    }

    pub(super) async fn list_snapshots(&self, mut call: Call) -> Result<Response, ApiError> {
        call.headers.insert(CURSORS_HEADER, HeaderValue::from_static("1"));
        let (replies, missing) = self.collect(&call).await?;
        let placed =
            |mut row: Value| Some((parse_cursor(row.as_object_mut()?.remove("cursor")?.as_str()?)?, row));
        let rows: BTreeMap<_, _> = replies.iter().flat_map(Reply::rows).filter_map(placed).collect();
        let is_cut = rows.len() > limit(&call) || has_more(&replies);
        let (mut rows, mut names) =
            (Vec::from_iter(rows.into_iter().rev().take(limit(&call))), HashSet::new());
        // A node may not have heard yet that a newer snapshot has taken a name.
        rows.retain(|(_, row)| names.insert(text(&row["snapshotID"])));
        Ok(missing.mark(page(rows, usize::MAX, is_cut)))
    }

    pub(super) async fn latest_metrics(&self, call: &Call) -> Result<Response, ApiError> {
        let (replies, missing) = self.collect(call).await?;
        let mut samples = Map::new();
        for reply in replies {
            samples.append(reply.json()["sandboxes"].as_object_mut().unwrap_or(&mut Map::new()));
        }
        Ok(missing.mark(Json(json!({ "sandboxes": samples }))))
    }

    pub(super) async fn list_nodes(&self, call: &Call) -> Result<Response, ApiError> {
        let (replies, missing) = self.collect(call).await?;
        let mut rows = Vec::from_iter(replies.iter().flat_map(Reply::rows));
        rows.sort_by_key(|row| text(&row["id"]));
        Ok(missing.mark(Json(rows)))
    }

    /// The sum over all nodes, or what the wished one uses.
    pub(super) async fn disk_use(&self, call: &Call) -> Result<Response, ApiError> {
        if let Some(node) = call.wished_node() {
            return Ok(self.ask(&self.node(&node).await?.address, call).await?.into());
        }
        let (replies, missing) = self.collect(call).await?;
        let mut sums = Vec::<Value>::new();
        for row in replies.iter().flat_map(Reply::rows) {
            let Some(sum) = sums.iter_mut().find(|sum| sum["kind"] == row["kind"]) else {
                sums.push(row);
                continue;
            };
            for field in ["count", "bytes", "limitBytes"] {
                let values = [&sum[field], &row[field]].into_iter().filter_map(Value::as_u64);
                let is_shared = row["kind"] == "shared repository";
                sum[field] = if is_shared { values.max() } else { values.reduce(u64::saturating_add) }.into();
            }
        }
        Ok(missing.mark(Json(sums)))
    }
}
