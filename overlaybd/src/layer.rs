use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::blob::{Blob, Source};
use crate::extent::Extent;
use crate::{Error, lsmt, tar, zfile};

/// One immutable layer, with its index checked and in memory.
pub struct Layer {
    pub(crate) blob: Blob,
    pub(crate) size: u64,
    pub(crate) extents: Vec<Extent>,
}

impl Layer {
    /// Opens an LSMT file, bare or wrapped in ZFile, tar or both.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::parse(Blob::open(path.as_ref())?)
    }

    /// Like [`Layer::open`], for bytes kept elsewhere, such as a `Vec<u8>`. Errors use `name`.
    pub fn from_source(name: impl AsRef<Path>, source: impl Source + 'static) -> Result<Self, Error> {
        Self::parse(Blob::new(name.as_ref(), Arc::new(source))?)
    }

    /// Reads an upper layer that nothing writes to any more, from its data file and index log.
    pub fn open_unsealed(data: impl AsRef<Path>, index: impl AsRef<Path>) -> Result<Self, Error> {
        let blob = Blob::open(data.as_ref())?;
        let (header, extents) = lsmt::replay_log(&blob, &Blob::open(index.as_ref())?)?;
        Ok(Self { blob, size: header.virtual_size, extents: extents.to_vec() })
    }

    /// The size of the virtual disk in bytes, or 0 if the layer leaves that to those beneath.
    pub fn size(&self) -> u64 {
        self.size
    }

    fn parse(blob: Blob) -> Result<Self, Error> {
        let blob = zfile::unwrap(tar::unwrap(blob)?)?;
        let (size, extents) = lsmt::read_index(&blob)?;
        Ok(Self { blob, size, extents })
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Layer").field(&self.blob.path).finish()
    }
}
