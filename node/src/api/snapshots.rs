//! Taking, listing, deleting and going back to snapshots.

use aenv_protocol::{
    cluster::CURSORS_HEADER,
    rest::{self, NewSnapshot, Rewind},
};
use aenv_statemachine::{
    BuildCommand, Outcome, Publication, Refusal, SandboxCommand, Snapshot, SnapshotCommand, SnapshotName,
};
use axum::{Json, extract::State, response::Response};
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::{
    ApiError, Shared,
    input::{Body, Caller, Id, Query, Segment, refuse_others},
    lifecycle::only,
    reference::{Reference, no_template, refuse_on_demand, resolve},
    render,
    storage::locate,
};
use crate::{engine::EngineError, secrets::new_id, storage::Wanted};

pub(super) async fn create(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<rest::Snapshot>), ApiError> {
    refuse_others(&body.other, |name, value| name == "memory" && value.is_boolean())?;
    let (name, key) = (body.name.as_deref().map(new_name).transpose()?, caller.idempotency(&body)?);
    let disk_only = body.other.get("memory") == Some(&Value::Bool(false));
    match caller.submit(SandboxCommand::Snapshot { sandbox, op: new_id(), name, key, disk_only }).await? {
        Outcome::Snapshot(id, name) => {
            caller.api.storage.await_commit(id).await;
            Ok((StatusCode::CREATED, Json(render::snapshot(id, name.as_ref()))))
        }
        other => Err(render::unexpected(&other)),
    }
}

fn new_name(text: &str) -> Result<SnapshotName, ApiError> {
    let called = text.parse::<Reference>()?.name();
    let called = called.ok_or_else(|| ApiError::invalid("a name cannot be 32 hex digits, as an ID is"))?;
    refuse_on_demand(&called.name).map(|()| called)
}

pub(super) async fn list(
    State(api): Shared,
    headers: HeaderMap,
    mut query: Query,
) -> Result<Response, ApiError> {
    // A filter that nothing could match is no error: it just matches nothing.
    let source = query.take("sandboxID", |text| Some(text.parse().ok()))?;
    let name = query.take("name", |text| Some(text.parse::<Reference>().ok()))?;
    let cursor = query.take("nextToken", render::parse_cursor)?;
    let limit = query.take_limit()?;
    query.finish()?;

    let age = |snapshot: &Snapshot| (snapshot.created_at, snapshot.id);
    let is_wanted = |it: &&Snapshot| {
        it.owner.is_client()
            && it.build.is_none()
            && source.is_none_or(|source| source == Some(it.source))
            && name
                .as_ref()
                .is_none_or(|name| name.as_ref().is_some_and(|name| name.covers(it.id, it.name.as_ref())))
            && cursor.is_none_or(|cursor| age(it) < cursor)
    };
    let committed = api.storage.committed().await;
    let state = api.engine.state();
    let mut snapshots: Vec<_> =
        state.snapshots().chain(committed.elsewhere(&state)).filter(is_wanted).collect();
    snapshots.sort_unstable_by_key(|snapshot| age(snapshot));
    let rows = snapshots.into_iter().rev().map(|it| {
        let mut row = json!(render::snapshot(it.id, it.name.as_ref()));
        if headers.contains_key(CURSORS_HEADER) {
            row["cursor"] = format!("{}-{}", it.created_at.0, it.id).into();
        }
        (age(it), row)
    });
    Ok(render::page(rows, limit))
}

pub(super) async fn detail(State(api): Shared, Segment(text): Segment) -> Result<Json<Value>, ApiError> {
    let reference = locate(&api, &text).await?;
    let state = api.engine.state();
    let snapshot = resolve(&state, &reference)?;
    let (image, context) = (&snapshot.image, snapshot.context.clone().unwrap_or_default());
    let rest::Snapshot { snapshot_id, names } = render::snapshot(snapshot.id, snapshot.name.as_ref());
    let drives = context.drives.iter().zip(image.disks.iter().skip(1)).map(|(drive, disk)| {
        json!({
            "driveID": drive.id, "source": { "image": drive.image }, "mountPath": drive.mount_path,
            "subPath": drive.sub_path, "readOnly": drive.read_only, "diskSizeMB": disk.bytes >> 20,
        })
    });
    Ok(Json(json!({
        "snapshotID": snapshot_id,
        "names": names,
        "cpuCount": image.machine.vcpus,
        "memoryMB": image.machine.memory_mib,
        "diskSizeMB": image.disks.first().map_or(0, |root| root.bytes >> 20),
        "createdAt": render::time(snapshot.created_at),
        "updatedAt": render::time(snapshot.created_at),
        "memory": image.memory.is_some(),
        "committed": matches!(state.publication(snapshot.id), Some(Publication::Committed(_))),
        "image": context.image,
        "user": context.user,
        "workdir": context.workdir,
        "ports": context.ports,
        "volumes": context.volumes,
        "labels": context.labels,
        "attachedDrives": drives.collect::<Vec<_>>(),
    })))
}

/// A name without a tag takes all of the template's tags and builds, also those under way.
/// A name without a tag takes all of the template's tags and builds, also those under way.
pub(super) async fn delete(caller: Caller, Segment(text): Segment) -> Result<StatusCode, ApiError> {
    let api = &caller.api;
    let reference = text.parse::<Reference>().map_err(|_| no_template(&text))?;
    // Another node's snapshot is deleted as any other, once this node has it.
    if matches!(reference, Reference::Name { tag: None, .. }) {
        let committed = api.storage.committed().await;
        let tags: Vec<_> = {
            let state = api.engine.state();
            let tags = committed.elsewhere(&state).filter(|it| reference.covers(it.id, it.name.as_ref()));
            tags.map(|it| it.id).collect()
        };
        for id in tags {
            api.storage.locate(Wanted::Id(id)).await?;
        }
    }
    let located = locate(api, &text).await?;
    let untagged = |it: &&Snapshot| it.name.is_none() || it.is_retained();
    let snapshots =
        Vec::from_iter(resolve(&api.engine.state(), &located).ok().filter(untagged).map(|it| it.id));
    let is_whole = matches!(reference, Reference::Name { tag: None, .. }) && snapshots.is_empty();
    let reply = match reference {
        Reference::Id(id) => {
            caller.try_submit(SnapshotCommand::Delete { snapshots: vec![id], names: Vec::new() }).await
        }
        Reference::Name { name: template, .. } if is_whole => {
            caller.try_submit(BuildCommand::DeleteTemplate { template }).await
        }
        named => {
            caller
                .try_submit(SnapshotCommand::Delete { snapshots, names: Vec::from_iter(named.name()) })
                .await
        }
    };
    match reply {
        Ok(Outcome::Deleted(snapshots)) if is_whole || !snapshots.is_empty() => {
            api.storage.await_withdrawal(&snapshots).await
        }
        Ok(_) | Err(EngineError::Refused(Refusal::NoTemplate(_))) => return Err(no_template(&text)),
        Err(error) => return Err(error.into()),
    }
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn rewind(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<Rewind>,
) -> Result<StatusCode, ApiError> {
    only(&[], &body.other, None)?;
    // The sandbox may have taken it on another node.
    let located = locate(&caller.api, &body.snapshot_id).await?;
    let snapshot = resolve(&caller.api.engine.state(), &located)?.id;
    caller.submit(SandboxCommand::Rewind { sandbox, op: new_id(), snapshot }).await?;
    Ok(StatusCode::NO_CONTENT)
}
