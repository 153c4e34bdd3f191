//! Handing the listening socket from a running node to its successor.
//!
//! The successor connects to `run/node.sock` and sends one byte, the protocol's version. The
//! running node answers with its own version and the socket. It closes the connection when it
//! has let go of the journal. Meanwhile the front holds clients' calls. The first release had none,
//! and its clients wait in the socket's backlog.

use std::{
    fs,
    io::{self, Read, Write},
    net::TcpListener,
    os::{fd::BorrowedFd, unix::net},
    time::Duration,
};

use aenv_fs::{socket_in, unless_missing};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
};

use crate::home::Home;

const SOCKET: &str = "node.sock";
const VERSION: u8 = 1;
const GREETING: Duration = Duration::from_secs(1);
/// Well above the time that a running node allows itself for its last operations.
const HANDOVER: Duration = Duration::from_secs(120);

/// Takes the socket of the node that runs in `home`, if one does, and waits until it has let go. Blocks.
pub(crate) fn take(home: &Home) -> io::Result<Option<TcpListener>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    let mut stream = match socket_in(&home.run(), SOCKET, net::UnixStream::connect) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => return Ok(None),
        stream => stream?,
    };
    stream.set_read_timeout(Some(HANDOVER))?;
    stream.write_all(&[VERSION])?;
    let listener = aenv_daemon::receive(&stream)?.pop();
    let listener = listener.ok_or_else(|| io::Error::other("it is stopping, or is a newer release"))?;
    stream.read_to_end(&mut Vec::new())?;
    Ok(Some(listener.into()))
}

/// Where a node waits for its successor. Only the holder of the journal's lock may open it.
pub(crate) struct TakeoverListener(UnixListener);

impl TakeoverListener {
    pub(crate) fn open(home: &Home) -> io::Result<Self> {
        unless_missing(fs::remove_file(home.run().join(SOCKET)))?;
        socket_in(&home.run(), SOCKET, UnixListener::bind).map(Self)
    }

    /// Waits for a successor and gives it `listener`. Dropping the result tells it to go ahead.
    pub(crate) async fn hand_over(self, listener: BorrowedFd<'_>) -> UnixStream {
        loop {
            match self.admit(listener).await {
                Ok(successor) => return successor,
                Err(error) => tracing::warn!(%error, "a takeover failed, and this node carries on"),
            }
            tokio::time::sleep(GREETING).await;
        }
    }

    async fn admit(&self, listener: BorrowedFd<'_>) -> io::Result<UnixStream> {
        let (mut stream, _) = self.0.accept().await?;
        // A newer successor reads our version in the answer, and speaks it.
        tokio::time::timeout(GREETING, stream.read_u8()).await??;
        aenv_daemon::send(&stream, VERSION, &[listener])?;
        Ok(stream)
    }
}
