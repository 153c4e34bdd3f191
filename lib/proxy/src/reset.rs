//! Ending an HTTP/1 connection whose answer was cut short.
//!
//! Only a reset tells every client so. After an orderly close, an HTTP/1.0 client sees a whole
//! answer, and older Python SDKs see a protocol error and never ask whether the sandbox is gone.

use std::{os::fd::AsRawFd, time::Duration};

use tokio::{net::TcpStream, time};

use crate::{Socket, connection::Stream};

const DELIVERY: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// A reset discards what the client has not yet received, so one that reads too slowly gets a close.
pub(crate) async fn reset(mut stream: Stream<Socket>) {
    let socket = match &mut stream {
        Stream::Left(plain) => plain,
        Stream::Right(tls) => tls.get_mut().0,
    };
    let delivery = async {
        while has_undelivered(socket.tcp()) {
            time::sleep(POLL).await;
        }
    };
    socket.resets = time::timeout(DELIVERY, delivery).await.is_ok();
}

#[allow(unsafe_code)]
fn has_undelivered(socket: &TcpStream) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes > 0 && socket.peer_addr().is_ok()
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn client_gets_all_that_was_sent_and_then_a_reset() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let server = crate::Port::new(&listener, &Default::default()).accept().await;
        server.tcp().writable().await.unwrap();
        let sent: usize = std::iter::from_fn(|| server.tcp().try_write(&[7; 65536]).ok()).sum();
        assert!(has_undelivered(server.tcp()));
        let mut received = Vec::new();
        let ((), end) = tokio::join!(reset(Stream::Left(server)), client.read_to_end(&mut received));
        assert_eq!((received.len(), end.unwrap_err().kind()), (sent, std::io::ErrorKind::ConnectionReset));
    }
}
