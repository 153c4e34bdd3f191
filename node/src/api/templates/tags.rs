//! A template's tags.

use aenv_protocol::api::{AssignedTags, ListedTag, MOST_TAGS, NewTags, OldTags, reference::DEFAULT_TAG};
use aenv_statemachine::{Outcome, SnapshotCommand, SnapshotName, is_on_demand};
use futures_util::future::join_all;

use super::{catalog::build_of, render::time, *};

/// Checks tags as the template `name` would have them, and drops repeats.
pub(super) fn parse<'a>(name: &str, given: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
    let mut tags = Vec::new();
    for (index, text) in given.enumerate() {
        if index == MOST_TAGS {
            return Err(ApiError::invalid(format!("a request has at most {MOST_TAGS} tags")));
        }
        let called = name_in(&format!("{name}:{text}"));
        let rule = "a tag is 1 to 128 letters, digits, dots, - and _";
        let tag = called.ok_or_else(|| ApiError::invalid(format!("{rule}; {text:?} is not")))?.tag;
        if !tags.contains(&tag) {
            tags.push(tag);
        }
    }
    Ok(tags)
}

fn names(name: &str, tags: &[String]) -> Result<Vec<SnapshotName>> {
    if tags.is_empty() {
        return Err(ApiError::invalid("tags is empty"));
    }
    let tags = parse(name, tags.iter())?;
    Ok(tags.into_iter().map(|tag| SnapshotName { name: name.into(), tag }).collect())
}

pub(in crate::api) async fn assign(
    caller: Caller,
    catalog: Part<Catalog>,
    _: Unkeyed,
    Body(body): Body<NewTags>,
) -> Result<Json<AssignedTags, 201>> {
    let target = catalog.snapshot(&body.target).await?;
    let (snapshot, build) = (target.id, build_of(&target));
    let called = target.name.filter(|it| it.name != base::NAME && !is_on_demand(&it.name));
    let called =
        called.ok_or_else(|| ApiError::invalid("only a template with a name of your own can have tags"))?;
    let names = names(&called.name, &body.tags)?;
    catalog.snapshots.adopt_holders(names.clone()).await;
    if names.iter().any(|it| it.tag == build.to_string()) {
        return Err(ApiError::invalid("a build's own ID cannot be its tag, and starts it already"));
    }
    caller.submit(SnapshotCommand::Tag { snapshot, seed: new_id(), names: names.clone() }).await?;
    let tagged = names.iter().filter_map(|name| catalog.engine.state().snapshot_named(name).map(|it| it.id));
    join_all(Vec::from_iter(tagged).into_iter().map(|it| catalog.snapshots.await_commit(it))).await;
    let tags = Vec::from_iter(names.into_iter().map(|it| it.tag));
    Ok(Json(AssignedTags { build_id: as_uuid(build), tags }))
}

pub(in crate::api) async fn remove(
    caller: Caller,
    catalog: Part<Catalog>,
    Body(body): Body<OldTags>,
) -> Result<Empty> {
    let names = names(&catalog.about(&body.name, |_, template| template.name.to_owned()).await?, &body.tags)?;
    if names.iter().any(|it| it.tag == DEFAULT_TAG) {
        return Err(ApiError::invalid("the tag default cannot be removed: delete the template"));
    }
    // Another node's tag is removed as any other, once this node has it. One that is nowhere is as good as removed.
    catalog.snapshots.adopt_holders(names.clone()).await;
    let delete = SnapshotCommand::Delete { snapshots: Vec::new(), names };
    if let Outcome::Deleted(snapshots) = caller.submit(delete).await? {
        catalog.snapshots.await_withdrawal(&snapshots).await;
    }
    Ok(Empty)
}

pub(in crate::api) async fn list(
    catalog: Part<Catalog>,
    Segment(text): Segment,
) -> Result<Json<Vec<ListedTag>>> {
    let row = |(tag, (build, since)): (&str, _)| ListedTag {
        tag: tag.into(),
        build_id: as_uuid(build),
        created_at: time(since),
    };
    catalog.about(&text, |_, template| Json(template.listed_tags().into_iter().map(row).collect())).await
}
