//! The proxy's way into one VM: straight to the guest's address, or through its agent to its loopback.

use std::io;

use aenv_network::Network;
use aenv_protocol::agent::{CONTROL_PORT, TUNNEL_PROTOCOL};
use aenv_proxy::Upstream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

const LONGEST_HEAD: usize = 1024;

pub(crate) fn upstream(network: Network, gone: CancellationToken) -> Upstream {
    let direct = network.clone();
    Upstream::new(move |port| direct.clone().connect(port), move |port| tunnel(network.clone(), port), gone)
}

/// By hand, since an HTTP client would read past the answer's head, and keep the socket.
async fn tunnel(network: Network, port: u16) -> io::Result<TcpStream> {
    let mut stream = network.connect(CONTROL_PORT).await?;
    let headers = format!("host: agent\r\nconnection: upgrade\r\nupgrade: {TUNNEL_PROTOCOL}\r\n");
    stream.write_all(format!("POST /tunnel/{port} HTTP/1.1\r\n{headers}\r\n").as_bytes()).await?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if head.len() == LONGEST_HEAD {
            return Err(io::ErrorKind::InvalidData.into());
        }
        head.push(stream.read_u8().await?);
    }
    match head.split(|byte| *byte == b' ').nth(1) {
        Some(b"101") => Ok(stream),
        Some(b"504") => Err(io::ErrorKind::TimedOut.into()),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
