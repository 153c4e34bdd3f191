//! Why a call to the repository failed, and how failures pass through concurrent work.

use std::{io, path::PathBuf};

use futures_util::{StreamExt, stream::FuturesOrdered};

/// Why a call to the repository failed. An `object` is a path below the repository's root.
#[derive(Debug, thiserror::Error)]
pub enum RepositoryError {
    #[error("the snapshot repository's settings are wrong: {0}")]
    Settings(String),
    #[error("the snapshot repository cannot take this: {0}")]
    Invalid(String),
    #[error("cannot {action} {object} in the snapshot repository {repository}: {cause}")]
    Request { action: &'static str, object: String, repository: String, cause: String },
    #[error("{object} is missing from the snapshot repository")]
    Missing { object: String },
    #[error("{object} in the snapshot repository is damaged: {problem}")]
    Damaged { object: String, problem: String },
    #[error("{object} in the snapshot repository is of version {version}: upgrade aenv")]
    Newer { object: String, version: u32 },
    #[error("snapshot {id} has been deleted, or a newer one has taken its name")]
    Withdrawn { id: String },
    #[error("the snapshot repository is not the one with the ID {id}: it is not mounted, or was emptied")]
    Replaced { id: String },
    #[error(
        "the snapshot repository was node {node}'s own: start that node with it first, to unpack its layers"
    )]
    Packed { node: String },
    #[error("cannot read the layer {}: {cause}", path.display())]
    Layer { path: PathBuf, cause: io::Error },
    #[error("cannot list the layers and snapshots that this node holds: {0}")]
    Holdings(io::Error),
    #[error("the snapshot repository answers too slowly for a collection to finish within its lease")]
    Slow,
    #[error("a call to the snapshot repository was cut short: the node is stopping")]
    Stopping,
}

impl RepositoryError {
    /// Whether the same call would fail again, however long the caller waited.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Request { .. }
            | Self::Holdings(_)
            | Self::Packed { .. }
            | Self::Slow
            | Self::Stopping
            | Self::Replaced { .. } => false,
            Self::Layer { cause, .. } => matches!(
                cause.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::InvalidData | io::ErrorKind::IsADirectory
            ),
            Self::Settings(_)
            | Self::Invalid(_)
            | Self::Missing { .. }
            | Self::Damaged { .. }
            | Self::Newer { .. }
            | Self::Withdrawn { .. } => true,
        }
    }

    pub(super) fn damaged(object: &str, problem: impl ToString) -> Self {
        Self::Damaged { object: object.into(), problem: problem.to_string() }
    }
}

pub(super) type Result<T, E = RepositoryError> = std::result::Result<T, E>;

/// Waits for a task, and passes its panic on.
pub(super) async fn joined<T>(task: tokio::task::JoinHandle<T>) -> Result<T> {
    task.await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => RepositoryError::Stopping,
    })
}

/// Runs `calls`, `at_once` at a time, and returns their results in order.
///
/// After a failure it starts no more, but lets those under way end: one that was dropped could not
/// abort its upload, and might still write after its caller had gone on.
pub(super) async fn each<T>(at_once: usize, calls: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    let (mut calls, mut running) = (calls.into_iter(), FuturesOrdered::new());
    let (mut results, mut failure) = (Vec::new(), None);
    loop {
        if failure.is_none() {
            running.extend(calls.by_ref().take(at_once - running.len()));
        }
        match running.next().await {
            Some(Ok(result)) => results.push(result),
            Some(Err(error)) => failure = failure.or(Some(error)),
            None => return failure.map_or(Ok(results), Err),
        }
    }
}
