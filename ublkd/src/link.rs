//! How either process of the daemon starts the other, and learns of its death.
//!
//! The new process gets a socket as its standard input, in which one message already waits with
//! all that the two share. After that, the end of the stream means that every thread of the peer
//! is dead, and a byte means that the daemon is shutting down.

use std::env;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::dir::{Dir, Lock};
use crate::{Error, fuse};

/// Set for a process that the daemon starts itself.
const LINKED: &str = "AENV_UBLKD_LINKED";

#[derive(Clone, Copy, Serialize, Deserialize, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub(crate) enum Part {
    Supervisor,
    Server,
}

/// What lasts as long as either process does.
pub(crate) struct Shared {
    pub(crate) dir: Dir,
    pub(crate) generation: String,
    pub(crate) fuse: fuse::Connection,
    pub(crate) listener: UnixListener,
    pub(crate) lock: Lock,
}

/// Needs no version: both ends run one executable, even after an upgrade has replaced its file.
#[derive(Serialize, Deserialize)]
struct Handshake {
    part: Part,
    dir: PathBuf,
    generation: String,
    can_resend: bool,
}

pub(crate) struct Link {
    stream: UnixStream,
    child: Option<Child>,
}

pub(crate) enum PeerEnd {
    Shutdown,
    /// With its status, if the peer was this process's child.
    Died(Option<ExitStatus>),
}

impl Link {
    pub(crate) fn spawn(part: Part, shared: &Shared) -> io::Result<Self> {
        let (stream, theirs) = UnixStream::pair()?;
        let handshake = serde_json::to_vec(&Handshake {
            part,
            dir: shared.dir.path.clone(),
            generation: shared.generation.clone(),
            can_resend: shared.fuse.can_resend,
        })?;
        let descriptors = [shared.fuse.file.as_fd(), shared.listener.as_fd(), shared.lock.0.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&stream, &[IoSlice::new(&handshake)], &mut control, SendFlags::NOSIGNAL)?;

        let mut arguments = env::args_os();
        let child = Command::new("/proc/self/exe")
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(LINKED, "1")
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        Ok(Self { stream, child: Some(child) })
    }

    pub(crate) fn wait(mut self) -> PeerEnd {
        match self.stream.read_exact(&mut [0]) {
            Ok(()) => PeerEnd::Shutdown,
            Err(_) => PeerEnd::Died(self.child.and_then(|mut child| child.wait().ok())),
        }
    }

    /// A handle for announcing the shutdown while another thread waits.
    pub(crate) fn stop_signal(&self) -> io::Result<StopSignal> {
        self.stream.try_clone().map(StopSignal)
    }
}

pub(crate) struct StopSignal(UnixStream);

impl StopSignal {
    pub(crate) fn send(&self) {
        // A peer that cannot be told is dead already.
        let _ = (&self.0).write_all(&[0]);
    }
}

/// What this process was handed, if the daemon started it.
pub(crate) fn inherited() -> Result<Option<(Part, Shared, Link)>, Error> {
    if env::var_os(LINKED).is_none() {
        return Ok(None);
    }
    let (handshake, [file, listener, lock], stream) = receive().map_err(Error::Spawn)?;
    let shared = Shared {
        dir: Dir::create(&handshake.dir)?,
        generation: handshake.generation,
        fuse: fuse::Connection { file: file.into(), can_resend: handshake.can_resend },
        listener: listener.into(),
        lock: Lock(lock.into()),
    };
    Ok(Some((handshake.part, shared, Link { stream, child: None })))
}

fn receive() -> io::Result<(Handshake, [OwnedFd; 3], UnixStream)> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut bytes = vec![0; 32 << 10];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let len = recvmsg(&stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let descriptors: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    let descriptors = descriptors.try_into().map_err(|_| io::Error::other("no descriptors came"))?;
    Ok((serde_json::from_slice(&bytes[..len])?, descriptors, stream))
}
