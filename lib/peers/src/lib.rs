//! Nodes fetch layers from each other, over iroh.
//!
//! Each node keeps a connection to every peer that answers. Among those and itself, rendezvous hashing
//! names one keeper for each stripe of a blob. The keeper fetches it from the origin, once, for all who
//! ask. So nodes that start one image at the same moment need no word about who has what.
//!
//! ```text
//! desk: the node's socket --> roster: which keeper? --> exchange --QUIC--> exchange --> Source
//!                                  ^
//!                 mesh: connections, between holders of the cluster's key (identity)
//! ```
//!
//! Nothing here checks a piece's bytes, or knows an origin: `aenv_layerstore::peers` does both.

mod desk;
mod exchange;
mod identity;
mod mesh;
mod roster;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    io,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU64, atomic::Ordering::Relaxed},
    time::Duration,
};

use aenv_layerstore::peers::{Keeper, Piece};
use bytes::Bytes;
use tokio::{
    net::UnixListener,
    sync::{Semaphore, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{identity::Identities, roster::Roster};

/// The most peers that a node dials.
pub const MOST_PEERS: usize = 1024;
/// How many pieces, of up to 4 MiB, a node reads and sends at once.
const SERVED_AT_ONCE: usize = 64;

/// Where a node gets the pieces that it keeps. Its calls may block.
pub trait Source: Send + Sync + 'static {
    /// The piece's bytes, in parts.
    fn read(&self, piece: &Piece) -> io::Result<Vec<Bytes>>;
    /// Forgets a piece that has turned out wrong.
    fn discard(&self, piece: &Piece);
}

impl Source for Keeper {
    fn read(&self, piece: &Piece) -> io::Result<Vec<Bytes>> {
        Self::read(self, piece)
    }

    fn discard(&self, piece: &Piece) {
        Self::discard(self, piece);
    }
}

/// How a node takes part.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The UDP address that it listens on, which is also its name among its peers.
    pub address: SocketAddr,
    /// The peers that it always dials.
    pub peers: BTreeSet<SocketAddr>,
    /// How long a keeper may take to acknowledge a request.
    pub lookup_timeout: Duration,
    /// How long it may take to send a piece, which it may first have to fetch.
    pub fetch_timeout: Duration,
}

/// Text that cannot name a node among its peers.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a peer's address: give the IP address and port that others reach it at, as in 10.0.0.5:7946"
)]
pub struct BadAddress(String);

/// Reads a peer's address, which has neither a wildcard nor port 0.
pub fn parse_address(text: &str) -> Result<SocketAddr, BadAddress> {
    let is_definite =
        |it: &SocketAddr| !it.ip().is_unspecified() && !it.ip().is_multicast() && it.port() != 0;
    text.parse().ok().filter(is_definite).ok_or_else(|| BadAddress(text.into()))
}

/// What a node has done since it started, and with whom.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The peers that it has connections to.
    pub connected: Vec<SocketAddr>,
    /// The keepers that it asks for nothing, for a while.
    pub shunned: Vec<SocketAddr>,
    /// What peers have sent it.
    pub received_bytes: u64,
    /// What it has sent them.
    pub sent_bytes: u64,
}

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

    /// What it has done, and with whom.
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

impl std::fmt::Debug for Peers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Peers").field("address", &self.address()).finish_non_exhaustive()
    }
}
