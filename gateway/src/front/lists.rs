//! Lists over all nodes, in a node's own order.
//!
//! A cursor means the same on every node, so each is sent the client's, and the first rows of all
//! their pages are the page.

use std::collections::{BTreeMap, HashSet};

use aenv_protocol::{
    api::{
        DiskUse, LatestSamples, Limit, ListedSandbox, NEXT_TOKEN_HEADER, Node, Page, Result, SandboxFilter,
        Snapshot, SnapshotFilter, SortOrder, Verbatim, parse_cursor,
    },
    cluster::CURSORS_HEADER,
};
use axum::response::Response;
use http::HeaderValue;

use super::{Call, Front, Reply};

/// A row's place in its list.
pub(super) type Cursor = (u64, String);

pub(super) fn cursor(created: jiff::Timestamp, id: &str) -> Cursor {
    (created.as_millisecond().try_into().unwrap_or(0), id.into())
}

fn has_more(replies: &[Reply]) -> bool {
    replies.iter().any(|reply| reply.headers.contains_key(NEXT_TOKEN_HEADER))
}

impl Front {
    pub(super) async fn list_sandboxes(&self, call: &Call, is_paged: bool) -> Result<Response> {
        let mut parts = self.collect(call).await?;
        let SandboxFilter { order, limit, .. } = call.parameters()?;
        // Two nodes can each show a sandbox that moves between their answers. It has one cursor on both.
        let rows = parts.rows::<ListedSandbox>()?.into_iter();
        let rows = BTreeMap::from_iter(rows.map(|it| (cursor(it.started_at, &it.sandbox.sandbox_id), it)));
        let mut rows = Vec::from_iter(rows);
        if order != Some(SortOrder::Asc) {
            rows.reverse();
        }
        let limit = if is_paged { Limit::or_most(limit) } else { usize::MAX };
        Ok(parts.missing.mark(Page::of(rows, limit, has_more(&parts.replies))))
    }

    pub(super) async fn list_snapshots(&self, mut call: Call) -> Result<Response> {
        call.headers.insert(CURSORS_HEADER, HeaderValue::from_static("1"));
        let mut parts = self.collect(&call).await?;
        let limit = Limit::or_most(call.parameters::<SnapshotFilter>()?.limit);
        let placed = |mut row: Verbatim<Snapshot>| {
            let cursor: Cursor = parse_cursor(&row.cursor).ok()??;
            row.edit(|it| it.cursor = None);
            Some((cursor, row))
        };
        let rows = BTreeMap::from_iter(parts.rows()?.into_iter().filter_map(placed));
        let (is_cut, mut names) = (rows.len() > limit || has_more(&parts.replies), HashSet::new());
        // A node may not have heard yet that a newer snapshot has taken a name.
        let rows = rows.into_iter().rev().take(limit).filter(|(_, it)| names.insert(it.snapshot_id.clone()));
        Ok(parts.missing.mark(Page::of(rows, limit, is_cut)))
    }

    pub(super) async fn latest_samples(&self, call: &Call) -> Result<Response> {
        let mut parts = self.collect(call).await?;
        let sandboxes = parts.parse::<LatestSamples>()?.into_iter().flat_map(|it| it.sandboxes);
        Ok(parts.missing.json(LatestSamples { sandboxes: sandboxes.collect() }))
    }

    pub(super) async fn list_nodes(&self, call: &Call) -> Result<Response> {
        let mut parts = self.collect(call).await?;
        let mut nodes = parts.rows::<Node>()?;
        nodes.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(parts.missing.json(nodes))
    }

    /// The sum over all nodes, or what the preferred one uses.
    pub(super) async fn disk_use(&self, call: &Call) -> Result<Response> {
        if let Some(node) = call.preferred_node() {
            return Ok(self.ask(&self.node(&node).await?.address, call).await?.into());
        }
        let mut parts = self.collect(call).await?;
        let mut sums = Vec::<Verbatim<DiskUse>>::new();
        for row in parts.rows::<DiskUse>()? {
            let Some(sum) = sums.iter_mut().find(|sum| sum.kind == row.kind) else {
                sums.push(row);
                continue;
            };
            let join = if row.kind == "shared repository" { u64::max } else { u64::saturating_add };
            let add = |sum: &mut Option<u64>, more| *sum = sum.iter().copied().chain(more).reduce(join);
            sum.edit(|sum| {
                add(&mut sum.count, row.count);
                add(&mut sum.bytes, row.bytes);
                add(&mut sum.limit_bytes, row.limit_bytes);
            });
        }
        Ok(parts.missing.json(sums))
    }
}
