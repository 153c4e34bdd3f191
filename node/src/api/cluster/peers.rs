//! Who this node shares layers with.

use std::net::SocketAddr;

use aenv_peers::{MOST_PEERS, Peers, parse_address};
use aenv_protocol::cluster::{PeerList, Sharing};

use super::*;

fn enabled(storage: &Storage) -> Result<&Peers> {
    storage.peers.as_ref().ok_or_else(|| ApiError::not_found("this node has no peers: set p2p.enabled"))
}

pub(in crate::api) async fn get(storage: Part<Storage>) -> Result<Json<Sharing>> {
    let (report, spell) =
        (enabled(&storage)?.report(), |all: &[SocketAddr]| all.iter().map(|it| it.to_string()).collect());
    Ok(Json(Sharing {
        connected: spell(&report.connected),
        shunned: spell(&report.shunned),
        received_bytes: report.received_bytes,
        sent_bytes: report.sent_bytes,
    }))
}

pub(in crate::api) async fn put(
    storage: Part<Storage>,
    Body(PeerList { peers }): Body<PeerList, false>,
) -> Result<Empty> {
    if peers.len() > MOST_PEERS {
        return Err(ApiError::invalid(format!("a node has at most {MOST_PEERS} peers")));
    }
    let addresses = peers.iter().map(|peer| parse_address(peer)).collect::<Result<_, _>>();
    enabled(&storage)?.tell(addresses.map_err(ApiError::invalid)?);
    Ok(Empty)
}
