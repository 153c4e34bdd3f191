use std::fs::{self, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::extent::{BLOCK, Extent, SECTOR, in_memory, push_joined};
use crate::lsmt::{self, Label};
use crate::{Error, write_back};

const BATCH: usize = 1 << 20;
/// Write-back starts in steps of this many bytes, so that the caller's fsync finds little to do.
const WRITE_BACK_STEP: u64 = 8 << 20;
const FLUSH_STEP: u64 = 2 * WRITE_BACK_STEP;

/// A file that takes its name only when it is complete, and is removed otherwise.
#[derive(Debug)]
pub(crate) struct Draft {
    pub(crate) path: PathBuf,
    file: NamedTempFile,
}

impl Draft {
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let create = || {
            // The final rename would replace a device node as readily as a file.
            if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
                return Err(io::Error::other("it exists and is not a regular file"));
            }
            tempfile::Builder::new()
                .prefix(".")
                .suffix(".tmp")
                .permissions(Permissions::from_mode(0o644))
                .tempfile_in(path.parent().ok_or(io::ErrorKind::InvalidFilename)?)
        };
        Ok(Self { path: path.into(), file: create().map_err(Error::create(path))? })
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        self.file.as_file().write_all_at(bytes, offset).map_err(Error::write(&self.path, offset))
    }

    /// Like [`Draft::write_at`], for a large file that is written from start to end.
    pub(crate) fn stream_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        self.write_at(bytes, offset)?;
        if ends_a_step(WRITE_BACK_STEP, bytes, offset) {
            write_back::start(self.file.as_file());
        }
        Ok(())
    }

    /// Like [`Draft::stream_at`], for work that nobody waits for. It is flushed as it goes, so that
    /// no other file's fsync finds much of it in the drive's cache.
    pub(crate) fn trickle_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        if !ends_a_step(FLUSH_STEP, bytes, offset) {
            return self.stream_at(bytes, offset);
        }
        self.write_at(bytes, offset)?;
        self.file.as_file().sync_data().map_err(Error::write(&self.path, offset))
    }

    pub(crate) fn publish(self, len: u64) -> Result<(), Error> {
        self.file.as_file().set_len(len).map_err(Error::write(&self.path, len))?;
        let renamed = self.file.persist(&self.path);
        renamed.map(drop).map_err(|failure| Error::publish(&self.path)(failure.error))
    }
}

fn ends_a_step(step: u64, bytes: &[u8], offset: u64) -> bool {
    offset / step != (offset + bytes.len() as u64) / step
}

/// Writes a new layer from ranges given in ascending order.
///
/// The layer appears under its name in [`finish`](Self::finish); a writer dropped before that
/// leaves nothing behind. A call that fails records nothing, and may be repeated.
#[derive(Debug)]
pub struct LayerWriter {
    draft: Draft,
    size: u64,
    extents: Vec<Extent>,
    /// Data that belongs at `stored` in the file.
    batch: Vec<u8>,
    stored: u64,
}

impl LayerWriter {
    /// Starts a layer for a disk of `virtual_size` bytes, a multiple of 512.
    pub fn create(path: impl AsRef<Path>, virtual_size: u64) -> Result<Self, Error> {
        lsmt::check_size(path.as_ref(), virtual_size)?;
        Ok(Self {
            draft: Draft::create(path.as_ref())?,
            size: virtual_size,
            extents: Vec::new(),
            batch: Vec::new(),
            stored: lsmt::LABEL_LEN,
        })
    }

    /// Stores `data`, zeros included. Its offset and length are multiples of 512.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let Some(range) = self.check(offset, data.len() as u64)? else {
            return Ok(());
        };
        // A block of the disk is one block of the file, and so one page of the host's cache.
        let padding = offset.wrapping_sub(self.end()) % BLOCK;
        self.batch.resize(self.batch.len() + in_memory(padding), 0);
        let position = self.end();
        // Batches end at round offsets, where the kernel can cache them in large pages.
        if in_memory(self.stored % BATCH as u64) + self.batch.len() + data.len() > BATCH {
            self.store_batch()?;
        }
        if data.len() >= BATCH / 4 {
            self.store_batch()?;
            self.draft.stream_at(data, position)?;
            self.stored += data.len() as u64;
        } else {
            self.batch.extend_from_slice(data);
        }
        push_joined(&mut self.extents, Extent::data(range, position));
        Ok(())
    }

    /// Records a range that reads as zeros and hides the layers beneath. It takes no space.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<(), Error> {
        if let Some(range) = self.check(offset, len)? {
            push_joined(&mut self.extents, Extent::zeroed(range));
        }
        Ok(())
    }

    /// Completes the layer and gives it its name. Making it durable is up to the caller.
    pub fn finish(mut self) -> Result<(), Error> {
        self.store_batch()?;
        let header = Label::header(lsmt::DATA_FILE | lsmt::SEALED, self.size);
        let position = self.stored.next_multiple_of(BLOCK);
        let ending = header.encode_ending(&self.extents, position);
        self.draft.write_at(&header.encode(), 0)?;
        self.draft.write_at(&ending, position)?;
        self.draft.publish(position + ending.len() as u64)
    }

    fn check(&self, offset: u64, len: u64) -> Result<Option<Range<u64>>, Error> {
        let problem = if !(offset | len).is_multiple_of(SECTOR) {
            "offset and length must be multiples of 512"
        } else if offset.saturating_add(len) > self.size {
            "the range ends past the end of the disk"
        } else if self.extents.last().is_some_and(|last| offset < last.end) {
            "ranges must come in ascending order"
        } else {
            return Ok((len > 0).then_some(offset..offset + len));
        };
        Err(Error::Range { path: self.draft.path.clone(), offset, len, problem })
    }

    fn end(&self) -> u64 {
        self.stored + self.batch.len() as u64
    }

    fn store_batch(&mut self) -> Result<(), Error> {
        self.draft.stream_at(&self.batch, self.stored)?;
        self.stored += self.batch.len() as u64;
        self.batch.clear();
        Ok(())
    }
}
