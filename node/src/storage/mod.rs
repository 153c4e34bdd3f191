//! Where layers come from, and where they go.

mod incoming;

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::{config::Settings, engine::Handle, executor::Executor, home::Home, secrets::Secrets};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StorageError {
    #[error("cannot clear up incoming layers: {0}")]
    Recover(std::io::Error),
}

pub(crate) struct Storage {}

impl Storage {
    pub(crate) fn open(
        home: &Home,
        _: &Settings,
        engine: Handle,
        _: Arc<Executor>,
        _: Arc<Secrets>,
    ) -> Result<Arc<Self>, StorageError> {
        incoming::Incoming::new(home.clone(), engine).recover().map_err(StorageError::Recover)?;
        Ok(Arc::new(Self {}))
    }

    pub(crate) fn spawn_chores(self: &Arc<Self>, _chores: &mut JoinSet<()>) {}
}
