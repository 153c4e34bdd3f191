//! Why a build fails.

use std::io;

use aenv_protocol::expand::ExpandError;

use crate::{engine::HiddenError, executor::envd::EnvdError, secrets::SecretsError, storage::StorageError};

#[derive(Debug, thiserror::Error)]
pub(super) enum BuildError {
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error(transparent)]
    Hidden(#[from] HiddenError),
    #[error(transparent)]
    Secrets(#[from] SecretsError),
    #[error(transparent)]
    Envd(#[from] EnvdError),
    #[error("the template {0} was not found")]
    NoTemplate(String),
    #[error("{0}")]
    Sandbox(String),
    /// Worded as E2B words it, since its clients look for that.
    #[error("failed to run command '{command}': command failed: {cause}")]
    Command { command: String, cause: String },
    #[error("cannot {doing}: {cause}")]
    Guest { doing: String, cause: String },
    #[error("cannot read the uploaded files: {0}")]
    Archive(io::Error),
    #[error("cannot replace the variables in the step: {0}")]
    Expand(#[from] ExpandError),
    #[error("{0}")]
    Step(String),
    #[error("the guest was not ready within {seconds} s ([build] ready_timeout_secs): {last}")]
    NotReady { seconds: u32, last: String },
}

impl BuildError {
    pub(super) fn guest<E: ToString>(doing: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Guest { doing: doing.into(), cause: cause.to_string() }
    }

    /// A command and its output may hold a secret, so only the build's own log quotes them.
    pub(super) fn for_journal(&self) -> String {
        match self {
            Self::Command { cause, .. } => format!("a command failed: {cause}"),
            Self::NotReady { seconds, .. } => format!("the guest was not ready within {seconds} s"),
            other => other.to_string().chars().take(2000).collect(),
        }
    }
}
