//! Templates and snapshots, of which each node knows a part.
//!
//! Their data is in the shared repository, but the records of builds stay where they were made. A
//! node that is asked about a template takes it from the repository and holds it from then on, so
//! only those that hold it already are asked, unless there are none.

use std::{cmp::Reverse, collections::BTreeMap};

use aenv_protocol::cluster::{Address, Found, Sought};
use axum::{Json, response::Response};
use serde_json::{Value, json};

use super::{
    ApiError, Front,
    call::{Call, Reply},
    gather::{Gathered, Missing, no_node},
    lists::{Cursor, LARGEST_PAGE, NEXT_TOKEN, millis, page, parse_cursor, text},
};

/// What a route gives of one template.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum View {
    Template,
    Tags,
    /// A change, which every holder makes and answers alike.
    Receipt,
}

impl Front {
    /// The one with the newest build first.
    pub(super) async fn holders(&self, reference: &str) -> Result<Gathered<Found>, ApiError> {
        let mut holders = self.search(&Sought::Template { reference: reference.into() }).await?;
        holders.answers.sort_by_key(|(_, found)| Reverse(found.built_at));
        Ok(holders)
    }

    /// The holders, or else some node that answers, which will look in the repository.
    async fn informed(&self, reference: &str) -> Result<(Vec<Address>, Missing), ApiError> {
        let Gathered { answers, missing } = self.holders(reference).await?;
        let mut nodes = Vec::from_iter(answers.into_iter().map(|(holder, _)| holder));
        if nodes.is_empty() {
            nodes.extend(self.any_order().await?.into_iter().find(|it| !missing.0.contains(&it.node)));
        }
        Ok((nodes, missing))
    }

    /// The answer of the first holder that does not say "not found". It may be a stream.
    pub(super) async fn ask_holder(&self, reference: &str, call: &Call) -> Result<Response, ApiError> {
        let (nodes, mut missing) = self.informed(reference).await?;
        let mut last = Err(no_node());
        for node in nodes {
            match self.stream(&node, call, call.body.clone().into()).await {
                Ok(answer) if answer.status() == http::StatusCode::NOT_FOUND => last = Ok(answer),
                Err(failure) if failure.is_unsent => missing.0.push(node.node),
                answer => return Ok(missing.mark(answer?)),
            }
        }
        Ok(missing.mark(last))
    }

    pub(super) async fn ask_holders(
        &self,
        reference: &str,
        view: View,
        call: &Call,
    ) -> Result<Response, ApiError> {
        let (mut replies, missing) = self.of_holders(reference, call).await?;
        let merged = match view {
            View::Template => template(replies.iter().map(Reply::json).collect()),
            View::Tags => tags(replies.iter().flat_map(Reply::rows)),
            View::Receipt => return Ok(missing.mark(Response::from(replies.swap_remove(0)))),
        };
        Ok(missing.mark(Json(merged)))
    }

    async fn of_holders(&self, reference: &str, call: &Call) -> Result<(Vec<Reply>, Missing), ApiError> {
        let (nodes, missing) = self.informed(reference).await?;
        let gathered = self.ask_these(nodes, missing, call).await;
        let refusal = gathered.answers.first().map(|(_, reply)| reply.error());
        gathered.successes(|_| refusal.unwrap_or_else(no_node))
    }

    /// A template's age differs between nodes, so their whole lists are merged before they are paged.
    pub(super) async fn list_templates(&self, mut call: Call, is_paged: bool) -> Result<Response, ApiError> {
        let limit = if is_paged { take_limit(&mut call)? } else { None };
        let cursor = take_cursor(&mut call)?;
        let (replies, missing) = self.collect(&call).await?;
        let mut named = BTreeMap::<_, Vec<_>>::new();
        for row in replies.iter().flat_map(Reply::rows) {
            named.entry(text(&row["templateID"])).or_default().push(row);
        }
        let rows = named.into_iter().map(|(name, rows)| (name, template(rows)));
        let rows = rows.map(|(name, row)| ((millis(&row["createdAt"]), name), row));
        Ok(missing.mark(newest(rows, cursor, limit.unwrap_or(usize::MAX))))
    }

    pub(super) async fn list_builds(&self, reference: &str, mut call: Call) -> Result<Response, ApiError> {
        let (limit, cursor) = (take_limit(&mut call)?, take_cursor(&mut call)?);
        let (replies, missing) = self.of_holders(reference, &call).await?;
        let mut rows = Vec::new();
        for mut reply in replies {
            rows.extend(reply.rows());
            while let Some(token) = reply.header(NEXT_TOKEN) {
                call.set_parameter("nextToken", token);
                reply = self.ask(&self.node(&reply.node).await?.address, &call).await?.success()?;
                rows.extend(reply.rows());
            }
        }
        Ok(missing.mark(newest(builds(rows).into_iter(), cursor, limit.unwrap_or(LARGEST_PAGE))))
    }
}

