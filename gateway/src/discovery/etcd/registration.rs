//! A node's side of etcd: it follows its own feed, and keeps a copy there.
//!
//! Every transaction moves the node's head with the bindings, and only if the head is as this
//! writer left it. After any failure, the writer reads the head and asks the feed to go on from
//! there. That one path serves a restart of either side, a loss of etcd's data, and a predecessor's
//! last write during a takeover.

use std::{
    convert::Infallible,
    mem,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use aenv_protocol::{api::routes::GetStatus, cluster::Status, etcd::EtcdSettings};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    batch::Batch,
    client::{Connection, Etcd, EtcdError, EtcdSetupError, Lease, Operation},
    records::{self, Head, Keys, Part, Unreadable},
};
use crate::{
    discovery::trouble::Trouble,
    nodes::{ClusterKey, NodeError, Nodes, Position},
};

const LEASE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// Changes within this time share a write. No client waits for it: a lookup that misses asks the nodes.
const WRITE_EVERY: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(500);
const FAREWELL: Duration = Duration::from_secs(5);
/// With the head and the status, within etcd's default limit of 128 operations.
const CHANGES_AT_ONCE: usize = 120;

#[derive(Debug, thiserror::Error)]
enum Interruption {
    #[error(transparent)]
    Etcd(#[from] EtcdError),
    #[error("cannot follow this node's own feed: {0}")]
    Node(#[from] NodeError),
    #[error("this node's own feed has ended")]
    FeedEnded,
    #[error("{0} is left alone: {1}")]
    Unreadable(String, Unreadable),
    #[error("this node's keys were lost, or were written by another process with its ID")]
    Overtaken,
}

/// Keeps one node's address, status and bindings in etcd.
pub struct Registration {
    etcd: Etcd,
    keys: Keys,
    nodes: Nodes,
    url: String,
    spent: Mutex<Option<Spent>>,
}

/// The feed's last line, while it says that the node is drained and empty. It may not be written yet.
struct Spent {
    node: String,
    lease: Lease,
    heard: Instant,
}

/// What a writer has left in etcd.
struct Written {
    node: String,
    lease: Lease,
    /// The head's.
    revision: i64,
    at: Option<Position>,
}

/// Whether a node has nothing and will be given nothing, so that no one need ask it again.
pub(super) fn is_spent(status: &Status) -> bool {
    status.draining && status.load.sandboxes == 0 && status.paused == 0 && !status.releasing
}

impl Registration {
    /// Reads the files that `settings` name. Gateways will reach the node at `advertise_url`.
    pub fn new(
        settings: &EtcdSettings,
        advertise_url: &str,
        cluster_key: &str,
    ) -> Result<Self, EtcdSetupError> {
        let invalid = |error: &dyn ToString| EtcdSetupError::Invalid(error.to_string());
        let key = cluster_key.parse::<ClusterKey>().map_err(|error| invalid(&error))?;
        Ok(Self {
            etcd: Etcd::new(settings)?,
            keys: Keys::new(&settings.prefix),
            nodes: Nodes::new(key, None).map_err(|error| invalid(&error))?,
            url: advertise_url.trim_end_matches('/').into(),
            spent: Mutex::default(),
        })
    }

    /// Registers the node that listens on `address`, until this is dropped. Its lease then lapses.
    pub async fn run(&self, mut address: SocketAddr) {
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        let (local, mut trouble) = (format!("http://{address}"), Trouble::new("register in etcd", RETRY));
        loop {
            let Err(interruption) = self.copy_feed(&local, &mut trouble).await;
            trouble.failed(interruption.to_string()).await;
        }
    }

    /// After [`run`](Self::run), removes a node that was drained and empty, unless a successor has
    /// registered since. Any other node stays, since it has sandboxes to come back to.
    pub async fn retire(&self) {
        // A process that was taken over may end an hour later. Within one term, a successor that
        // has registered still has its status there.
        let spent = self.spent.lock().take().filter(|spent| spent.heard.elapsed() + FAREWELL < LEASE);
        let Some(Spent { node, lease, .. }) = spent else { return };
        let (status, folder) = (&self.keys.part(&node, &Part::Status), &self.keys.node(&node));
        let removal = self.etcd.run(|etcd| async move {
            if let Err(error) = etcd.revoke(lease).await
                && !matches!(error, EtcdError::Lapsed)
            {
                return Err(error);
            }
            etcd.commit(status, 0, vec![Operation::delete_folder(folder)]).await
        });
        match timeout(FAREWELL, removal).await.unwrap_or(Err(EtcdError::Silent)) {
            Ok(Some(_)) => tracing::info!("this node is drained, and has left etcd"),
            Ok(None) => {}
            Err(error) => tracing::warn!(%error, "this node is drained, but its keys stay in etcd"),
        }
    }

    fn note(&self, is_spent: bool, written: &Written) {
        let Written { node, lease, .. } = written;
        *self.spent.lock() =
            is_spent.then(|| Spent { node: node.clone(), lease: *lease, heard: Instant::now() });
    }

    async fn copy_feed(&self, local: &str, trouble: &mut Trouble) -> Result<Infallible, Interruption> {
        // The port is open before the node serves it, and this waits for that.
        let Status { node, .. } = self.nodes.call(local, GetStatus, &[], &()).await?;
        let (revision, at) = self.read_head(&node).await?;
        let mut feed = self.nodes.feed(local, at.clone());
        let mut batch = Batch::default();
        batch.add(feed.next().await.ok_or(Interruption::FeedEnded)??);
        let lease = self.etcd.run(|etcd| async move { etcd.grant(LEASE).await }).await?;
        let mut written = Written { node, lease, revision, at };
        let mut spent = batch.status.as_ref().is_some_and(is_spent);
        self.note(spent, &written);
        self.write(mem::take(&mut batch), &mut written).await?;
        trouble.succeeded();

        let (mut may_write, mut renewal) = (Instant::now() + WRITE_EVERY, Instant::now() + RENEW_EVERY);
        loop {
            tokio::select! {
                biased;
                () = sleep_until(renewal) => {
                    self.etcd.run(|etcd| async move { etcd.renew(lease).await }).await?;
                    renewal = Instant::now() + RENEW_EVERY;
                    if batch.at.is_some() && batch.at != written.at {
                        self.write(mem::take(&mut batch), &mut written).await?;
                    } else if self.read_head(&written.node).await?.0 != written.revision {
                        return Err(Interruption::Overtaken);
                    }
                }
                () = sleep_until(may_write), if batch.is_urgent() => {
                    self.write(mem::take(&mut batch), &mut written).await?;
                    may_write = Instant::now() + WRITE_EVERY;
                }
                line = feed.next() => {
                    let line = line.ok_or(Interruption::FeedEnded)??;
                    spent = line.status.as_ref().map_or(spent, is_spent);
                    self.note(spent, &written);
                    batch.add(line);
                }
            }
        }
    }

    /// The head's revision, and the position to go on from.
    async fn read_head(&self, node: &str) -> Result<(i64, Option<Position>), Interruption> {
        let key = &self.keys.part(node, &Part::Head);
        let Some(stored) = self.etcd.run(|etcd| async move { etcd.get(key).await }).await? else {
            return Ok((0, None));
        };
        match records::decode::<Head>(&stored.value) {
            Ok(head) => Ok((stored.mod_revision, head.at)),
            Err(error) => Err(Interruption::Unreadable(key.clone(), error)),
        }
    }

    async fn write(&self, mut batch: Batch, written: &mut Written) -> Result<(), Interruption> {
        let node = written.node.clone();
        if batch.reset {
            let folder = &self.keys.node(&node);
            let (stored, _) = self.etcd.run(|etcd| async move { etcd.list(folder).await }).await?;
            batch.subtract(stored.into_iter().filter_map(|it| Some((self.keys.parse(&it.key)?.1, it.value))));
        }
        let head_key = &self.keys.part(&node, &Part::Head);
        // After several transactions, schedulers take all of the node's keys anew.
        let is_whole = batch.changes.len() <= CHANGES_AT_ONCE;
        let removed = if is_whole { batch.removed.into_values().collect() } else { Vec::new() };
        let mut changes = batch.changes.into_iter().map(|(part, value)| match value {
            Some(value) => Operation::put(self.keys.part(&node, &part), value, None),
            None => Operation::delete(self.keys.part(&node, &part)),
        });
        loop {
            let mut operations: Vec<_> = changes.by_ref().take(CHANGES_AT_ONCE).collect();
            let is_last = changes.len() == 0;
            let at = batch.at.clone().filter(|_| is_last);
            let head = Head { url: self.url.clone(), at, removed: removed.clone() };
            operations.push(Operation::put(head_key.clone(), records::encode(&head), None));
            if let Some(status) = batch.status.as_ref().filter(|_| is_last) {
                let key = self.keys.part(&node, &Part::Status);
                operations.push(Operation::put(key, records::encode(status), Some(written.lease)));
            }
            let (operations, revision) = (&operations, written.revision);
            let commit =
                |etcd: Connection| async move { etcd.commit(head_key, revision, operations.clone()).await };
            written.revision = self.etcd.run(commit).await?.ok_or(Interruption::Overtaken)?;
            written.at = head.at;
            if is_last {
                return Ok(());
            }
        }
    }
}
