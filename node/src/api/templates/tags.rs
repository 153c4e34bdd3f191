//! A template's tags.

use aenv_protocol::rest::Other;
use aenv_statemachine::{Outcome, SnapshotCommand, SnapshotName, is_on_demand};
use axum::{Json, extract::State};
use futures_util::future::join_all;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{as_uuid, catalog::build_of, listing::about, refuse_key};
use crate::{
    api::{
        ApiError, Shared,
        input::{Body, Caller, Segment, refuse_others},
        reference::{Reference, resolve},
        render::time,
        storage::locate,
    },
    base::{self, DEFAULT_TAG},
    secrets::new_id,
};

const MOST_TAGS: usize = 100;

/// Checks tags as the template `name` would have them, and drops repeats.
pub(super) fn parse<'a>(
    name: &str,
    given: impl Iterator<Item = &'a String>,
) -> Result<Vec<String>, ApiError> {
    let mut tags = Vec::new();
    for (index, text) in given.enumerate() {
        if index == MOST_TAGS {
            return Err(ApiError::invalid(format!("a request has at most {MOST_TAGS} tags")));
        }
        let called = format!("{name}:{text}").parse::<Reference>().ok().and_then(|it| it.name());
        let rule = "a tag is 1 to 128 letters, digits, dots, - and _";
        let tag = called.ok_or_else(|| ApiError::invalid(format!("{rule}; {text:?} is not")))?.tag;
        if !tags.contains(&tag) {
            tags.push(tag);
        }
    }
    Ok(tags)
}

#[derive(Deserialize)]
pub(super) struct Change {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
    #[serde(flatten)]
    other: Other,
}

impl Change {
    fn names(&self, name: &str) -> Result<Vec<SnapshotName>, ApiError> {
        refuse_others(&self.other, |_, _| false)?;
        if self.tags.is_empty() {
            return Err(ApiError::invalid("tags is empty"));
        }
        let tags = parse(name, self.tags.iter())?;
        Ok(tags.into_iter().map(|tag| SnapshotName { name: name.into(), tag }).collect())
    }
}

pub(super) async fn assign(
    caller: Caller,
    Body(body): Body<Change>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let api = &caller.api;
    refuse_key(&caller)?;
    let located = locate(api, &body.target).await?;
    let (snapshot, build, called) = {
        let state = api.engine.state();
        let target = resolve(&state, &located)?;
        (target.id, build_of(target), target.name.clone())
    };
    let called = called.filter(|it| it.name != base::NAME && !is_on_demand(&it.name));
    let called =
        called.ok_or_else(|| ApiError::invalid("only a template with a name of your own can have tags"))?;
    let names = body.names(&called.name)?;
    api.storage.adopt_holders(names.clone()).await;
    if names.iter().any(|it| it.tag == build.to_string()) {
        return Err(ApiError::invalid("a build's own ID cannot be its tag, and starts it already"));
    }
    caller.submit(SnapshotCommand::Tag { snapshot, seed: new_id(), names: names.clone() }).await?;
    let tagged = names.iter().filter_map(|name| api.engine.state().snapshot_named(name).map(|it| it.id));
    join_all(Vec::from_iter(tagged).into_iter().map(|it| api.storage.await_commit(it))).await;
    let tags = Vec::from_iter(names.into_iter().map(|it| it.tag));
    Ok((StatusCode::CREATED, Json(json!({ "buildID": as_uuid(build), "tags": tags }))))
}

pub(super) async fn remove(caller: Caller, Body(body): Body<Change>) -> Result<StatusCode, ApiError> {
    let api = &caller.api;
    let names = body.names(&about(api, &body.target, |_, template| template.name.to_owned()).await?)?;
    if names.iter().any(|it| it.tag == DEFAULT_TAG) {
        return Err(ApiError::invalid("the tag default cannot be removed: delete the template"));
    }
    // Another node's tag is removed as any other, once this node has it. One that is nowhere is as good as removed.
    api.storage.adopt_holders(names.clone()).await;
    if let Outcome::Deleted(snapshots) =
        caller.submit(SnapshotCommand::Delete { snapshots: Vec::new(), names }).await?
    {
        api.storage.await_withdrawal(&snapshots).await;
    }
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn list(State(api): Shared, Segment(text): Segment) -> Result<Json<Value>, ApiError> {
    about(&api, &text, |_, template| {
        let rows = template.listed_tags().into_iter().map(|(tag, (build, since))| {
            json!({ "tag": tag, "buildID": as_uuid(build), "createdAt": time(since) })
        });
        Json(rows.collect())
    })
    .await
}
