use std::path::Path;
use std::sync::Arc;

use crate::blob::{Blob, REREADS, Source, open_file};
use crate::extent::{BLOCK, Extent, SECTOR, push_joined};
use crate::lsmt::{LABEL_LEN, Label};
use crate::{Error, lsmt, raw, tar, zfile};

/// One immutable layer, with its index checked and in memory.
#[derive(derive_more::Debug)]
#[debug("Layer({:?})", blob.path)]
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
        let blob = Blob::new(name.as_ref(), Arc::new(source))?;
        for _ in 0..REREADS {
            match Self::parse(blob.clone()) {
                // The bytes at fault need not be those that fail: a wrong size leads to a wrong place.
                Err(Error::Damaged { .. } | Error::Unsupported { .. }) if blob.forget(0, blob.len) => {}
                outcome => return outcome,
            }
        }
        Self::parse(blob)
    }

    /// Reads an upper layer that nothing writes to any more, from its data file and index log.
    pub fn open_unsealed(data: impl AsRef<Path>, index: impl AsRef<Path>) -> Result<Self, Error> {
        let blob = Blob::open(data.as_ref())?;
        let (header, extents) = lsmt::replay_log(&blob, &Blob::open(index.as_ref())?)?;
        Ok(Self { blob, size: header.virtual_size, extents: extents.to_vec() })
    }

    /// Reads another implementation's sparse upper layer, whose only index is the file's holes.
    /// As there, a discarded range shows the layers beneath.
    pub fn open_sparse(data: impl AsRef<Path>) -> Result<Self, Error> {
        let path = data.as_ref();
        let file = Arc::new(open_file(path)?);
        let blob = Blob::new(path, file.clone())?;
        let header = Label::read(&blob, 0)?;
        if !header.is_sparse_upper() {
            return Err(blob.damaged(28, "the header is not that of a sparse upper layer"));
        }
        let end = blob.len.min(LABEL_LEN + header.virtual_size) / SECTOR * SECTOR;
        let (mut extents, mut next) = (Vec::new(), LABEL_LEN);
        while let Some(data) = raw::next_data(&file, next, end).map_err(Error::read(path, next))? {
            push_joined(&mut extents, Extent::data(data.start - LABEL_LEN..data.end - LABEL_LEN, data.start));
            next = data.end;
        }
        Ok(Self { blob, size: header.virtual_size, extents })
    }

    /// The size of the virtual disk in bytes, or 0 if the layer leaves that to those beneath.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The whole 4 KiB blocks that it has data for: each one's offset on the disk, and in the LSMT file.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u64)> {
        self.extents.iter().filter(|it| !it.is_zeroed()).flat_map(|it| {
            let blocks = it.start.div_ceil(BLOCK)..it.end / BLOCK;
            blocks.map(move |block| (block * BLOCK, it.position + (block * BLOCK - it.start)))
        })
    }

    fn parse(blob: Blob) -> Result<Self, Error> {
        let (blob, _) = zfile::unwrap(tar::unwrap(blob)?)?;
        let (size, extents) = lsmt::read_index(&blob)?;
        Ok(Self { blob, size, extents })
    }
}

/// The LSMT file inside any ZFile and tar. Its index is not read. Errors use `name`.
pub fn unwrap(name: &Path, source: impl Source + 'static) -> Result<Box<dyn Source>, Error> {
    Ok(Box::new(zfile::unwrap(tar::unwrap(Blob::new(name, Arc::new(source))?)?)?.0))
}
