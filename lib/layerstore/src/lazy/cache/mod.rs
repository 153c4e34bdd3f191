//! The chunks on the local disk: `DIR/v1/`, with a file for each.
//!
//! The files are the only truth, and their modification times are the order of use. The writer
//! keeps an index of them in memory, and reserves a file's space there before it creates the file.
//! Other processes only read, and take a file that fails its check for one that is absent.

mod index;

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File, Metadata},
    io,
    ops::Bound,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aenv_fs::unless_missing;
use aenv_oci::digest::CHUNK;
use parking_lot::{Mutex, MutexGuard};

use self::index::Index;
use super::chunk::{self, BlobKey, Key, PAGE};

const VERSION: u32 = 1;
const BLOCK: u64 = PAGE as u64;

/// Why a chunk is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// A reader wants it, or is about to.
    Wanted,
    /// Nobody asked for it. Storing it evicts nothing, and it is the first to go.
    Spare,
}

pub(super) struct Cache {
    dir: PathBuf,
    /// Only the writer has one.
    index: Option<Mutex<Index>>,
}

fn disk_space(file: &Metadata) -> u64 {
    file.blocks() * 512
}

fn list(dir: &Path) -> io::Result<impl Iterator<Item = io::Result<fs::DirEntry>>> {
    Ok(unless_missing(fs::read_dir(dir).map(Some))?.into_iter().flatten())
}

impl Cache {
    pub(super) fn reader(cache_dir: &Path) -> Self {
        Self { dir: cache_dir.join(format!("v{VERSION}")), index: None }
    }

    pub(super) fn writer(cache_dir: &Path, bound: u64) -> io::Result<Self> {
        let mut cache = Self::reader(cache_dir);
        let index = cache.scan(cache_dir).map_err(|cause| {
            io::Error::new(cause.kind(), format!("cannot use the cache {}: {cause}", cache_dir.display()))
        })?;
        cache.index = Some(index.into());
        cache.set_bound(bound);
        Ok(cache)
    }

    fn scan(&self, cache_dir: &Path) -> io::Result<Index> {
        for entry in list(cache_dir)? {
            let version = entry?.file_name().to_str().and_then(|it| it.strip_prefix('v')?.parse().ok());
            if let Some(version) = version.filter(|&version: &u32| version > VERSION) {
                return Err(io::Error::other(format!(
                    "it has version {version}: upgrade aenv, or remove it"
                )));
            }
        }
        let mut index = Index::default();
        index.directory = self.directory_space();
        let now = SystemTime::now();
        for entry in list(&self.dir)? {
            let entry = entry?;
            let file = entry.metadata()?;
            match entry.file_name().to_str().and_then(Key::parse) {
                Some(key) if file.is_file() && file.len() > 0 => {
                    index.insert(key, disk_space(&file), file.modified()?.min(now), UNIX_EPOCH);
                }
                _ if file.is_dir() => fs::remove_dir_all(entry.path())?,
                _ => fs::remove_file(entry.path())?,
            }
        }
        Ok(index)
    }

    pub(super) fn is_writer(&self) -> bool {
        self.index.is_some()
    }

