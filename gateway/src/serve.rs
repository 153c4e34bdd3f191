//! Running a gateway or a scheduler, from its settings to the signal that stops it.

use std::{net::SocketAddr, time::Duration};

use aenv_keys::{KeyFile, Keyring};
use aenv_proxy::Signals;
use tokio::{net::TcpListener, task::JoinSet};

use crate::{
    Config, ServeError,
    front::Front,
    nodes::{ClusterKey, Nodes},
    scheduler::{Scheduler, grpc},
};

/// Serves the nodes' whole API and proxy on `listen`, or else the configured address, until SIGINT or
/// SIGTERM. It needs `AENV_API_KEY` and `AENV_CLUSTER_KEY`.
pub async fn serve_gateway(config: Config, listen: Option<SocketAddr>) -> Result<(), ServeError> {
    let Config { gateway, scheduler, discovery, cluster } = config;
    let key: ClusterKey = secret("AENV_CLUSTER_KEY")?.parse()?;
    let keys = Keyring::new(&secret("AENV_API_KEY")?, gateway.api_keys_path.as_deref().map(KeyFile::new))?;
    let mut signals = Signals::new().map_err(ServeError::Signals)?;
    aenv_telemetry::install();
    let (nodes, mut tasks) = (Nodes::new(key.clone(), cluster.ca_file.as_deref())?, JoinSet::new());
    let scheduler = match gateway.scheduler_urls.as_slice() {
        [] => Scheduler::local(scheduler.strategy, &discovery, nodes.clone(), &mut tasks)?,
        urls => Scheduler::remote(urls, key)?,
    };
    let front = Front::new(&gateway, keys, nodes, scheduler)?;
    let listener = bind("gateway", listen.unwrap_or(gateway.http_listen_addr)).await?;
    tokio::select! {
        () = front.accept(listener) => {}
        () = signals.next() => {}
    }
    tracing::info!("finishing requests and streams; a second signal ends them");
    let grace = Duration::from_secs(gateway.shutdown_grace_secs.into());
    tokio::select! {
        _ = tokio::time::timeout(grace, front.finish()) => {}
        () = signals.next() => {}
    }
    Ok(())
}

/// The same for a scheduler that gateways ask over gRPC. It needs `AENV_CLUSTER_KEY`.
pub async fn serve_scheduler(config: Config, listen: Option<SocketAddr>) -> Result<(), ServeError> {
    let Config { scheduler: settings, discovery, cluster, .. } = config;
    let key: ClusterKey = secret("AENV_CLUSTER_KEY")?.parse()?;
    let (mut signals, mut tasks) = (Signals::new().map_err(ServeError::Signals)?, JoinSet::new());
    let nodes = Nodes::new(key.clone(), cluster.ca_file.as_deref())?;
    let scheduler = Scheduler::local(settings.strategy, &discovery, nodes, &mut tasks)?;
    let listener = bind("scheduler", listen.unwrap_or(settings.grpc_listen_addr)).await?;
    tokio::select! {
        ended = grpc::serve(scheduler, listener, key) => ended,
        () = signals.next() => Ok(()),
    }
}

/// The two secrets come from the environment alone.
fn secret(name: &'static str) -> Result<String, ServeError> {
    aenv_config::text_variable(name).filter(|value| !value.is_empty()).ok_or(ServeError::MissingKey(name))
}

async fn bind(role: &str, address: SocketAddr) -> Result<TcpListener, ServeError> {
    let listener = TcpListener::bind(address).await.map_err(|cause| ServeError::Listen { address, cause })?;
    tracing::info!(address = %listener.local_addr().unwrap_or(address), "the {role} is listening");
    Ok(listener)
}
