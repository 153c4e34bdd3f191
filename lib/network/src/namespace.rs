//! A VM's network: a namespace of its own, holding one tap device. `firewall` adds egress.
//!
//! Every guest has the same address, and the node reaches one by making the socket inside its
//! namespace. Nothing is mounted or named, so a namespace ends with its last process and our descriptor.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io, mem,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use aenv_protocol::agent::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, PREFIX_LEN};
use libc::__c_anonymous_ifr_ifru as Value;
use rustix::{
    net::{AddressFamily, SocketFlags, SocketType},
    thread::{LinkNameSpaceType, UnshareFlags},
};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use crate::sysctl::Sysctl;

/// The name of every guest's device.
pub const TAP: &str = "tap0";
const THIS_THREAD: &str = "/proc/thread-self/ns/net";
/// How long a tap that seems taken is waited for. A forked child has a copy of every descriptor until its exec.
const TAP_PATIENCE: Duration = Duration::from_millis(500);
const TAP_PAUSE: Duration = Duration::from_millis(1);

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
        let sysctl = Sysctl::open()?;
        // Router solicitations would only wake the guest. A kernel without IPv6 has no such file.
        let _ = sysctl.set("ipv6/conf/default/disable_ipv6", "1");
        create_tap()?;
        // Each sender of an ARP request that is answered enters a table of neighbours that all namespaces
        // share, and that a guest could fill. This answers the link's own addresses only. Where it cannot
        // be set, neither can egress be set up.
        let _ = sysctl.set(&format!("ipv4/conf/{TAP}/arp_ignore"), "2");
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

    /// Not on another thread, where it could take the tap after this future was dropped.
    pub(crate) async fn await_tap(&self) -> io::Result<File> {
        let since = Instant::now();
        loop {
            match self.inside(try_tap) {
                Err(error) if is_worth_a_wait(&error, since) => tokio::time::sleep(TAP_PAUSE).await,
                tap => return tap.and_then(|tap| Ok(rustix::io::ioctl_fionbio(&tap, true).map(|()| tap)?)),
            }
        }
    }

    /// Lets a user without capabilities open the tap, which is free once this returns.
    pub fn give_tap(&self, user: u32) -> io::Result<()> {
        self.inside(|| set_on_tap(libc::TUNSETOWNER, user))
    }

    pub async fn connect(self, port: u16) -> io::Result<TcpStream> {
        let stream = self.inside(TcpSocket::new_v4)?.connect(SocketAddr::from((GUEST_ADDRESS, port))).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub fn datagrams(&self, port: u16) -> io::Result<UdpSocket> {
        let socket = self.inside(|| std::net::UdpSocket::bind((HOST_ADDRESS, 0)))?;
        socket.connect((GUEST_ADDRESS, port)).and_then(|()| socket.set_nonblocking(true))?;
        UdpSocket::from_std(socket)
    }
}

fn flags(flags: i32) -> Value {
    Value { ifru_flags: i16::try_from(flags).unwrap_or_default() }
}

fn try_tap() -> io::Result<File> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    configure(&tun, libc::TUNSETIFF, flags(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR))?;
    Ok(tun)
}

fn is_worth_a_wait(error: &io::Error, since: Instant) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy && since.elapsed() < TAP_PATIENCE
}

fn open_tap() -> io::Result<File> {
    let since = Instant::now();
    loop {
        match try_tap() {
            Err(error) if is_worth_a_wait(&error, since) => thread::sleep(TAP_PAUSE),
            tap => return tap,
        }
    }
}

/// Makes a request that takes a number, and leaves the tap free to be opened.
fn set_on_tap(request: libc::Ioctl, value: u32) -> io::Result<()> {
    // On a thread with descriptors of its own, or a child forked meanwhile would keep the tap from its VMM.
    let set = move || {
        // SAFETY: this thread uses no descriptor but the standard ones, and the one that it opens.
        let unshared =
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        check(unshared.try_into().unwrap_or(-1))?;
        let tun = open_tap()?;
        // SAFETY: the callers' requests take an integer, and touch no memory of ours.
        check(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(value)) })
    };
    let setting = thread::Builder::new().name("tap".into()).spawn(set)?;
    setting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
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

pub(crate) fn check(result: libc::c_int) -> io::Result<()> {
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

#[cfg(test)]
mod tests {
    use std::{
        os::unix::process::CommandExt,
        process::Command,
        sync::atomic::{AtomicBool, Ordering},
    };

    use super::*;

    #[test]
    fn taps_are_made_and_left_free_beside_children_that_are_slow_to_exec() {
        let is_over = AtomicBool::new(false);
        let fork = || {
            while !is_over.load(Ordering::Relaxed) {
                let linger = || {
                    thread::sleep(Duration::from_millis(20));
                    Ok(())
                };
                let mut command = Command::new("true");
                // SAFETY: sleeping takes no lock, and allocates nothing.
                unsafe { command.pre_exec(linger) }.status().unwrap();
            }
        };
        let use_tap = |_| {
            let network = Network::create()?;
            drop(network.open_tap()?);
            network.give_tap(1)?;
            // As a VMM does, which has no patience.
            network.inside(try_tap).map(drop)
        };
        let used = thread::scope(|scope| {
            (0..8).for_each(|_| drop(scope.spawn(fork)));
            let used = (0..40).try_for_each(use_tap);
            is_over.store(true, Ordering::Relaxed);
            used
        });
        used.unwrap();
    }
}
