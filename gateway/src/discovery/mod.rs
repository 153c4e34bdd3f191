//! Finding nodes, and keeping the fleet up with them.

pub(crate) mod etcd;
pub(crate) mod follow;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod trouble;

use std::sync::Arc;

use tokio::{sync::watch, task::JoinSet};

use self::follow::{Endpoint, follow};
use crate::{
    config::{self, discovery::Mode},
    nodes::Nodes,
    scheduler::{
        claims::{Claims, Rendezvous},
        fleet::Fleet,
    },
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum DiscoveryError {
    #[error("static discovery needs the URL of at least one node")]
    NoNodes,
    #[error("{0:?} is not a node's URL: give a scheme, a host and a port, as in http://10.0.0.1:8000")]
    Url(String),
    #[error("{0}")]
    Settings(String),
    #[error(transparent)]
    Etcd(#[from] etcd::EtcdSetupError),
    #[cfg(feature = "kubernetes")]
    #[error(transparent)]
    Kubernetes(#[from] kubernetes::NotInPod),
}

/// Starts the tasks that keep `fleet` current, and gives what binds idempotency keys in this mode.
pub(crate) fn start(
    config: &config::Discovery,
    nodes: Nodes,
    fleet: Arc<Fleet>,
    tasks: &mut JoinSet<()>,
) -> Result<Arc<dyn Claims>, DiscoveryError> {
    config.check().map_err(DiscoveryError::Settings)?;
    match config.mode {
        Mode::Etcd => Ok(etcd::start(&config.etcd.clone().unwrap_or_default(), nodes, fleet, tasks)?),
        #[cfg(not(feature = "kubernetes"))]
        Mode::Kubernetes => Err(DiscoveryError::Settings(
            "Kubernetes discovery needs the cargo feature `kubernetes`: run `cargo build --release`".into(),
        )),
        #[cfg(feature = "kubernetes")]
        Mode::Kubernetes => {
            let endpoints = kubernetes::start(&config.kubernetes.clone().unwrap_or_default(), tasks)?;
            tasks.spawn(follow(fleet.clone(), nodes.clone(), endpoints));
            Ok(Arc::new(Rendezvous::new(fleet, nodes)))
        }
        Mode::Static => {
            if config.nodes.is_empty() {
                return Err(DiscoveryError::NoNodes);
            }
            let listed = config.nodes.iter().map(|url| endpoint(url)).collect::<Result<_, _>>()?;
            tasks.spawn(follow(fleet.clone(), nodes.clone(), watch::channel(listed).1));
            Ok(Arc::new(Rendezvous::new(fleet, nodes)))
        }
    }
}

fn endpoint(url: &str) -> Result<Endpoint, DiscoveryError> {
    let origin = url.parse::<http::Uri>().ok().and_then(|uri| {
        let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
        let authority = uri.authority().filter(|it| !it.host().is_empty() && !it.as_str().contains('@'))?;
        (uri.path() == "/" && uri.query().is_none()).then(|| format!("{scheme}://{authority}"))
    });
    Ok(Endpoint { url: origin.ok_or_else(|| DiscoveryError::Url(url.into()))?, schedulable: true })
}
