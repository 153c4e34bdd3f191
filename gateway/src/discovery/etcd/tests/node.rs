//! A stand-in for a node's status and feed.

use std::{collections::BTreeSet, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use aenv_protocol::cluster::{Feed, Load, Owned, Status};
use axum::{Json, Router, body::Body, extract::Query, routing::get};
use futures_util::stream;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{net::TcpListener, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{super::Registration, KEY, server::Server};

#[derive(Default)]
struct State {
    run: u32,
    draining: bool,
    owned: BTreeSet<String>,
    /// The sandbox that came or went at each position.
    journal: Vec<String>,
    /// For each feed, the position that it went on from.
    feeds: Vec<Option<usize>>,
    /// Each open feed holds a clone.
    reading: Arc<()>,
}

impl State {
    fn status(&self) -> Status {
        let load = Load { sandboxes: self.owned.len() as u64, memory_mib: 0 };
        Status {
            version: 1,
            node: "n1".into(),
            ready: true,
            draining: self.draining,
            load,
            ..Status::default()
        }
    }

    fn line(&self, seen: Option<usize>) -> Feed {
        let changed =
            seen.map_or_else(|| self.owned.clone(), |seen| self.journal[seen..].iter().cloned().collect());
        let (added, removed) =
            changed.into_iter().map(|id| Owned { id, epoch: 0 }).partition(|it| self.owned.contains(&it.id));
        let (journal, position) = (self.run.to_string(), self.journal.len() as u64);
        Feed { journal, position, reset: seen.is_none(), added, removed, ..Feed::default() }
    }
}

#[derive(Deserialize)]
struct After {
    journal: Option<u32>,
    after: Option<usize>,
}

/// The node `n1`.
pub(super) struct Node {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    server: AbortOnDropHandle<()>,
}

impl Node {
    pub(super) async fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let (of_status, of_feed) = (state.clone(), state.clone());
        let routes = Router::new()
            .route("/aenv/cluster/status", get(async move || Json(of_status.lock().status())))
            .route("/aenv/cluster/feed", get(async move |Query(after)| feed(of_feed, after)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { address, state, server: AbortOnDropHandle::new(server) }
    }

    /// Registers the node until the handle is dropped.
    pub(super) fn register(&self, server: &Server) -> (Arc<Registration>, AbortOnDropHandle<()>) {
        let (address, url) = (self.address, format!("http://{}", self.address));
        let registration = Arc::new(Registration::new(&server.settings(), &url, KEY).unwrap());
        (
            registration.clone(),
            AbortOnDropHandle::new(tokio::spawn(async move { registration.run(address).await })),
        )
    }

    /// Starts each of these sandboxes, or ends it if it runs.
    pub(super) fn toggle(&self, numbers: impl IntoIterator<Item = u32>) {
        let mut state = self.state.lock();
        for id in numbers.into_iter().map(sandbox) {
            if !state.owned.remove(&id) {
                state.owned.insert(id.clone());
            }
            state.journal.push(id);
        }
    }

    /// Ends every feed, and begins a new journal.
    pub(super) fn restart(&self) {
        let mut state = self.state.lock();
        state.run += 1;
        state.journal.clear();
    }

    /// Ends every feed, and closes its port.
    pub(super) fn stop(&self) {
        self.server.abort();
        self.restart();
    }

    pub(super) fn drain(&self) {
        self.state.lock().draining = true;
    }

    pub(super) fn feeds(&self) -> Vec<Option<usize>> {
        self.state.lock().feeds.clone()
    }

    /// How many feeds are being read.
    pub(super) fn readers(&self) -> usize {
        Arc::strong_count(&self.state.lock().reading) - 1
    }
}

pub(super) fn sandbox(number: u32) -> String {
    format!("{number:032x}")
}

fn feed(state: Arc<Mutex<State>>, After { journal, after }: After) -> Body {
    let run = state.lock().run;
    let seen = after.filter(|_| journal == Some(run));
    state.lock().feeds.push(seen);
    let reading = state.lock().reading.clone();
    Body::from_stream(stream::unfold(
        (state, seen, None, reading),
        move |(shared, seen, told, reading)| async move {
            sleep(Duration::from_millis(20)).await;
            let (line, status, seen) = {
                let state = Some(shared.lock()).filter(|state| state.run == run)?;
                (state.line(seen), Some(state.status()), Some(state.journal.len()))
            };
            let line = Feed { status: status.clone().filter(|_| status != told), ..line };
            let text = serde_json::to_string(&line).unwrap() + "\n";
            Some((Ok::<_, Infallible>(text), (shared, seen, status, reading)))
        },
    ))
}
