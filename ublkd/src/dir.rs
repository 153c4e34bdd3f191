//! The daemon's directory: what is where, who owns it, and clearing it.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aenv_daemon::{Part, log};
use rustix::mount::{UnmountFlags, unmount};

use crate::{Error, record, ublk};

const SOCKET: &str = "control.sock";

#[derive(Debug)]
pub(crate) struct Dir {
    pub(crate) path: PathBuf,
    handle: File,
}

/// The right to serve from a directory or to clear it. Duplicates of the file share the right.
pub(crate) struct Lock(pub(crate) File);

impl Lock {
    /// Marks this directory's ublk devices. No two lock files that are open share it.
    pub(crate) fn owner_tag(&self) -> u64 {
        self.0.metadata().map_or(u64::MAX, |file| file.dev().rotate_left(40) ^ file.ino())
    }
}

impl Dir {
    /// The directory's mode is all that guards the control socket and the devices in the mount.
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let create = || {
            fs::create_dir_all(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o700))?;
            io::Result::Ok(Self { path: path.canonicalize()?, handle: File::open(path)? })
        };
        create().map_err(Error::file("create", path))
    }

    /// The control socket, by a path that fits a socket address however long the real one is.
    pub(crate) fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET}", self.handle.as_raw_fd()).into()
    }

    pub(crate) fn mount(&self) -> PathBuf {
        self.path.join("mnt")
    }

    pub(crate) fn records(&self) -> PathBuf {
        self.path.join("devices")
    }

    pub(crate) fn access(&self) -> PathBuf {
        self.path.join("access.json")
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.path.join("daemon.log")
    }

    /// The PID files are for people and tests. The daemon does not depend on them.
    pub(crate) fn write_pid(&self, part: Part) {
        replace(&self.pid_file(part), format!("{}\n", std::process::id())).unwrap_or_else(log);
    }

    fn pid_file(&self, part: Part) -> PathBuf {
        self.path.join(part.pid_file())
    }

    /// `None` while a process of some daemon lives.
    pub(crate) fn try_lock(&self) -> Result<Option<Lock>, Error> {
        let path = self.path.join("daemon.lock");
        let file = File::options().append(true).create(true).open(&path);
        let file = file.map_err(Error::file("open", &path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(Error::file("lock", &path)(cause)),
        }
    }

    /// Removes every trace of the devices and of the daemon, except its log.
    pub(crate) fn clear(&self, lock: &Lock) -> Result<(), Error> {
        // Whoever still waits on a ublk device gets an error from here on.
        ublk::at_once(ublk::owned_by(lock.owner_tag()), |id| ublk::remove(*id).unwrap_or_else(log));
        while unmount(self.mount(), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).is_ok() {}
        for record in record::load(self)? {
            record.remove(self)?;
        }
        remove(&self.access())?;
        remove(&draft_of(&self.access()))?;
        remove(&self.pid_file(Part::Supervisor))?;
        remove(&self.pid_file(Part::Server))?;
        remove(&self.path.join(SOCKET))
    }
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("draft")
}

/// Atomic against the death of the process, but not against a power cut. Only root can read the file.
pub(crate) fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<(), Error> {
    let draft = draft_of(path);
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft);
    let written = file.and_then(|mut file| file.write_all(content.as_ref()));
    let replaced = written.and_then(|()| fs::rename(&draft, path));
    replaced.inspect_err(|_| drop(fs::remove_file(&draft))).map_err(Error::file("write", path))
}

pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    aenv_fs::unless_missing(fs::remove_file(path)).map_err(Error::file("remove", path))
}
