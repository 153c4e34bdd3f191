//! Getting the port, and a front that serves it.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use aenv_front::{Dir, Settings};
use aenv_keys::Keyring;
use aenv_proxy::{BadDomain, Certificate, Domains, Tls, TlsError};
use aenv_vmm::Gauge;
use tokio::net::TcpSocket;

use crate::config;

const BACKLOG: u32 = 4096;
/// A front closes its port just after it has said that it will.
const RELEASE_PATIENCE: Duration = Duration::from_secs(1);
const RELEASE_RETRY: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub(super) enum FrontError {
    #[error("AENV_SANDBOX_PROXY_DOMAINS is invalid: {0}")]
    Domains(#[from] BadDomain),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot start the front, which holds the port: {0}")]
    Start(io::Error),
    #[error("cannot stop the front, which holds the port: {0}")]
    Stop(io::Error),
}

/// Checks all that a front would refuse.
pub(super) fn settings(
    settings: &config::Settings,
    keys: &Keyring,
    gauge: Gauge,
) -> Result<(Settings, Domains), FrontError> {
    let proxy = &settings.sandbox_proxy;
    let (chain, key) = (proxy.tls_cert_path.as_deref(), proxy.tls_key_path.as_deref());
    let certificate = Certificate::configured("sandbox_proxy", chain, key)?;
    certificate.as_ref().map(Tls::new).transpose()?;
    let (domains, patience) = (proxy.domains.clone(), Duration::from_secs(proxy.node_wait_secs.into()));
    let front = Settings {
        domains,
        certificate,
        keys: keys.digests(),
        relays: (&settings.network).into(),
        gauge,
        patience,
    };
    Ok((front, Domains::new(&proxy.domains)?))
}

/// The socket that an earlier node's front holds at this address, or else a new one. Blocks.
pub(super) fn port(dir: &Dir, address: SocketAddr) -> io::Result<TcpListener> {
    let in_use = match bind(address) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => error,
        bound => return bound,
    };
    match dir.held_port()?.and_then(|held| Some((held.local_addr().ok()?, held))) {
        Some((at, held)) if at == address => return Ok(held),
        // As from 0.0.0.0 to 127.0.0.1, which must not be ignored.
        Some((at, _)) if at.port() == address.port() => dir.release_port()?,
        _ => return Err(in_use),
    }
    let began = Instant::now();
    loop {
        match bind(address) {
            Err(_) if began.elapsed() < RELEASE_PATIENCE => std::thread::sleep(RELEASE_RETRY),
            bound => return bound,
        }
    }
}

pub(super) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}
