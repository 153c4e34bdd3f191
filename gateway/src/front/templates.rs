//! Templates and snapshots, of which each node knows a part.
//!
//! Their data is in the shared repository, but the records of builds stay where they were made. A
//! node that is asked about a template takes it from the repository and holds it from then on, so
//! only those that hold it already are asked, unless there are none.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use aenv_protocol::{
    api::{
        Build, BuildFilter, BuildStatus, Limit, ListedTag, Page, Template, TemplateAlias, TemplateFilter,
        Verbatim, parse_cursor,
    },
    cluster::{Address, Found, Sought},
};
use axum::response::Response;

use super::{
    Call, Front, Result,
    gather::{Gathered, Missing, Successes, no_node},
    lists::{Cursor, cursor},
};

impl Front {
    /// The one with the newest build first.
    pub(super) async fn holders(&self, reference: &str) -> Result<Gathered<Found>> {
        let mut holders = self.search(&Sought::Template { reference: reference.into() }).await?;
        holders.answers.sort_by_key(|(_, found)| Reverse(found.built_at));
        Ok(holders)
    }

    /// The holders, or else some node that answers, which will look in the repository.
    async fn holders_or_any(&self, reference: &str) -> Result<(Vec<Address>, Missing)> {
        let Gathered { answers, missing } = self.holders(reference).await?;
        let mut nodes = Vec::from_iter(answers.into_iter().map(|(holder, _)| holder));
        if nodes.is_empty() {
            nodes.extend(self.any_order().await?.into_iter().find(|it| !missing.0.contains(&it.node)));
        }
        Ok((nodes, missing))
    }

