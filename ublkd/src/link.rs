//! What the daemon's two processes share, and how either hands that to the other.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use aenv_daemon::{Link, Part};
use serde::{Deserialize, Serialize};

use crate::dir::{Dir, Lock};
use crate::{Error, fuse};

/// What lasts as long as either process does.
pub(crate) struct Shared {
    pub(crate) dir: Dir,
    pub(crate) generation: String,
    pub(crate) fuse: fuse::Connection,
    pub(crate) listener: UnixListener,
    pub(crate) lock: Lock,
}

#[derive(Serialize, Deserialize)]
struct Handshake {
    part: Part,
    dir: PathBuf,
    generation: String,
    can_resend: bool,
}

impl Shared {
    pub(crate) fn spawn(&self, part: Part) -> io::Result<Link> {
        let (dir, generation) = (self.dir.path.clone(), self.generation.clone());
        let handshake = Handshake { part, dir, generation, can_resend: self.fuse.can_resend };
        Link::again(&handshake, &[self.fuse.file.as_fd(), self.listener.as_fd(), self.lock.0.as_fd()])
    }
}

/// What this process was handed, if the daemon started it.
pub(crate) fn inherited() -> Result<Option<(Part, Shared, Link)>, Error> {
    let handed = aenv_daemon::inherited().map_err(Error::Spawn)?;
    let Some((Handshake { part, dir, generation, can_resend }, [file, listener, lock], link)) = handed else {
        return Ok(None);
    };
    let (dir, fuse) = (Dir::create(&dir)?, fuse::Connection { file: file.into(), can_resend });
    Ok(Some((
        part,
        Shared { dir, generation, fuse, listener: listener.into(), lock: Lock(lock.into()) },
        link,
    )))
}
