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
    ServeError,
    config::{self, discovery::Mode},
    nodes::{Nodes, origin},
    scheduler::{
        claims::{Claims, Rendezvous},
        fleet::Fleet,
    },
};

/// Starts the tasks that keep `fleet` current, and gives what binds idempotency keys in this mode.
pub(crate) fn start(
    config: &config::Discovery,
    nodes: Nodes,
    fleet: Arc<Fleet>,
    tasks: &mut JoinSet<()>,
) -> Result<Arc<dyn Claims>, ServeError> {
    config.check().map_err(ServeError::Settings)?;
    let endpoints = match config.mode {
        Mode::Etcd => return Ok(etcd::start(&config.etcd.clone().unwrap_or_default(), nodes, fleet, tasks)?),
        #[cfg(not(feature = "kubernetes"))]
        Mode::Kubernetes => Err(ServeError::Settings(
            "Kubernetes discovery needs the cargo feature `kubernetes`: run `cargo build --release`".into(),
        ))?,
        #[cfg(feature = "kubernetes")]
        Mode::Kubernetes => kubernetes::start(&config.kubernetes.clone().unwrap_or_default(), tasks)?,
        Mode::Static if config.nodes.is_empty() => return Err(ServeError::NoNodes),
        Mode::Static => {
            watch::channel(config.nodes.iter().map(|url| endpoint(url)).collect::<Result<_, _>>()?).1
        }
    };
    tasks.spawn(follow(fleet.clone(), nodes.clone(), endpoints));
    Ok(Arc::new(Rendezvous { fleet, nodes }))
}

fn endpoint(url: &str) -> Result<Endpoint, ServeError> {
    let origin = origin(url).ok_or_else(|| ServeError::NodeUrl(url.into()))?;
    Ok(Endpoint { url: origin.to_string().trim_end_matches('/').into(), schedulable: true })
}
