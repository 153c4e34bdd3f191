//! Showing the fleet, and emptying a node.
//!
//! A drain keeps no state. The node remembers that it is draining, and each move is whole or undone,
//! so a drain that is cut short is simply asked for again.

use std::{collections::HashSet, sync::Arc, time::Duration};

use aenv_protocol::{
    api::{
        Body, DrainLine, FleetNode, FleetState, Lines, ListedSandbox, NoParameters, SandboxState,
        routes::{GetStatus, ListSandboxes, SetDraining},
    },
    cluster::{Address, Draining, Sought, Status},
};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tokio::sync::mpsc;

use super::{ApiError, Call, Front, Result};
use crate::scheduler::Want;

/// Each move uploads a guest's memory.
const MOVES_AT_ONCE: usize = 4;
const POLL: Duration = Duration::from_millis(500);

impl Front {
    /// `GET /aenv/nodes`: the scheduler's view, which has the dead nodes too.
    pub(super) async fn fleet_view(&self, call: &Call) -> Result<Response> {
        call.refuse_parameters()?;
        let (mut nodes, missing) = self.fleet().await?;
        nodes.sort_by(|a, b| a.address.url.cmp(&b.address.url));
        let rows = nodes.into_iter().map(|node| {
            let Status { release, ready, draining, capacity, load, paused, .. } = node.status;
            let state = match (node.alive, draining, ready, node.schedulable) {
                (false, ..) => FleetState::Unreachable,
                (_, true, ..) => FleetState::Draining,
                (_, _, false, _) => FleetState::NotReady,
                (.., false) => FleetState::Unschedulable,
                _ => FleetState::Ready,
            };
            FleetNode {
                id: node.address.node,
                url: node.address.url,
                state,
                release,
                running: load.sandboxes,
                max_running: capacity.sandboxes,
                paused,
                memory_mb: load.memory_mib,
                max_memory_mb: capacity.memory_mib,
            }
        });
        Ok(missing.json(Vec::from_iter(rows)))
    }

    pub(super) async fn set_draining(&self, id: &str, call: &Call, draining: bool) -> Result<Address> {
        call.refuse_parameters()?;
        Body::<NoParameters>::parse(&call.body)?;
        let node = self.node(id).await?.address;
        self.cluster(&node, SetDraining, &[], &Draining { draining }).await?;
        Ok(node)
    }

    pub(super) async fn drain(self: Arc<Self>, id: &str, call: &Call) -> Result<Lines<DrainLine>> {
        let node = self.set_draining(id, call, true).await?;
        let (lines, mut progress) = mpsc::channel(64);
        let drain =
            Drain { front: self.clone(), node, list: call.to(ListSandboxes, &[], &<_>::default())?, lines };
        self.tasks.spawn(async move {
            let last = match drain.run().await {
                Ok(moved) => DrainLine::Drained { drained: drain.node.node.clone(), moved },
                Err(error) => DrainLine::Failed { error },
            };
            drain.tell(last).await;
        });
        Ok(Lines::of(stream::poll_fn(move |context| progress.poll_recv(context))))
    }
}

struct Drain {
    front: Arc<Front>,
    node: Address,
    list: Call,
    lines: mpsc::Sender<DrainLine>,
}

impl Drain {
    /// How many sandboxes it moved. Those that were still starting show up in a later round.
    async fn run(&self) -> Result<usize> {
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
                    self.tell(DrainLine::Waiting { waiting_for: awaited.clone() }).await;
                }
                self.may_go_on().await?;
                tokio::time::sleep(POLL).await;
            }
            let moves = stream::iter(ids).map(|id| async move {
                self.may_go_on().await?;
                let outcome = self.front.evict(&id, &self.node, Want::default()).await;
                Ok::<_, ApiError>((id, outcome))
            });
            let mut moves = moves.buffer_unordered(MOVES_AT_ONCE);
            while let Some((sandbox_id, outcome)) = moves.next().await.transpose()? {
                left -= 1;
                let line = match outcome {
                    Ok(to) => {
                        moved += 1;
                        DrainLine::Moved { sandbox_id, left, to: to.node }
                    }
                    // It has ended meanwhile.
                    Err(error) if error.code == StatusCode::NOT_FOUND => continue,
                    Err(failure) => {
                        stuck.insert(sandbox_id.clone());
                        DrainLine::Stuck { sandbox_id, left, failure }
                    }
                };
                self.tell(line).await;
            }
        }
    }

    /// The running ones first, while the others have the most room.
    async fn sandboxes(&self) -> Result<Vec<String>> {
        let mut rows = self.front.pages::<ListedSandbox>(&self.node, Some(self.list.clone())).await?;
        rows.sort_by_key(|it| it.state == SandboxState::Paused);
        Ok(rows.iter().map(|it| it.sandbox.sandbox_id.clone()).collect())
    }

    async fn may_go_on(&self) -> Result<()> {
        if self.lines.is_closed() || self.front.closing.is_cancelled() {
            return Err(ApiError::unavailable("the gateway is stopping: ask again"));
        }
        let status = self.front.cluster(&self.node, GetStatus, &[], &()).await?;
        status.draining.then_some(()).ok_or_else(|| ApiError::conflict("the drain has been undone"))
    }

    async fn tell(&self, line: DrainLine) {
        let _ = self.lines.send(line).await;
    }
}
