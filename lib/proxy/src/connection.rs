//! Connections that break when their VM is gone.
//!
//! A VM that dies sends no reset, so without this its clients would wait for ever.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use aenv_protocol::agent::ENVD_PORT;
use http::{Uri, uri::Scheme};
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::TlsStream;
use tokio_util::{
    either::Either,
    sync::{CancellationToken, WaitForCancellationFutureOwned},
};

use crate::{Refusal, repeat::Exchange, tls};

/// A guest that is stopped for a capture answers late. One that has hung never does.
const CONNECT_LIMIT: Duration = Duration::from_secs(60);
/// The hosts of the URIs that a connector is given. With the second, it may fall back to the loopback.
pub(crate) const GUEST: &str = "guest";
pub(crate) const GUEST_OR_LOOPBACK: &str = "localhost";

pub(crate) type Stream<S = TcpStream> = Either<S, Box<TlsStream<S>>>;

type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;
pub(crate) type Dial = Arc<dyn Fn(u16) -> Pending<io::Result<TcpStream>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) dial: Dial,
    pub(crate) loopback: Dial,
    pub(crate) gone: CancellationToken,
}

impl Connector {
    async fn connect(&self, uri: &Uri) -> Result<Stream, Refusal> {
        let port = uri.port_u16().unwrap_or(80);
        let stream = match (self.dial)(port).await {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused
                    && uri.host() == Some(GUEST_OR_LOOPBACK) =>
            {
                (self.loopback)(port).await
            }
            dialled => dialled,
        };
        let stream = stream.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => Refusal::Silent,
            _ => Refusal::PortClosed,
        })?;
        if uri.scheme() == Some(&Scheme::HTTPS) {
            return tls::connect(stream).await.map_err(|_| Refusal::NoHandshake);
        }
        Ok(Either::Left(stream))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Breakable>;
    type Error = Refusal;
    type Future = Pending<Result<Self::Response, Refusal>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let this = self.clone();
        Box::pin(async move {
            let connecting = tokio::time::timeout(CONNECT_LIMIT, this.connect(&uri));
            let in_time = this.gone.run_until_cancelled(connecting).await.ok_or(Refusal::NotFound)?;
            let stream = in_time.map_err(|_| Refusal::Silent)??;
            let gone = Box::pin(this.gone.cancelled_owned());
            let may_use_nagle = uri.port_u16() != Some(ENVD_PORT);
            Ok(TokioIo::new(Breakable { stream, gone, exchange: Arc::default(), may_use_nagle }))
        })
    }
}

pub(crate) struct Breakable {
    stream: Stream,
    gone: Pin<Box<WaitForCancellationFutureOwned>>,
    exchange: Arc<Exchange>,
    /// The agent does not, and is spared the extra packet.
    may_use_nagle: bool,
}

impl Breakable {
    /// On a kept connection Linux delays an acknowledgement by 40 ms, in the hope of a next request to carry it.
    /// A server that has written an answer's head, and uses Nagle's algorithm, holds the body back for as long.
    fn acknowledge(&self) {
        let socket = match &self.stream {
            Either::Left(plain) => plain,
            Either::Right(secured) => secured.get_ref().0,
        };
        let _ = socket.set_quickack(true);
    }

    /// Turns a wait that would never end into a reset. What has already arrived is still delivered.
    fn unless_gone<T>(&mut self, cx: &mut Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if poll.is_pending() && self.gone.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        poll
    }
}

impl Connection for Breakable {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.exchange.clone())
    }
}

impl AsyncRead for Breakable {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buf.filled().len();
        let poll = match Pin::new(&mut self.stream).poll_read(cx, buf) {
            // Many servers close without ending TLS first. HTTP's own framing still shows a cut body.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            poll => poll,
        };
        if buf.filled().len() > filled && self.exchange.note_read() && self.may_use_nagle {
            self.acknowledge();
        }
        self.unless_gone(cx, poll)
    }
}

impl AsyncWrite for Breakable {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.exchange.note_write();
        let poll = Pin::new(&mut self.stream).poll_write(cx, buf);
        self.unless_gone(cx, poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_flush(cx);
        self.unless_gone(cx, poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.unless_gone(cx, poll)
    }
}
