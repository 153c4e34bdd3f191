//! How clients reach the node: its sandboxes' domains, and its certificate.

use aenv_proxy::{BadDomain, Domains, Tls, TlsError};

use crate::config::SandboxProxy;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FrontError {
    #[error("AENV_SANDBOX_PROXY_DOMAINS is invalid: {0}")]
    Domains(#[from] BadDomain),
    #[error("TLS needs both sandbox_proxy.tls_cert_path and sandbox_proxy.tls_key_path")]
    HalfTls,
    #[error(transparent)]
    Tls(#[from] TlsError),
}

pub(crate) struct Front {
    pub(super) domains: Domains,
    pub(super) tls: Option<Tls>,
}

impl Front {
    pub(crate) fn open(settings: &SandboxProxy) -> Result<Self, FrontError> {
        let tls = match (&settings.tls_cert_path, &settings.tls_key_path) {
            (Some(certificate), Some(key)) => Some(Tls::load(certificate, key)?),
            (None, None) => None,
            _ => return Err(FrontError::HalfTls),
        };
        Ok(Self { domains: Domains::new(&settings.domains)?, tls })
    }
}
