//! Connections that break when their VM is gone.
//!
//! A VM that dies sends no reset, so without this its clients would wait for ever.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::Uri;
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

pub(crate) type Dialing<T> = Pin<Box<dyn Future<Output = io::Result<T>> + Send>>;

#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) dial: Arc<dyn Fn(u16) -> Dialing<TcpStream> + Send + Sync>,
    pub(crate) gone: CancellationToken,
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Breakable>;
    type Error = io::Error;
    type Future = Dialing<Self::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dialing = (self.dial)(uri.port_u16().unwrap_or(80));
        let gone = self.gone.clone();
        Box::pin(async move {
            let stream = gone.run_until_cancelled(dialing).await.ok_or(io::ErrorKind::ConnectionReset)??;
            Ok(TokioIo::new(Breakable { stream, gone: Box::pin(gone.cancelled_owned()) }))
        })
    }
}

pub(crate) struct Breakable {
    stream: TcpStream,
    gone: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Breakable {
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
        Connected::new()
    }
}

impl AsyncRead for Breakable {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_read(cx, buf);
        self.unless_gone(cx, poll)
    }
}

impl AsyncWrite for Breakable {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write(cx, buf);
        self.unless_gone(cx, poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
