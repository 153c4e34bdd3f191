//! History over HTTP: one sandbox's events, and the node's as a stream.

use aenv_journal::{Entries, Lsn, ReadError};
use aenv_protocol::{
    api::{self, EventStream, Raw},
    cluster::POSITION_HEADER,
};
use aenv_statemachine::{Decoded, SandboxId};
use axum::response::{
    Sse,
    sse::{Event, KeepAlive},
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};

use super::*;
use crate::history::{Direction, HistoryError};

const BATCH: u64 = 256;

/// The events that are durable.
pub(super) struct Events {
    pub(super) engine: Handle,
    pub(super) history: Arc<History>,
}

pub(super) async fn of_sandbox(
    caller: Caller,
    source: Part<Events>,
    executor: Part<Executor>,
    Id(id): Id,
    _: Query<NoParameters>,
) -> Result<Json<Vec<api::Event>>> {
    executor.bring_events_up_to_date(id).await;
    let describe = |lsn, record: &Decoded| Some(serde_json::from_value(aenv_replay::describe(lsn, record)));
    let events = history(source.0, caller.view.owner(), id, Direction::Forward, usize::MAX, describe).await?;
    events.into_iter().collect::<Result<_, _>>().map(Json).map_err(ApiError::internal)
}

/// The first `limit` things that `keep` makes of a sandbox's events, whether or not it has ended.
pub(super) async fn history<T: Send + 'static>(
    source: Arc<Events>,
    owner: Owner,
    id: SandboxId,
    direction: Direction,
    limit: usize,
    keep: impl Fn(Lsn, &Decoded) -> Option<T> + Send + 'static,
) -> Result<Vec<T>> {
    let durable = *source.engine.committed().borrow();
    blocking(move || {
        let first = source.history.of(id, durable, Direction::Forward).next().transpose();
        if first.map_err(ApiError::internal)?.is_none_or(|(_, first)| first.envelope.owner != owner) {
            return Err(ApiError::no_sandbox(id));
        }
        let events = source.history.of(id, durable, direction);
        let kept = events.filter_map(|event| event.map(|(lsn, record)| keep(lsn, &record)).transpose());
        kept.take(limit).collect::<Result<_, _>>().map_err(ApiError::internal)
    })
    .await
}

/// Every durable event after `Last-Event-ID`, or from now on. An event's ID is its position.
pub(super) async fn stream(
    source: Part<Events>,
    closing: State<CancellationToken>,
    headers: HeaderMap,
    _: Query<NoParameters>,
) -> Result<Raw<EventStream>> {
    let durable = *source.engine.committed().borrow();
    let seen =
        headers.get("last-event-id").map_or(Some(durable), |id| id.to_str().ok()?.parse().ok().map(Lsn));
    let seen = seen
        .filter(|seen| *seen <= durable)
        .ok_or_else(|| ApiError::invalid(format!("Last-Event-ID must be a position from 0 to {durable}")))?;
    let opener = source.clone();
    let entries =
        blocking(move || opener.history.follow(seen.next())).await.map_err(|error| match error {
            ReadError::Missing(_) => ApiError::new(StatusCode::GONE, error),
            _ => ApiError::internal(error),
        })?;
    let closing = closing.0.cancelled_owned();
    let batches = stream::unfold((source.0, entries, seen), next_batch);
    let events = Sse::new(batches.flat_map(stream::iter).take_until(closing));
    Ok(Raw::new(([(POSITION_HEADER, seen.to_string())], events.keep_alive(KeepAlive::default()))))
}

type Follower = (Arc<Events>, Entries, Lsn);

async fn next_batch(
    (source, mut entries, seen): Follower,
) -> Option<(Vec<Result<Event, HistoryError>>, Follower)> {
    let durable = *source.engine.committed().wait_for(|durable| *durable > seen).await.ok()?;
    let last = durable.min(Lsn(seen.0 + BATCH));
    let read = move || {
        let events: Vec<_> =
            (seen.0..last.0).map_while(|_| entries.next()).map(|entry| event(&entry?)).collect();
        (events, entries)
    };
    let (events, entries) = blocking(read).await;
    // After an error nothing more is read, and the client resumes from the last ID that it has.
    (!events.is_empty()).then_some((events, (source, entries, last)))
}

fn event(entry: &aenv_journal::Entry) -> Result<Event, HistoryError> {
    let data = aenv_replay::describe(entry.lsn, &Decoded::decode(&entry.payload)?);
    Ok(Event::default().id(entry.lsn.to_string()).data(data.to_string()))
}
