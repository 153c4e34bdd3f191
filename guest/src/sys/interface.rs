//! IPv4 configuration by ioctl, which for one address and one route is far less than netlink.
#![allow(unsafe_code)]

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem};

use rustix::net::{AddressFamily, SocketType};

pub(crate) struct Interfaces(OwnedFd);

impl Interfaces {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self(rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?))
    }

    pub(crate) fn bring_up(&self, name: &str) -> io::Result<()> {
        let mut request = request_for(name);
        request.ifr_ifru.ifru_flags = libc::IFF_UP.try_into().expect("the flag is bit 0");
        // SAFETY: this request takes an `ifreq`.
        unsafe { self.ioctl(libc::SIOCSIFFLAGS, &mut request) }
    }

    pub(crate) fn set_address(&self, name: &str, address: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let mask = Ipv4Addr::from_bits(u32::MAX << (32 - prefix_len));
        for (operation, value) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, mask)] {
            let mut request = request_for(name);
            request.ifr_ifru.ifru_addr = sockaddr(value);
            // SAFETY: both requests take an `ifreq`.
            unsafe { self.ioctl(operation, &mut request) }?;
        }
        Ok(())
    }

    pub(crate) fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        // SAFETY: `rtentry` holds integers and one raw pointer, for all of which zero is valid.
        let mut route: libc::rtentry = unsafe { mem::zeroed() };
        route.rt_dst = sockaddr(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = sockaddr(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = sockaddr(gateway);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: this request takes an `rtentry`, whose device name may be null.
        unsafe { self.ioctl(libc::SIOCADDRT, &mut route) }
    }

    /// # Safety
    ///
    /// `T` must be the type that `operation` takes.
    unsafe fn ioctl<T>(&self, operation: libc::c_ulong, argument: &mut T) -> io::Result<()> {
        // SAFETY: the descriptor is open, and the caller vouches for the argument's type.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), operation, &raw mut *argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn request_for(name: &str) -> libc::ifreq {
    // SAFETY: `ifreq` holds integers and one raw pointer, for all of which zero is valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    copy_chars(&mut request.ifr_name[..libc::IFNAMSIZ - 1], name.as_bytes());
    request
}

fn sockaddr(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The first two bytes are the port.
    copy_chars(&mut sa_data[2..], &address.octets());
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data }
}

fn copy_chars(target: &mut [libc::c_char], bytes: &[u8]) {
    for (slot, byte) in target.iter_mut().zip(bytes) {
        *slot = libc::c_char::from_ne_bytes([*byte]);
    }
}
