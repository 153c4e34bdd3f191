//! A node's life: recover, serve, and then either pause everything or hand over to a successor.

mod dispatch;
mod front;
mod heap;
mod markers;
mod start;
mod stop;
mod systemd;

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use aenv_proxy::{Domains, Signals};
use aenv_statemachine::{Actor, HostCommand};
use aenv_vmm::{ConfineError, HostError};
use futures_util::future::BoxFuture;
use tokio::{net::UnixListener, task::JoinSet};
use tokio_util::task::TaskTracker;

use self::front::FrontError;
use crate::{
    Config, SpawnDaemon,
    api::{Parts, Server},
    blocking,
    engine::RecoverError,
    executor::{FrontendError, Unfinished},
    secrets::SecretsError,
    takeover::TakeoverListener,
};

/// How often a busy node looks whether more of its history is due to be indexed.
const INDEX_EVERY: Duration = Duration::from_secs(2);

/// A standby may be waiting for a slow origin, which must not hold up the pause of real sandboxes.
const POOLS_PATIENCE: Duration = Duration::from_secs(10);

/// Why a node did not start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ServeError(#[from] Cause);

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("a node must run as root: it makes network namespaces and mounts")]
    NotRoot,
    #[error("no {0}: load its kernel module, or pass the device to the container")]
    NoDevice(&'static str),
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Deps(#[from] aenv_deps::DepsError),
    #[error(transparent)]
    Front(#[from] FrontError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Frontends(#[from] FrontendError),
    #[error(transparent)]
    Block(#[from] aenv_ublkd::ClientError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Secrets(#[from] SecretsError),
    #[error(transparent)]
    Recover(#[from] RecoverError),
    #[error(transparent)]
    Storage(#[from] crate::storage::StorageError),
    #[error(transparent)]
    Courier(#[from] crate::mobility::CourierError),
    #[error(transparent)]
    Adopt(#[from] Unfinished),
    #[error("another node is running in {}: stop it, or replace it with --takeover", .0.display())]
    AlreadyRunning(PathBuf),
    #[error("cannot take over from the running node: {0}")]
    Takeover(io::Error),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot start the node's threads and signal handlers: {0}")]
    Runtime(io::Error),
    #[error("the engine has stopped; sandboxes run on, and the next node adopts them")]
    EngineEnded,
    #[error("{0} sandboxes could not be paused; they run on, and the next node adopts them")]
    NotPaused(usize),
    #[error("interrupted; sandboxes that were not yet paused run on, and the next node adopts them")]
    Interrupted,
    #[error("cannot stop the block daemon: {0}")]
    StopDaemon(aenv_ublkd::ClientError),
}

/// A node, before it runs.
pub struct Node {
    config: Config,
    agent: &'static [u8],
    daemons: SpawnDaemon,
    takeover: bool,
    companion: Option<Companion>,
}

type Companion = Box<dyn FnOnce(SocketAddr) -> BoxFuture<'static, ()> + Send + Sync>;

/// A node that has recovered, and holds the journal.
struct Running {
    parts: Arc<Parts>,
    /// That of the port.
    address: SocketAddr,
    domains: Domains,
    /// Where fronts connect.
    listener: UnixListener,
    door: TakeoverListener,
    /// Work that only the journal's holder may do.
    chores: JoinSet<()>,
    /// The steps under way that a stop cuts short.
    background: TaskTracker,
}

impl Node {
    /// `agent` is the static binary that guests boot into.
    pub fn new(config: Config, agent: &'static [u8], daemons: SpawnDaemon) -> Self {
        Self { config, agent, daemons, takeover: false, companion: None }
    }

    /// Whether to replace a node that runs in the same home, instead of refusing to start.
    #[must_use]
    pub fn takeover(self, takeover: bool) -> Self {
        Self { takeover, ..self }
    }

    /// Runs `task`, given the node's address, for as long as this process holds the journal.
    #[must_use]
    pub fn companion<F>(self, task: impl FnOnce(SocketAddr) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self { companion: Some(Box::new(|address| Box::pin(task(address)))), ..self }
    }

    /// Serves until SIGINT or SIGTERM, which pause every sandbox, or until a successor takes over.
    pub async fn serve(mut self, listen: SocketAddr) -> Result<(), ServeError> {
        let mut signals = Signals::new().map_err(Cause::Runtime)?;
        aenv_telemetry::install();
        let companion = self.companion.take();
        let Running { parts, address, domains, listener, door, mut chores, background } =
            self.start(listen).await?;
        chores.spawn(index_history(parts.clone()));
        chores.spawn(heap::keep_trimmed(parts.engine.committed()));

        if let Some(companion) = companion {
            chores.spawn(companion(address));
        }
        systemd::announce_ready();
        let server = Server::new(&parts, domains);
        chores.spawn(server.sample_metrics());
        let successor = tokio::select! {
            () = server.accept(listener) => None,
            () = signals.next() => None,
            successor = door.hand_over(parts.executor.front.port()) => Some(successor),
            () = parts.engine.ended() => return Err(Cause::EngineEnded.into()),
        };
        server.begin_stop();
        chores.shutdown().await;
        let _ = parts.engine.submit(Actor::Node, HostCommand::Stop).await;
        background.close();
        background.wait().await;
        let pools = tokio::time::timeout(POOLS_PATIENCE, parts.executor.stop_pools());
        if let (Err(_), ()) = tokio::join!(pools, parts.storage.stop())
            && successor.is_some()
        {
            tracing::warn!("a spare is still being made, so this node exits, and its successor removes it");
            return Ok(());
        }
        let stopping = async {
            match successor {
                Some(successor) => stop::hand_over(&parts, &server, successor).await,
                None => stop::pause_all(&parts, &server).await?,
            }
            Ok(())
        };
        tokio::select! {
            result = stopping => result.map_err(ServeError),
            () = signals.next() => Err(Cause::Interrupted.into()),
        }
    }
}

async fn index_history(parts: Arc<Parts>) {
    let mut committed = parts.engine.committed();
    while committed.changed().await.is_ok() {
        tokio::time::sleep(INDEX_EVERY).await;
        let (parts, durable) = (parts.clone(), *committed.borrow_and_update());
        if let Err(error) = blocking(move || parts.history.catch_up(durable)).await {
            tracing::warn!(%error, "cannot index the history");
        }
    }
}
