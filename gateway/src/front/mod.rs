//! The gateway's port: the nodes' API and proxy, as if they were one node's.
//!
//! ```text
//! server --> traffic --------------------------> owner, mobility --> link --> one node
//!        \-> api -----------> placement, builds -/                /
//!                         \-> lists, history, templates, events --> gather --> all nodes
//! ```
//!
//! A gateway keeps nothing between requests but connections, and which nodes have been silent.

mod api;
mod builds;
mod call;
mod drain;
mod events;
mod gather;
mod history;
mod link;
mod lists;
mod liveness;
mod mobility;
mod owner;
mod placement;
mod repeats;
mod reserved;
mod restarts;
mod server;
mod templates;
#[cfg(test)]
mod tests;
mod traffic;
mod waiting;

use std::{collections::HashSet, sync::Arc, time::Duration};

use aenv_keys::Keyring;
use aenv_protocol::api::{ApiError, Result};
use aenv_proxy::{Certificate, Domains, Tls};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    call::{Call, Reply},
    liveness::Liveness,
    mobility::MoveLocks,
    waiting::Waiting,
};
use crate::{ServeError, config, nodes::Nodes, scheduler::Scheduler};

/// Anyone can send a signature or an unknown ID, and each search for either asks every node.
const SEARCHES_AT_ONCE: usize = 4;

pub(crate) struct Front {
    keys: Keyring,
    domains: Domains,
    tls: Option<Tls>,
    nodes: Nodes,
    scheduler: Scheduler,
    public_url: Option<String>,
    liveness: Liveness,
    move_locks: MoveLocks,
    waiting: Waiting,
    /// The images and sizes that sandboxes have been created with.
    started: Mutex<HashSet<String>>,
    searching: Semaphore,
    explaining: Semaphore,
    document: OnceCell<serde_json::Value>,
    /// Cancelled when the gateway takes no more requests.
    closing: CancellationToken,
    /// Connections, tunnels, and the work that outlives a client who hangs up.
    tasks: TaskTracker,
}

impl Front {
    pub(crate) fn new(
        settings: &config::Gateway,
        keys: Keyring,
        nodes: Nodes,
        scheduler: Scheduler,
    ) -> Result<Arc<Self>, ServeError> {
        let (chain, key) = (settings.tls_cert_path.as_deref(), settings.tls_key_path.as_deref());
        let tls = Certificate::configured("gateway", chain, key)?.as_ref().map(Tls::new).transpose()?;
        Ok(Arc::new(Self {
            keys,
            domains: Domains::new(&settings.sandbox_proxy_domains)?,
            tls,
            liveness: Liveness::new(nodes.clone(), Duration::from_secs(settings.node_timeout_secs.into())),
            nodes,
            scheduler,
            public_url: settings.public_url.clone(),
            started: Mutex::default(),
            move_locks: MoveLocks::default(),
            waiting: Waiting::new(Duration::from_secs(settings.start_wait_secs.into())),
            searching: Semaphore::new(SEARCHES_AT_ONCE),
            explaining: Semaphore::new(SEARCHES_AT_ONCE),
            document: OnceCell::new(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }))
    }
}
