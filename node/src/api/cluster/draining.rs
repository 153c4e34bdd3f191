//! Whether the node is to be given nothing new. An empty file in the home says so across restarts.

use std::{fs, io, path::PathBuf, sync::Arc};

use aenv_fs::{sync, unless_missing, write_durably};
use aenv_protocol::cluster::Draining;
use aenv_statemachine::Command;
use http::StatusCode;
use parking_lot::Mutex;

use super::Insider;
use crate::{
    api::{ApiError, input::Body},
    engine::Admission,
    executor::blocking,
    home::Home,
};

pub(super) struct Marker {
    /// Locked while the file and the admission may differ.
    path: Mutex<PathBuf>,
    admission: Arc<Admission>,
}

impl Marker {
    pub(super) fn open(home: &Home, admission: Arc<Admission>) -> io::Result<Self> {
        if home.draining().try_exists()? {
            tracing::warn!("this node is draining, and starts no sandbox");
            admission.set_draining(true);
        }
        Ok(Self { path: Mutex::new(home.draining()), admission })
    }

    /// Blocks.
    fn set(&self, draining: bool) -> io::Result<()> {
        let path = self.path.lock();
        if draining {
            write_durably(&path, b"", 0o644)?;
        } else {
            unless_missing(fs::remove_file(&*path))?;
            path.parent().map_or(Ok(()), sync)?;
        }
        self.admission.set_draining(draining);
        Ok(())
    }
}

pub(super) async fn put(
    Insider { caller, membership }: Insider,
    Body(Draining { draining }): Body<Draining>,
) -> Result<StatusCode, ApiError> {
    blocking(move || membership.draining.set(draining)).await.map_err(|error| {
        ApiError::internal(format!("cannot note in the home that the node drains: {error}"))
    })?;
    // A command that does nothing: once it is answered, whatever was admitted before is in the lists.
    caller.submit(Command::DeleteSnapshots { snapshots: Vec::new() }).await?;
    tracing::info!(draining, "draining was set");
    Ok(StatusCode::NO_CONTENT)
}
