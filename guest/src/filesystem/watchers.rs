//! The two ways to read a [`Watch`]: as a stream, or by polling a watcher that outlives connections.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_protocol::connect::{Code, Codec, Error};
use aenv_protocol::envd::filesystem::watch_dir_response::{Event, KeepAlive, StartEvent};
use aenv_protocol::envd::filesystem::{
    CreateWatcherRequest, CreateWatcherResponse, GetWatcherEventsRequest, GetWatcherEventsResponse,
    RemoveWatcherRequest, RemoveWatcherResponse, WatchDirRequest, WatchDirResponse,
};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use rustix::rand::GetRandomFlags;
use tokio::task::AbortHandle;

use super::Call;
use super::watch::Watch;
use crate::rpc::Outbound;

#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<String, Watcher>>);

struct Watcher {
    watch: Arc<Watch>,
    /// Reads events as they happen, so that new directories are watched and entries are fresh.
    collector: AbortHandle,
}

pub(crate) async fn watch_dir(
    call: Call,
    request: WatchDirRequest,
) -> Result<Outbound<WatchDirResponse>, Error> {
    let wrap = |event| WatchDirResponse { event: Some(event) };
    let watch = Watch::arm(call, request).await?;
    let batches = stream::try_unfold(watch, async |watch| {
        watch.collect().await;
        let events = watch.take().await?.into_iter().map(|event| Ok(Event::Filesystem(event)));
        Ok::<_, Error>(Some((stream::iter(events), watch)))
    });
    let start = stream::iter([Ok(Event::Start(StartEvent {}))]);
    Ok(Outbound {
        messages: start.chain(batches.try_flatten()).map_ok(wrap).boxed(),
        keepalive: wrap(Event::Keepalive(KeepAlive {})),
        frame: Codec::frame,
    })
}

pub(crate) async fn create_watcher(
    call: Call,
    request: CreateWatcherRequest,
) -> Result<CreateWatcherResponse, Error> {
    // Random, so that an ID from before a restart of the server names no new watcher.
    let mut id = [0; 16];
    rustix::rand::getrandom(&mut id, GetRandomFlags::empty())
        .map_err(|error| Error::new(Code::Internal, format!("cannot make a watcher ID: {error}")))?;
    let watcher_id = format!("{:032x}", u128::from_ne_bytes(id));

    let CreateWatcherRequest { path, recursive, include_entry, allow_network_mounts } = request;
    let watchers = call.service.clone();
    let watch =
        Watch::arm(call, WatchDirRequest { path, recursive, include_entry, allow_network_mounts }).await?;
    let collected = watch.clone();
    let collector = tokio::spawn(async move { while collected.collect().await {} }).abort_handle();
    watchers.0.lock().insert(watcher_id.clone(), Watcher { watch, collector });
    Ok(CreateWatcherResponse { watcher_id })
}

pub(crate) async fn watcher_events(
    call: Call,
    request: GetWatcherEventsRequest,
) -> Result<GetWatcherEventsResponse, Error> {
    let id = &request.watcher_id;
    let watch = call.service.0.lock().get(id).map(|watcher| watcher.watch.clone());
    Ok(GetWatcherEventsResponse { events: watch.ok_or_else(|| unknown(id))?.take().await? })
}

pub(crate) async fn remove_watcher(
    call: Call,
    request: RemoveWatcherRequest,
) -> Result<RemoveWatcherResponse, Error> {
    let id = &request.watcher_id;
    call.service.0.lock().remove(id).ok_or_else(|| unknown(id))?.collector.abort();
    Ok(RemoveWatcherResponse {})
}

fn unknown(id: &str) -> Error {
    Error::new(Code::NotFound, format!("watcher with id {id} not found"))
}
