//! What the front carries for a guest: DNS that the kernel cannot, and connections to domains.
//!
//! The name that a guest sends proves nothing about the address that it dialled. So the relay
//! resolves the name itself, and connects only to an address that it got. It does that from inside
//! the sandbox's namespace, so the host's table guards the connection like any other.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use rustix::{
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
    process::{Resource, getrlimit},
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    denied,
    dns::{self, Resolvers, Transport},
    pace::Pace,
    policy::{Name, Policy},
    ranges::Ranges,
    rules::{DNS, HTTP, HTTPS, WEB},
    server_name,
};
use crate::{NetworkSettings, namespace::Network};

/// For each sandbox. More wait their turn.
const MOST_QUERIES: usize = 64;
const MOST_STREAMS: usize = 512;
/// For all of them.
const MOST_STREAMS_IN_ALL: usize = 16_384;
/// For a guest's first bytes, and for each address that is tried.
const PATIENCE: Duration = Duration::from_secs(10);
const MOST_ADDRESSES: usize = 4;
const AFTER_ERROR: Duration = Duration::from_millis(100);

type Tasks = JoinSet<Option<()>>;

/// The part of the node's settings that relays go by.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct RelaySettings {
    denied: Ranges,
    resolvers: Resolvers,
    max_connections: u32,
}

impl From<&NetworkSettings> for RelaySettings {
    fn from(settings: &NetworkSettings) -> Self {
        Self {
            denied: denied::addresses(settings),
            resolvers: settings.resolvers(),
            max_connections: settings.egress.max_connections,
        }
    }
}

/// What all relays of a process share.
pub struct RelayHost {
    denied: Ranges,
    resolvers: Resolvers,
    max_connections: u32,
    /// For the connections that are carried, each of which takes two descriptors.
    streams: Semaphore,
    /// Once it is cancelled, relays leave new connections to another process, and carry those that they have.
    retired: CancellationToken,
}

impl RelayHost {
    pub fn new(
        RelaySettings { denied, resolvers, max_connections }: RelaySettings,
        retired: CancellationToken,
    ) -> Arc<Self> {
        let share = getrlimit(Resource::Nofile).current.and_then(|all| usize::try_from(all / 8).ok());
        let streams = Semaphore::new(share.unwrap_or(usize::MAX).min(MOST_STREAMS_IN_ALL));
        Arc::new(Self { denied, resolvers, max_connections, streams, retired })
    }
}

#[derive(Clone)]
pub struct Relay {
    host: Arc<RelayHost>,
    network: Network,
    policy: watch::Receiver<Arc<Policy>>,
    /// For its guest's lookups, and its own on that guest's behalf.
    pace: Arc<Pace>,
}

impl Relay {
    pub fn new(host: Arc<RelayHost>, network: Network, policy: watch::Receiver<Arc<Policy>>) -> Self {
        Self { pace: Arc::new(Pace::new(host.max_connections)), host, network, policy }
    }

    /// Listens in the namespace. The result does the work, and dropping it ends all that it carries.
    pub fn listen(self) -> io::Result<impl Future<Output = ()>> {
        let (datagrams, queries, web) = self.network.inside(|| {
            Ok((UdpSocket::from_std(bind(SocketType::DGRAM, DNS)?.into())?, listen(DNS)?, listen(WEB)?))
        })?;
        Ok(async move {
            let [mut asked, mut streamed, mut carried] = [(); 3].map(|()| JoinSet::new());
            tokio::select! {
                () = self.answer_datagrams(Arc::new(datagrams), &mut asked) => {}
                () = self.accept(queries, &mut streamed, MOST_QUERIES, Self::answer_stream) => {}
                () = self.accept(web, &mut carried, MOST_STREAMS, Self::carry) => {}
                () = self.host.retired.cancelled() => {}
            }
            tokio::join!(asked.join_all(), streamed.join_all(), carried.join_all());
        })
    }

    async fn answer(&self, query: &[u8], by: Transport) -> Option<Vec<u8>> {
        let policy = self.policy.borrow().clone();
        self.host.resolvers.answer(&policy, query, by, &self.pace).await
    }

    async fn answer_datagrams(&self, socket: Arc<UdpSocket>, tasks: &mut Tasks) {
        loop {
            make_room(tasks, MOST_QUERIES).await;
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

    async fn accept<F>(
        &self,
        listener: TcpListener,
        tasks: &mut Tasks,
        most: usize,
        serve: fn(Self, TcpStream) -> F,
    ) where
        F: Future<Output = Option<()>> + Send + 'static,
    {
        loop {
            make_room(tasks, most).await;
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
        let mut addresses = self.host.resolvers.resolve(name, &self.pace).await?;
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

async fn make_room(tasks: &mut Tasks, most: usize) {
    while tasks.try_join_next().is_some() {}
    if tasks.len() >= most {
        tasks.join_next().await;
    }
}

fn bind(kind: SocketType, address: SocketAddrV4) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // In an upgrade, the old front may not have closed its own yet.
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
