//! Why an image could not be pulled or pushed.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use aenv_fs::is_full;

use crate::{Digest, convert::ConvertError, registry::RegistryError};

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct PullError(Box<Cause>);

/// Whose fault a [`PullError`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PullErrorKind {
    /// The image, or a part of it, does not exist.
    NotFound,
    /// The registry refuses the login, or this node does not allow the registry.
    Denied,
    /// The name, the image or the archive is bad or unsupported.
    Invalid,
    /// The registry cannot be reached, or is failing.
    Unreachable,
    DiskFull,
    /// Anything else on this host.
    Internal,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("cannot use {what}: {problem}")]
    Invalid { what: String, problem: String },
    #[error("{place} has no {what}")]
    Missing { place: String, what: String },
    #[error("cannot open {path}: {error}")]
    OpenArchive { path: PathBuf, error: io::Error },
    #[error("cannot convert layer {layer}: {error}")]
    Convert { layer: Digest, error: ConvertError },
    #[error(transparent)]
    Layer(#[from] aenv_overlaybd::Error),
    #[error("cannot {action} {path}: {error}")]
    Disk { action: &'static str, path: PathBuf, error: io::Error },
    #[error("{0} was written by a newer aenv: upgrade, or remove the image cache")]
    NewerCache(PathBuf),
    #[error("work on the image was cut short: {0}")]
    Interrupted(tokio::task::JoinError),
}

impl PullError {
    pub fn kind(&self) -> PullErrorKind {
        use PullErrorKind::*;
        match &*self.0 {
            Cause::Registry(error) => match error {
                RegistryError::NotFound { .. } => NotFound,
                RegistryError::NotAllowed(_) | RegistryError::Denied { .. } | RegistryError::Login { .. } => {
                    Denied
                }
                RegistryError::Name { .. }
                | RegistryError::Refused { .. }
                | RegistryError::Mismatch { .. } => Invalid,
                RegistryError::Unreachable { .. } => Unreachable,
                RegistryError::Disk { error, .. } if is_full(error.kind()) => DiskFull,
                RegistryError::Disk { .. } | RegistryError::Setup(_) => Internal,
            },
            Cause::Missing { .. } => NotFound,
            Cause::OpenArchive { error, .. } if error.kind() == io::ErrorKind::NotFound => NotFound,
            Cause::Invalid { .. } | Cause::OpenArchive { .. } => Invalid,
            Cause::Convert { error, .. } if error.is_bad_input() => Invalid,
            Cause::Convert { error: ConvertError::Output { cause, .. }, .. } if is_full(cause.kind()) => {
                DiskFull
            }
            Cause::Layer(error) | Cause::Convert { error: ConvertError::Layer(error), .. }
                if error.is_disk_full() =>
            {
                DiskFull
            }
            Cause::Disk { error, .. } if is_full(error.kind()) => DiskFull,
            _ => Internal,
        }
    }

    /// `what` is bad or unsupported.
    pub fn invalid(what: impl fmt::Display, problem: impl fmt::Display) -> Self {
        // The problem may quote the image, at any length, and goes to a terminal.
        let problem = problem.to_string().chars().filter(|c| !c.is_control()).take(1000).collect();
        Cause::Invalid { what: what.to_string(), problem }.into()
    }

    /// For `map_err` on a file operation.
    pub fn disk(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self + use<> {
        let path = path.to_owned();
        move |error| Cause::Disk { action, path, error }.into()
    }
}

impl<E: Into<Cause>> From<E> for PullError {
    fn from(cause: E) -> Self {
        Self(Box::new(cause.into()))
    }
}
