//! The rules in each sandbox's namespace, with its policy, and those on the host, which name no sandbox
//! and so never change as they come and go.

use std::net::{IpAddr, SocketAddr, SocketAddrV4, UdpSocket};

use aenv_protocol::agent::{GUEST_ADDRESS, HOST_ADDRESS};

use super::{
    link::{PREFIX, UPLINK},
    nftables::{Hook, INVALID, KNOWN, NEW, Stage, Step::*, TCP, Transaction, UDP},
    ranges::Ranges,
};
use crate::namespace::TAP;

pub(crate) const DNS: SocketAddrV4 = SocketAddrV4::new(HOST_ADDRESS, 53);
/// Where connections go that only a domain can allow.
pub(crate) const WEB: SocketAddrV4 = SocketAddrV4::new(HOST_ADDRESS, 49981);
pub(crate) const HTTP: u16 = 80;
pub(crate) const HTTPS: u16 = 443;
const TABLE: &str = "aenv";
const GATE: &str = "gate";

/// A policy, in the kernel's terms.
#[derive(PartialEq)]
pub(crate) struct Routing {
    pub(crate) direct: Ranges,
    /// Addresses whose web ports lead to the node, which reads the name that the guest asks for.
    pub(crate) by_name: Ranges,
    /// Where the kernel takes DNS. Otherwise that is left to the node, or to nobody.
    pub(crate) resolver: Option<SocketAddrV4>,
    pub(crate) max_connections: u32,
}

impl Routing {
    pub(crate) fn passes(&self, peer: SocketAddrV4) -> bool {
        self.direct.contains(*peer.ip()) || (peer == DNS && self.resolver.is_some())
    }
}

/// A table that is `gated` lets the guest answer the node and nothing more, until [`open_gate`].
pub(crate) fn sandbox(routing: &Routing, gated: bool) -> Transaction<'static> {
    let mut table = Transaction::replacing(TABLE);
    // The gate is silent, so that what a restored guest sends too early is sent again.
    table.chain(GATE, Hook::Prerouting, Stage::Raw);
    if gated {
        table.rule(&[From(TAP), DestinationIsNot(HOST_ADDRESS), Discard]);
        for protocol in [UDP, TCP] {
            table.rule(&[From(TAP), Protocol(protocol), Port(DNS.port()), Discard]);
        }
    }

    table.chain("forged", Hook::Prerouting, Stage::Raw);
    table.rule(&[From(TAP), SourceIsNot(GUEST_ADDRESS), Discard]);
    // A source route would carry a packet on from an allowed address.
    table.rule(&[From(TAP), HasIpOptions, Discard]);

    table.chain("destination", Hook::Prerouting, Stage::DestinationNat);
    if let Some(resolver) = routing.resolver {
        for protocol in [UDP, TCP] {
            let (address, port) = (Destination(*DNS.ip()), Port(DNS.port()));
            table.rule(&[From(TAP), address, Protocol(protocol), port, Redirect(resolver)]);
        }
    }
    for port in [HTTP, HTTPS] {
        table.rule(&[From(TAP), Protocol(TCP), Port(port), DestinationIn(&routing.by_name), Redirect(WEB)]);
    }

    // Every packet is judged, not just a connection's first, so a new policy binds open connections.
    table.chain("forward", Hook::Forward, Stage::Filter);
    table.rule(&[State(INVALID), Discard]);
    table.rule(&[From(UPLINK), NotState(KNOWN), Discard]);
    // The guest remembers this connection from before a restore.
    table.rule(&[State(NEW), Protocol(TCP), NotSyn, Reset]);
    table.rule(&[From(TAP), DestinationIn(&routing.direct), Accept]);
    table.rule(&[From(UPLINK), PeerIn(&routing.direct), Accept]);
    if routing.resolver.is_some() {
        table.rule(&[Redirected, Accept]);
    }
    refuse(&mut table);

    table.chain("input", Hook::Input, Stage::Filter);
    table.rule(&[From(TAP), Destination(HOST_ADDRESS), Accept]);
    table.rule(&[From(UPLINK), State(KNOWN), Accept]);
    refuse(&mut table);

    // These are the segments of `cut`, which NAT would take for new connections.
    table.chain("output", Hook::Output, Stage::Raw);
    table.rule(&[Destination(GUEST_ADDRESS), SourceIsNot(HOST_ADDRESS), Untracked]);

    // The host tracks a closed connection for two minutes more, and does not count it as open.
    table.chain("pace", Hook::Postrouting, Stage::Filter);
    table.rule(&[To(UPLINK), Opens, FasterThan(routing.max_connections), Discard]);

    table.chain("source", Hook::Postrouting, Stage::SourceNat);
    table.rule(&[From(TAP), Masquerade]);
    table
}

