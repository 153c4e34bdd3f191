//! Why the dependencies could not be made or read.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
pub enum DepsError {
    #[error("{} is missing: run `aenv setup`", path.display())]
    Missing { path: PathBuf },
    #[error(
        "{} has format {found:?}, which this aenv does not know: upgrade aenv, or run \
         `aenv setup` with another AENV_DEPS_PATH",
        path.display()
    )]
    UnknownFormat { path: PathBuf, found: String },
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
}

/// The step of [`setup`](crate::setup) that failed.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("building the root filesystem of `base` needs root: run `aenv setup` with sudo")]
    NotRoot,
    #[error("`aenv setup` needs tools that are missing: run `apt-get install {}`, or on a host without apt, \
         `aenv setup --import` with a file that another host has exported", packages.join(" "))]
    MissingTools { packages: Vec<&'static str> },
    #[error(
        "apt's sources name no Debian {archive}: set AENV_APT_SOURCES to a .list or .sources file that does"
    )]
    NoMirror { archive: &'static str },
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot run {tool}: {cause}")]
    StartTool { tool: String, cause: io::Error },
    #[error("{tool} failed ({status}):\n{output}")]
    Tool { tool: String, status: ExitStatus, output: String },
    #[error("cannot use Debian's kernel package: {0}")]
    UnpackKernel(String),
    #[error("cannot turn a filesystem into a layer: {0}")]
    ImportLayer(aenv_overlaybd::Error),
    #[error("{} holds no whole setup: {cause}", path.display())]
    Bundle { path: PathBuf, cause: DepsError },
    #[error(transparent)]
    Existing(#[from] DepsError),
}

impl SetupError {
    /// For `map_err` on a file operation.
    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause }
    }
}
