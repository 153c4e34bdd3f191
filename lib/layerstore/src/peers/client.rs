//! The asking end of the node's socket. A node that is gone costs nothing, and a stuck one a single wait.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{PeerSettings, Piece, Request, VERSION};

/// How long a node that did not answer in time is left alone.
const REST: Duration = Duration::from_secs(30);

/// A piece's bytes, which nobody has checked.
pub(crate) struct Answer {
    pub(crate) keeper: [u8; 8],
    pub(crate) bytes: Bytes,
}

/// Every call blocks.
pub(crate) struct PeerClient {
    settings: PeerSettings,
    resting_until: Mutex<Instant>,
}

impl PeerClient {
    pub(crate) fn new(settings: PeerSettings) -> Self {
        Self { settings, resting_until: Instant::now().into() }
    }

    pub(crate) fn ask(&self, piece: &Piece) -> Option<Answer> {
        if Instant::now() < *self.resting_until.lock() {
            return None;
        }
        let (mut keeper, mut bytes) = ([0; 8], vec![0; piece.byte_count()?]);
        let read = self.send(piece, None).and_then(|mut answer| {
            // The node sends nothing before it has all of the piece, so only this read waits.
            answer.read_exact(&mut keeper)?;
            answer.read_exact(&mut bytes)
        });
        if read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            tracing::warn!("the node does not answer for its peers, so layers come from their origins");
            *self.resting_until.lock() = Instant::now() + REST;
        }
        read.ok().map(|()| Answer { keeper, bytes: bytes.into() })
    }

    /// Returns once the node has taken note, so that the next piece is not asked of the same keeper.
    pub(crate) fn complain(&self, piece: &Piece, keeper: [u8; 8]) {
        let _ = self.send(piece, Some(keeper)).and_then(|mut end| end.read(&mut [0]));
    }

    fn send(&self, piece: &Piece, wrong_from: Option<[u8; 8]>) -> io::Result<UnixStream> {
        let mut stream = connect(&self.settings.socket)?;
        stream.set_read_timeout(Some(self.settings.patience))?;
        let mut line = serde_json::to_vec(&Request { version: VERSION, piece: piece.clone(), wrong_from })?;
        line.push(b'\n');
        stream.write_all(&line)?;
        Ok(stream)
    }
}

/// Takes a path of any length, and does not wait for room in the listener's backlog.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let name = name.to_str().ok_or(io::ErrorKind::InvalidInput)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    aenv_fs::socket_in(dir, name, |path| Ok(rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?))?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    Ok(stream)
}
