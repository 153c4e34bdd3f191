//! Why history cannot be read.

use std::io;

use aenv_journal::{Lsn, ReadError};
use aenv_statemachine::{DecodeError, SandboxId};

/// Why history cannot be read, or does not hold what was asked for.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("cannot decode record {0}: {1}")]
    Record(Lsn, DecodeError),
    #[error("cannot decode the checkpoint at {0}: {1}")]
    Checkpoint(Lsn, DecodeError),
    #[error("there is no record {wanted}: the journal ends at {last}")]
    PastTheEnd { wanted: Lsn, last: Lsn },
    #[error("the history kept does not reach back that far{}", match .0 {
        Some(oldest) => format!(": the oldest state is at position {oldest}"),
        None => String::new(),
    })]
    TooEarly(Option<Lsn>),
    #[error("the hash at record {0} is not the one given: history was changed, or this is another journal")]
    Diverged(Lsn),
    #[error("sandbox {0} is not in the journal")]
    NoSandbox(SandboxId),
    #[error("cannot write the output")]
    Write(#[source] io::Error),
}
