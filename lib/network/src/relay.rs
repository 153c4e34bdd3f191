//! What the node itself carries for a guest: DNS that the kernel cannot, and connections to domains.
//!
//! The name that a guest sends proves nothing about the address that it dialled. So the node
//! resolves the name itself, and connects only to an address that it got. It does that from inside
//! the sandbox's namespace, so the host's table guards the connection like any other.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    dns::{self, Transport},
    host::HostNetwork,
    policy::{Name, Policy},
    rules::{DNS, HTTP, HTTPS, WEB},
    server_name,
};
use crate::namespace::Network;

/// For each sandbox. More wait their turn.
const MOST_QUERIES: usize = 64;
const MOST_STREAMS: usize = 512;
/// For a guest's first bytes, and for each address that is tried.
const PATIENCE: Duration = Duration::from_secs(10);
const MOST_ADDRESSES: usize = 4;
const AFTER_ERROR: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Relay {
    pub(crate) host: Arc<HostNetwork>,
    pub(crate) network: Network,
    pub(crate) policy: watch::Receiver<Arc<Policy>>,
}

impl Relay {
    /// Listens in the namespace. Dropping the result ends all that it carries.
    pub(crate) fn start(self) -> io::Result<AbortOnDropHandle<()>> {
        let (datagrams, queries, web) = self.network.inside(|| {
            Ok((UdpSocket::from_std(bind(SocketType::DGRAM, DNS)?.into())?, listen(DNS)?, listen(WEB)?))
        })?;
        Ok(AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::select! {
                () = self.clone().answer_datagrams(Arc::new(datagrams)) => {}
                () = self.clone().accept(queries, MOST_QUERIES, Self::answer_stream) => {}
                () = self.clone().accept(web, MOST_STREAMS, Self::carry) => {}
                // What a replaced node went on carrying would escape its successor's policies.
                () = self.host.retired.cancelled() => {}
            }
        })))
    }

    async fn answer(&self, query: &[u8], by: Transport) -> Option<Vec<u8>> {
        let policy = self.policy.borrow().clone();
        self.host.resolvers.answer(&policy, query, by).await
    }

    async fn answer_datagrams(self, socket: Arc<UdpSocket>) {
        let mut tasks = JoinSet::new();
        loop {
            make_room(&mut tasks, MOST_QUERIES).await;
            let mut query = Vec::with_capacity(dns::LARGEST_DATAGRAM);
            let Ok((_, guest)) = socket.recv_buf_from(&mut query).await else {
                sleep(AFTER_ERROR).await;
                continue;
            };
            let (relay, socket) = (self.clone(), socket.clone());
            tasks.spawn(async move {
                socket.send_to(&relay.answer(&query, Transport::Udp).await?, guest).await.ok().map(drop)
            });
        }
    }

    async fn answer_stream(self, mut guest: TcpStream) -> Option<()> {
        loop {
            let query = timeout(PATIENCE, dns::receive(&mut guest)).await.ok()?.ok()?;
            dns::send(&mut guest, &self.answer(&query, Transport::Tcp).await?).await.ok()?;
        }
    }

    async fn accept<F>(self, listener: TcpListener, most: usize, serve: fn(Self, TcpStream) -> F)
    where
        F: Future<Output = Option<()>> + Send + 'static,
    {
        let mut tasks = JoinSet::new();
        loop {
            make_room(&mut tasks, most).await;
            match listener.accept().await {
                Ok((guest, _)) => drop(tasks.spawn(serve(self.clone(), guest))),
                Err(_) => sleep(AFTER_ERROR).await,
            }
        }
    }

    async fn carry(self, mut guest: TcpStream) -> Option<()> {
        abruptly(&guest, true)?;
        let _room = self.host.streams.try_acquire().ok()?;
        let dialled =
            sockopt::ip_original_dst(&guest).ok().filter(|it| [HTTP, HTTPS].contains(&it.port()))?;
        let opening = server_name::read(&mut guest, dialled.port() == HTTPS);
        let (name, opening) = timeout(PATIENCE, opening).await.ok()??;
        self.policy.borrow().allows(&name).then_some(())?;
        let (address, mut server) = self.connect(&name, dialled).await?;
        abruptly(&server, true)?;

        let mut policy = self.policy.clone();
        let denied = policy.wait_for(|policy| !policy.allows(&name) && !policy.addresses.contains(address));
        let copy = async {
            server.write_all(&opening).await?;
            tokio::io::copy_bidirectional(&mut guest, &mut server).await
        };
        tokio::select! {
            biased;
            _ = denied => return None,
            result = copy => result.ok()?,
        };
        abruptly(&guest, false).and(abruptly(&server, false))
    }

    async fn connect(&self, name: &Name, dialled: SocketAddrV4) -> Option<(Ipv4Addr, TcpStream)> {
        let mut addresses = self.host.resolvers.resolve(name).await?;
        addresses.retain(|&address| !self.host.denied.contains(address));
        // Answers rotate, so the guest's address may honestly be missing. It then gets one of ours.
        addresses.sort_by_key(|address| address != dialled.ip());
        for address in addresses.into_iter().take(MOST_ADDRESSES) {
            let socket = self.network.inside(TcpSocket::new_v4).ok()?;
            if let Ok(Ok(server)) = timeout(PATIENCE, socket.connect((address, dialled.port()).into())).await
            {
                return Some((address, server));
            }
        }
        None
    }
}

/// Whether closing resets the connection, so that one cut short cannot pass for complete.
fn abruptly(stream: &TcpStream, resets: bool) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    sockopt::set_socket_linger(stream, resets.then_some(Duration::ZERO)).ok()
}

async fn make_room(tasks: &mut JoinSet<Option<()>>, most: usize) {
    while tasks.try_join_next().is_some() {}
    if tasks.len() >= most {
        tasks.join_next().await;
    }
}

fn bind(kind: SocketType, address: SocketAddrV4) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // In a takeover, the old node may not have closed its own yet.
    sockopt::set_socket_reuseport(&socket, true)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}

fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let socket = bind(SocketType::STREAM, address)?;
    net::listen(&socket, 1024)?;
    TcpListener::from_std(socket.into())
}
