//! Showing the fleet, and emptying a node.
//!
//! A drain keeps no state. The node remembers that it is draining, and each move is whole or undone,
//! so a drain that is cut short is simply asked for again.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Duration};

use aenv_protocol::cluster::{Address, Draining, Sought, Status};
use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::{Method, StatusCode, header};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    ApiError, Front,
    call::Call,
    lists::{NEXT_TOKEN, text},
    mobility::Need,
};
use crate::nodes::NO_BODY;

/// Each move uploads a guest's memory.
const MOVES_AT_ONCE: usize = 4;
const POLL: Duration = Duration::from_millis(500);

impl Front {
    /// `GET /aenv/nodes`: the scheduler's view, which has the dead nodes too.
    pub(super) async fn fleet_view(&self, call: &Call) -> Result<Response, ApiError> {
        call.refuse_parameters()?;
        let (mut nodes, missing) = self.fleet().await?;
        nodes.sort_by(|a, b| a.address.url.cmp(&b.address.url));
        let rows = nodes.into_iter().map(|node| {
            let Status { release, ready, draining, capacity, load, paused, .. } = node.status;
            let state = match (node.alive, draining, ready, node.schedulable) {
                (false, ..) => "unreachable",
                (_, true, ..) => "draining",
                (_, _, false, _) => "not-ready",
                (.., false) => "unschedulable",
                _ => "ready",
            };
            json!({
                "id": node.address.node, "url": node.address.url, "state": state, "release": release,
                "running": load.sandboxes, "paused": paused, "memoryMB": load.memory_mib,
                "maxRunning": capacity.sandboxes, "maxMemoryMB": capacity.memory_mib,
            })
        });
        Ok(missing.mark(Json(Vec::from_iter(rows))))
    }

    pub(super) async fn set_draining(
        &self,
        id: &str,
        call: &Call,
        draining: bool,
    ) -> Result<Address, ApiError> {
        call.refuse_parameters()?;
        if let Some((name, _)) = call.parse::<serde_json::Map<_, _>>()?.into_iter().next() {
            return Err(ApiError::invalid(format!("aenv does not support the option {name:?}")));
        }
        let node = self.node(id).await?.address;
        self.cluster::<()>(&node, Method::PUT, "/draining", Some(&Draining { draining })).await?;
        Ok(node)
    }

    /// Lines of JSON as the work goes on, and last `{"drained": ...}` or `{"error": ...}`.
    pub(super) async fn drain(self: Arc<Self>, id: &str, call: &Call) -> Result<Response, ApiError> {
        let node = self.set_draining(id, call, true).await?;
        let (lines, mut progress) = mpsc::channel(64);
        let drain = Drain { front: self.clone(), node, list: call.get("/v2/sandboxes"), lines };
        self.tasks.spawn(async move {
            let last = match drain.run().await {
                Ok(moved) => json!({ "drained": drain.node.node, "moved": moved }),
                Err(error) => json!({ "error": error.body() }),
            };
            drain.tell(last).await;
        });
        let lines = stream::poll_fn(move |context| progress.poll_recv(context));
        let body = Body::from_stream(lines.map(|line| Ok::<_, Infallible>(format!("{line}\n"))));
        Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
    }
}

struct Drain {
    front: Arc<Front>,
    node: Address,
    list: Call,
    lines: mpsc::Sender<Value>,
}

impl Drain {
    /// How many sandboxes it moved. Those that were still starting show up in a later round.
    async fn run(&self) -> Result<usize, ApiError> {
        let (mut moved, mut stuck, mut awaited) = (0, HashSet::new(), String::new());
        loop {
            let mut ids = self.sandboxes().await?;
            let is_stuck = ids.iter().any(|id| stuck.contains(id));
            ids.retain(|id| !stuck.contains(id));
            let mut left = ids.len();
            if left == 0 && is_stuck {
                let count = stuck.len();
                return Err(ApiError::conflict(format!(
                    "{count} of its sandboxes could not move, and are still there"
                )));
            } else if left == 0 {
                let Some(unsaved) = self.front.search_on(&self.node, &Sought::Unsaved).await? else {
                    return Ok(moved);
                };
                if unsaved.name != awaited {
                    awaited = unsaved.name;
                    self.tell(json!({ "waitingFor": awaited })).await;
                }
                self.may_go_on().await?;
                tokio::time::sleep(POLL).await;
            }
            let moves = stream::iter(ids).map(|id| async move {
                self.may_go_on().await?;
                let outcome = self.front.evict(&id, &self.node, Need::default()).await;
                Ok::<_, ApiError>((id, outcome))
            });
            let mut moves = moves.buffer_unordered(MOVES_AT_ONCE);
            while let Some((id, outcome)) = moves.next().await.transpose()? {
                left -= 1;
                let mut line = json!({ "sandboxID": id, "left": left });
                match outcome {
                    Ok(to) => (line["to"], moved) = (to.node.into(), moved + 1),
                    // It has ended meanwhile.
                    Err(error) if error.status == StatusCode::NOT_FOUND => continue,
                    Err(error) => {
                        line["failure"] = json!(error.body());
                        stuck.insert(id);
                    }
                }
                self.tell(line).await;
            }
        }
    }

    /// The running ones first, while the others have the most room.
    async fn sandboxes(&self) -> Result<Vec<String>, ApiError> {
        let (mut call, mut rows) = (self.list.clone(), Vec::new());
        loop {
            let page = self.front.ask(&self.node, &call).await?.success()?;
            rows.extend(page.rows().iter().map(|row| (row["state"] == "paused", text(&row["sandboxID"]))));
            let Some(token) = page.header(NEXT_TOKEN) else { break };
            call.set_parameter("nextToken", token);
        }
        rows.sort();
        Ok(rows.into_iter().map(|(_, id)| id).collect())
    }

    async fn may_go_on(&self) -> Result<(), ApiError> {
        if self.lines.is_closed() || self.front.closing.is_cancelled() {
            return Err(ApiError::unavailable("the gateway is stopping: ask again"));
        }
        let status: Status = self.front.cluster(&self.node, Method::GET, "/status", NO_BODY).await?;
        status.draining.then_some(()).ok_or_else(|| ApiError::conflict("the drain has been undone"))
    }

    async fn tell(&self, line: Value) {
        let _ = self.lines.send(line).await;
    }
}
