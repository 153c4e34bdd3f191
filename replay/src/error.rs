//! Why history cannot be read.

use std::io;

use aenv_journal::{Lsn, ReadError};
use aenv_statemachine::{DecodeError, SandboxId};

/// Why history cannot be read, or does not hold what was asked for.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The journal's files cannot be read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A record is intact, but not one that this release reads.
    #[error("cannot decode record {0}: {1}")]
    Record(Lsn, DecodeError),
    /// A checkpoint is intact, but not one that this release reads.
    #[error("cannot decode the checkpoint at {0}: {1}")]
    Checkpoint(Lsn, DecodeError),
    /// The position is past the last record.
    #[error("there is no record {wanted}: the journal ends at {last}")]
    PastTheEnd {
        /// What was asked for.
        wanted: Lsn,
        /// The last record.
        last: Lsn,
    },
    /// The moment is before the oldest checkpoint, and the records that lead to it are gone.
    #[error("the history kept does not reach back that far{}", match .0 {
        Some(oldest) => format!(": the oldest state is at position {oldest}"),
        None => String::new(),
    })]
    TooEarly(Option<Lsn>),
    /// The journal's hash at a position is not the one that was kept elsewhere.
    #[error("the hash at record {0} is not the one given: history was changed, or this is another journal")]
    Diverged(Lsn),
    /// The sandbox appears nowhere in the history kept.
    #[error("sandbox {0} is not in the journal")]
    NoSandbox(SandboxId),
    /// The output cannot be written.
    #[error("cannot write the output")]
    Write(#[source] io::Error),
}
