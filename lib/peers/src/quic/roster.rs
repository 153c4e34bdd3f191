//! The peers that are connected, and which of them keeps a stripe.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use iroh::endpoint::Connection;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

const FIRST_SHUNNING: Duration = Duration::from_secs(30);
const LONGEST_SHUNNING: Duration = Duration::from_secs(600);

/// A node that can be asked for pieces.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) address: SocketAddr,
    /// What askers call it when they complain.
    pub(crate) name: [u8; 8],
    /// This node has none to itself.
    pub(crate) connection: Option<Connection>,
}

impl Member {
    fn new(address: SocketAddr, connection: Option<Connection>) -> Self {
        let digest = Sha256::digest(address.to_string());
        Self { address, name: std::array::from_fn(|index| digest[index]), connection }
    }

    fn is_connected(&self) -> bool {
        self.connection.as_ref().is_none_or(|connection| connection.close_reason().is_none())
    }
}

struct Shunning {
    until: Instant,
    length: Duration,
}

struct Members {
    connected: BTreeMap<SocketAddr, Member>,
    /// It outlasts a connection, or a peer could clear its name by dialling again.
    shunned: BTreeMap<SocketAddr, Shunning>,
}

pub(crate) struct Roster(Mutex<Members>);

impl Roster {
    pub(crate) fn new(own: SocketAddr) -> Self {
        let connected = BTreeMap::from([(own, Member::new(own, None))]);
        Self(Mutex::new(Members { connected, shunned: BTreeMap::new() }))
    }

    /// The newer connection counts, since a node that has restarted knows nothing of the older.
    pub(crate) fn join(&self, address: SocketAddr, connection: Connection) {
        self.0.lock().connected.insert(address, Member::new(address, Some(connection)));
    }

    /// Lets go of the connections that have closed.
    pub(crate) fn prune(&self) {
        self.0.lock().connected.retain(|_, member| member.is_connected());
    }

    pub(crate) fn clear(&self) {
        self.0.lock().connected.clear();
    }

    pub(crate) fn has(&self, address: SocketAddr) -> bool {
        self.0.lock().connected.contains_key(&address)
    }

    pub(crate) fn named(&self, name: [u8; 8]) -> Option<Member> {
        self.0.lock().connected.values().find(|member| member.name == name).cloned()
    }

    /// The member that ranks highest for the stripe. Nobody, for a node that is alone.
    ///
    /// A member that comes or goes changes the keeper of its own stripes only.
    pub(crate) fn keeper(&self, stripe: [u8; 32]) -> Option<Member> {
        let (members, now) = (self.0.lock(), Instant::now());
        let is_shunned = |it: &Member| members.shunned.get(&it.address).is_some_and(|it| it.until > now);
        let usable = members.connected.values().filter(|member| !is_shunned(member));
        usable.clone().find(|member| member.connection.is_some())?;
        usable
            .max_by_key(|member| Sha256::new_with_prefix(stripe).chain_update(member.name).finalize())
            .cloned()
    }

    /// Asks a keeper for nothing for a while, which doubles if it has failed lately.
    pub(crate) fn shun(&self, address: SocketAddr, why: &dyn std::fmt::Display) {
        let (shunned, now) = (&mut self.0.lock().shunned, Instant::now());
        shunned.retain(|_, shunning| now < shunning.until + LONGEST_SHUNNING);
        let length = match shunned.get(&address) {
            // Requests that were under way together fail together.
            Some(shunning) if shunning.until > now => return,
            Some(shunning) => LONGEST_SHUNNING.min(shunning.length * 2),
            None => FIRST_SHUNNING,
        };
        tracing::warn!("the peer {address} is asked for no layer for {length:?}: {why}");
        shunned.insert(address, Shunning { until: now + length, length });
    }

    pub(crate) fn connected(&self) -> Vec<SocketAddr> {
        self.0.lock().connected.values().filter(|it| it.connection.is_some()).map(|it| it.address).collect()
    }

    pub(crate) fn shunned(&self) -> Vec<SocketAddr> {
        let (members, now) = (self.0.lock(), Instant::now());
        members.shunned.iter().filter(|(_, it)| it.until > now).map(|(address, _)| *address).collect()
    }
}
