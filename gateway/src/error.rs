//! How starting a gateway or a scheduler fails.

use std::{io, net::SocketAddr, path::PathBuf};

use crate::EtcdSetupError;

/// Why a gateway or a scheduler did not start, or stopped by itself.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot read the configuration {}: {cause}", path.display())]
    ReadConfig { path: PathBuf, cause: io::Error },
    #[error("the configuration {} is invalid: {reason}", path.display())]
    InvalidConfig { path: PathBuf, reason: String },
    #[error("{0}")]
    Settings(String),
    #[error("{0} is not set: give it the value that the nodes have")]
    MissingKey(&'static str),
    #[error("AENV_CLUSTER_KEY must be 32 to 256 letters, digits, -, _, . or ~")]
    ClusterKey,
    #[error(transparent)]
    ApiKeys(#[from] aenv_keys::KeyError),
    #[error("cannot use the certificate authority in {}: {problem}", path.display())]
    Authority { path: PathBuf, problem: String },
    #[error("static discovery needs the URL of at least one node")]
    NoNodes,
    #[error("{0:?} is not a node's URL: give a scheme, a host and a port, as in http://10.0.0.1:8000")]
    NodeUrl(String),
    #[error(transparent)]
    Etcd(#[from] EtcdSetupError),
    #[error("Kubernetes discovery works only in a pod that has a service account's token: {0}")]
    NotInPod(String),
    #[error("{0:?} is not a scheduler's URL: give http://, a host and a port, as in http://10.0.0.1:9090")]
    SchedulerUrl(String),
    #[error("gateway.sandbox_proxy_domains is invalid: {0}")]
    Domains(#[from] aenv_proxy::BadDomain),
    #[error(transparent)]
    Tls(#[from] aenv_proxy::TlsError),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot wait for signals: {0}")]
    Signals(io::Error),
    #[error("cannot serve the scheduler: {0}")]
    Grpc(#[from] tonic::transport::Error),
}
