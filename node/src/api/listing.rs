//! Reading sandboxes: one, or a filtered page.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::RangeInclusive;

use aenv_protocol::api::{
    self, Lifecycle, ListedSandbox, MetadataFilter, PauseMode, SandboxDetail, SandboxFilter, SandboxState,
    SortOrder, bad_parameter, parse_cursor,
};
use aenv_statemachine::{OnTimeout, Phase, Sandbox, SandboxId, Timestamp};
use percent_encoding::percent_decode_str;

use super::*;
use crate::engine::Facet;

pub(super) async fn detail(caller: Caller, Id(id): Id) -> Result<Json<SandboxDetail>> {
    // A fork on another node may have answered with a child that is still starting here.
    caller.view.until(id, |it, epoch| epoch == 0 || !matches!(it.phase, Phase::Creating { .. })).await;
    let detail = caller.view.read(id, |it| describe(&caller, it)).flatten();
    detail.map(Json).ok_or_else(|| ApiError::no_sandbox(id))
}

fn describe(caller: &Caller, sandbox: &Sandbox) -> Option<SandboxDetail> {
    let mut listed = render::listed(sandbox, Some(&caller.secrets))?;
    listed.sandbox.domain = Some(caller.domain());
    let spec = &sandbox.spec;
    let on_timeout =
        if spec.on_timeout == OnTimeout::Pause { api::OnTimeout::Pause } else { api::OnTimeout::Kill };
    let lifecycle = Lifecycle { on_timeout, auto_resume: spec.auto_resume.is_some() };
    let saved = if sandbox.checkpoint.memory.is_some() { PauseMode::Full } else { PauseMode::Filesystem };
    Some(SandboxDetail {
        listed,
        lifecycle,
        allow_internet_access: !spec.offline,
        network: network::render(spec.network()),
        pause_mode: sandbox.is_at_rest().then_some(saved),
    })
}

/// The unversioned list: every running sandbox, in one answer.
pub(super) async fn running(
    caller: Caller,
    Query(query): Query<MetadataFilter>,
) -> Result<Json<Vec<ListedSandbox>>> {
    let (metadata, states) = (metadata(query.metadata)?, Some(vec![SandboxState::Running]));
    let filter = Filter { metadata, states, template: None, started_after: None, ids: None };
    let rows =
        caller.view.list(&filter.facets(), (Unbounded, Unbounded), false, usize::MAX, |it| filter.row(it));
    Ok(Json(rows))
}

pub(super) async fn page(caller: Caller, Query(query): Query<SandboxFilter>) -> Result<Page<ListedSandbox>> {
    let template = query.template.map(|text| text.parse().map_err(|_| bad_parameter("template", &text)));
    let filter = Filter {
        metadata: metadata(query.metadata)?,
        states: query.state.map(|it| it.0),
        template: template.transpose()?,
        started_after: query.started_after,
        ids: query.id_prefix.as_deref().map(ids_starting),
    };
    let cursor = parse_cursor(&query.next_token)?.map_or(Unbounded, |(at, id)| Excluded((Timestamp(at), id)));
    let (limit, is_ascending) = (Limit::or_most(query.limit), query.order == Some(SortOrder::Asc));
    let earliest = filter.earliest();
    let range = match cursor {
        Excluded(cursor) if is_ascending && cursor >= earliest => (Excluded(cursor), Unbounded),
        Excluded(cursor) if !is_ascending => (Included(earliest.min(cursor)), Excluded(cursor)),
        _ => (Included(earliest), Unbounded),
    };
    // One more shows whether a page follows. The rows become JSON once the state is let go.
    let row = |sandbox: &Sandbox| Some(((sandbox.created_at.0, sandbox.id), filter.row(sandbox)?));
    Ok(Page::of(caller.view.list(&filter.facets(), range, is_ascending, limit + 1, row), limit, false))
}

struct Filter {
    metadata: Vec<(String, String)>,
    states: Option<Vec<SandboxState>>,
    template: Option<Reference>,
    started_after: Option<jiff::Timestamp>,
    ids: Option<RangeInclusive<SandboxId>>,
}

/// None, if no ID can start so.
fn ids_starting(prefix: &str) -> RangeInclusive<SandboxId> {
    match (format!("{prefix:0<32}").parse(), format!("{prefix:f<32}").parse()) {
        (Ok(first), Ok(last)) => first..=last,
        _ => 1.into()..=0.into(),
    }
}

impl Filter {
    /// What every match has.
    fn facets(&self) -> Vec<Facet<'_>> {
        let state = match self.states.as_deref() {
            Some([SandboxState::Running]) => Some(Facet::Running),
            Some([SandboxState::Paused]) => Some(Facet::Paused),
            _ => None,
        };
        let template = self.template.as_ref().map(|wanted| match wanted {
            Reference::Id(id) => Facet::Template(*id),
            Reference::Name { name, .. } => Facet::TemplateName(name),
        });
        let labels = self.metadata.iter().map(|(key, value)| Facet::Label(key, value));
        labels.chain(state).chain(template).collect()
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
        let matches = self.ids.as_ref().is_none_or(|ids| ids.contains(&sandbox.id))
            && self.states.as_ref().is_none_or(|states| states.contains(&state))
            && self.metadata.iter().all(|(key, value)| sandbox.spec.metadata.get(key) == Some(value))
            && self.template.as_ref().is_none_or(is_from)
            && self.started_after.is_none_or(|after| render::time(sandbox.created_at) >= after);
        matches.then(|| render::listed(sandbox, None))?
    }
}

fn metadata(form: Option<String>) -> Result<Vec<(String, String)>> {
    form.map_or(Ok(Vec::new()), |form| parse_metadata(&form).ok_or_else(|| bad_parameter("metadata", &form)))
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
    fn id_prefix_matches_the_ids_that_start_with_it() {
        let id = super::SandboxId::from(0xab12 << 112 | 7);
        let (whole, longer) = (format!("{id}"), format!("{id}0"));
        let prefixes = ["", "a", "ab1", &whole, "ab11", "ab2", "ab-", "é", &longer];
        let found = prefixes.map(|prefix| super::ids_starting(prefix).contains(&id));
        assert_eq!(found, [true, true, true, true, false, false, false, false, false]);
    }

    #[test]
    fn metadata_filter_is_decoded_twice_after_the_query() {
        let expected = vec![("k y".into(), "a&b=100%".into()), ("n".into(), String::new())];
        assert_eq!(super::parse_metadata("k%2520y=a%2526b%253D100%2525&n="), Some(expected));
        assert_eq!(super::parse_metadata("key"), None);
    }
}
