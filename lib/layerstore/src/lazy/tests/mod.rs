//! Pointers read through the real registry client, from an origin that the tests control.

mod cache;
mod fetching;
mod origin;
mod peers;

use std::{fs, os::unix::fs::MetadataExt, time::Instant};

use aenv_oci::digest::{CHUNK, measure};
use aenv_overlaybd::Source;
use tempfile::TempDir;

use self::origin::{Registry, Reply};
use super::*;
use crate::pointer::Origin;

impl Lazy {
    /// The raw bytes of the blob that `path` points to.
    fn source(&self, path: &Path) -> Result<Remote, Error> {
        let LayerFile { file, pointer, .. } = LayerFile::open(path)?;
        Ok(Remote::open(&self.0, pointer.expect("it is a pointer"), file))
    }
}

struct Fixture {
    blob: Arc<Vec<u8>>,
    registry: Registry,
    /// Pointers to the blob, with and without chunk hashes.
    ours: PathBuf,
    foreign: PathBuf,
    access: Access,
    dir: TempDir,
}

/// Of a tree whose files may come and go meanwhile.
fn disk_space(path: &Path) -> u64 {
    let inside = fs::read_dir(path).into_iter().flatten().map(|entry| disk_space(&entry.unwrap().path()));
    path.symlink_metadata().map_or(0, |file| file.blocks() * 512) + inside.sum::<u64>()
}

/// Bytes that do not compress within a block of ZFile, and differ in every page.
fn noise(len: usize) -> Vec<u8> {
    let mut period = vec![0; 100_003];
    fastrand::Rng::with_seed(1).fill(&mut period);
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

impl Fixture {
    /// The last chunk is short, and ends inside a page.
    fn with_chunks(chunks: usize) -> Self {
        Self::of(noise(chunks * CHUNK - 5000))
    }

    fn of(blob: Vec<u8>) -> Self {
        let (blob, dir) = (Arc::new(blob), TempDir::new().unwrap());
        let registry = Registry::start(blob.clone());
        let measured = measure(&blob[..]).unwrap();
        let [ours, foreign] = [("ours", Some(measured.chunks)), ("foreign", None)].map(|(name, hashes)| {
            let (origin, path) =
                (Origin::Registry(format!("{}/image", registry.address)), dir.path().join(name));
            Pointer::new(measured.digest, measured.size, origin, hashes).write(&path).unwrap();
            path
        });
        let access =
            Access { cache_dir: dir.path().join("cache"), cache_bytes: 1 << 30, ..Access::default() };
        Self { blob, registry, ours, foreign, access, dir }
    }

    fn caching(&self) -> Lazy {
        Lazy::caching(self.access.clone()).unwrap()
    }

    fn impatient(&self) -> Lazy {
        let cache = Cache::writer(&self.access.cache_dir, self.access.cache_bytes).unwrap();
        Lazy::new(self.access.clone(), cache, Duration::from_millis(500))
    }

    #[track_caller]
    fn check(&self, source: &dyn Source, offset: usize, len: usize) {
        let mut found = vec![0xee; len.min(self.blob.len() - offset)];
        source.read_into(&mut found, offset as u64).unwrap();
        assert!(found == self.blob[offset..][..found.len()], "wrong bytes at {offset}");
    }

    #[track_caller]
    fn check_all(&self, source: &dyn Source) {
        (0..self.blob.len()).step_by(100_000).for_each(|offset| self.check(source, offset, 100_000));
    }

    /// Reads a little of each of `chunks`. Returns how many requests that took.
    #[track_caller]
    fn touch(&self, source: &dyn Source, chunks: &[usize]) -> usize {
        let before = self.registry.requests();
        chunks.iter().for_each(|index| self.check(source, index * CHUNK + 4000, 200));
        self.registry.requests() - before
    }

    fn cache_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.access.cache_dir.join("v1")).into_iter().flatten();
        let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }

    fn cached_bytes(&self) -> u64 {
        disk_space(&self.access.cache_dir)
    }
}

/// A bound with room for exactly `chunks`.
fn room_for(chunks: u64) -> u64 {
    chunks * (CHUNK as u64 + 4096) + (128 << 10)
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "the condition never came true");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Waits until no thread works for `lazy`, whose layers must be closed.
fn wait_until_at_rest(lazy: &Lazy) {
    wait_until(|| Arc::strong_count(&lazy.0) == 1);
}
