//! What a path in a commit holds, with each file hashed once.
//!
//! A file's digest is kept in an extended attribute, which follows its hard links and outlives the
//! node. Where the filesystem has none, it is kept in memory.

use std::{
    fs::{File, Metadata},
    io::{self, Seek},
    os::unix::fs::MetadataExt,
    path::Path,
    time::Duration,
};

use aenv_oci::digest::{ChunkHashes, measure};
use rustix::fs::XattrFlags;

use super::snapshot::{Layer, Stored, digest_of};
use crate::{Pointer, memo::Memo};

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

/// By device, inode and [`stamp`].
pub(super) struct Sources(pub(super) Memo<(u64, u64, String), Stored>);

impl Sources {
    /// Blocks.
    pub(super) fn read(&self, path: &Path) -> io::Result<Source> {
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
                    let (stored, chunks) = self.hash(&file)?;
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
    ) -> io::Result<Option<(File, ChunkHashes)>> {
        let mut file = File::open(path)?;
        if Pointer::from_reader(&file)?.is_some() {
            return Ok(None);
        }
        let (found, chunks) = match (self.recall(&file)?, chunks) {
            (Some(found), Some(chunks)) => (found, chunks),
            _ => self.hash(&file)?,
        };
        if found != stored {
            return Err(io::Error::other("it has changed since it was hashed"));
        }
        file.rewind()?;
        Ok(Some((file, chunks)))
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
                size: stat.len(),
                chunks: Some(chunks.parse().ok()?),
            })
        };
        Ok(from_attribute().or_else(|| self.0.get(&(stat.dev(), stat.ino(), stamp(&stat)))))
    }

    fn hash(&self, mut file: &File) -> io::Result<(Stored, ChunkHashes)> {
        let stat = file.metadata()?;
        file.rewind()?;
        let blob = measure(file)?;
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
