//! Layers whose path holds a [`Pointer`], read on demand.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_overlaybd::{Error, Layer, Source, Stack};

use crate::{Access, Pointer};

/// Opens layers and pointers alike. Every call blocks. Clones share everything.
#[derive(Clone, Debug)]
pub struct Lazy(());

impl Lazy {
    /// For the one process that writes to the cache directory.
    pub fn caching(_access: Access) -> io::Result<Self> {
        Ok(Self(()))
    }

    /// For any other process: it uses the cached chunks, and stores none.
    pub fn reading(_access: Access) -> Self {
        Self(())
    }

    /// The raw bytes of the blob that `path` holds or points to.
    pub fn source(&self, path: &Path) -> Result<Arc<dyn Source>, Error> {
        let open = || {
            let file = File::open(path)?;
            match Pointer::from_reader(&file)? {
                None => Ok(Arc::new(file) as Arc<dyn Source>),
                Some(_) => Err(io::Error::other("remote layers cannot be read yet")),
            }
        };
        open().map_err(|cause| Error::Open { path: path.into(), cause })
    }

    /// The layer that `path` holds or points to.
    pub fn layer(&self, path: &Path) -> Result<Layer, Error> {
        Layer::from_source(path, self.source(path)?)
    }

    /// The layers at `paths`, lowest first.
    pub fn stack(&self, paths: &[PathBuf]) -> Result<Stack, Error> {
        let layers = paths.iter().map(|path| self.layer(path).map(Arc::new));
        Ok(Stack::default().with_layers(&layers.collect::<Result<Vec<_>, _>>()?))
    }
}

/// The disk space that the cache in `cache_dir` takes.
pub fn cached_bytes(cache_dir: &Path) -> io::Result<u64> {
    use std::os::unix::fs::MetadataExt;
    cache_dir.metadata().map(|it| it.blocks() * 512)
}
