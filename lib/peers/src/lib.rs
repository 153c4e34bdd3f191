//! Nodes fetch layers from each other, over iroh.
//!
//! Each node keeps a connection to every peer that answers. Among those and itself, rendezvous hashing
//! names one keeper for each stripe of a blob. The keeper fetches it from the origin, once, for all who
//! ask. So nodes that start one image at the same moment need no word about who has what.
//!
//! Nothing here checks a piece's bytes, or knows an origin: `aenv_layerstore::peers` does both.

#[cfg_attr(not(feature = "iroh"), path = "absent.rs")]
mod quic;

use std::{collections::BTreeSet, io, net::SocketAddr, time::Duration};

use aenv_layerstore::peers::{Keeper, Piece};
use bytes::Bytes;

pub use self::quic::Peers;

/// Whether this build can start [`Peers`].
pub const IS_BUILT_IN: bool = cfg!(feature = "iroh");
/// The most peers that a node dials.
pub const MOST_PEERS: usize = 1024;

/// Where a node gets the pieces that it keeps. Its calls may block.
pub trait Source: Send + Sync + 'static {
    /// The piece's bytes, in parts.
    fn read(&self, piece: &Piece) -> io::Result<Vec<Bytes>>;
    /// Forgets a piece that has turned out wrong.
    fn discard(&self, piece: &Piece);
}

impl Source for Keeper {
    fn read(&self, piece: &Piece) -> io::Result<Vec<Bytes>> {
        Self::read(self, piece)
    }

    fn discard(&self, piece: &Piece) {
        Self::discard(self, piece);
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// The UDP address that it listens on, which is also its name among its peers.
    pub address: SocketAddr,
    /// The peers that it always dials.
    pub peers: BTreeSet<SocketAddr>,
    /// How long a keeper may take to acknowledge a request.
    pub lookup_timeout: Duration,
    /// How long it may take to send a piece, which it may first have to fetch.
    pub fetch_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a peer's address: give the IP address and port that others reach it at, as in 10.0.0.5:7946"
)]
pub struct BadAddress(String);

/// Reads a peer's address, which has neither a wildcard nor port 0.
pub fn parse_address(text: &str) -> Result<SocketAddr, BadAddress> {
    let is_definite =
        |it: &SocketAddr| !it.ip().is_unspecified() && !it.ip().is_multicast() && it.port() != 0;
    text.parse().ok().filter(is_definite).ok_or_else(|| BadAddress(text.into()))
}

/// What a node has done since it started, and with whom.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub connected: Vec<SocketAddr>,
    /// The keepers that it asks for nothing, for a while.
    pub shunned: Vec<SocketAddr>,
    /// What peers have sent it.
    pub received_bytes: u64,
    /// What it has sent them.
    pub sent_bytes: u64,
}
