//! Tunnels from the control port to servers on loopback.

use std::io::ErrorKind;

use aenv_protocol::connect::Codec;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::client::eventually;
use crate::server::{Server, init};

/// The node's end and the server's. The node sends `early` without waiting for the answer.
async fn tunnel(server: &Server, address: &str, early: &str) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind(address).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut node = TcpStream::connect(server.control.address).await.unwrap();
    let request =
        format!("POST /tunnel/{port} HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: aenv-tunnel\r\n\r\n{early}");
    node.write_all(request.as_bytes()).await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(eventually(node.read_u8()).await.unwrap());
    }
    assert!(head.starts_with(b"HTTP/1.1 101"));
    (node, listener.accept().await.unwrap().0)
}

async fn rest(stream: &mut TcpStream) -> Result<String, ErrorKind> {
    let mut text = String::new();
    eventually(stream.read_to_string(&mut text)).await.map(|_| text).map_err(|error| error.kind())
}

#[tokio::test]
async fn bytes_pass_both_ways_and_each_way_closes_alone() {
    let server = Server::start(Codec::Json).await;
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let (mut node, mut served) = tunnel(&server, address, "early ").await;
        node.write_all(b"late").await.unwrap();
        node.shutdown().await.unwrap();
        assert_eq!(rest(&mut served).await.unwrap(), "early late");
        let answer = "0123456789".repeat(500_000);
        let send = async {
            served.write_all(answer.as_bytes()).await.unwrap();
            drop(served);
        };
        assert!(tokio::join!(rest(&mut node), send).0.unwrap() == answer);
    }
}

#[tokio::test]
async fn an_init_resets_both_ends_and_a_servers_reset_reaches_the_node() {
    let server = Server::start(Codec::Json).await;
    let (mut node, mut served) = tunnel(&server, "127.0.0.1:0", "").await;
    assert_eq!(server.init(&init("clone", None)).await, 204);
    assert_eq!(rest(&mut node).await, Err(ErrorKind::ConnectionReset));
    assert_eq!(rest(&mut served).await, Err(ErrorKind::ConnectionReset));

    let (mut node, served) = tunnel(&server, "127.0.0.1:0", "").await;
    served.set_zero_linger().unwrap();
    drop(served);
    assert_eq!(rest(&mut node).await, Err(ErrorKind::ConnectionReset));
}

#[tokio::test]
async fn a_tunnel_that_cannot_be_made_is_refused_by_its_cause() {
    let server = Server::start(Codec::Json).await;
    // Bound in both families, so that nobody else can listen there.
    let closed = TcpSocket::new_v6().unwrap();
    closed.bind("[::]:0".parse().unwrap()).unwrap();
    let closed = closed.local_addr().unwrap().port().into();
    let upgrading = server.control.with("connection", "upgrade").with("upgrade", "aenv-tunnel");
    for (client, port, status) in [
        (&upgrading, closed, 502),
        (&upgrading, server.control.address.port().into(), 403),
        (&upgrading, 0, 400),
        (&upgrading, 65_536, 400),
        (&server.control, closed, 400),
    ] {
        assert_eq!(client.post(&format!("/tunnel/{port}"), "").await.status(), status);
    }
}
