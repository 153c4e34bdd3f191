//! Who this node shares layers with.

use std::net::SocketAddr;

use aenv_peers::{MOST_PEERS, Peers, parse_address};
use aenv_protocol::cluster::{PeerList, Sharing};
use axum::{Json, extract::State};
use http::StatusCode;

use crate::api::{Api, ApiError, Shared, input::Body};

fn enabled(api: &Api) -> Result<&Peers, ApiError> {
    api.storage.peers().ok_or_else(|| ApiError::not_found("this node has no peers: set p2p.enabled"))
}

pub(super) async fn get(State(api): Shared) -> Result<Json<Sharing>, ApiError> {
    let (report, spell) =
        (enabled(&api)?.report(), |all: &[SocketAddr]| all.iter().map(|it| it.to_string()).collect());
    Ok(Json(Sharing {
        connected: spell(&report.connected),
        shunned: spell(&report.shunned),
        received_bytes: report.received_bytes,
        sent_bytes: report.sent_bytes,
    }))
}

pub(super) async fn put(
    State(api): Shared,
    Body(PeerList { peers }): Body<PeerList>,
) -> Result<StatusCode, ApiError> {
    if peers.len() > MOST_PEERS {
        return Err(ApiError::invalid(format!("a node has at most {MOST_PEERS} peers")));
    }
    let addresses = peers.iter().map(|peer| parse_address(peer)).collect::<Result<_, _>>();
    enabled(&api)?.tell(addresses.map_err(ApiError::invalid)?);
    Ok(StatusCode::NO_CONTENT)
}
