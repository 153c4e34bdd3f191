//! Telling a guest at once that a new policy has ended its TCP connections.
//!
//! The rules already stop every packet, but a guest that only waits to read would never notice. A
//! reset needs the exact sequence number, which we lack. So the guest is sent a SYN from its peer:
//! it must answer that with an ACK (RFC 5961), and the rules answer the ACK with an exact reset.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
};

use aenv_protocol::agent::GUEST_ADDRESS;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};

use super::{
    netlink::{self, Buffer, DUMP, Socket},
    nftables::{IPV4, TCP},
    rules::{Routing, WEB},
};
use crate::namespace::Network;

const GET_CONNECTIONS: u16 = (1 << 8) | 1;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
/// The states of `nf_conntrack_tcp.h` from `ESTABLISHED` to `LAST_ACK`.
const OPEN: std::ops::RangeInclusive<u8> = 3..=6;

pub(crate) fn denied(network: &Network, netfilter: &mut Socket, routing: &Routing) -> io::Result<()> {
    let mut request = Buffer::default();
    request.message(GET_CONNECTIONS, DUMP, &IPV4, |_| {});
    let tracked = netfilter.request(&request)?;
    let raw = network.inside(|| {
        Ok(net::socket_with(AddressFamily::INET, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::RAW))?)
    })?;
    for (guest, peer) in tracked.iter().filter_map(|entry| forwarded(entry.get(IPV4.len()..)?)) {
        if !routing.passes(peer) {
            // A stopped guest reads nothing, and must not hold this up.
            net::sendto(&raw, &syn(peer, guest), SendFlags::DONTWAIT, &guest)?;
        }
    }
    Ok(())
}

/// The two ends of an open TCP connection that the guest made, unless the node itself relays it.
fn forwarded(entry: &[u8]) -> Option<(SocketAddrV4, SocketAddrV4)> {
    let find = |path: &[u16]| netlink::find(entry, path);
    let end = |direction, side: u16| {
        let address: [u8; 4] = find(&[direction, 1, 1 + side])?.try_into().ok()?;
        let port = u16::from_be_bytes(find(&[direction, 2, 2 + side])?.try_into().ok()?);
        Some(SocketAddrV4::new(Ipv4Addr::from(address), port))
    };
    let (guest, peer, answering) = (end(ORIGINAL, 0)?, end(ORIGINAL, 1)?, end(REPLY, 0)?);
    let is_open = OPEN.contains(find(&[4, 1, 1])?.first()?);
    (is_open && *guest.ip() == GUEST_ADDRESS && answering.ip() != WEB.ip()).then_some((guest, peer))
}

/// An IP packet, whose own length and checksum the kernel fills in.
fn syn(from: SocketAddrV4, to: SocketAddrV4) -> Vec<u8> {
    let addresses = [from.ip().octets(), to.ip().octets()].concat();
    let mut segment = [0; 20];
    segment[..4].copy_from_slice(&[from.port().to_be_bytes(), to.port().to_be_bytes()].concat());
    segment[12..14].copy_from_slice(&[5 << 4, 2]);
    let summed = [&addresses[..], &[0, TCP, 0, 20], &segment].concat();
    let sum = summed.as_chunks().0.iter().fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carry)
    });
    segment[16..18].copy_from_slice(&(!sum).to_be_bytes());
    [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, TCP, 0, 0][..], &addresses, &segment].concat()
}
