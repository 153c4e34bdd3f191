//! Reading sandboxes: one, or a filtered page.

use std::ops::Bound::{Excluded, Included, Unbounded};

use aenv_protocol::rest::{Lifecycle, ListedSandbox, SandboxDetail, SandboxState};
use aenv_statemachine::{OnTimeout, Phase, Sandbox, SandboxId, Timestamp};
use axum::{Json, extract::State, response::Response};
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::{
    ApiError, Shared, ingress,
    input::{Caller, Id, Query, no_sandbox},
    reference::Reference,
    render,
};
use crate::engine::Facet;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Detail {
    #[serde(flatten)]
    detail: SandboxDetail,
    allow_internet_access: bool,
    network: serde_json::Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
}

pub(super) async fn detail(caller: Caller, Id(id): Id) -> Result<Json<Detail>, ApiError> {
    // A fork on another node may have answered with a child that is still starting here.
    let started = caller.api.engine.until(|state| {
        let is_starting = state.sandbox(id).is_some_and(|it| matches!(it.phase, Phase::Creating { .. }));
        (!is_starting || state.epoch(id) == 0).then_some(())
    });
    started.await;
    let state = caller.api.engine.state();
    let sandbox = state.sandbox(id).ok_or_else(|| no_sandbox(id))?;
    let listed = render::listed(sandbox, Some(&caller.api.secrets)).ok_or_else(|| no_sandbox(id))?;
    let spec = &sandbox.spec;
    let on_timeout = if spec.on_timeout == OnTimeout::Pause { "pause" } else { "kill" };
    let lifecycle = Lifecycle { on_timeout: on_timeout.into(), auto_resume: spec.auto_resume.is_some() };
    let saved = if sandbox.checkpoint.memory.is_some() { "full" } else { "filesystem" };
    Ok(Json(Detail {
        detail: SandboxDetail { listed, lifecycle },
        allow_internet_access: !spec.offline,
        network: ingress::network(spec),
        pause_mode: sandbox.is_at_rest().then_some(saved),
        domain: caller.domain.clone(),
    }))
}

/// The unversioned list: every running sandbox, in one answer.
pub(super) async fn running(
    State(api): Shared,
    mut query: Query,
) -> Result<Json<Vec<ListedSandbox>>, ApiError> {
    let metadata = query.take("metadata", parse_metadata)?.unwrap_or_default();
    query.finish()?;
    let filter =
        Filter { metadata, states: Some(vec![SandboxState::Running]), template: None, started_after: None };
    Ok(Json(api.engine.with_candidates(&filter.facets(), (Unbounded, Unbounded), |sandboxes| {
        sandboxes.rev().filter_map(|sandbox| filter.row(sandbox)).collect()
    })))
}

pub(super) async fn page(State(api): Shared, mut query: Query) -> Result<Response, ApiError> {
    let filter = Filter {
        metadata: query.take("metadata", parse_metadata)?.unwrap_or_default(),
        states: query.take("state", |list| {
            list.split(',').map(|it| serde_json::from_value(it.into()).ok()).collect()
        })?,
        template: query.take("template", |text| text.parse().ok())?,
        started_after: query.take("startedAfter", |text| text.parse().ok())?,
    };
    let oldest_first =
        query.take("order", |order| ["asc", "desc"].contains(&order).then_some(order == "asc"))?;
    let cursor = query.take("nextToken", render::parse_cursor)?.map_or(Unbounded, Excluded);
    let limit = query.take_limit()?;
    query.finish()?;

    let is_ascending = oldest_first == Some(true);
    let earliest = filter.earliest();
    let range = match cursor {
        Excluded(cursor) if is_ascending && cursor >= earliest => (Excluded(cursor), Unbounded),
        Excluded(cursor) if !is_ascending => (Included(earliest.min(cursor)), Excluded(cursor)),
        _ => (Included(earliest), Unbounded),
    };
    // One more shows whether a page follows. The rows become JSON once the state is let go.
    let row = |sandbox: &Sandbox| Some(((sandbox.created_at, sandbox.id), filter.row(sandbox)?));
    let rows: Vec<_> = api.engine.with_candidates(&filter.facets(), range, |sandboxes| {
        if is_ascending {
            sandboxes.filter_map(row).take(limit + 1).collect()
        } else {
            sandboxes.rev().filter_map(row).take(limit + 1).collect()
        }
    });
    Ok(render::page(rows.into_iter(), limit))
}

struct Filter {
    metadata: Vec<(String, String)>,
    states: Option<Vec<SandboxState>>,
    template: Option<Reference>,
    started_after: Option<jiff::Timestamp>,
}

impl Filter {
    /// What every match has.
    fn facets(&self) -> Vec<Facet<'_>> {
        let state = match self.states.as_deref() {
            Some([SandboxState::Running]) => Some(Facet::Awake),
            Some([SandboxState::Paused]) => Some(Facet::Asleep),
            _ => None,
        };
        let template = self.template.as_ref().map(|wanted| match wanted {
            Reference::Id(id) => Facet::Template(*id),
            Reference::Name { name, .. } => Facet::TemplateName(name),
        });
        self.metadata
            .iter()
            .map(|(key, value)| Facet::Label(key, value))
            .chain(state)
            .chain(template)
            .collect()
    }

    /// No match comes before this in a list.
    fn earliest(&self) -> (Timestamp, SandboxId) {
        let millis = self.started_after.and_then(|after| after.as_millisecond().try_into().ok());
        (Timestamp(millis.unwrap_or(0)), 0.into())
    }

    fn row(&self, sandbox: &Sandbox) -> Option<ListedSandbox> {
        let state = render::visible_state(sandbox)?;
        let is_from = |wanted: &Reference| {
            sandbox.template.as_ref().is_some_and(|it| wanted.covers(it.id, it.name.as_ref()))
        };
        let matches = self.states.as_ref().is_none_or(|states| states.contains(&state))
            && self.metadata.iter().all(|(key, value)| sandbox.spec.metadata.get(key) == Some(value))
            && self.template.as_ref().is_none_or(is_from)
            && self.started_after.is_none_or(|after| render::time(sandbox.created_at) >= after);
        matches.then(|| render::listed(sandbox, None))?
    }
}

/// The SDKs percent-encode each key and value, and then make a form of them.
fn parse_metadata(form: &str) -> Option<Vec<(String, String)>> {
    if !form.split('&').all(|pair| pair.contains('=')) {
        return None;
    }
    let decode = |text: &str| percent_decode_str(text).decode_utf8().ok().map(String::from);
    form_urlencoded::parse(form.as_bytes()).map(|(key, value)| decode(&key).zip(decode(&value))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn metadata_filter_is_decoded_twice_after_the_query() {
        let expected = vec![("k y".into(), "a&b=100%".into()), ("n".into(), String::new())];
        assert_eq!(super::parse_metadata("k%2520y=a%2526b%253D100%2525&n="), Some(expected));
        assert_eq!(super::parse_metadata("key"), None);
    }
}
