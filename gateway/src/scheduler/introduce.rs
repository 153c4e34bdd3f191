//! Tells the nodes that share layers of each other. They stay connected without a scheduler.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_protocol::api::routes::SetPeers;
use aenv_protocol::cluster::PeerList;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::fleet::Fleet;
use crate::nodes::Nodes;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A node forgets its list when it restarts, which may have been too quick to see.
const REPEAT_EVERY: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 32;

pub(super) async fn introduce(fleet: Arc<Fleet>, nodes: Nodes) {
    let (mut list, mut told) = (PeerList::default(), HashMap::<String, Instant>::new());
    loop {
        sleep(LOOK_EVERY).await;
        let alive = fleet.nodes().into_iter().filter(|node| node.alive);
        let (peers, urls): (Vec<_>, Vec<_>) =
            alive.filter_map(|it| Some((it.status.peer?, it.address.url))).unzip();
        told.retain(|_, at| list.peers == peers && at.elapsed() < REPEAT_EVERY);
        list.peers = peers;
        let tell = |url: String| async {
            match timeout(PATIENCE, nodes.call(&url, SetPeers, &[], &list)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot tell a node of its peers"),
                Err(_) => return None,
            }
            Some((url, Instant::now()))
        };
        let untold = Vec::from_iter(urls.into_iter().filter(|url| !told.contains_key(url)));
        let answered: Vec<_> = stream::iter(untold).map(tell).buffer_unordered(AT_ONCE).collect().await;
        told.extend(answered.into_iter().flatten());
    }
}