fn take_limit(call: &mut Call) -> Result<Option<usize>, ApiError> {
    let valid = |text: String| text.parse().ok().filter(|limit| (1..=LARGEST_PAGE).contains(limit));
    let limit = call.take_parameter("limit").map(valid);
    limit.map(|limit| limit.ok_or_else(|| ApiError::invalid("limit must be from 1 to 100"))).transpose()
}

fn take_cursor(call: &mut Call) -> Result<Option<Cursor>, ApiError> {
    let bad = |text| ApiError::invalid(format!("the parameter nextToken cannot be {text:?}"));
    call.take_parameter("nextToken").map(|text| parse_cursor(&text).ok_or_else(|| bad(text))).transpose()
}

fn newest(rows: impl Iterator<Item = (Cursor, Value)>, before: Option<Cursor>, limit: usize) -> Response {
    let mut rows = Vec::from_iter(rows.filter(|(at, _)| before.as_ref().is_none_or(|before| at < before)));
    rows.sort_by(|(a, _), (b, _)| b.cmp(a));
    page(rows, limit, false)
}

/// Newest first. A node that has only a build's result shows a later stand-in, which gives way to the record.
fn builds(mut rows: Vec<Value>) -> Vec<(Cursor, Value)> {
    rows.sort_by_cached_key(|row| Reverse(millis(&row["createdAt"])));
    let by_id: BTreeMap<_, _> =
        rows.into_iter().map(|row| (text(&row["buildID"]).replace('-', ""), row)).collect();
    let mut rows = Vec::from_iter(by_id.into_iter().map(|(id, row)| ((millis(&row["createdAt"]), id), row)));
    rows.sort_by(|(a, _), (b, _)| b.cmp(a));
    rows
}

fn tags(rows: impl Iterator<Item = Value>) -> Value {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_cached_key(|row| millis(&row["createdAt"]));
    let newest: BTreeMap<_, _> = rows.into_iter().map(|row| (text(&row["tag"]), row)).collect();
    newest.into_values().collect()
}

/// One template from what each node says of it. As on a node, a finished build is shown before a later try.
fn template(rows: Vec<Value>) -> Value {
    let shown = rows.iter().max_by_key(|row| (row["buildStatus"] == "ready", millis(&row["updatedAt"])));
    let Some(Value::Object(mut merged)) = shown.cloned() else { return Value::Null };
    let lists = rows.iter().filter_map(|row| row["builds"].as_array());
    let all_builds =
        Vec::from_iter(builds(lists.flatten().cloned().collect()).into_iter().map(|(_, row)| row));
    for (field, value) in &mut merged {
        let values = rows.iter().map(|row| &row[field]);
        *value = match field.as_str() {
            "createdAt" => json!(values.min_by_key(|time| millis(time))),
            "updatedAt" | "lastSpawnedAt" => json!(values.max_by_key(|time| millis(time))),
            "spawnCount" => json!(values.filter_map(Value::as_u64).sum::<u64>()),
            "buildCount" => {
                json!(values.filter_map(Value::as_u64).max().max(all_builds.len().try_into().ok()))
            }
            "public" => json!(values.filter_map(Value::as_bool).any(|public| public)),
            "builds" => json!(all_builds),
            _ => continue,
        };
    }
    merged.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn template_shows_its_finished_build_and_counts_the_sandboxes_of_all_nodes() {
        let at = |second| format!("2026-01-01T00:00:0{second}Z");
        let row = |status, second, builds| {
            json!({ "buildStatus": status, "createdAt": at(second), "updatedAt": at(second), "spawnCount": 2,
                "buildCount": 1, "builds": builds })
        };
        let build = |id, second| json!({ "buildID": id, "createdAt": at(second) });
        let merged = template(vec![
            row("ready", 1, json!([build("a", 1)])),
            row("ready", 2, json!([build("a", 2)])),
            row("error", 3, json!([build("b", 3)])),
        ]);
        let expected = json!({ "buildStatus": "ready", "createdAt": at(1), "updatedAt": at(3), "spawnCount": 6,
            "buildCount": 2, "builds": [build("b", 3), build("a", 1)] });
        assert_eq!(merged, expected);
    }
}
