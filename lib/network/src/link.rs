//! The veth pair between a sandbox's namespace and the host's.
//!
//! The host's end is named after the sandbox's address, so making it is also what claims that
//! address, against every node on the host. Its routes go with it, and it goes with the namespace:
//! there is no record to keep. Neighbours are permanent, because the kernel learns only about a
//! thousand, over all namespaces.

use std::{
    fs, io,
    net::Ipv4Addr,
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{AtomicU32, Ordering},
};

use libc::{IFLA_ADDRESS, IFLA_IFNAME, RTM_NEWLINK};

use super::{
    netlink::{self, Buffer, CREATE, DUMP, EXCLUSIVE, Socket},
    ranges::{Cidr, Ranges},
};
use crate::namespace::Network;

/// The sandbox's end.
pub(crate) const UPLINK: &str = "out0";
/// How the name of the host's end begins.
pub(crate) const PREFIX: &str = "aenv";
/// Stands for the host's end, which has no address.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
const INNER_MAC: [u8; 6] = [0x02, 0xae, 0xa9, 0xfe, 0x00, 0x02];
const OUTER_MAC: [u8; 6] = [0x02, 0xae, 0xa9, 0xfe, 0x00, 0x01];
const INET: u8 = 2;
const NEW: u16 = CREATE | EXCLUSIVE;

/// Addresses, handed out in turn so that each rests for as long as it can.
pub(crate) struct Pool {
    first: u32,
    size: u32,
    next: AtomicU32,
}

impl Pool {
    pub(crate) fn new((first, last): (u32, u32)) -> Self {
        Self { first, size: last - first + 1, next: getrandom::u32().unwrap_or_default().into() }
    }

    /// Joins a namespace to the host's, by a link in `group`. The default route comes last.
    /// Returns the name of the host's end.
    pub(crate) fn connect(&self, network: &Network, group: u32) -> io::Result<String> {
        let mut host = Socket::routing()?;
        let address = self.claim(&mut host, network, group)?;
        // A kernel without IPv6 has no such file.
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", name(address)), "1");
        let (mut outer, index) = (Buffer::default(), host.index_of(&name(address))?);
        bring_up(&mut outer, index, address, INNER_MAC);
        outer.message(libc::RTM_NEWROUTE, NEW, &route(32, libc::RT_SCOPE_LINK, 0), |it| {
            it.bytes(libc::RTA_DST, &address.octets()).native(libc::RTA_OIF, index);
        });
        host.request(&outer)?;

        let mut sandbox = network.inside(Socket::routing)?;
        let (mut inner, index) = (Buffer::default(), sandbox.index_of(UPLINK)?);
        inner.message(libc::RTM_NEWADDR, NEW, &[[INET, 32, 0, 0], index.to_ne_bytes()].concat(), |it| {
            it.bytes(libc::IFA_LOCAL, &address.octets());
        });
        bring_up(&mut inner, index, GATEWAY, OUTER_MAC);
        const ON_LINK: u32 = 4;
        inner.message(libc::RTM_NEWROUTE, NEW, &route(0, libc::RT_SCOPE_UNIVERSE, ON_LINK), |it| {
            it.bytes(libc::RTA_GATEWAY, &GATEWAY.octets()).native(libc::RTA_OIF, index);
        });
        sandbox.request(&inner).map(|_| name(address))
    }

