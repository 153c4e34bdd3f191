//! Carries a connection from the node to a port in the guest, even one bound to loopback alone.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use aenv_protocol::agent::{GUEST_ADDRESS, TUNNEL_PROTOCOL};
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderValue, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;

use crate::agent::Agent;
use crate::web::{self, HttpError, Request, Response, bad_request, reset_on_close};

/// Only a server whose backlog is full, or a firewall in the guest, makes a connection wait.
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// For each direction.
const BUFFER_LEN: usize = 32 << 10;

pub(crate) async fn open(agent: &Agent, mut request: Request) -> Result<Response, HttpError> {
    let replaced = agent.identity.replaced();
    let port = request.uri().path().strip_prefix("/tunnel/").and_then(|port| port.parse().ok());
    let port: u16 = port
        .filter(|port| *port > 0)
        .ok_or_else(|| bad_request("a tunnel's port must be from 1 to 65535"))?;
    if port == agent.settings.control.port() {
        return Err(HttpError::new(StatusCode::FORBIDDEN, format!("port {port} is private to the node")));
    }
    let protocol = web::header(request.headers(), UPGRADE).unwrap_or_default();
    if !protocol.eq_ignore_ascii_case(TUNNEL_PROTOCOL) {
        return Err(bad_request(format!("a tunnel needs `Upgrade: {TUNNEL_PROTOCOL}`")));
    }
    let server = tokio::time::timeout(CONNECT_LIMIT, connect(port, agent.settings.in_guest))
        .await
        .map_err(|_| HttpError::new(StatusCode::GATEWAY_TIMEOUT, format!("port {port} does not answer")))?
        .ok_or_else(|| HttpError::new(StatusCode::BAD_GATEWAY, format!("nothing listens on port {port}")))?;
    tokio::spawn(carry(hyper::upgrade::on(&mut request), server, replaced));

    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, HeaderValue::from_static(TUNNEL_PROTOCOL));
    Ok(response)
}

async fn connect(port: u16, in_guest: bool) -> Option<TcpStream> {
    let loopback: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    for address in loopback.into_iter().chain(in_guest.then_some(GUEST_ADDRESS.into())) {
        let Ok(stream) = TcpStream::connect((address, port)).await else { continue };
        // A socket that the kernel gave this very port connects to itself.
        if stream.local_addr().ok() == stream.peer_addr().ok() {
            reset_on_close(&stream);
            continue;
        }
        let _ = stream.set_nodelay(true);
        return Some(stream);
    }
    None
}

/// Acknowledges a short read at once. Linux would wait 40 ms for data to send with that, and a server that uses
/// Nagle's algorithm would hold back its next write for as long.
struct Acknowledging<'a>(ReadHalf<'a>);

impl AsyncRead for Acknowledging<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        if buffer.remaining() > 0 {
            let _ = self.0.as_ref().set_quickack(true);
        }
        Poll::Ready(Ok(()))
    }
}

async fn carry(upgrade: OnUpgrade, mut server: TcpStream, replaced: impl Future<Output = ()>) {
    let Ok(Ok(parts)) = upgrade.await.map(|upgraded| upgraded.downcast::<TokioIo<TcpStream>>()) else {
        return;
    };
    let (mut node, early) = (parts.io.into_inner(), parts.read_buf);
    let copy = async {
        server.write_all(&early).await?;
        drop(early);
        let (reader, writer) = server.split();
        let mut server = tokio::io::join(Acknowledging(reader), writer);
        copy_bidirectional_with_sizes(&mut node, &mut server, BUFFER_LEN, BUFFER_LEN).await
    };
    let outcome = tokio::select! {
        biased;
        () = replaced => Err(io::ErrorKind::ConnectionReset.into()),
        outcome = copy => outcome,
    };
    // Neither end may take a stream that was cut off for a complete one.
    if outcome.is_err() {
        reset_on_close(&node);
        reset_on_close(&server);
    }
}
