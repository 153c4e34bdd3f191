//! The disk beneath the filesystem: the parents' blocks, and the layer that takes the changes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_overlaybd::{Disk, Stack};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{BLOCK, BLOCK_LEN, Block, ZEROS};
use crate::convert::error::{ConvertError, Result};
use crate::convert::limits;

/// How many blocks of metadata stay in memory.
const CACHED: usize = 4096;
/// File data is written in pieces of about this many bytes.
const BATCH: usize = 1 << 20;

struct Cached {
    bytes: Box<Block>,
    changed: bool,
}

pub(super) struct Blocks {
    disk: Disk,
    scratch: TempDir,
    output: PathBuf,
    /// The size that the parents state.
    pub(super) inherited_size: u64,
    cache: BTreeMap<u64, Cached>,
    /// File data that belongs at block `batch_start`. It is never read back.
    batch: Vec<u8>,
    batch_start: u64,
    /// What names the layer: its metadata, and the places and checksums of its files' data.
    written: Sha256,
}

impl Blocks {
    pub(super) fn open(parents: &[PathBuf], output: &Path) -> Result<Self> {
        let stack = Stack::open(parents)?;
        let beside = output.parent().unwrap_or(Path::new("."));
        let scratch = tempfile::Builder::new().prefix(".").suffix(".tmp").tempdir_in(beside);
        let scratch = scratch.map_err(|cause| ConvertError::Output { path: output.into(), cause })?;
        Ok(Self {
            inherited_size: stack.size(),
            disk: Disk::create(Arc::new(stack), &scratch.path().join("upper"), limits::SIZE)?.dense(),
            scratch,
            output: output.into(),
            cache: BTreeMap::new(),
            batch: Vec::new(),
            batch_start: 0,
            written: Sha256::new(),
        })
    }

    pub(super) fn read(&mut self, number: u64) -> Result<&Block> {
        Ok(&self.cached(number)?.bytes)
    }

    pub(super) fn edit(&mut self, number: u64) -> Result<&mut Block> {
        let cached = self.cached(number)?;
        cached.changed = true;
        Ok(&mut cached.bytes)
    }

    pub(super) fn replace(&mut self, number: u64, bytes: Block) -> Result<()> {
        self.make_room()?;
        self.cache.insert(number, Cached { bytes: Box::new(bytes), changed: true });
        Ok(())
    }

    pub(super) fn write_data(&mut self, number: u64, bytes: &Block) -> Result<()> {
        if self.batch.len() >= BATCH || number != self.batch_start + (self.batch.len() / BLOCK_LEN) as u64 {
            self.store_batch()?;
            self.batch_start = number;
        }
        self.batch.extend_from_slice(bytes);
        Ok(())
    }

    /// Finishes the layer as that of a disk of `size` bytes.
    pub(super) fn publish(mut self, size: u64) -> Result<()> {
        self.store_batch()?;
        self.store_cache()?;
        let sealed = self.scratch.path().join("layer");
        self.disk.seal(&sealed)?;
        let identity = *self.written.finalize().first_chunk().expect("SHA-256 is longer");
        aenv_overlaybd::restate(&sealed, size, identity)?;
        let published = fs::set_permissions(&sealed, Permissions::from_mode(0o644))
            .and_then(|()| fs::rename(&sealed, &self.output));
        published.map_err(|cause| ConvertError::Output { path: self.output.clone(), cause })
    }

    fn cached(&mut self, number: u64) -> Result<&mut Cached> {
        if !self.cache.contains_key(&number) {
            self.make_room()?;
            let mut bytes = Box::new(ZEROS);
            self.disk.read_at(&mut bytes[..], number * BLOCK)?;
            self.cache.insert(number, Cached { bytes, changed: false });
        }
        Ok(self.cache.get_mut(&number).expect("it was just inserted"))
    }

    fn make_room(&mut self) -> Result<()> {
        if self.cache.len() >= CACHED { self.store_cache() } else { Ok(()) }
    }

    /// Only blocks that really differ reach the layer, so callers may rewrite whole structures.
    fn store_cache(&mut self) -> Result<()> {
        let mut stored = ZEROS;
        for (number, cached) in std::mem::take(&mut self.cache).into_iter().filter(|(_, it)| it.changed) {
            self.disk.read_at(&mut stored, number * BLOCK)?;
            self.written.update(number.to_le_bytes());
            self.written.update(&cached.bytes[..]);
            match *cached.bytes {
                bytes if bytes == stored => {}
                bytes if bytes == ZEROS => self.disk.discard(number * BLOCK, BLOCK)?,
                bytes => self.disk.write_at(&bytes, number * BLOCK)?,
            }
        }
        Ok(())
    }

    fn store_batch(&mut self) -> Result<()> {
        self.disk.write_at(&self.batch, self.batch_start * BLOCK)?;
        self.written.update(self.batch_start.to_le_bytes());
        self.written.update(crc32c::crc32c(&self.batch).to_le_bytes());
        self.disk.write_back();
        self.batch.clear();
        Ok(())
    }
}
