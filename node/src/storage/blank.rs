//! A disk with an empty filesystem.

use std::{io, sync::Arc};

use aenv_statemachine::{Disk, Part};

use super::{Incoming, Storage, StorageError, images::USUAL_FREE};
use crate::executor::blocking;

impl Storage {
    /// Its layer is in `layers/` for as long as the [`Incoming`] lives, or the journal then needs it.
    pub(crate) async fn blank_disk(self: &Arc<Self>) -> Result<(Disk, Incoming), StorageError> {
        let mut incoming = self.incoming();
        let made = blocking(move || {
            // Two empty blocks end a tar archive.
            let write =
                |to: &_| aenv_oci::convert::convert(&[], &[0; 1024][..], to).map_err(io::Error::other);
            let layer = incoming.add(Part::Disk(0), write)?;
            incoming.place().map(|()| (Disk { bytes: USUAL_FREE, layers: vec![layer] }, incoming))
        });
        made.await.map_err(StorageError::at("make an empty disk"))
    }
}
