//! What can go wrong, one enum per operation.

use std::io;
use std::path::PathBuf;

use crate::Lsn;
use crate::batch::MAX_BATCH_BYTES;
use crate::format::VERSION;

/// A failed system call, with the step it belonged to.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step} {}: {cause}", path.display())]
pub struct IoError {
    step: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl IoError {
    pub(crate) fn new(step: &'static str, path: impl Into<PathBuf>, cause: io::Error) -> Self {
        let path = path.into();
        Self { step, path, cause }
    }

    pub(crate) fn is_full(&self) -> bool {
        aenv_fs::is_full(self.cause.kind())
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }
}

/// Bytes that were once durable and are no longer what was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged at offset {offset}: {reason}", file.display())]
pub struct Damage {
    pub file: PathBuf,
    /// Where in it the first unusable batch or header starts.
    pub offset: u64,
    pub reason: &'static str,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("no journal in {}", .0.display())]
    NoJournal(PathBuf),
    #[error(transparent)]
    Damaged(#[from] Damage),
    #[error("no segment holds record {0}: retention dropped it, or a file was deleted")]
    Missing(Lsn),
    #[error(
        "{} has format version {version} and this aenv reads up to {VERSION}: use a newer aenv",
        file.display()
    )]
    NewerVersion { file: PathBuf, version: u32 },
    #[error("the writer withdrew the batch from record {0} on, which never became durable")]
    Withdrawn(Lsn),
    #[error(transparent)]
    Io(#[from] IoError),
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the journal is locked: another node is running on this home")]
    Locked,
    #[error("{0}; nothing was changed: run `aenv journal verify`")]
    Damaged(Damage),
    #[error("no journal segment holds record {0}; nothing was changed: run `aenv journal verify`")]
    Missing(Lsn),
    #[error(transparent)]
    Read(ReadError),
    #[error(transparent)]
    Io(#[from] IoError),
}

impl From<ReadError> for OpenError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Damaged(damage) => Self::Damaged(damage),
            ReadError::Missing(lsn) => Self::Missing(lsn),
            ReadError::Io(error) => Self::Io(error),
            other => Self::Read(other),
        }
    }
}

/// Why a batch was not appended. The journal stays usable after each of these.
#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    #[error("the disk under the journal is full: free some space, or kill sandboxes")]
    Full,
    #[error("a journal batch of {0} bytes is over the limit of {MAX_BATCH_BYTES}")]
    TooLarge(usize),
    #[error(transparent)]
    Io(IoError),
}

impl From<IoError> for AppendError {
    fn from(error: IoError) -> Self {
        if error.is_full() { Self::Full } else { Self::Io(error) }
    }
}

/// Why a checkpoint was not completed. The log is unharmed, and the next one catches up.
#[derive(Debug, thiserror::Error)]
pub enum CheckpointError {
    #[error("checkpoint not written: {0}")]
    Write(IoError),
    #[error("checkpoint written, but archiving failed: {0}")]
    Archive(IoError),
    #[error("checkpoint written, but retention failed: {0}")]
    Retention(ReadError),
}

/// Why a repair was not made. The journal is as it was.
#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    #[error("the journal is locked: stop the node before repairing it")]
    Locked,
    #[error("neither the first record nor any checkpoint is intact: restore a backup")]
    NothingToKeep,
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Io(#[from] IoError),
}
