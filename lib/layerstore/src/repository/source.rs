//! What a path in a commit holds, with each file hashed once.
//!
//! A file's digest is kept in an extended attribute, which follows its hard links and outlives the
//! node. Where the filesystem has none, it is kept in memory. A packed file counts as what it reads as.

use std::{
    fs::{File, Metadata},
    io::{self, Seek},
    os::unix::fs::MetadataExt,
    path::Path,
    time::Duration,
};

use aenv_oci::digest::{ChunkHashes, measure};
use rustix::fs::XattrFlags;

use super::{
    packed::Packing,
    snapshot::{Layer, Stored, digest_of},
};
use crate::{
    Pointer,
    memo::Memo,
    packed::{Packed, unpacked_size},
};

/// `1 SIZE SECONDS.NANOSECONDS DIGEST CHUNKS_DIGEST`, with the time of the last write.
pub(super) const ATTRIBUTE: &str = "user.aenv.digest";
/// Within a tick of the filesystem's clock, a new file may get the number and time of a deleted one.
const COARSEST_TICK: Duration = Duration::from_secs(1);

/// A path, as it was at one moment. It is not kept open: a commit may have thousands.
pub(super) struct Source {
    pub(super) layer: Layer,
    /// If the file was hashed just now.
    pub(super) chunks: Option<ChunkHashes>,
}

/// What is stored for a layer.
pub(super) struct Upload {
    pub(super) file: File,
    pub(super) chunks: ChunkHashes,
    pub(super) is_packed: bool,
}

/// By device, inode and [`stamp`].
pub(super) struct Sources(pub(super) Memo<(u64, u64, String), Stored>);

impl Sources {
    /// Blocks.
    pub(super) fn read(&self, path: &Path, packing: &Packing) -> io::Result<Source> {
        let file = File::open(path)?;
        Ok(match Pointer::from_reader(&file)? {
            Some(pointer) if pointer.is_in_repository() => {
                let chunks = pointer.chunks.as_ref().map(digest_of);
                let stored = Stored { digest: pointer.digest, size: pointer.size, chunks };
                Source { layer: Layer::Stored(stored), chunks: None }
            }
            Some(pointer) => Source { layer: Layer::Remote(pointer), chunks: None },
            None => match self.recall(&file)? {
                Some(stored) => Source { layer: Layer::Stored(stored), chunks: None },
                None => {
                    let (stored, chunks) = self.hash(path, &file, packing)?;
                    Source { layer: Layer::Stored(stored), chunks: Some(chunks) }
                }
            },
        })
    }

    /// Opens `path` to upload it as `stored`. Returns nothing if it is a pointer by now. Blocks.
    pub(super) fn reopen(
        &self,
        path: &Path,
        stored: Stored,
        chunks: Option<ChunkHashes>,
        packing: &Packing,
    ) -> io::Result<Option<Upload>> {
        let mut file = File::open(path)?;
        if Pointer::from_reader(&file)?.is_some() {
            return Ok(None);
        }
        let (found, chunks) = match (self.recall(&file)?, chunks) {
            (Some(found), Some(chunks)) => (found, chunks),
            _ => self.hash(path, &file, packing)?,
        };
        if found != stored {
            return Err(io::Error::other("it has changed since it was hashed"));
        }
        let is_packed = unpacked_size(&file)?.is_some();
        if is_packed && !packing.is_own() {
            let packed = Packed::open(path, file, packing.remotes())?;
            file = tempfile::tempfile_in(path.parent().ok_or(io::ErrorKind::InvalidFilename)?)?;
            io::copy(&mut io::BufReader::with_capacity(1 << 20, packed.reader()), &mut file)?;
        }
        file.rewind()?;
        Ok(Some(Upload { file, chunks, is_packed: is_packed && packing.is_own() }))
    }

    fn recall(&self, file: &File) -> io::Result<Option<Stored>> {
        let stat = file.metadata()?;
        let from_attribute = || {
            let mut value = [0; 256];
            let len = rustix::fs::fgetxattr(file, ATTRIBUTE, &mut value).ok()?;
            let digests = str::from_utf8(&value[..len]).ok()?.strip_prefix(&stamp(&stat))?;
            let (digest, chunks) = digests.split_once(' ')?;
            Some(Stored {
                digest: digest.parse().ok()?,
                size: unpacked_size(file).ok()?.unwrap_or(stat.len()),
                chunks: Some(chunks.parse().ok()?),
            })
        };
        Ok(from_attribute().or_else(|| self.0.get(&(stat.dev(), stat.ino(), stamp(&stat)))))
    }

    fn hash(&self, path: &Path, mut file: &File, packing: &Packing) -> io::Result<(Stored, ChunkHashes)> {
        let stat = file.metadata()?;
        file.rewind()?;
        let blob = match unpacked_size(file)? {
            Some(_) => measure(Packed::open(path, file.try_clone()?, packing.remotes())?.reader())?,
            None => measure(file)?,
        };
        if stamp(&file.metadata()?) != stamp(&stat) {
            return Err(io::Error::other("it changed while it was being hashed"));
        }
        let chunks = digest_of(&blob.chunks);
        let stored = Stored { digest: blob.digest, size: blob.size, chunks: Some(chunks) };
        let value = format!("{}{} {chunks}", stamp(&stat), blob.digest);
        if rustix::fs::fsetxattr(file, ATTRIBUTE, value.as_bytes(), XattrFlags::empty()).is_err()
            && stat.modified()?.elapsed().is_ok_and(|age| age > COARSEST_TICK)
        {
            self.0.insert((stat.dev(), stat.ino(), stamp(&stat)), stored, 1);
        }
        Ok((stored, blob.chunks))
    }
}

fn stamp(stat: &Metadata) -> String {
    format!("1 {} {}.{:09} ", stat.len(), stat.mtime(), stat.mtime_nsec())
}
