//! Putting a layer in place before the journal names it, so that no crash leaves it behind.
//!
//! The file is made in `incoming/`, which is synced, and only then linked into `layers/`. When the
//! journal has answered, or at the next start, each name in `incoming/` is removed, and so is the
//! layer of that name unless the state needs it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use aenv_fs::{sync, unless_missing};
use aenv_journal::AppendError;
use aenv_statemachine::{Actor, Command, LayerId, OpId, Part};

use crate::{
    blocking,
    engine::{EngineError, Handle, Reply},
    failpoint,
    home::Home,
    secrets::new_id,
};

/// A layer may be packed while it is evicted, or before its merge has cleared up.
const PACKED: &str = ".packed";

/// Layers on their way in. Every method blocks, but for [`Incoming::submit`].
pub(crate) struct Incoming {
    home: Home,
    engine: Handle,
    layers: Vec<LayerId>,
    /// What follows a layer's name in `incoming/`.
    suffix: &'static str,
}

impl Incoming {
    pub(super) fn new(home: Home, engine: Handle) -> Self {
        Self { home, engine, layers: Vec::new(), suffix: "" }
    }

    pub(super) fn for_packing(&self) -> Self {
        Self { home: self.home.clone(), engine: self.engine.clone(), layers: Vec::new(), suffix: PACKED }
    }

    /// Clears up after the last node.
    pub(super) fn recover(mut self) -> io::Result<()> {
        let mut packed = self.for_packing();
        for entry in fs::read_dir(self.home.incoming())? {
            let (entry, layer) = (entry?, |name: &str| name.parse().ok());
            let name = entry.file_name().to_string_lossy().into_owned();
            match (layer(&name), name.strip_suffix(PACKED).and_then(layer)) {
                (Some(layer), _) => self.layers.push(layer),
                (_, Some(layer)) => packed.layers.push(layer),
                _ => fs::remove_file(entry.path())?,
            }
        }
        self.clear().and(packed.clear())
    }

    /// A new layer, which `write` makes at the path that it is given.
    pub(super) fn add(
        &mut self,
        part: Part,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<LayerId> {
        let layer = new_id::<OpId>().layer(part);
        self.layers.push(layer);
        write(&self.path(layer)).and_then(|()| sync(&self.path(layer)))?;
        Ok(layer)
    }

    /// Links all that was added into `layers/`, durably.
    pub(super) fn place(&self) -> io::Result<()> {
        sync(&self.home.incoming())?;
        self.layers.iter().try_for_each(|layer| fs::hard_link(self.path(*layer), self.home.layer(*layer)))?;
        failpoint::reached("incoming-placed");
        sync(&self.home.layers())
    }

    /// Swaps a layer's file for one that reads the same. The layer may be unlinked meanwhile.
    pub(super) fn replace(
        mut self,
        layer: LayerId,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        write(&self.stage(layer)).and_then(|()| self.swap(layer))
    }

    /// The first half of [`Incoming::replace`]: where to write and sync the new file.
    pub(super) fn stage(&mut self, layer: LayerId) -> PathBuf {
        self.layers.push(layer);
        self.path(layer)
    }

    /// Its second half.
    pub(super) fn swap(self, layer: LayerId) -> io::Result<()> {
        let (path, spare) = (self.path(layer), self.path(layer).with_added_extension("swap"));
        sync(&self.home.incoming())?;
        fs::hard_link(path, &spare)?;
        fs::rename(&spare, self.home.layer(layer)).inspect_err(|_| drop(fs::remove_file(&spare)))
    }

    /// Submits the command that names these layers. A caller that hangs up cancels nothing.
    pub(crate) async fn submit(mut self, actor: Actor, command: impl Into<Command>) -> Reply {
        let command = command.into();
        let submitting = tokio::spawn(async move {
            let reply = self.engine.submit(actor, command).await;
            let is_known = match &reply {
                Ok(_) | Err(EngineError::Refused(_)) => true,
                Err(EngineError::Journal(cause)) => matches!(**cause, AppendError::Full),
                Err(EngineError::Stopped) => false,
            };
            if !is_known {
                // The next replay tells whether the journal has them.
                self.layers.clear();
            }
            blocking(move || drop(self)).await;
            reply
        });
        submitting.await.unwrap_or(Err(EngineError::Stopped))
    }

    fn path(&self, layer: LayerId) -> PathBuf {
        self.home.incoming().join(format!("{layer}{}", self.suffix))
    }

    fn clear(&mut self) -> io::Result<()> {
        let layers = std::mem::take(&mut self.layers);
        let unneeded: Vec<_> = layers.iter().filter(|layer| !self.engine.state().needs(**layer)).collect();
        unneeded.iter().try_for_each(|layer| unless_missing(fs::remove_file(self.home.layer(**layer))))?;
        if !unneeded.is_empty() {
            sync(&self.home.layers())?;
        }
        layers.iter().try_for_each(|layer| unless_missing(fs::remove_file(self.path(*layer))))
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        // The state of a node that has been replaced is out of date, and its successor has cleared up.
        if !self.engine.has_ended()
            && let Err(error) = self.clear()
        {
            tracing::warn!(%error, "cannot clear up incoming layers; the next start will");
        }
    }
}
