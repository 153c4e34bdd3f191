//! Carrying requests to one VM. Bodies stream both ways, and upgrades become tunnels.

use std::{error::Error, io, sync::Arc};

use http::{HeaderMap, Request, Response, StatusCode, Uri, Version, header};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Refusal,
    connection::{Connector, Dial, GUEST, GUEST_OR_LOOPBACK},
    headers::{TRAFFIC_TOKEN, strip_hop_by_hop},
    repeat::{IDLE_TIMEOUT, RepeatingClient},
    route::{PORT_HEADERS, SANDBOX_HEADERS},
};

/// How one request is to be carried.
#[derive(Debug, Default)]
pub struct Passage {
    pub tls: bool,
    /// Whether a server that is bound to the guest's loopback may be reached.
    pub loopback: bool,
    /// Headers that replace the client's.
    pub headers: HeaderMap,
    /// Counts the request for as long as it lives on as a tunnel, if it is upgraded.
    pub tunnels: Option<TaskTracker>,
}

/// The way to one VM. Its connections are its own, so a request never reaches another.
pub struct Upstream {
    client: RepeatingClient,
    gone: CancellationToken,
}

impl Upstream {
    /// `dial` connects to a port of the VM, and `loopback` is a second way there, for when that is refused.
    /// Once `gone` is cancelled, every request and stream fails.
    pub fn new<F, L>(
        dial: impl Fn(u16) -> F + Send + Sync + 'static,
        loopback: impl Fn(u16) -> L + Send + Sync + 'static,
        gone: CancellationToken,
    ) -> Self
    where
        F: Future<Output = io::Result<TcpStream>> + Send + 'static,
        L: Future<Output = io::Result<TcpStream>> + Send + 'static,
    {
        let connector = Connector { dial: boxed(dial), loopback: boxed(loopback), gone: gone.clone() };
        Self { client: RepeatingClient::new(connector), gone }
    }

    /// Sends a request to `port`, and returns as soon as the answer's head arrives.
    pub async fn carry(
        &self,
        port: u16,
        passage: Passage,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Refusal> {
        let uri = Uri::builder()
            .scheme(if passage.tls { "https" } else { "http" })
            .authority(format!("{}:{port}", if passage.loopback { GUEST_OR_LOOPBACK } else { GUEST }))
            .path_and_query(request.uri().path_and_query().map_or("/", |path| path.as_str()))
            .build();
        *request.uri_mut() = uri.map_err(|_| Refusal::BadRoute("the request's path is malformed"))?;
        *request.version_mut() = Version::HTTP_11;
        let upgrade =
            request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
        strip_hop_by_hop(request.headers_mut(), upgrade.is_some());
        for name in SANDBOX_HEADERS.into_iter().chain(PORT_HEADERS).chain([TRAFFIC_TOKEN]) {
            request.headers_mut().remove(name);
        }
        request.headers_mut().extend(passage.headers);

        let mut response = self.client.request(request).await.map_err(|error| {
            if self.gone.is_cancelled() {
                Refusal::NotFound
            } else {
                error.source().and_then(|cause| cause.downcast_ref().copied()).unwrap_or(Refusal::NoAnswer)
            }
        })?;
        let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        strip_hop_by_hop(response.headers_mut(), upgrade.is_some());
        if let Some(client) = upgrade {
            let tunnel = tunnel(client, hyper::upgrade::on(&mut response), self.gone.clone());
            passage.tunnels.unwrap_or_default().spawn(tunnel);
        }
        // A guest's HTTP/1.0 would cost the client its connection, and hide that a body was cut short.
        *response.version_mut() = Version::HTTP_11;
        Ok(response)
    }
}

fn boxed<F>(dial: impl Fn(u16) -> F + Send + Sync + 'static) -> Dial
where
    F: Future<Output = io::Result<TcpStream>> + Send + 'static,
{
    Arc::new(move |port| Box::pin(dial(port)))
}

async fn tunnel(client: OnUpgrade, guest: OnUpgrade, gone: CancellationToken) {
    let Ok((client, guest)) = tokio::try_join!(client, guest) else { return };
    let (mut client, mut guest) = (TokioIo::new(client), TokioIo::new(guest));
    // A client that reads nothing would keep the copy from ever noticing that the VM is gone.
    let abandoned = async {
        gone.cancelled().await;
        tokio::time::sleep(IDLE_TIMEOUT).await;
    };
    tokio::select! {
        // Either side's error closes both, which is all that the other side can be told.
        _ = tokio::io::copy_bidirectional(&mut client, &mut guest) => {}
        () = abandoned => {}
    }
}

#[cfg(test)]
mod tests {

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// Sends `request` through a proxy. Returns the client's end, the guest's end and the VM's token.
    async fn through_proxy(request: &str) -> (TcpStream, TcpStream, CancellationToken) {
        let guest = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let front = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = guest.local_addr().unwrap().port();
        let gone = CancellationToken::new();
        let dial = |port| TcpStream::connect(("127.0.0.1", port));
        let upstream = Arc::new(Upstream::new(dial, dial, gone.clone()));
        let mut client = TcpStream::connect(front.local_addr().unwrap()).await.unwrap();
        let service = hyper::service::service_fn(move |request| {
            let upstream = upstream.clone();
            async move { upstream.carry(port, Passage::default(), request).await }
        });
        let io = TokioIo::new(front.accept().await.unwrap().0);
        tokio::spawn(
            hyper::server::conn::http1::Builder::new().serve_connection(io, service).with_upgrades(),
        );
        client.write_all(request.as_bytes()).await.unwrap();
        (client, guest.accept().await.unwrap().0, gone)
    }

    async fn read_until(stream: &mut TcpStream, end: &str) -> String {
        let mut text = String::new();
        while !text.ends_with(end) {
            text.push(stream.read_u8().await.unwrap().into());
        }
        text
    }

    #[tokio::test]
    async fn stream_is_aborted_and_not_ended_when_the_vm_is_gone() {
        let request = "GET /a//b?c=%2F HTTP/1.1\r\nhost: h\r\ne2b-sandbox-id: x\r\n\r\n";
        let (mut client, mut guest, gone) = through_proxy(request).await;
        assert_eq!(read_until(&mut guest, "\r\n\r\n").await, "GET /a//b?c=%2F HTTP/1.1\r\nHost: h\r\n\r\n");
        guest
            .write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n")
            .await
            .unwrap();
        read_until(&mut client, "first\r\n").await;
        gone.cancel();
        let mut rest = Vec::new();
        client.read_to_end(&mut rest).await.unwrap();
        assert_eq!(rest, b"", "a closing chunk would tell the client that all went well");
    }

    #[tokio::test]
    async fn upgrade_becomes_a_tunnel() {
        let headers = "connection: Upgrade\r\nupgrade: websocket\r\n\r\n";
        let (mut client, mut guest, _gone) =
            through_proxy(&format!("GET / HTTP/1.1\r\nhost: h\r\n{headers}")).await;
        assert!(read_until(&mut guest, "\r\n\r\n").await.contains("Upgrade: websocket"));
        guest.write_all(format!("HTTP/1.1 101 Switching Protocols\r\n{headers}").as_bytes()).await.unwrap();
        assert!(read_until(&mut client, "\r\n\r\n").await.starts_with("HTTP/1.1 101"));
        client.write_all(b"ping").await.unwrap();
        assert_eq!(read_until(&mut guest, "ping").await, "ping");
    }
}