    /// The answer of the first holder that does not say "not found". It may be a stream.
    pub(super) async fn ask_holder(&self, reference: &str, call: &Call) -> Result<Response> {
        let (nodes, mut missing) = self.holders_or_any(reference).await?;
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

    /// For a change, which every holder makes and answers alike. Once one is told, all are.
    pub(super) async fn tell_holders(self: &Arc<Self>, reference: &str, call: &Call) -> Result<Response> {
        let (holders, front, call) = (self.holders_or_any(reference).await?, self.clone(), call.clone());
        let Successes { mut replies, missing } =
            self.see_through(async move { front.ask_holders(holders, &call).await }).await?;
        Ok(missing.mark(Response::from(replies.swap_remove(0))))
    }

    pub(super) async fn template(&self, reference: &str, call: &Call) -> Result<Response> {
        let mut parts = self.of_holders(reference, call).await?;
        let merged = merge(&parts.parse()?);
        Ok(parts.missing.json(merged))
    }

    pub(super) async fn alias(&self, reference: &str, call: &Call) -> Result<Response> {
        let mut parts = self.of_holders(reference, call).await?;
        let aliases = parts.parse::<Verbatim<TemplateAlias>>()?;
        Ok(parts.missing.json(aliases.iter().max_by_key(|it| it.public)))
    }

    pub(super) async fn list_tags(&self, reference: &str, call: &Call) -> Result<Response> {
        let mut parts = self.of_holders(reference, call).await?;
        let mut tags = parts.rows::<ListedTag>()?;
        tags.sort_by_key(|it| it.created_at);
        let newest = BTreeMap::from_iter(tags.iter().map(|it| (&it.tag, it)));
        Ok(parts.missing.json(Vec::from_iter(newest.into_values())))
    }

    async fn of_holders(&self, reference: &str, call: &Call) -> Result<Successes> {
        self.ask_holders(self.holders_or_any(reference).await?, call).await
    }

    async fn ask_holders(&self, (nodes, missing): (Vec<Address>, Missing), call: &Call) -> Result<Successes> {
        let gathered = self.ask_these(nodes, missing, call).await;
        let refusal = gathered.answers.first().map(|(_, reply)| reply.error());
        gathered.successes(|_| refusal.unwrap_or_else(no_node))
    }

    /// A template's age differs between nodes, so their whole lists are merged before they are paged.
    pub(super) async fn list_templates(&self, mut call: Call) -> Result<Response> {
        let TemplateFilter { limit, next_token, .. } = call.parameters()?;
        let before = take_paging(&mut call, &next_token)?;
        let mut parts = self.collect(&call).await?;
        let mut named = BTreeMap::<_, Vec<_>>::new();
        for row in parts.rows::<Template>()? {
            named.entry(row.summary.alias.template_id.clone()).or_default().push(row);
        }
        let rows =
            named.iter().filter_map(|(name, rows)| merge(rows).map(|it| (cursor(it.created_at, name), it)));
        Ok(parts.missing.mark(newest(rows.collect(), before, limit.map_or(usize::MAX, |it| it.0 as usize))))
    }

    pub(super) async fn list_builds(&self, reference: &str, mut call: Call) -> Result<Response> {
        let BuildFilter { limit, next_token, .. } = call.parameters()?;
        let before = take_paging(&mut call, &next_token)?;
        let mut parts = self.of_holders(reference, &call).await?;
        let mut all = parts.rows()?;
        for reply in &parts.replies {
            all.extend(self.pages(&self.node(&reply.node).await?.address, call.next_page(reply)).await?);
        }
        Ok(parts.missing.mark(newest(builds(all), before, Limit::or_most(limit))))
    }
}

/// Leaves a request for the nodes' whole lists, and returns the client's cursor.
fn take_paging(call: &mut Call, token: &Option<String>) -> Result<Option<Cursor>> {
    call.take_parameter("limit");
    call.take_parameter("nextToken");
    parse_cursor(token)
}

fn newest<T>(rows: BTreeMap<Cursor, T>, before: Option<Cursor>, limit: usize) -> Page<T> {
    let rows = rows.into_iter().rev().filter(|(at, _)| before.as_ref().is_none_or(|before| at < before));
    Page::of(rows, limit, false)
}

/// A node that has only a build's result shows a later stand-in, which gives way to the record.
fn builds(mut rows: Vec<Verbatim<Build>>) -> BTreeMap<Cursor, Verbatim<Build>> {
    rows.sort_by_key(|it| Reverse(it.created_at));
    let by_id = BTreeMap::from_iter(rows.into_iter().map(|it| (it.build_id.replace('-', ""), it)));
    by_id.into_iter().map(|(id, it)| (cursor(it.created_at, &id), it)).collect()
}

/// One template from what each node says of it. As on a node, a finished build is shown before a later try.
fn merge(rows: &[Verbatim<Template>]) -> Option<Verbatim<Template>> {
    let mut merged =
        rows.iter().max_by_key(|it| (it.build_status == BuildStatus::Ready, it.updated_at))?.clone();
    let builds = builds(rows.iter().flat_map(|it| &it.builds).flatten().cloned().collect());
    merged.edit(|merged| {
        merged.spawn_count = rows.iter().map(|it| it.spawn_count).sum();
        for row in rows {
            merged.created_at = merged.created_at.min(row.created_at);
            merged.updated_at = merged.updated_at.max(row.updated_at);
            merged.last_spawned_at = merged.last_spawned_at.max(row.last_spawned_at);
            merged.build_count = merged.build_count.max(row.build_count).max(builds.len());
            merged.summary.alias.public |= row.summary.alias.public;
        }
        merged.builds = merged.builds.is_some().then(|| builds.into_values().rev().collect());
    });
    Some(merged)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn template_shows_its_finished_build_and_counts_the_sandboxes_of_all_nodes() {
        let at = |second: u8| format!("2026-01-01T00:00:0{second}Z");
        let row = |status, [created, updated]: [u8; 2], [spawns, count]: [u8; 2], builds: Value| {
            json!({ "templateID": "t", "buildID": "a", "public": false, "names": [], "aliases": [], "cpuCount": 1,
                "memoryMB": 1, "diskSizeMB": 1, "isDefault": false, "createdBy": null, "lastSpawnedAt": null,
                "envdVersion": "", "buildStatus": status, "createdAt": at(created), "updatedAt": at(updated),
                "spawnCount": spawns, "buildCount": count, "builds": builds, "ofANewerNode": 1 })
        };
        let build = |id, second| {
            json!({ "buildID": id, "status": "ready", "createdAt": at(second), "updatedAt": at(second),
                "cpuCount": 1, "memoryMB": 1, "diskSizeMB": 1, "envdVersion": "", "tags": [], "ofANewerNode": 2 })
        };
        let rows = json!([
            row("ready", [1, 1], [2, 1], json!([build("a", 1)])),
            row("ready", [2, 2], [2, 1], json!([build("a", 2)])),
            row("error", [3, 3], [2, 1], json!([build("b", 3)])),
        ]);
        let merged = merge(&serde_json::from_str::<Vec<_>>(&rows.to_string()).unwrap());
        assert_eq!(json!(merged), row("ready", [1, 3], [6, 2], json!([build("b", 3), build("a", 1)])));
    }
}
