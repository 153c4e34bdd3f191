//! Settings for fetching layers from other nodes, under AgentENV's names where it has them.

use std::{net::SocketAddr, time::Duration};

use aenv_layerstore::peers::PeerSettings;
use aenv_peers::{MOST_PEERS, parse_address};
use serde::Deserialize;

use super::{ConfigError, storage::Gigabytes, within};
use crate::home::Home;

const LISTEN: &str = "AENV_P2P_LISTEN_ADDR";
/// How much longer than for a peer an asker waits for its own node.
const OWN_DELAY: Duration = Duration::from_secs(2);

aenv_config::tables! {
    pub(crate) struct P2p {
        pub(crate) enabled: bool,
        /// Only read, so that a configuration that names AgentENV's one transport works.
        transport: Transport = Transport::Iroh,
        listen_addr: Option<Address>,
        peers: Vec<Address>,
        lookup_timeout_ms: u64 = 2000,
        fetch_timeout_ms: u64 = 30_000,
        max_size_gb: Gigabytes = Gigabytes(20 << 30),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Transport {
    Iroh,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Address(SocketAddr);

impl TryFrom<String> for Address {
    type Error = aenv_peers::BadAddress;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        parse_address(&text).map(Self)
    }
}

impl P2p {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.enabled && !aenv_peers::IS_BUILT_IN {
            return Err("p2p.enabled needs the cargo feature `peers`: run `cargo build --release`".into());
        }
        if self.peers.len() > MOST_PEERS {
            return Err(format!("p2p.peers has more than {MOST_PEERS} addresses"));
        }
        within("p2p.lookup_timeout_ms", self.lookup_timeout_ms, 10..=120_000)?;
        within("p2p.fetch_timeout_ms", self.fetch_timeout_ms, 10..=120_000)
    }

    pub(super) fn resolve(&mut self) -> Result<(), ConfigError> {
        let Some(text) = aenv_config::text_variable(LISTEN) else { return Ok(()) };
        let rule = "the IP address and port that other nodes reach this one at, as in 10.0.0.5:7946";
        let address = parse_address(&text);
        self.listen_addr = Some(Address(address.map_err(|_| ConfigError::Variable { name: LISTEN, rule })?));
        Ok(())
    }

    /// Nothing, without an address.
    pub(crate) fn settings(&self) -> Option<aenv_peers::Settings> {
        Some(aenv_peers::Settings {
            address: self.listen_addr?.0,
            peers: self.peers.iter().map(|peer| peer.0).collect(),
            lookup_timeout: Duration::from_millis(self.lookup_timeout_ms),
            fetch_timeout: Duration::from_millis(self.fetch_timeout_ms),
        })
    }

    /// How much disk the pieces that this node keeps for its peers may take.
    pub(crate) fn cache_limit(&self) -> u64 {
        self.max_size_gb.0
    }

    /// How pulls and the block daemon reach the node's peers, if they are to.
    pub(super) fn access(&self, home: &Home) -> Option<PeerSettings> {
        let patience = Duration::from_millis(self.fetch_timeout_ms) + OWN_DELAY;
        self.enabled.then(|| PeerSettings { socket: home.peers_socket(), patience })
    }
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    #[test]
    fn peers_are_off_by_default_and_a_bad_setting_is_named() {
        assert!(!parse("").unwrap().p2p.enabled);
        for (setting, words) in [
            ("listen_addr = \"0.0.0.0:7946\"", "is not a peer's address"),
            ("peers = [\"node-1\"]", "\"node-1\" is not"),
            ("transport = \"torrent\"", "iroh"),
            ("fetch_timeout_ms = 0", "p2p.fetch_timeout_ms is 0"),
        ] {
            let error = parse(&format!("[p2p]\n{setting}")).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