    fn claim(&self, host: &mut Socket, network: &Network, group: u32) -> io::Result<Ipv4Addr> {
        const PEER: u16 = 1;
        fn end<'a>(it: &'a mut Buffer, name: &str, mac: [u8; 6]) -> &'a mut Buffer {
            it.text(IFLA_IFNAME, name).bytes(IFLA_ADDRESS, &mac);
            // The default is a queue for each processor, with its files in sysfs.
            it.native(libc::IFLA_NUM_TX_QUEUES, 1).native(libc::IFLA_NUM_RX_QUEUES, 1)
        }
        let namespace = network.as_fd().as_raw_fd().cast_unsigned();
        let mut peer = Buffer::default();
        end(peer.raw(&link(0, 0)), UPLINK, INNER_MAC).native(libc::IFLA_NET_NS_FD, namespace);
        let start = self.next.fetch_add(1, Ordering::Relaxed);
        for skipped in 0..self.size {
            let address = Ipv4Addr::from_bits(self.first + start.wrapping_add(skipped) % self.size);
            let mut request = Buffer::default();
            request.message(RTM_NEWLINK, NEW, &link(0, 0), |it| {
                end(it, &name(address), OUTER_MAC).native(libc::IFLA_GROUP, group);
                it.nest(libc::IFLA_LINKINFO, |it| {
                    it.text(libc::IFLA_INFO_KIND, "veth");
                    it.nest(libc::IFLA_INFO_DATA, |it| it.nest(PEER, |it| it.append(&peer)))
                });
            });
            match host.request(&request) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => {
                    self.next.fetch_add(skipped, Ordering::Relaxed);
                    return result.map(|_| address);
                }
            }
        }
        Err(io::Error::new(
            io::ErrorKind::AddrInUse,
            "every address is in use: widen [network.internal] veth_cidr",
        ))
    }
}

/// The addresses of the calling thread's namespace, with those of its broadcasts.
pub(crate) fn own_addresses() -> io::Result<Ranges> {
    const HEADER: [u8; 8] = [INET, 0, 0, 0, 0, 0, 0, 0];
    let mut request = Buffer::default();
    request.message(libc::RTM_GETADDR, DUMP, &HEADER, |_| {});
    let address = |entry: &[u8], kind| {
        Some(Cidr::v4(netlink::find(entry.get(HEADER.len()..)?, &[kind])?.try_into().ok()?, 32))
    };
    let entries = Socket::routing()?.request(&request)?;
    let found =
        entries.iter().flat_map(|it| [address(it, libc::IFA_LOCAL), address(it, libc::IFA_BROADCAST)]);
    Ok(Ranges::of(&Vec::from_iter(found.flatten())))
}

pub(crate) fn is_connected(network: &Network) -> io::Result<bool> {
    let routes = network.inside(|| fs::read_to_string("/proc/thread-self/net/route"))?;
    Ok(routes.lines().any(|line| line.starts_with(UPLINK)))
}

/// Removes the pair, if there is one. From the inside, it cannot be mistaken for a later sandbox's.
pub(crate) fn disconnect(network: &Network) -> io::Result<()> {
    let mut request = Buffer::default();
    request.message(libc::RTM_DELLINK, 0, &link(0, 0), |it| _ = it.text(IFLA_IFNAME, UPLINK));
    match network.inside(Socket::routing)?.request(&request) {
        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
        _ => Ok(()),
    }
}

fn name(address: Ipv4Addr) -> String {
    format!("{PREFIX}{:08x}", address.to_bits())
}

fn bring_up(messages: &mut Buffer, index: u32, neighbour: Ipv4Addr, mac: [u8; 6]) {
    messages.message(RTM_NEWLINK, 0, &link(index, libc::IFF_UP.cast_unsigned()), |_| {});
    let header = [&[INET, 0, 0, 0][..], &index.to_ne_bytes(), &libc::NUD_PERMANENT.to_ne_bytes(), &[0, 0]];
    messages.message(libc::RTM_NEWNEIGH, NEW, &header.concat(), |it| {
        it.bytes(libc::NDA_DST, &neighbour.octets()).bytes(libc::NDA_LLADDR, &mac);
    });
}

/// An `ifinfomsg` that sets `flags`.
fn link(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// An `rtmsg`.
fn route(prefix: u8, scope: u8, flags: u32) -> Vec<u8> {
    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, libc::RTN_UNICAST];
    [[INET, prefix, 0, 0], kind, flags.to_ne_bytes()].concat()
}
