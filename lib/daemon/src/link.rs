//! How a process of a daemon is started, and how the one that started it learns of its death.
//!
//! The new process gets a socket as its standard input, in which one message already waits with all that
//! the two share. That needs no version: both run one executable, even after an upgrade has replaced its
//! file. After that, the end of the stream means that every thread of the peer is dead, and a byte means that
//! the daemon is shutting down.

use std::{
    env,
    fs::File,
    io::{self, BufReader, Read, Seek, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, ExitStatus},
};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{receive, send};

/// Set for a process that has a link.
const LINKED: &str = "AENV_DAEMON_LINKED";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Part {
    Supervisor,
    Server,
}

impl Part {
    pub fn pid_file(self) -> &'static str {
        match self {
            Self::Supervisor => "supervisor.pid",
            Self::Server => "server.pid",
        }
    }
}

pub struct Link {
    pub(crate) stream: UnixStream,
    child: Option<Child>,
}

pub enum PeerEnd {
    Shutdown,
    /// With its status, if the peer was this process's child.
    Died(Option<ExitStatus>),
}

impl Link {
    /// Runs this executable again, with the same arguments.
    pub fn again(handshake: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<Self> {
        let (mut command, mut arguments) = (Command::new("/proc/self/exe"), env::args_os());
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        Self::spawn(command, handshake, descriptors)
    }

    /// `command` must lead to [`inherited`].
    pub fn spawn(
        mut command: Command,
        handshake: &impl Serialize,
        descriptors: &[BorrowedFd],
    ) -> io::Result<Self> {
        // In a file, it may be larger than the socket's buffer.
        let mut text = File::from(memfd_create("handshake", MemfdFlags::CLOEXEC)?);
        text.write_all(&serde_json::to_vec(handshake)?).and_then(|()| text.rewind())?;
        let (stream, theirs) = UnixStream::pair()?;
        send(&stream, 0, &[descriptors, &[text.as_fd()]].concat())?;
        let child = command.env(LINKED, "1").stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { stream, child: Some(child) })
    }

    pub fn wait(mut self) -> PeerEnd {
        match self.stream.read_exact(&mut [0]) {
            Ok(()) => PeerEnd::Shutdown,
            Err(_) => PeerEnd::Died(self.child.and_then(|mut child| child.wait().ok())),
        }
    }
}

/// What this process was handed, if it was started with a link.
pub fn inherited<T: DeserializeOwned, const N: usize>() -> io::Result<Option<(T, [OwnedFd; N], Link)>> {
    if env::var_os(LINKED).is_none() {
        return Ok(None);
    }
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut descriptors, missing) = (receive(&stream)?, || io::Error::other("no descriptors came"));
    let text = File::from(descriptors.pop().ok_or_else(missing)?);
    let descriptors = descriptors.try_into().map_err(|_| missing())?;
    Ok(Some((serde_json::from_reader(BufReader::new(text))?, descriptors, Link { stream, child: None })))
}
