//! `GET /aenv/events`: every node's events in one stream, which any gateway can resume.
//!
//! An event's ID holds the reader's position on each node, and when it first began to read. A node
//! that is not in it has joined since, or could not be reached. It is read from its first event,
//! less those from before that moment.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    fmt, io,
    sync::Arc,
    time::Duration,
};

use aenv_protocol::{
    api::{self, routes::FollowEvents},
    cluster::{Address, POSITION_HEADER},
};
use axum::response::{
    Response, Sse,
    sse::{Event, KeepAlive},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::{StreamExt, TryStreamExt};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use sha2::{Digest, Sha256};
use tokio::{
    io::AsyncBufReadExt,
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::io::StreamReader;

use super::{
    ApiError, Call, Front, Result,
    call::error_of,
    gather::{Gathered, no_node},
};

/// A node sends a comment every 15 s.
const SILENCE: Duration = Duration::from_secs(45);
const RETRY: Duration = Duration::from_secs(1);
const BUFFERED: usize = 256;

/// Written as `SINCE.TAGPOSITION.TAGPOSITION`, where a tag is 8 characters that stand for a node's ID.
#[derive(Clone, Debug, PartialEq)]
struct ResumeToken {
    since: i64,
    positions: BTreeMap<String, u64>,
}

fn tag(node: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(node)[..6])
}

impl ResumeToken {
    fn start(&self, node: &str) -> Start {
        self.positions.get(&tag(node)).map_or(Start::Since(self.since), |at| Start::After(*at))
    }

    fn parse(text: &str) -> Option<Self> {
        let (since, rest) = text.split_once('.')?;
        let positions = rest.split('.').map(|part| {
            let (tag, position) = part.split_at_checked(8)?;
            Some((tag.into(), position.parse().ok()?))
        });
        Some(Self { since: since.parse().ok()?, positions: positions.collect::<Option<_>>()? })
    }
}

impl fmt::Display for ResumeToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.since)?;
        self.positions.iter().try_for_each(|(tag, position)| write!(f, ".{tag}{position}"))
    }
}

/// Where to read a node from.
#[derive(Clone, Copy)]
enum Start {
    Now,
    After(u64),
    /// Its first event at or after this time, or now if its oldest ones are gone.
    Since(i64),
}

enum Update {
    Event(String, Box<api::Event>),
    /// The reader's position is gone from a node, which it learns when it resumes.
    Gap,
}

/// One node's stream, and the position after which it starts.
type Opened = (Incoming, u64);

impl Front {
    pub(super) async fn events(self: Arc<Self>, call: Call) -> Result<Response> {
        call.refuse_parameters()?;
        let bad = || ApiError::invalid("Last-Event-ID must be the ID of an event from a gateway");
        let resumed = call.headers.get("last-event-id").map(|id| ResumeToken::parse(id.to_str().ok()?));
        let resumed = resumed.map(|token| token.ok_or_else(bad)).transpose()?;
        let fresh =
            ResumeToken { since: jiff::Timestamp::now().as_millisecond(), positions: BTreeMap::new() };
        let first = |node: &str| resumed.as_ref().map_or(Start::Now, |token| token.start(node));

        let (front, call) = (&self, call.to(FollowEvents, &[], &<_>::default())?);
        let opening = |to: Address| {
            let (start, call) = (first(&to.node), &call);
            async move {
                match front.open_events(&to, call, start).await {
                    Err(error) if error.status().is_server_error() => None,
                    answer => Some(answer),
                }
            }
        };
        let Gathered { answers, missing } = self.gather(opening).await?;
        if answers.is_empty() {
            return Err(no_node());
        }
        let (sender, mut receiver) = mpsc::channel(BUFFERED);
        let mut token = resumed.clone().unwrap_or(fresh);
        let (mut readers, mut read) = (JoinSet::new(), HashSet::new());
        for (to, opened) in answers {
            let (opened, start) = (opened?, first(&to.node));
            if let Start::Now = start {
                token.positions.insert(tag(&to.node), opened.1);
            }
            read.insert(to.node.clone());
            readers.spawn(self.clone().read(to.node, call.clone(), start, Some(opened), sender.clone()));
        }
        let (front, later) = (self.clone(), token.clone());
        let adding_nodes = async move {
            loop {
                for node in front.scheduler.nodes().await.unwrap_or_default() {
                    let node = node.address.node;
                    if read.insert(node.clone()) {
                        let start = later.start(&node);
                        readers.spawn(front.clone().read(node, call.clone(), start, None, sender.clone()));
                    }
                }
                sleep(RETRY).await;
            }
        };
        let events = async_stream::stream! {
            while let Some(Update::Event(node, mut data)) = receiver.recv().await {
                token.positions.insert(tag(&node), data.lsn);
                data.node = Some(node);
                let Ok(event) = Event::default().id(token.to_string()).json_data(data) else { break };
                yield Ok::<_, Infallible>(event);
            }
        };
        // The stream owns the readers, so they end with it.
        let events = events.take_until(adding_nodes).take_until(self.closing.clone().cancelled_owned());
        Ok(missing.mark(Sse::new(events).keep_alive(KeepAlive::default())))
    }

