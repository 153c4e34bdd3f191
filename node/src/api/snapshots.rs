//! Taking, listing, deleting and going back to snapshots.

use aenv_protocol::{
    api::{self, ImageName, NewSnapshot, Rewind, SnapshotDetail, SnapshotFilter, parse_cursor, write_cursor},
    cluster::CURSORS_HEADER,
};
use aenv_statemachine::{
    BuildCommand, Command, Outcome, Publication, Refusal, SandboxCommand, Snapshot, SnapshotCommand,
    SnapshotName,
};
use http::HeaderMap;

use super::*;
use crate::storage::Wanted;

pub(super) async fn create(
    caller: Caller,
    store: Part<SnapshotStore>,
    Id(sandbox): Id,
    request: Keyed<NewSnapshot>,
) -> Result<Json<api::Snapshot, 201>> {
    let (body, key) = (request.body()?, caller.idempotency(&request));
    let (name, disk_only) = (body.name.as_deref().map(new_name).transpose()?, body.memory == Some(false));
    match caller.submit(SandboxCommand::Snapshot { sandbox, op: caller.op, name, key, disk_only }).await? {
        Outcome::Snapshot(id, name) => {
            store.await_commit(id).await;
            Ok(Json(render::snapshot(id, name.as_ref())))
        }
        other => Err(render::unexpected(&other)),
    }
}

fn new_name(text: &str) -> Result<SnapshotName> {
    let called = text.parse::<Reference>()?.name();
    let called = called.ok_or_else(|| ApiError::invalid("a name cannot be 32 hex digits, as an ID is"))?;
    refuse_on_demand(&called.name).map(|()| called)
}

pub(super) async fn list(
    caller: Caller,
    catalog: Part<Catalog>,
    headers: HeaderMap,
    Query(query): Query<SnapshotFilter>,
) -> Result<Page<api::Snapshot>> {
    // A filter that nothing could match is no error: it just matches nothing.
    let source = query.sandbox_id.map(|text| text.parse().ok());
    let name = query.name.map(|text| text.parse::<Reference>().ok());
    let cursor = parse_cursor(&query.next_token)?;

    let age = |snapshot: &Snapshot| (snapshot.created_at.0, snapshot.id);
    let covers = |name: &Reference, it: &Snapshot| name.covers(it.id, it.name.as_ref());
    let is_wanted = |it: &&Snapshot| {
        it.owner == caller.view.owner()
            && it.build.is_none()
            && source.is_none_or(|source| source == Some(it.source))
            && name.as_ref().is_none_or(|name| name.as_ref().is_some_and(|name| covers(name, it)))
            && cursor.is_none_or(|cursor| age(it) < cursor)
    };
    let committed = catalog.snapshots.committed().await;
    let state = catalog.engine.state();
    let mut snapshots: Vec<_> =
        state.snapshots().chain(committed.elsewhere(&state)).filter(is_wanted).collect();
    snapshots.sort_unstable_by_key(|snapshot| age(snapshot));
    let rows = snapshots.into_iter().rev().map(|it| {
        let cursor = headers.contains_key(CURSORS_HEADER).then(|| write_cursor(&age(it)));
        (age(it), api::Snapshot { cursor, ..render::snapshot(it.id, it.name.as_ref()) })
    });
    Ok(Page::of(rows, Limit::or_most(query.limit), false))
}

pub(super) async fn detail(catalog: Part<Catalog>, Segment(text): Segment) -> Result<Json<SnapshotDetail>> {
    let snapshot = catalog.snapshot(&text).await?;
    let (image, context) = (&snapshot.image, snapshot.context.clone().unwrap_or_default());
    let drives = context.drives.into_iter().zip(image.disks.iter().skip(1)).map(|(drive, disk)| api::Drive {
        drive_id: drive.id,
        source: ImageName { image: drive.image },
        mount_path: drive.mount_path,
        sub_path: drive.sub_path,
        read_only: drive.read_only,
        disk_size_mb: disk.bytes >> 20,
    });
    Ok(Json(SnapshotDetail {
        snapshot: render::snapshot(snapshot.id, snapshot.name.as_ref()),
        size: render::size(image.machine, Some(image)),
        created_at: render::time(snapshot.created_at),
        updated_at: render::time(snapshot.created_at),
        memory: image.memory.is_some(),
        committed: matches!(catalog.engine.state().publication(snapshot.id), Some(Publication::Committed(_))),
        image: context.image,
        user: context.user,
        workdir: context.workdir,
        ports: context.ports,
        volumes: context.volumes,
        labels: context.labels,
        attached_drives: drives.collect(),
        allow_internet_access: !snapshot.network.offline,
        network: network::render(snapshot.network.clone()),
    }))
}

/// A name without a tag takes all of the template's tags and builds, also those under way.
pub(super) async fn delete(caller: Caller, catalog: Part<Catalog>, Segment(text): Segment) -> Result<Empty> {
    let reference = text.parse::<Reference>().map_err(|_| no_template(&text))?;
    // Another node's snapshot is deleted as any other, once this node has it.
    if matches!(reference, Reference::Name { tag: None, .. }) {
        let committed = catalog.snapshots.committed().await;
        let is_tag = |it: &&Snapshot| reference.covers(it.id, it.name.as_ref());
        let tags =
            Vec::from_iter(committed.elsewhere(&catalog.engine.state()).filter(is_tag).map(|it| it.id));
        for id in tags {
            catalog.snapshots.locate(Wanted::Id(id)).await?;
        }
    }
    let located = catalog.locate(&text).await?;
    let untagged = |it: &&Snapshot| it.name.is_none() || it.is_retained();
    let snapshots =
        Vec::from_iter(resolve(&catalog.engine.state(), &located).ok().filter(untagged).map(|it| it.id));
    let is_whole = matches!(reference, Reference::Name { tag: None, .. }) && snapshots.is_empty();
    let command: Command = match reference {
        Reference::Id(id) => SnapshotCommand::Delete { snapshots: vec![id], names: Vec::new() }.into(),
        Reference::Name { name: template, .. } if is_whole => {
            BuildCommand::DeleteTemplate { template }.into()
        }
        named => SnapshotCommand::Delete { snapshots, names: Vec::from_iter(named.name()) }.into(),
    };
    match caller.try_submit(command).await {
        Ok(Outcome::Deleted(snapshots)) if is_whole || !snapshots.is_empty() => {
            catalog.snapshots.await_withdrawal(&snapshots).await
        }
        // A deletion leaves nothing to recognise it by.
        Ok(_) | Err(EngineError::Refused(Refusal::NoTemplate(_))) if caller.is_repeat => {}
        Ok(_) | Err(EngineError::Refused(Refusal::NoTemplate(_))) => return Err(no_template(&text)),
        Err(error) => return Err(error.into()),
    }
    Ok(Empty)
}

pub(super) async fn rewind(
    caller: Caller,
    catalog: Part<Catalog>,
    Id(sandbox): Id,
    Body(body): Body<Rewind>,
) -> Result<Empty> {
    // The sandbox may have taken it on another node.
    let snapshot = catalog.snapshot(&body.snapshot_id).await?.id;
    caller.submit(SandboxCommand::Rewind { sandbox, op: caller.op, snapshot }).await.map(|_| Empty)
}
