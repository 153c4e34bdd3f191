//! The files in `layers/`: which of them are pointers, and when each snapshot's were last used.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use aenv_fs::unless_missing;
use aenv_layerstore::{Pointer, packed::unpacked_size};
use aenv_oci::Digest;
use aenv_statemachine::{Disk, Image, LayerId, Part, SnapshotId};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

use super::{Incoming, StorageError};
use crate::{blocking, engine::Handle, home::Home};

/// The free space of a disk whose size nobody chose. Disks are sparse, so it costs nothing unused.
pub(super) const USUAL_FREE: u64 = 16 << 30;
const SAME_USE: Duration = Duration::from_secs(1);

pub(crate) struct Layers {
    pub(super) home: Home,
    pub(super) engine: Handle,
    /// Those that point into the repository, and so pin its layers.
    pub(super) pointers: Mutex<HashMap<LayerId, Digest>>,
    /// Held while a file gives way to a pointer or a packed one. That must not outlast the node, whose successor
    /// uses the same names.
    pub(super) swapping: Mutex<()>,
    /// The snapshot that was last marked as used, and when.
    last_used: Mutex<Option<(SnapshotId, Instant)>>,
}

impl Layers {
    /// Clears up after the last node.
    pub(super) fn open(home: Home, engine: Handle) -> Result<Self, StorageError> {
        let (pointers, swapping, last_used) = Default::default();
        let layers = Self { home, engine, pointers, swapping, last_used };
        layers.incoming().recover().map_err(StorageError::at("clear up incoming/"))?;
        Ok(layers)
    }

    /// How much of the local disk a layer takes. Blocks.
    pub(crate) fn size_of(&self, layer: LayerId) -> u64 {
        fs::metadata(self.home.layer(layer)).map_or(0, |file| file.len())
    }

    pub(super) fn incoming(&self) -> Incoming {
        Incoming::new(self.home.clone(), self.engine.clone())
    }

    /// Notes a pointer that has been put in `layers/`.
    pub(super) fn note_pointer(&self, layer: LayerId, pointer: &Pointer) {
        self.pointers.lock().extend(pointer.is_in_repository().then(|| (layer, pointer.digest())));
    }

    /// Blocks.
    pub(super) fn find_pointers(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.home.layers())? {
            let entry = entry?;
            let Some(layer) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            match Pointer::read(&entry.path()) {
                Ok(pointer) => pointer.iter().for_each(|pointer| self.note_pointer(layer, pointer)),
                // It names nothing that could be pinned, and whoever opens it hears of the damage.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
                Err(error) => unless_missing(Err(error))?,
            }
        }
        Ok(())
    }

    /// The packed layers, without VMMs' states. Blocks.
    pub(super) fn find_packed(&self) -> io::Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(self.home.layers())? {
            let entry = entry?;
            let layer = entry.file_name().to_str().and_then(|name| name.parse::<LayerId>().ok());
            if layer.is_some_and(|it| it.part != Part::VmState) {
                let size =
                    unless_missing(fs::File::open(entry.path()).and_then(|file| unpacked_size(&file)))?;
                found.extend(size.map(|_| entry.path()));
            }
        }
        Ok(found)
    }

    /// The time of a snapshot's last use is the access time of its top layer, which survives restarts.
    pub(super) fn mark_used(&self, id: SnapshotId) {
        let (now, mut last) = (Instant::now(), self.last_used.lock());
        // The order of use is all that counts, and a run of one snapshot does not change it.
        if last.is_some_and(|(used, at)| used == id && now < at + SAME_USE) {
            return;
        }
        *last = Some((id, now));
        drop(last);
        let top = self.engine.state().snapshot(id).and_then(|snapshot| top_layer(&snapshot.image));
        let Some(path) = top.map(|layer| self.home.layer(layer)) else { return };
        let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
        let times = Timestamps { last_access: time(UTIME_NOW), last_modification: time(UTIME_OMIT) };
        tokio::task::spawn_blocking(move || rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty()));
    }

    /// Its layer is in `layers/` for as long as the [`Incoming`] lives, or the journal then needs it.
    pub(crate) async fn blank_disk(&self) -> Result<(Disk, Incoming), StorageError> {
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

/// The size of the layer at `path`, were it plain, and whether its bytes are elsewhere.
pub(super) fn measure(path: &Path) -> io::Result<(u64, bool)> {
    Ok(match Pointer::read(path)? {
        Some(pointer) => (pointer.size(), true),
        None => {
            let file = fs::File::open(path)?;
            (unpacked_size(&file)?.unwrap_or(file.metadata()?.len()), false)
        }
    })
}

pub(super) fn top_layer(image: &Image) -> Option<LayerId> {
    image.disks.first()?.layers.last().copied()
}
