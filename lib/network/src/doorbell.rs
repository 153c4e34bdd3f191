//! Standing in for a guest that sleeps: what comes for it has it woken, and is handed over once it has a VMM again.
//!
//! A sender would repeat most of it, but not a reset, nor the news that it has room to receive.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, Read},
    os::fd::AsRawFd,
    ptr,
};

use aenv_protocol::agent::{ENVD_PORT, GUEST_MAC, HOST_MAC};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, netdevice::name_to_index};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Network, TAP, namespace::check};

/// Beyond this, packets are lost as in any queue.
const MOST_BYTES: usize = 256 << 10;
const LONGEST_FRAME: usize = 66 << 10;
/// Virtio's header, which says what is left to do of a frame's checksum and segments.
const HEADER: usize = 10;
/// The same with its count of buffers, which the tap has if its last VMM asked for that.
const LONG_HEADER: usize = 12;
const ETHERNET: usize = 14;
const PACKET_VNET_HDR: libc::c_int = 15;
const PACKET_QDISC_BYPASS: libc::c_int = 20;

/// Has the tap, which no VMM may have meanwhile.
pub struct Doorbell(AsyncFd<File>);

/// The IPv4 frames that a guest has missed, each after its virtio header.
#[derive(Default)]
pub struct Missed(Vec<Vec<u8>>);

impl Doorbell {
    pub async fn open(network: &Network) -> io::Result<Self> {
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing here closes or replaces it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(network.await_tap().await?, Interest::READABLE) }?))
    }

    /// Waits for a frame, and gives it to `keep`. Returns whether the guest is to be woken for it.
    pub async fn ring(&self, keep: impl FnOnce(Vec<u8>)) -> io::Result<bool> {
        let read = |mut tap: &File| {
            let mut bytes = vec![0; LONGEST_FRAME];
            tap.read(&mut bytes).map(|length| bytes[..length].to_vec())
        };
        let bytes = self.0.async_io(Interest::READABLE, read).await?;
        let ethernet = [&GUEST_MAC[..], &HOST_MAC, &[8, 0]].concat();
        let after = |header| bytes.get(header..).filter(|it: &&[u8]| it.starts_with(&ethernet));
        let Some(frame) = after(HEADER).or_else(|| after(LONG_HEADER)) else { return Ok(true) };
        keep([&bytes[..HEADER], frame].concat());
        Ok(!only_closes(&frame[ETHERNET..]))
    }
}

impl Missed {
    /// Returns whether there is room for more.
    pub fn push(&mut self, frame: Vec<u8>) -> bool {
        self.0.push(frame);
        self.0.iter().map(Vec::len).sum::<usize>() < MOST_BYTES
    }

    /// For a tap that a VMM has. Closing the socket blocks for some milliseconds.
    pub fn hand_over(self, network: &Network) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let open = || {
            Ok(rustix::net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
        };
        let (socket, on) = (network.inside(open)?, 1 as libc::c_int);
        let address = libc::sockaddr_ll {
            sll_family: AddressFamily::PACKET.as_raw(),
            sll_ifindex: name_to_index(&socket, TAP)?.cast_signed(),
            // With no protocol, it receives nothing.
            sll_protocol: 0,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // The tap's own queue is switched on only some time after it is opened.
        for option in [PACKET_VNET_HDR, PACKET_QDISC_BYPASS] {
            // SAFETY: the option is one `int`, which outlives the call.
            check(unsafe {
                libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, ptr::from_ref(&on).cast(), 4)
            })?;
        }
        // SAFETY: the call reads one `sockaddr_ll`, of 20 bytes, which outlives it.
        check(unsafe { libc::bind(socket.as_raw_fd(), ptr::from_ref(&address).cast(), 20) })?;
        self.0
            .iter()
            .try_for_each(|frame| Ok(rustix::net::send(&socket, frame, SendFlags::DONTWAIT).map(drop)?))
    }
}

/// Whether a packet does no more than end a connection to the agent, as the front does to one that it has kept for
/// a while. That can wait.
fn only_closes(packet: &[u8]) -> bool {
    const FIN_OR_RST: u8 = 0b101;
    let Some((ip, tcp)) = packet.split_at_checked(20).filter(|(_, tcp)| tcp.len() >= 20) else {
        return false;
    };
    let is_bare = u16::from_be_bytes([ip[2], ip[3]]) == 20 + 4 * u16::from(tcp[12] >> 4);
    (ip[0], ip[9]) == (0x45, 6)
        && tcp[2..4] == ENVD_PORT.to_be_bytes()
        && tcp[13] & FIN_OR_RST != 0
        && is_bare
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn packet_that_rang_reaches_the_next_holder_of_the_tap_unchanged() {
        let network = Network::create().unwrap();
        let (doorbell, socket) = (Doorbell::open(&network).await.unwrap(), network.datagrams(7).unwrap());
        let mut rang = Vec::new();
        while rang.is_empty() {
            socket.send(b"knock").await.unwrap();
            let _ = tokio::time::timeout(Duration::from_millis(100), doorbell.ring(|it| rang = it)).await;
        }
        drop(doorbell);
        let (next, mut again) = (Doorbell::open(&network).await.unwrap(), Vec::new());
        Missed(vec![rang.clone()]).hand_over(&network).unwrap();
        assert!(next.ring(|it| again = it).await.unwrap());
        assert!(again == rang && rang.ends_with(b"knock"));
    }

    #[test]
    fn only_a_bare_end_of_a_connection_to_the_agent_wakes_nobody() {
        let closes = |port: u16, flags, data: u8| {
            let mut packet = [0; 40];
            (packet[0], packet[3], packet[9], packet[32], packet[33]) = (0x45, 40 + data, 6, 0x50, flags);
            packet[22..24].copy_from_slice(&port.to_be_bytes());
            only_closes(&packet)
        };
        assert!(closes(ENVD_PORT, 0x11, 0) && closes(ENVD_PORT, 0x04, 0));
        assert!(!closes(ENVD_PORT, 0x11, 1) && !closes(ENVD_PORT, 0x10, 0) && !closes(8000, 0x04, 0));
    }
}