    async fn open_events(&self, to: &Address, call: &Call, mut start: Start) -> Result<Opened> {
        loop {
            let mut request = call.request(<_>::default());
            match start {
                Start::Now => None,
                Start::After(position) => request.headers_mut().insert("last-event-id", position.into()),
                Start::Since(_) => request.headers_mut().insert("last-event-id", 0.into()),
            };
            let (head, body) = self.open(to, request).await?.into_parts();
            match (head.status, start) {
                (StatusCode::OK, _) => {
                    let position =
                        head.headers.get(POSITION_HEADER).and_then(|it| it.to_str().ok()?.parse().ok());
                    return Ok((
                        body,
                        position.ok_or_else(|| ApiError::internal("the node gave no position"))?,
                    ));
                }
                (StatusCode::GONE, Start::Since(_)) => start = Start::Now,
                (status, _) => {
                    let body = body.collect().await.map(|it| it.to_bytes()).unwrap_or_default();
                    return Err(error_of(status, &body));
                }
            }
        }
    }

    /// Passes on one node's events, across its restarts and absences.
    async fn read(
        self: Arc<Self>,
        node: String,
        call: Call,
        mut start: Start,
        mut opened: Option<Opened>,
        updates: mpsc::Sender<Update>,
    ) {
        let since = if let Start::Since(since) = start { since } else { i64::MIN };
        loop {
            if let Some((body, mut position)) = opened.take() {
                let mut lines = StreamReader::new(body.into_data_stream().map_err(io::Error::other)).lines();
                while let Ok(Ok(Some(line))) = timeout(SILENCE, lines.next_line()).await {
                    let Some(Ok(data)) =
                        line.strip_prefix("data:").map(serde_json::from_str::<Box<api::Event>>)
                    else {
                        continue;
                    };
                    position = data.lsn;
                    if data.time.parse().map_or(0, jiff::Timestamp::as_millisecond) >= since {
                        let _ = updates.send(Update::Event(node.clone(), data)).await;
                    }
                }
                start = Start::After(position);
            }
            sleep(RETRY).await;
            let Ok(view) = self.node(&node).await else { continue };
            match self.open_events(&view.address, &call, start).await {
                Ok(again) => opened = Some(again),
                Err(error) if error.code == StatusCode::GONE => return drop(updates.send(Update::Gap).await),
                Err(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_reads_back_and_a_nodes_own_id_is_not_one() {
        let token = ResumeToken { since: 5, positions: [(tag("a"), 0), (tag("b"), u64::MAX)].into() };
        assert_eq!(ResumeToken::parse(&token.to_string()), Some(token));
        for text in ["", "17", "5.", "5.short", "5.12345678", "x.123456781", "5.1234567é1"] {
            assert_eq!(ResumeToken::parse(text), None, "{text}");
        }
    }

    #[test]
    fn event_of_a_newer_node_is_passed_on_whatever_its_outcome() {
        let mut sent = serde_json::json!({
            "lsn": 7, "time": "2030-01-01T00:00:00Z", "kind": "hibernated", "actor": {},
            "outcome": "deferred", "depth": 3,
        });
        let event: api::Event = serde_json::from_str(&sent.to_string()).unwrap();
        let passed_on = api::Event { node: Some("a".into()), ..event };
        sent["node"] = "a".into();
        assert_eq!(serde_json::to_value(passed_on).unwrap(), sent);
    }
}
