//! The gateway's port: the nodes' API and proxy, as if they were one node's.

mod server;

use std::sync::Arc;

use aenv_proxy::{BadDomain, Domains, Tls, TlsError};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use self::server::Server;
use crate::{
    config::{self, ApiKey},
    nodes::Nodes,
    scheduler::Scheduler,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum FrontError {
    #[error("gateway.sandbox_proxy_domains is invalid: {0}")]
    Domains(#[from] BadDomain),
    #[error("TLS needs both gateway.tls_cert_path and gateway.tls_key_path")]
    HalfTls,
    #[error(transparent)]
    Tls(#[from] TlsError),
}

pub(crate) struct Front {
    api_key: ApiKey,
    domains: Domains,
    tls: Option<Tls>,
    nodes: Nodes,
    scheduler: Scheduler,
    /// Cancelled when the gateway takes no more requests.
    closing: CancellationToken,
    /// Connections, tunnels, and the work that outlives a client who hangs up.
    tasks: TaskTracker,
}

impl Front {
    pub(crate) fn new(
        settings: &config::Gateway,
        api_key: ApiKey,
        nodes: Nodes,
        scheduler: Scheduler,
    ) -> Result<Arc<Self>, FrontError> {
        let tls = match (&settings.tls_cert_path, &settings.tls_key_path) {
            (Some(certificate), Some(key)) => Some(Tls::load(certificate, key)?),
            (None, None) => None,
            _ => return Err(FrontError::HalfTls),
        };
        Ok(Arc::new(Self {
            api_key,
            domains: Domains::new(&settings.sandbox_proxy_domains)?,
            tls,
            nodes,
            scheduler,
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }))
    }
}
