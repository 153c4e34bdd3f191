//! The node's endpoint, and what its tasks share.
//!
//! ```text
//! desk: the node's socket --> roster: which keeper? --> exchange --QUIC--> exchange --> Source
//!                                  ^
//!                 mesh: connections, between holders of the cluster's key (identity)
//! ```

mod desk;
mod exchange;
mod identity;
mod mesh;
mod roster;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU64, atomic::Ordering::Relaxed},
};

use tokio::{
    net::UnixListener,
    sync::{Semaphore, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{identity::Identities, roster::Roster};
use crate::{Report, Settings, Source};

/// How many pieces, of up to 4 MiB, a node reads and sends at once.
const SERVED_AT_ONCE: usize = 64;

/// One node among its peers. Dropping it stops it.
pub struct Peers(Arc<Shared>);

struct Shared {
    settings: Settings,
    identities: Identities,
    source: Box<dyn Source>,
    roster: Roster,
    /// The peers that it has been told of, besides those in the settings.
    told: watch::Sender<BTreeSet<SocketAddr>>,
    serving: Semaphore,
    received_bytes: AtomicU64,
    sent_bytes: AtomicU64,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Shared {
    /// Runs a task that ends when the node stops, if not before.
    fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }
}

impl Peers {
    /// Starts to serve peers, and the requests that come to `desk`. It needs a runtime.
    ///
    /// An address that is in use, as it is by a node that is being replaced, is tried until it is free.
    pub fn start(settings: Settings, cluster_key: &str, source: impl Source, desk: UnixListener) -> Self {
        let shared = Arc::new(Shared {
            roster: Roster::new(settings.address),
            settings,
            identities: Identities::new(cluster_key),
            source: Box::new(source),
            told: watch::Sender::default(),
            serving: Semaphore::new(SERVED_AT_ONCE),
            received_bytes: 0.into(),
            sent_bytes: 0.into(),
            stopping: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        shared.tasks.spawn(mesh::run(shared.clone()));
        shared.spawn(desk::run(shared.clone(), desk));
        Self(shared)
    }

    /// Its name among its peers.
    pub fn address(&self) -> SocketAddr {
        self.0.settings.address
    }

    /// Replaces the peers that it dials besides those in its settings. Connections that stand stay.
    pub fn tell(&self, peers: BTreeSet<SocketAddr>) {
        self.0.told.send_if_modified(|told| std::mem::replace(told, peers) != *told);
    }

    pub fn report(&self) -> Report {
        let (received_bytes, sent_bytes) =
            (self.0.received_bytes.load(Relaxed), self.0.sent_bytes.load(Relaxed));
        Report {
            connected: self.0.roster.connected(),
            shunned: self.0.roster.shunned(),
            received_bytes,
            sent_bytes,
        }
    }

    /// Takes leave of its peers, and lets go of its address.
    pub async fn stop(&self) {
        self.0.stopping.cancel();
        self.0.tasks.close();
        self.0.tasks.wait().await;
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.0.stopping.cancel();
    }
}
