//! Why a layer could not be converted.

use std::io;
use std::path::PathBuf;

pub(super) type Result<T> = std::result::Result<T, ConvertError>;

/// How much of a name a message repeats.
const QUOTED_BYTES: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error("the layer's archive is unusable: {0}")]
    Archive(String),
    #[error("cannot unpack {path} from the layer's archive: {problem}")]
    Entry { path: String, problem: String },
    #[error("cannot read the layer's archive: {0}")]
    Read(io::Error),
    #[error("cannot build on the converted layers beneath: {0}; convert them again")]
    Parent(String),
    #[error(transparent)]
    Layer(#[from] aenv_overlaybd::Error),
    #[error("cannot write {path}: {cause}")]
    Output { path: PathBuf, cause: io::Error },
}

impl ConvertError {
    /// Whether the archive is at fault, so that trying again cannot help. That includes a reader
    /// that fails with `InvalidData`, `InvalidInput` or `UnexpectedEof`, as decompressors do.
    pub fn is_bad_input(&self) -> bool {
        use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        match self {
            Self::Archive(_) | Self::Entry { .. } => true,
            Self::Read(cause) => matches!(cause.kind(), InvalidData | InvalidInput | UnexpectedEof),
            Self::Parent(_) | Self::Layer(_) | Self::Output { .. } => false,
        }
    }

    /// Names the entry that a refusal is about.
    pub(super) fn at(self, path: &[u8]) -> Self {
        match self {
            Self::Archive(problem) => Self::Entry { path: quoted(path), problem },
            other => other,
        }
    }
}

pub(super) fn refused(problem: impl Into<String>) -> ConvertError {
    ConvertError::Archive(problem.into())
}

/// Gives back `len`, the bytes in `what`, unless that is over `limit`.
pub(super) fn within(what: &str, len: u64, limit: u64) -> Result<u64> {
    if len > limit {
        return Err(refused(format!("{what} has {len} bytes, over the limit of {limit}")));
    }
    Ok(len)
}

pub(super) fn damaged(problem: impl Into<String>) -> ConvertError {
    ConvertError::Parent(problem.into())
}

/// A name from an archive, made safe for a terminal.
pub(super) fn quoted(name: &[u8]) -> String {
    let more = if name.len() > QUOTED_BYTES { "..." } else { "" };
    format!("{:?}{more}", String::from_utf8_lossy(&name[..name.len().min(QUOTED_BYTES)]))
}
