//! Reading templates and their builds.

use std::collections::HashMap;

use aenv_protocol::{
    agent::ENVD_VERSION,
    api::{
        self, BuildFilter, Size, TemplateAlias, TemplateFilter, TemplateNames, TemplateSummary, Visibility,
        parse_cursor,
    },
};
use aenv_statemachine::{BuildCommand, BuildId, Timestamp};

use super::{
    catalog::{Build, Template, gather, shown_status},
    render::time,
    *,
};

/// For each template's name, how many of its sandboxes exist, and when the newest was created.
type Spawns<'a> = HashMap<&'a str, (usize, Timestamp)>;

fn spawns(state: &aenv_statemachine::State) -> Spawns<'_> {
    let mut spawns = Spawns::new();
    for sandbox in state.sandboxes() {
        if let Some(called) = sandbox.template.as_ref().and_then(|it| it.name.as_ref()) {
            let (count, last) = spawns.entry(&called.name).or_default();
            (*count, *last) = (*count + 1, sandbox.created_at.max(*last));
        }
    }
    spawns
}

pub(super) fn summary(name: &str, public: bool, build: BuildId) -> TemplateSummary {
    let alias = TemplateAlias { template_id: name.into(), public };
    let (names, aliases) = (vec![qualified(name)], vec![name.into()]);
    TemplateSummary { alias, build_id: as_uuid(build), names, aliases }
}

fn size(template: &Template, build: &Build) -> Size {
    render::size(build.machine, template.tags_of(build.id).next().map(|(_, it)| &it.image))
}

fn row(template: &Template, spawns: &Spawns) -> api::Template {
    let (name, shown) = (template.name, template.default_build().unwrap_or(template.latest()));
    let spawned = spawns.get(name);
    api::Template {
        summary: summary(name, template.is_public, shown.id),
        size: size(template, shown),
        is_default: name == base::NAME,
        created_at: time(template.created_at()),
        updated_at: time(template.updated_at()),
        created_by: None,
        last_spawned_at: spawned.map(|(_, last)| time(*last)),
        spawn_count: spawned.map_or(0, |(count, _)| *count),
        build_count: template.builds.len(),
        envd_version: ENVD_VERSION.into(),
        build_status: shown_status(shown.status),
        builds: None,
        default_build: None,
    }
}

fn build_row(template: &Template, build: &Build) -> api::Build {
    api::Build {
        build_id: as_uuid(build.id),
        status: shown_status(build.status),
        created_at: time(build.created_at),
        updated_at: time(build.updated_at),
        finished_at: build.status.has_ended().then(|| time(build.updated_at)),
        size: size(template, build),
        envd_version: ENVD_VERSION.into(),
        tags: template.tags_of(build.id).map(|(tag, _)| tag.into()).collect(),
    }
}

pub(in crate::api) async fn page(
    catalog: Part<Catalog>,
    Query(query): Query<TemplateFilter>,
) -> Result<Page<api::Template>> {
    // AgentENV's client sends no limit, and reads one page.
    let limit = query.limit.map_or(usize::MAX, |it| it.0 as usize);
    let cursor = parse_cursor(&query.next_token)?;
    let committed = catalog.snapshots.committed().await;
    let state = catalog.engine.state();
    let age = |it: &Template| (it.created_at().0, it.name.to_owned());
    let (mut templates, spawns) = (gather(&state, &committed, |_| true), spawns(&state));
    templates.retain(|it| cursor.as_ref().is_none_or(|cursor| age(it) < *cursor));
    templates.sort_by_cached_key(age);
    Ok(Page::of(templates.iter().rev().map(|it| (age(it), row(it, &spawns))), limit, false))
}

pub(in crate::api) async fn detail(
    catalog: Part<Catalog>,
    Segment(text): Segment,
) -> Result<Json<api::Template>> {
    let rendered = catalog.about(&text, |state, template| {
        let default_build = template.default_build().map(|build| build_row(&template, build));
        Json(api::Template { default_build, ..row(&template, &spawns(state)) })
    });
    rendered.await
}

pub(in crate::api) async fn with_builds(
    catalog: Part<Catalog>,
    Segment(text): Segment,
    _: Query<NoParameters>,
) -> Result<Json<api::Template>> {
    let rendered = catalog.about(&text, |state, template| {
        let builds = Some(template.builds.iter().map(|build| build_row(&template, build).into()).collect());
        Json(api::Template { builds, ..row(&template, &spawns(state)) })
    });
    rendered.await
}

/// A name is there from its first build on, and `name:tag` only once it can start.
pub(in crate::api) async fn alias(
    catalog: Part<Catalog>,
    Segment(text): Segment,
) -> Result<Json<TemplateAlias>> {
    if matches!(text.parse(), Ok(Reference::Name { tag: Some(_), .. })) {
        catalog.snapshot(&text).await?;
    }
    let (template_id, public) = catalog.about(&text, |_, it| (it.name.into(), it.is_public)).await?;
    Ok(Json(TemplateAlias { template_id, public }))
}

pub(in crate::api) async fn builds(
    catalog: Part<Catalog>,
    Segment(text): Segment,
    Query(BuildFilter { statuses, tags, limit, next_token }): Query<BuildFilter>,
) -> Result<Page<api::Build>> {
    let cursor = parse_cursor(&next_token)?;
    let page = catalog.about(&text, |_, template| {
        let rows = template.builds.iter().map(|it| ((it.created_at.0, it.id), build_row(&template, it)));
        let rows = rows.filter(|(age, row)| {
            statuses.as_ref().is_none_or(|wanted| wanted.0.contains(&row.status))
                && tags.as_ref().is_none_or(|wanted| row.tags.iter().any(|tag| wanted.0.contains(tag)))
                && cursor.is_none_or(|cursor| *age < cursor)
        });
        Page::of(rows, Limit::or_most(limit), false)
    });
    page.await
}

/// `public` is kept and shown. With one team, it gives nobody any access.
pub(in crate::api) async fn update(
    caller: Caller,
    catalog: Part<Catalog>,
    Segment(text): Segment,
    Body(body): Body<Visibility>,
) -> Result<Json<TemplateNames>> {
    let any_snapshot = |it: &Template| match it.tags.values().next() {
        Some(tag) => tag.id.to_string(),
        None => format!("{}:{}", it.name, it.latest().id),
    };
    let (name, snapshot) = catalog.about(&text, |_, it| (it.name.to_owned(), any_snapshot(&it))).await?;
    if let Some(public) = body.public {
        // The reducer does not know a template that only the repository has.
        catalog.locate(&snapshot).await?;
        caller.submit(BuildCommand::SetPublic { template: name.clone(), public }).await?;
    }
    Ok(Json(TemplateNames { names: vec![qualified(&name)] }))
}
