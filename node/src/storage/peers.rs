//! This node's part in sharing layers with others: see `aenv_peers`.

use std::{
    fs, io,
    net::{IpAddr, UdpSocket},
};

use aenv_fs::{socket_in, unless_missing};
use aenv_layerstore::peers::Keeper;
use aenv_peers::Peers;
use tokio::net::UnixListener;

use crate::{config::Settings, home::Home};

#[derive(Debug, thiserror::Error)]
pub(crate) enum PeersError {
    #[error("p2p.enabled needs AENV_CLUSTER_KEY, by which nodes know each other")]
    NoKey,
    #[error("p2p.enabled needs p2p.listen_addr or AENV_P2P_LISTEN_ADDR, as in 10.0.0.5:7946")]
    NoAddress,
    #[error("cannot listen for peers on {address}, which must be one of this host's addresses: {cause}")]
    Foreign { address: IpAddr, cause: io::Error },
    #[error("cannot set up the cache or the socket for peers: {0}")]
    Home(#[from] io::Error),
}

/// The settings and the cluster's key, if peers are on. It touches nothing.
pub(super) fn check(settings: &Settings) -> Result<Option<(aenv_peers::Settings, &str)>, PeersError> {
    if !settings.p2p.enabled {
        return Ok(None);
    }
    let key = settings.cluster.key.as_ref().ok_or(PeersError::NoKey)?;
    let own = settings.p2p.settings().ok_or(PeersError::NoAddress)?;
    // The port itself may still be with the node that this one replaces.
    let address = own.address.ip();
    UdpSocket::bind((address, 0)).map_err(|cause| PeersError::Foreign { address, cause })?;
    Ok(Some((own, key.expose())))
}

/// The journal's lock must be held.
pub(super) fn start(home: &Home, settings: &Settings) -> Result<Option<Peers>, PeersError> {
    let Some((own, key)) = check(settings)? else { return Ok(None) };
    let mut access = settings.access(home);
    (access.cache_dir, access.cache_bytes) = (home.peer_cache(), settings.p2p.cache_limit());
    let keeper = Keeper::open(access, own.fetch_timeout)?;
    unless_missing(fs::remove_file(home.peers_socket()))?;
    let desk = socket_in(&home.run(), Home::PEERS_SOCKET, UnixListener::bind)?;
    Ok(Some(Peers::start(own, key, keeper, desk)))
}
