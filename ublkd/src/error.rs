use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step} {path}: {cause}")]
    File { step: &'static str, path: PathBuf, cause: io::Error },
    #[error("another block daemon is running in {0}")]
    AlreadyRunning(PathBuf),
    #[error("cannot open /dev/fuse: {0}: load the fuse module, and run as root")]
    NoFuse(io::Error),
    #[error("cannot mount FUSE on {path}: {cause}: aenv needs root, with the right to mount")]
    Mount { path: PathBuf, cause: io::Error },
    #[error("the FUSE connection failed: {0}")]
    Fuse(io::Error),
    #[error("no /dev/ublk-control: load ublk_drv")]
    NoUblk,
    #[error("cannot {step} a ublk device: {cause}: see the kernel's log, or set block = \"fuse\"")]
    Ublk { step: &'static str, cause: String },
    #[error("cannot start a process or thread of the block daemon: {0}")]
    Spawn(io::Error),
    #[error("the block server died, and only Linux 6.9 and later let another one take over")]
    CannotResend,
    #[error("the block server failed {0} times in a row: its log has the cause")]
    CrashLoop(u32),
    #[error("{path} has version {version}, from a newer aenv: start that version instead")]
    NewerRecord { path: PathBuf, version: u32 },
    #[error("device {name:?} is refused: {problem}")]
    Refused { name: String, problem: String },
    #[error("no device {0:?} is open")]
    UnknownDevice(String),
    #[error("device {0:?} did not survive a restart of the block server: close it")]
    Broken(String),
    #[error("{0} points to a remote layer, and the block daemon has not been told how to reach any")]
    NoAccess(PathBuf),
    #[error("No space left on device, even in the reserve, for the writes that wait")]
    NoRoom,
    #[error("{0}")]
    Cache(io::Error),
    #[error(transparent)]
    Layer(#[from] aenv_overlaybd::Error),
}

impl Error {
    pub(crate) fn is_disk_full(&self) -> bool {
        match self {
            Self::File { cause, .. } | Self::Cache(cause) => aenv_fs::is_full(cause.kind()),
            Self::Layer(cause) => cause.is_disk_full(),
            Self::NoRoom => true,
            _ => false,
        }
    }

    pub(crate) fn is_outage(&self) -> bool {
        self.read_failed_as(io::ErrorKind::HostUnreachable)
    }

    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Layer(aenv_overlaybd::Error::Damaged { .. }))
            || self.read_failed_as(io::ErrorKind::InvalidData)
    }

    fn read_failed_as(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Layer(aenv_overlaybd::Error::Read { cause, .. }) if cause.kind() == kind)
    }

    pub(crate) fn file<E: Into<io::Error>>(step: &'static str, path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::File { step, path: path.into(), cause: cause.into() }
    }

    pub(crate) fn refused(name: &str, problem: impl Into<String>) -> Self {
        Self::Refused { name: name.into(), problem: problem.into() }
    }
}