    pub(super) fn lock(&self) -> Option<MutexGuard<'_, Index>> {
        self.index.as_ref().map(Mutex::lock)
    }

    fn path(&self, key: Key) -> PathBuf {
        self.dir.join(key.to_string())
    }

    fn directory_space(&self) -> u64 {
        fs::metadata(&self.dir).map_or(0, |dir| disk_space(&dir))
    }

    pub(super) fn set_bound(&self, bound: u64) {
        let Some(mut index) = self.lock() else { return };
        index.bound = bound;
        while !index.has_room(0) && self.evict(&mut index) {
            MutexGuard::bump(&mut index);
        }
        // A directory keeps the size that it once had.
        if index.entries.is_empty() && index.writing.is_empty() && fs::remove_dir(&self.dir).is_ok() {
            index.directory = 0;
        }
    }

    /// About how many chunks fit.
    pub(super) fn capacity(&self) -> u64 {
        self.lock().map_or(0, |index| index.bound / reservation(CHUNK))
    }

    /// How many more chunks fit without evicting any.
    pub(super) fn room(&self) -> u64 {
        self.lock().map_or(0, |index| index.bound.saturating_sub(index.taken()) / reservation(CHUNK))
    }

    /// Evicts chunks of other blobs than `open`, least recently used first, until `chunks` more fit.
    pub(super) fn make_room(&self, chunks: u64, open: &HashSet<BlobKey>) {
        let Some(mut index) = self.lock() else { return };
        let mut after = Bound::Unbounded;
        while !index.has_room(chunks * reservation(CHUNK)) {
            let mut rest = index.order.range((after, Bound::Unbounded));
            let Some(&(used, key)) = rest.find(|(_, key)| !open.contains(&key.blob)) else { return };
            self.unlink(&mut index, key);
            after = Bound::Excluded((used, key));
            MutexGuard::bump(&mut index);
        }
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.lock().map_or_else(|| self.path(key).exists(), |index| index.entries.contains_key(&key))
    }

    /// Whether all `chunks` of a blob are here, for the first time since one of them was stored.
    pub(super) fn became_whole(&self, blob: BlobKey, chunks: u64) -> bool {
        self.lock().is_some_and(|mut index| index.became_whole(blob, chunks))
    }

    /// Fills `buf` from offset `at` of a chunk of `len` bytes, if it is here and sound.
    pub(super) fn read(&self, key: Key, len: usize, at: usize, buf: &mut [u8]) -> bool {
        let Some(used) = self.lock().map_or(Some(None), |mut index| index.touch(key)) else { return false };
        let file = self.peek(key, len, at, buf);
        if let Some((file, used)) = file.as_ref().zip(used) {
            let _ = file.set_modified(used);
        }
        file.is_some()
    }

    /// Like [`Cache::read`], but it does not count as a use.
    pub(super) fn peek(&self, key: Key, len: usize, at: usize, buf: &mut [u8]) -> Option<File> {
        let path = self.path(key);
        let read = File::open(&path).and_then(|file| chunk::read(&file, key, len, at, buf).map(|()| file));
        let drop_it = |error: &io::Error| {
            if self.remove(key) && error.kind() != io::ErrorKind::NotFound {
                tracing::warn!(path = %path.display(), %error, "dropped a damaged chunk");
            }
        };
        read.inspect_err(drop_it).ok()
    }

    /// Returns whether there was such a chunk to remove.
    pub(super) fn remove(&self, key: Key) -> bool {
        self.lock().is_some_and(|mut index| self.unlink(&mut index, key))
    }

    pub(super) fn remove_blob(&self, blob: BlobKey) {
        let of_blob = |index: &Index| index.entries.keys().filter(|key| key.blob == blob).copied().collect();
        let keys: Vec<Key> = self.lock().map(|index| of_blob(&index)).unwrap_or_default();
        for key in keys {
            self.remove(key);
        }
    }

    /// Under the lock, so that the space is free before anyone counts on it.
    fn unlink(&self, index: &mut Index, key: Key) -> bool {
        let held = index.remove(key);
        if held {
            let _ = fs::remove_file(self.path(key));
        }
        held
    }

    fn evict(&self, index: &mut Index) -> bool {
        index.order.first().copied().is_some_and(|(_, key)| self.unlink(index, key))
    }

    /// Returns whether the chunk is here now. The bound, or the disk above `kept_free`, may have no room for it.
    pub(super) fn put(&self, key: Key, bytes: &[u8], need: Need, kept_free: u64) -> bool {
        let Some(mut index) = self.lock() else { return false };
        if index.entries.contains_key(&key) || index.writing.contains(&key) {
            return index.entries.contains_key(&key);
        }
        let reserved = reservation(bytes.len());
        while !index.has_room(reserved) {
            if need == Need::Spare || !self.evict(&mut index) {
                return false;
            }
        }
        index.reserved += reserved;
        index.writing.insert(key);
        let used = match index.order.first() {
            Some(&(oldest, _)) if need == Need::Spare => oldest - Duration::from_nanos(1),
            _ => index.now(),
        };

        // It stops well short of where guests' writes are held.
        let write = || self.write(key, bytes, used, kept_free.saturating_mul(2));
        let mut written = MutexGuard::unlocked(&mut index, write);
        // On a full disk the cache keeps the size that it has, and still follows what is used.
        if written.as_ref().is_err_and(|it| aenv_fs::is_full(it.kind()))
            && need == Need::Wanted
            && self.evict(&mut index)
        {
            written = MutexGuard::unlocked(&mut index, write);
        }
        index.reserved -= reserved;
        index.writing.remove(&key);
        index.directory = self.directory_space();
        let Ok(cost) = written else { return false };
        index.insert(key, cost, used, used);
        // The bound may have been lowered meanwhile.
        while !index.has_room(0) && self.evict(&mut index) {}
        index.entries.contains_key(&key)
    }

    /// Returns the file's disk space. A failure leaves no file.
    fn write(&self, key: Key, bytes: &[u8], used: SystemTime, kept_free: u64) -> io::Result<u64> {
        let path = self.path(key);
        let write = || {
            let file = File::create(&path).or_else(|_| {
                DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
                File::create(&path)
            })?;
            if aenv_fs::space(&self.dir)?.free < kept_free {
                return Err(io::ErrorKind::StorageFull.into());
            }
            chunk::write(&file, key, bytes)?;
            file.set_modified(used)?;
            // Some file systems count a file's blocks only once they are written back.
            Ok(disk_space(&file.metadata()?).max(chunk::file_len(bytes.len()).next_multiple_of(BLOCK)))
        };
        write().inspect_err(|error: &io::Error| {
            tracing::debug!(path = %path.display(), %error, "cannot cache a chunk");
            let _ = fs::remove_file(&path);
        })
    }
}

/// A chunk's file, and a block for its entry in the directory or its list of extents.
fn reservation(len: usize) -> u64 {
    chunk::file_len(len).next_multiple_of(BLOCK) + BLOCK
}