pub(crate) fn open_gate() -> Transaction<'static> {
    Transaction::emptying(TABLE, GATE)
}

fn refuse(table: &mut Transaction<'_>) {
    table.rule(&[Protocol(TCP), Reset]);
    table.rule(&[Prohibit]);
}

/// The host's rules for one node's links.
#[derive(Clone)]
pub(crate) struct HostRules {
    /// Marks those links. It comes from the home, so a successor has the same, and a neighbour another.
    pub(crate) group: u32,
    pub(crate) pool: Ranges,
    /// The single addresses that the operator opened. Of the host's own, guests reach only these.
    pub(crate) opened: Ranges,
    pub(crate) max_connections: u32,
}

impl HostRules {
    /// Two tables may have these at once.
    pub(crate) fn guard(&self, table: &mut Transaction<'_>) {
        let (ours, closed) = (FromGroup(self.group), self.opened.others());
        // This comes before the host's own NAT, so it covers the ports that containers publish.
        table.chain("guard", Hook::Prerouting, Stage::Raw);
        table.rule(&[ours, NotForAnotherHost, DestinationIn(&closed), Protocol(TCP), Reset]);
        table.rule(&[ours, NotForAnotherHost, DestinationIn(&closed), Prohibit]);
        // The host's own ICMP is rationed, so without this a guest would retry for seconds.
        table.rule(&[ours, Protocol(TCP), Unroutable, Reset]);
        // An address is used again, but a link's index is not: no sandbox inherits another's connections.
        table.rule(&[ours, ZoneOfLink]);

        table.chain("forward", Hook::Forward, Stage::Filter);
        table.rule(&[ToGroup(self.group), NotState(KNOWN), Discard]);
        table.rule(&[ours, State(INVALID), Discard]);
        // Guests assume 1500 bytes, many clouds carry less, and the ICMP that would say so is often lost.
        for way in [ours, ToGroup(self.group)] {
            table.rule(&[way, Protocol(TCP), Syn, ClampMss]);
        }
        // Replies to a sandbox that has ended would follow the default route.
        table.rule(&[DestinationIn(&self.pool), Zoned, NotToAny(PREFIX), Discard]);

        table.chain("source", Hook::Postrouting, Stage::SourceNat);
        table.rule(&[ours, Masquerade]);
    }

    /// They are counted here, since a sandbox's own tracker may forget one that the host's keeps. One too
    /// many is dropped and not refused, so that TCP waits for its turn.
    pub(crate) fn count_connections(&self, table: &mut Transaction<'_>) {
        table.chain("count", Hook::Prerouting, Stage::Filter);
        table.rule(&[FromGroup(self.group), Opens, LinkHasMoreThan(self.max_connections), Discard]);
    }
}

/// The resolver, if the kernel can take a guest's queries there: it is on another host, with a route.
pub(crate) fn reachable_by_nat(resolver: SocketAddr) -> Option<SocketAddrV4> {
    let SocketAddr::V4(resolver) = resolver else { return None };
    let source = source_towards(resolver)?;
    (source != *resolver.ip() && !source.is_loopback()).then_some(resolver)
}

/// Connecting a datagram socket sends nothing. It only looks up the route, and with it the source.
pub(crate) fn source_towards(peer: SocketAddrV4) -> Option<IpAddr> {
    let socket = UdpSocket::bind("0.0.0.0:0").ok()?;
    Some(socket.connect(peer).and_then(|()| socket.local_addr()).ok()?.ip())
}
