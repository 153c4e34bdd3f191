use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {path}: {cause}")]
    Open { path: PathBuf, cause: io::Error },
    #[error("cannot create {path}: {cause}")]
    Create { path: PathBuf, cause: io::Error },
    #[error("cannot read {path} at offset {offset}: {cause}")]
    Read { path: PathBuf, offset: u64, cause: io::Error },
    #[error("cannot write {path} at offset {offset}: {cause}")]
    Write { path: PathBuf, offset: u64, cause: io::Error },
    #[error("cannot flush {path}: {cause}")]
    Flush { path: PathBuf, cause: io::Error },
    #[error("cannot move the finished file to {path}: {cause}")]
    Publish { path: PathBuf, cause: io::Error },
    #[error("cannot remove {path}: {cause}")]
    Remove { path: PathBuf, cause: io::Error },
    /// In a compressed layer, the offset of damage to the LSMT level counts decompressed bytes.
    #[error("{path} is damaged or is not an overlaybd layer: at offset {offset}, {problem}")]
    Damaged { path: PathBuf, offset: u64, problem: String },
    #[error("{path} uses {feature}, which this version of aenv cannot read")]
    Unsupported { path: PathBuf, feature: String },
    #[error("cannot give {path} a size of {size} bytes: use a multiple of 512 below 2^59")]
    Size { path: PathBuf, size: u64 },
    #[error("{len} bytes at offset {offset} do not fit {path}: {problem}")]
    Range { path: PathBuf, offset: u64, len: u64, problem: &'static str },
    #[error("cannot pack {path}: {problem}")]
    Pack { path: PathBuf, problem: String },
    #[error("cannot use the image config {path}: {problem}")]
    Config { path: PathBuf, problem: String },
}

impl Error {
    /// The `errno` that a block device should answer with.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Size { .. } | Self::Range { .. } => libc::EINVAL,
            Self::Create { cause, .. }
            | Self::Write { cause, .. }
            | Self::Flush { cause, .. }
            | Self::Publish { cause, .. }
                if matches!(cause.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) =>
            {
                libc::ENOSPC
            }
            _ => libc::EIO,
        }
    }

    pub fn is_disk_full(&self) -> bool {
        self.errno() == libc::ENOSPC
    }

    pub(crate) fn damaged(path: &Path, offset: u64, problem: impl Into<String>) -> Self {
        Self::Damaged { path: path.into(), offset, problem: problem.into() }
    }

    pub(crate) fn open(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Open { path: path.into(), cause }
    }

    pub(crate) fn create(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Create { path: path.into(), cause }
    }

    pub(crate) fn read(path: &Path, offset: u64) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Read { path: path.into(), offset, cause }
    }

    pub(crate) fn write(path: &Path, offset: u64) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), offset, cause }
    }

    pub(crate) fn publish(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Publish { path: path.into(), cause }
    }
}
