//! Reading templates and their builds.

use std::collections::HashMap;

use aenv_protocol::{agent::ENVD_VERSION, rest::Other};
use aenv_statemachine::{BuildCommand, Timestamp};
use axum::{Json, extract::State, response::Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    as_uuid,
    catalog::{Build, Template, find, gather, status_word},
};
use crate::{
    api::{
        Api, ApiError, Shared,
        input::{Body, Caller, Query, Segment, refuse_others},
        reference::{Reference, qualified, resolve},
        render::{self, time},
        storage::locate,
    },
    base,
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

fn disk_mib(template: &Template, build: &Build) -> u64 {
    let root = template.tags_of(build.id).next().and_then(|(_, it)| it.image.disks.first());
    root.map_or(0, |root| root.bytes >> 20)
}

/// Has the fields of both of E2B's shapes for a template.
fn row(template: &Template, spawns: &Spawns) -> Value {
    let (name, shown) = (template.name, template.default_build().unwrap_or(template.latest()));
    let spawned = spawns.get(name);
    json!({
        "templateID": name,
        "buildID": as_uuid(shown.id),
        "cpuCount": shown.machine.vcpus,
        "memoryMB": shown.machine.memory_mib,
        "diskSizeMB": disk_mib(template, shown),
        "public": template.is_public,
        "isDefault": name == base::NAME,
        "aliases": [name],
        "names": [qualified(name)],
        "createdAt": time(template.created_at()),
        "updatedAt": time(template.updated_at()),
        "createdBy": null,
        "lastSpawnedAt": spawned.map(|(_, last)| time(*last)),
        "spawnCount": spawned.map_or(0, |(count, _)| *count),
        "buildCount": template.builds.len(),
        "envdVersion": ENVD_VERSION,
        "buildStatus": status_word(shown.status),
    })
}

fn build_row(template: &Template, build: &Build) -> Value {
    let mut row = json!({
        "buildID": as_uuid(build.id),
        "status": status_word(build.status),
        "createdAt": time(build.created_at),
        "updatedAt": time(build.updated_at),
        "cpuCount": build.machine.vcpus,
        "memoryMB": build.machine.memory_mib,
        "diskSizeMB": disk_mib(template, build),
        "envdVersion": ENVD_VERSION,
        "tags": Vec::from_iter(template.tags_of(build.id).map(|(tag, _)| tag)),
    });
    if build.status.has_ended() {
        row["finishedAt"] = json!(time(build.updated_at));
    }
    row
}

/// The unversioned list: every template, in one answer.
pub(super) async fn all(State(api): Shared, query: Query) -> Result<Response, ApiError> {
    list(&api, query, usize::MAX).await
}

pub(super) async fn page(State(api): Shared, mut query: Query) -> Result<Response, ApiError> {
    // AgentENV's client sends no limit, and reads one page.
    let limit = query.take("limit", |text| text.parse().ok().filter(|limit| (1..=100).contains(limit)))?;
    list(&api, query, limit.unwrap_or(usize::MAX)).await
}

async fn list(api: &Api, mut query: Query, limit: usize) -> Result<Response, ApiError> {
    // A node has one team, so every template is that team's.
    query.take("teamID", |_| Some(()))?;
    let cursor = query.take("nextToken", render::parse_cursor::<String>)?;
    query.finish()?;
    let committed = api.storage.committed().await;
    let state = api.engine.state();
    let age = |it: &Template| (it.created_at(), it.name.to_owned());
    let (mut templates, spawns) = (gather(&state, &committed, |_| true), spawns(&state));
    templates.retain(|it| cursor.as_ref().is_none_or(|cursor| age(it) < *cursor));
    templates.sort_by_cached_key(age);
    Ok(render::page(templates.iter().rev().map(|it| (age(it), row(it, &spawns))), limit))
}

/// Renders the template that `text` names, after asking a shared repository about it.
pub(super) async fn about<T>(
    api: &Api,
    text: &str,
    render: impl FnOnce(&aenv_statemachine::State, Template) -> T,
) -> Result<T, ApiError> {
    let committed = api.storage.committed().await;
    let located = locate(api, text).await?;
    let state = api.engine.state();
    Ok(render(&state, find(&state, &committed, text).or_else(|_| find(&state, &committed, &located))?))
}

pub(super) async fn detail(State(api): Shared, Segment(text): Segment) -> Result<Json<Value>, ApiError> {
    about(&api, &text, |state, template| {
        let mut row = row(&template, &spawns(state));
        if let Some(build) = template.default_build() {
            row["defaultBuild"] = build_row(&template, build);
        }
        Json(row)
    })
    .await
}

pub(super) async fn with_builds(
    State(api): Shared,
    Segment(text): Segment,
    query: Query,
) -> Result<Json<Value>, ApiError> {
    query.finish()?;
    about(&api, &text, |state, template| {
        let mut row = row(&template, &spawns(state));
        row["builds"] = template.builds.iter().map(|build| build_row(&template, build)).collect();
        Json(row)
    })
    .await
}

/// A name is there from its first build on, and `name:tag` only once it can start.
pub(super) async fn alias(State(api): Shared, Segment(text): Segment) -> Result<Json<Value>, ApiError> {
    if matches!(text.parse(), Ok(Reference::Name { tag: Some(_), .. })) {
        let located = locate(&api, &text).await?;
        resolve(&api.engine.state(), &located)?;
    }
    about(&api, &text, |_, it| Json(json!({ "templateID": it.name, "public": it.is_public }))).await
}

pub(super) async fn builds(
    State(api): Shared,
    Segment(text): Segment,
    mut query: Query,
) -> Result<Response, ApiError> {
    let words = |list: &str| Some(Vec::from_iter(list.split(',').map(str::to_ascii_lowercase)));
    let is_status = |word: &String| ["waiting", "building", "ready", "error"].contains(&word.as_str());
    let statuses = query.take("statuses", |list| words(list).filter(|words| words.iter().all(is_status)))?;
    let tags = query.take("tags", words)?;
    let cursor = query.take("nextToken", render::parse_cursor)?;
    let limit = query.take_limit()?;
    query.finish()?;
    let allows = |list: &Option<Vec<String>>, word: &str| list.iter().flatten().any(|it| it == word);
    about(&api, &text, |_, template| {
        let builds = template.builds.iter().filter(|it| {
            (statuses.is_none() || allows(&statuses, status_word(it.status)))
                && (tags.is_none() || template.tags_of(it.id).any(|(tag, _)| allows(&tags, tag)))
                && cursor.is_none_or(|cursor| (it.created_at, it.id) < cursor)
        });
        render::page(builds.map(|it| ((it.created_at, it.id), build_row(&template, it))), limit)
    })
    .await
}

#[derive(Deserialize)]
pub(super) struct Update {
    public: Option<bool>,
    #[serde(flatten)]
    other: Other,
}

/// `public` is kept and shown. With one team, it gives nobody any access.
pub(super) async fn update(
    caller: Caller,
    Segment(text): Segment,
    Body(body): Body<Update>,
) -> Result<Json<Value>, ApiError> {
    refuse_others(&body.other, |_, _| false)?;
    let name = about(&caller.api, &text, |_, template| template.name.to_owned()).await?;
    if let Some(public) = body.public {
        caller.submit(BuildCommand::SetPublic { template: name.clone(), public }).await?;
    }
    Ok(Json(json!({ "names": [qualified(&name)] })))
}
