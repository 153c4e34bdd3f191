//! A VM's network: a namespace of its own, holding one tap device. `firewall` adds egress.
//!
//! Every guest has the same address, and the node reaches one by making the socket inside its
//! namespace. Nothing is mounted or named, so a namespace ends with its last process and our descriptor.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io, mem,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
};

use aenv_protocol::agent::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, PREFIX_LEN};
use libc::__c_anonymous_ifr_ifru as Value;
use rustix::{
    net::{AddressFamily, SocketFlags, SocketType},
    thread::{LinkNameSpaceType, UnshareFlags},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::{TcpSocket, TcpStream},
};

/// The name of every guest's device.
pub const TAP: &str = "tap0";
const THIS_THREAD: &str = "/proc/thread-self/ns/net";

/// Read-locked from a fork until its exec, while the child has a copy of every descriptor.
pub static FORKING: parking_lot::RwLock<()> = parking_lot::RwLock::new(());

#[derive(Clone, derive_more::From)]
#[from(File)]
pub struct Network(Arc<File>);

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Takes the calling thread back to the namespace it was in.
struct Return(File);

impl Drop for Return {
    fn drop(&mut self) {
        // A pooled thread left in a guest's namespace would do other guests' work there.
        if let Err(error) = join(&self.0) {
            tracing::error!(%error, "cannot leave a guest's network namespace");
            std::process::abort();
        }
    }
}

fn join(namespace: &File) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

impl Network {
    /// Makes a namespace whose tap is ready for a VMM to open. Blocks for a few milliseconds.
    pub fn create() -> io::Result<Self> {
        let _return = Return(File::open(THIS_THREAD)?);
        // SAFETY: only unsharing the descriptor table is unsound, and this unshares the network alone.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        // Router solicitations would only wake the guest. A kernel without IPv6 has no such file.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        create_tap()?;
        // Each sender of an ARP request that is answered enters a table of neighbours that all namespaces
        // share, and that a guest could fill. This answers the link's own addresses only. Where it cannot
        // be set, neither can egress be set up.
        let _ = fs::write(format!("/proc/sys/net/ipv4/conf/{TAP}/arp_ignore"), "2");
        File::open(THIS_THREAD).map(Self::from)
    }

    /// Runs `work` in the namespace. Sockets and processes that it makes stay there.
    pub(crate) fn inside<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _return = Return(File::open(THIS_THREAD)?);
        join(&self.0)?;
        work()
    }

    /// Moves the calling thread there for good.
    pub fn enter(&self) -> io::Result<()> {
        join(&self.0)
    }

    /// The VMM's end of the tap. From now on, packets for the guest wait in it.
    pub fn open_tap(&self) -> io::Result<File> {
        self.inside(open_tap)
    }

    /// Has the tap, which no VMM may have meanwhile, until a packet for the guest arrives. That is then lost.
    pub async fn await_packet(&self) -> io::Result<()> {
        struct Closing;
        impl Drop for Closing {
            fn drop(&mut self) {
                // A child that was forked meanwhile has the tap until its exec.
                drop(FORKING.write());
            }
        }
        let _closing = Closing;
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing here closes or replaces it.
        let tap = unsafe { AsyncFd::register_with_interest(self.open_tap()?, Interest::READABLE) }?;
        tap.readable().await.map(drop)
    }

    /// Lets a user without capabilities open the tap.
    pub fn give_tap(&self, user: u32) -> io::Result<()> {
        self.inside(|| set_on_tap(libc::TUNSETOWNER, user))
    }

    pub async fn connect(self, port: u16) -> io::Result<TcpStream> {
        let stream = self.inside(TcpSocket::new_v4)?.connect(SocketAddr::from((GUEST_ADDRESS, port))).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

fn flags(flags: i32) -> Value {
    Value { ifru_flags: i16::try_from(flags).unwrap_or_default() }
}

fn open_tap() -> io::Result<File> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    configure(&tun, libc::TUNSETIFF, flags(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR))?;
    Ok(tun)
}

/// Makes a request that takes a number, and leaves the tap free to be opened.
fn set_on_tap(request: libc::Ioctl, value: u32) -> io::Result<()> {
    // A child forked now would hold `tun` until its exec, and the VMM could not open the tap meanwhile.
    let _no_forks = FORKING.write();
    let tun = open_tap()?;
    // SAFETY: the callers' requests take an integer, and touch no memory of ours.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(value)) })
}

fn create_tap() -> io::Result<()> {
    set_on_tap(libc::TUNSETPERSIST, 1)?;
    let socket =
        rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LEN));
    configure(&socket, libc::SIOCSIFHWADDR, Value { ifru_hwaddr: ethernet(HOST_MAC) })?;
    configure(&socket, libc::SIOCSIFADDR, Value { ifru_addr: internet(HOST_ADDRESS) })?;
    configure(&socket, libc::SIOCSIFNETMASK, Value { ifru_netmask: internet(netmask) })?;
    configure(&socket, libc::SIOCSIFFLAGS, flags(libc::IFF_UP))?;

    // Knowing the guest's hardware address saves a round trip on every start.
    let neighbour = libc::arpreq {
        arp_pa: internet(GUEST_ADDRESS),
        arp_ha: ethernet(GUEST_MAC),
        arp_flags: libc::ATF_PERM | libc::ATF_COM,
        arp_netmask: internet(Ipv4Addr::UNSPECIFIED),
        arp_dev: c_chars(TAP.as_bytes()),
    };
    // SAFETY: the request reads one `arpreq`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSARP, &raw const neighbour) })
}

fn configure(fd: &impl AsRawFd, request: libc::Ioctl, value: Value) -> io::Result<()> {
    let mut argument = libc::ifreq { ifr_name: c_chars(TAP.as_bytes()), ifr_ifru: value };
    // SAFETY: every request that this module passes reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request, &raw mut argument) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn ethernet(mac: [u8; 6]) -> libc::sockaddr {
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: c_chars(&mac) }
}

fn internet(address: Ipv4Addr) -> libc::sockaddr {
    let port = [0; mem::size_of::<u16>()];
    let sa_data = c_chars(&[port.as_slice(), &address.octets()].concat());
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data }
}

fn c_chars<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |byte| byte.cast_signed()))
}
