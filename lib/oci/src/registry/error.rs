//! Why a registry did not give or take what was asked.

use std::{sync::Arc, time::Duration};

/// `what` names a manifest or a blob. It is never a URL, which may be signed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("{name:?} is not an image's name: {problem}")]
    Name { name: String, problem: &'static str },
    #[error("{0} is not among the registries that this node allows")]
    NotAllowed(String),
    #[error("{what} does not exist: {problem}")]
    NotFound { what: String, problem: String },
    #[error("access to {what} is denied ({problem}): check its name, and the login for its registry")]
    Denied { what: String, problem: String },
    #[error("cannot get the login for {host}: {problem}")]
    Login { host: String, problem: String },
    /// Asking again would end the same way.
    #[error("cannot transfer {what}: {problem}")]
    Refused { what: String, problem: String },
    /// Asking again may help. If it `is_lasting`, that is most likely once somebody has changed a setting.
    #[error("cannot transfer {what}: {problem}")]
    Unreachable { what: String, problem: String, retry_after: Option<Duration>, is_lasting: bool },
    #[error("{what} is damaged: what the registry sent does not have that digest and size")]
    Mismatch { what: String },
    #[error("cannot use the local copy of {what}: {error}")]
    Disk { what: String, error: Arc<std::io::Error> },
    #[error("the settings for registries are wrong: {0}")]
    Setup(String),
}

impl RegistryError {
    /// Whether asking again later is pointless, unless somebody changes something.
    pub fn is_permanent(&self) -> bool {
        !matches!(self, Self::Unreachable { .. } | Self::Mismatch { .. })
    }

    pub(super) fn unreachable(what: &str, problem: impl Into<String>) -> Self {
        Self::Unreachable { what: what.into(), problem: problem.into(), retry_after: None, is_lasting: false }
    }

    pub(super) fn lasting(what: &str, problem: impl Into<String>) -> Self {
        Self::Unreachable { what: what.into(), problem: problem.into(), retry_after: None, is_lasting: true }
    }

    pub(super) fn refused(what: &str, problem: impl Into<String>) -> Self {
        Self::Refused { what: what.into(), problem: problem.into() }
    }
}
