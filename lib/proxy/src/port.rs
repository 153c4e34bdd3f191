//! Accepting clients, up to a share of the process's descriptors. Beyond that, those idle longest make way.

use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    net::sockopt::set_socket_linger,
    process::{Resource, getrlimit},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

/// Each client may need a second descriptor, to its guest or node, and the rest are for other work.
const DESCRIPTORS_EACH: u64 = 4;
const MOST_CLIENTS: u64 = 1 << 18;
/// A connection that is newer than this, or was answered since, may have a request on its way.
const IDLE_ENOUGH: Duration = Duration::from_secs(1);
/// For a slow reader to take the end of its last answer.
const LAST_BYTES: Duration = Duration::from_secs(30);
/// One in this many of all connections is closed at a time.
const MAKE_WAY: usize = 8;
const RETRY: Duration = Duration::from_millis(50);

pub struct Port<'a> {
    listener: &'a TcpListener,
    closing: CancellationToken,
    room: Arc<Semaphore>,
    open: Vec<Weak<Activity>>,
}

impl<'a> Port<'a> {
    /// Once `closing` is cancelled, each connection closes as soon as it has answered what it was asked.
    pub fn new(listener: &'a TcpListener, closing: &CancellationToken) -> Self {
        let most = getrlimit(Resource::Nofile).current.map_or(MOST_CLIENTS, |all| all / DESCRIPTORS_EACH);
        let room = Arc::new(Semaphore::new(most.min(MOST_CLIENTS).try_into().unwrap_or(1)));
        Self { listener, closing: closing.clone(), room, open: Vec::new() }
    }

    /// Safe to cancel: clients wait in the kernel's queue until there is room.
    pub async fn accept(&mut self) -> Socket {
        let room = self.make_room().await;
        let (stream, peer) = loop {
            match self.listener.accept().await {
                Ok(accepted) => break accepted,
                Err(error) => tracing::warn!(%error, "cannot accept a connection"),
            }
            sleep(RETRY).await;
        };
        // Streamed frames are small, and must not wait for each other.
        let _ = stream.set_nodelay(true);
        // If this process dies, that is a reset. Clients reattach after one, and take a close for the end.
        let _ = stream.set_zero_linger();
        let activity =
            Arc::new(Activity { closing: self.closing.child_token(), busy: Mutex::new((0, Instant::now())) });
        if self.open.len() == self.open.capacity() {
            self.open.retain(|it| it.strong_count() > 0);
            self.open.reserve(self.open.len());
        }
        self.open.push(Arc::downgrade(&activity));
        Socket { stream, peer, activity, resets: false, _room: room }
    }

    async fn make_room(&self) -> OwnedSemaphorePermit {
        loop {
            if let Ok(Ok(room)) = timeout(RETRY, self.room.clone().acquire_owned()).await {
                return room;
            }
            let open = Vec::from_iter(self.open.iter().filter_map(Weak::upgrade));
            let mut idle = Vec::from_iter(open.iter().filter_map(|it| Some((it.idle_since()?, it))));
            idle.sort_unstable_by_key(|(since, _)| *since);
            idle.iter().take(open.len().div_ceil(MAKE_WAY)).for_each(|(_, it)| it.closing.cancel());
        }
    }
}

pub(crate) struct Activity {
    pub(crate) closing: CancellationToken,
    /// How many requests are under way, and when the last ended.
    busy: Mutex<(u32, Instant)>,
}

impl Activity {
    /// The connection is in use while the result lives.
    pub(crate) fn begin(self: &Arc<Self>) -> Busy {
        self.busy.lock().0 += 1;
        Busy(self.clone())
    }

    /// Ends if a connection that was told to close has no request under way, and does not. It may have sent half
    /// of one, or its peer may be gone.
    pub(crate) async fn stuck(&self, asked: &CancellationToken) {
        loop {
            sleep(IDLE_ENOUGH).await;
            let (requests, since) = *self.busy.lock();
            if !asked.is_cancelled() || (requests == 0 && since.elapsed() > LAST_BYTES) {
                return;
            }
        }
    }

    fn idle_since(&self) -> Option<Instant> {
        let (requests, since) = *self.busy.lock();
        (requests == 0 && since.elapsed() > IDLE_ENOUGH && !self.closing.is_cancelled()).then_some(since)
    }
}

pub(crate) struct Busy(Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        let busy = &mut *self.0.busy.lock();
        *busy = (busy.0 - 1, Instant::now());
    }
}

/// A client's connection. Dropping it closes it in order.
pub struct Socket {
    stream: TcpStream,
    pub peer: SocketAddr,
    pub(crate) activity: Arc<Activity>,
    /// Whether it is to end in a reset after all.
    pub(crate) resets: bool,
    _room: OwnedSemaphorePermit,
}

impl Socket {
    pub(crate) fn tcp(&self) -> &TcpStream {
        &self.stream
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.resets {
            let _ = set_socket_linger(&self.stream, None);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
