//! Netlink messages and sockets.
//!
//! The crates for this would add some twenty to the build, and want a task per socket, where these
//! sockets are made inside a namespace for a handful of messages. Attributes are numbered as in the
//! kernel's headers.

use std::{io, os::fd::OwnedFd};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType},
};

pub(crate) const DUMP: u16 = 0x300;
pub(crate) const EXCLUSIVE: u16 = 0x200;
pub(crate) const CREATE: u16 = 0x400;
pub(crate) const APPEND: u16 = 0x800;
const REQUEST: u16 = 1;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;
/// The kernel fills no datagram of a dump beyond this.
const LARGEST_REPLY: usize = 32 << 10;
/// A request larger than this may not fit a socket's default buffer.
const SMALL_REQUEST: usize = 32 << 10;

/// Messages, or the attributes of one.
#[derive(Clone, Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    pub(crate) fn message(&mut self, kind: u16, flags: u16, header: &[u8], fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.raw(&[0; 4]).raw(&kind.to_ne_bytes()).raw(&(flags | REQUEST).to_ne_bytes()).raw(&[0; 8]);
        fill(self.raw(header));
        let length = u32::try_from(self.0.len() - start).expect("a policy's size is limited");
        self.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
    }

    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    pub(crate) fn append(&mut self, other: &Self) -> &mut Self {
        self.raw(&other.0)
    }

    pub(crate) fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |it| it.raw(value))
    }

    pub(crate) fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |it| it.raw(value.as_bytes()).raw(&[0]))
    }

    /// A number as netfilter takes it.
    pub(crate) fn big(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    /// A number as routing takes it.
    pub(crate) fn native(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub(crate) fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.attribute(kind | NESTED, fill)
    }

    fn attribute(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.0.len();
        fill(self.raw(&[0; 2]).raw(&kind.to_ne_bytes()));
        let length = u16::try_from(self.0.len() - start).expect("long lists are sent in parts");
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

/// The value at a path of nested attributes.
pub(crate) fn find<'a>(mut attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    let Some((&wanted, rest)) = path.split_first() else { return Some(attributes) };
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !NESTED == wanted {
            return find(value, rest);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// A socket in the namespace of the thread that opened it. Its calls block.
pub(crate) struct Socket(OwnedFd);

impl Socket {
    pub(crate) fn routing() -> io::Result<Self> {
        Self::open(None)
    }

    /// Closing it waits for an RCU grace period if rules were changed just before.
    pub(crate) fn netfilter() -> io::Result<Self> {
        Self::open(Some(net::netlink::NETFILTER))
    }

    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    pub(crate) fn index_of(&self, link: &str) -> io::Result<u32> {
        Ok(net::netdevice::name_to_index(&self.0, link)?)
    }

    /// Sends messages, and returns the body of each reply, or else the first error.
    pub(crate) fn request(&mut self, messages: &Buffer) -> io::Result<Vec<Vec<u8>>> {
        if messages.0.len() > SMALL_REQUEST {
            net::sockopt::set_socket_send_buffer_size_force(&self.0, messages.0.len())?;
        }
        net::send(&self.0, &messages.0, SendFlags::empty())?;
        // The kernel does the work inside `send`, and each further part of a dump inside `recv`.
        // So an empty queue is the end, and success needs no acknowledgement.
        let (mut bodies, mut failure) = (Vec::new(), None);
        let mut datagram = vec![0; LARGEST_REPLY];
        loop {
            let mut rest = match net::recv(&self.0, &mut datagram[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => &datagram[..length],
                Err(Errno::AGAIN) => return failure.map_or(Ok(bodies), Err),
                // Errors quote their messages, and were too many to keep. The first are still queued.
                Err(Errno::NOBUFS) => {
                    failure.get_or_insert(Errno::NOBUFS.into());
                    continue;
                }
                Err(errno) => return Err(errno.into()),
            };
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(HEADER);
                let body = rest.get(HEADER..length.min(rest.len())).unwrap_or_default();
                if !matches!(u16::from_ne_bytes([e, f]), ERROR | DONE) {
                    bodies.push(body.to_vec());
                } else if let Some(code @ ..0) = body.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
                    failure.get_or_insert(io::Error::from_raw_os_error(-code));
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// Drops a netfilter socket where nobody waits for that.
pub(crate) fn discard(socket: impl Send + 'static) {
    tokio::task::spawn_blocking(move || drop(socket));
}
