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
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self.cause.kind(), StorageFull | QuotaExceeded)
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
    }
}

/// Bytes that were once durable and are no longer what was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged at offset {offset}: {reason}", file.display())]
pub struct Damage {
    /// The segment or checkpoint.
    pub file: PathBuf,
    /// Where in it the first unusable batch or header starts.
    pub offset: u64,
    /// What was found there.
    pub reason: &'static str,
}

/// Why a journal cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The directory holds no journal.
    #[error("no journal in {}", .0.display())]
    NoJournal(PathBuf),
    /// A file is damaged.
    #[error(transparent)]
    Damaged(#[from] Damage),
    /// A record's segment was deleted, by retention or by hand.
    #[error("no segment holds record {0}: retention dropped it, or a file was deleted")]
    Missing(Lsn),
    /// A file was written by a later release.
    #[error(
        "{} has format version {version} and this aenv reads up to {VERSION}: use a newer aenv",
        file.display()
    )]
    NewerVersion {
        /// The file.
        file: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The reader saw a batch that the writer then failed to make durable, and wiped.
    #[error("the writer withdrew the batch from record {0} on, which never became durable")]
    Withdrawn(Lsn),
    /// The disk failed.
    #[error(transparent)]
    Io(#[from] IoError),
}

/// Why a journal cannot be opened for writing.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Another writer has it.
    #[error("the journal is locked: another node is running on this home")]
    Locked,
    /// A file is damaged before the last batch. Nothing was changed.
    #[error("{0}; nothing was changed: run `aenv journal verify`")]
    Damaged(Damage),
    /// Records that recovery needs are gone. Nothing was changed.
    #[error("no journal segment holds record {0}; nothing was changed: run `aenv journal verify`")]
    Missing(Lsn),
    /// The journal cannot be read for another reason, such as a newer format.
    #[error(transparent)]
    Read(ReadError),
    /// The disk failed.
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
    /// There is no room for it.
    #[error("the disk under the journal is full: free some space, or kill sandboxes")]
    Full,
    /// It is past the limit on one batch.
    #[error("a journal batch of {0} bytes is over the limit of {MAX_BATCH_BYTES}")]
    TooLarge(usize),
    /// The disk failed.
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
    /// The checkpoint was not written.
    #[error("checkpoint not written: {0}")]
    Write(IoError),
    /// It was written, but old files were not moved to the archive.
    #[error("checkpoint written, but archiving failed: {0}")]
    Archive(IoError),
    /// It was written, but the archive was not trimmed.
    #[error("checkpoint written, but retention failed: {0}")]
    Retention(ReadError),
}

/// Why a repair was not made. The journal is as it was.
#[derive(Debug, thiserror::Error)]
pub enum RepairError {
    /// A writer has the journal.
    #[error("the journal is locked: stop the node before repairing it")]
    Locked,
    /// No state can be rebuilt from what is left.
    #[error("neither the first record nor any checkpoint is intact: restore a backup")]
    NothingToKeep,
    /// The journal cannot be read for a reason that a repair does not cure.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// The disk failed.
    #[error(transparent)]
    Io(#[from] IoError),
}
