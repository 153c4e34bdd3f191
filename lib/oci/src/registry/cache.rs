//! The manifests and configs that have been fetched, and what names last meant, on disk.
//!
//! ```text
//! HASH(repository)/HEX                  a manifest, an index or a config that the repository gave
//! HASH(caller, repository)/HASH(name)   the digest that it gave that caller for a name, or `absent`
//! ```
//!
//! Access to a registry is by repository. So a document serves only the repository that it came
//! from, and a caller gets at it only by a name that the registry has answered for that caller.
//!
//! Nothing is synced, and no failure is reported: what is damaged or missing is fetched again.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use bytes::Bytes;
use tempfile::NamedTempFile;

use super::Repository;
use crate::Digest;

const CAPACITY: u64 = 256 << 20;
const BLOCK: u64 = 4096;
const ABSENT: &str = "absent";

/// A name in a repository, as one caller has asked for it.
#[derive(Clone)]
pub(super) struct Name {
    pub(super) caller: Digest,
    pub(super) repository: Repository,
    pub(super) text: String,
}

pub(super) enum Meaning {
    Document(Bytes),
    /// A search went on to another registry.
    Absent,
}

pub(super) struct ManifestCache {
    root: PathBuf,
    capacity: u64,
    /// The bytes written since it was last trimmed.
    added: AtomicU64,
}

fn hash(text: &str) -> String {
    Digest::of(text.as_bytes()).hex()
}

impl ManifestCache {
    pub(super) fn new(root: PathBuf) -> Self {
        Self { root, capacity: CAPACITY, added: CAPACITY.into() }
    }

    fn documents(&self, repository: &Repository) -> PathBuf {
        self.root.join(hash(&repository.to_string()))
    }

    fn names(&self, name: &Name) -> PathBuf {
        self.root.join(hash(&format!("{} {}", name.caller, name.repository)))
    }

    pub(super) fn has_documents(&self, repository: &Repository) -> bool {
        self.documents(repository).exists()
    }

    pub(super) fn document(&self, repository: &Repository, digest: Digest, limit: usize) -> Option<Bytes> {
        let bytes = read(&self.documents(repository).join(digest.hex()), limit).ok()?;
        (Digest::of(&bytes) == digest).then(|| bytes.into())
    }

    pub(super) fn add_document(&self, repository: &Repository, bytes: &[u8]) {
        self.write(&self.documents(repository), &Digest::of(bytes).hex(), bytes);
    }

    /// Nothing, if the document that it meant is not here.
    pub(super) fn meaning(&self, name: &Name, limit: usize) -> Option<Meaning> {
        match str::from_utf8(&read(&self.names(name).join(hash(&name.text)), 128).ok()?).ok()? {
            ABSENT => Some(Meaning::Absent),
            digest => self.document(&name.repository, digest.parse().ok()?, limit).map(Meaning::Document),
        }
    }

    pub(super) fn remember(&self, name: &Name, meaning: Option<Digest>) {
        let text = meaning.map_or(ABSENT.into(), |digest| digest.to_string());
        let (directory, file) = (self.names(name), hash(&name.text));
        if !read(&directory.join(&file), 128).is_ok_and(|known| known == text.as_bytes()) {
            self.write(&directory, &file, text.as_bytes());
        }
    }

    /// Forgets what `name` meant, or with `whole_repository` every image that its caller was given there.
    pub(super) fn forget(&self, name: &Name, whole_repository: bool) {
        let own = self.names(name).join(hash(&name.text));
        let paths = if whole_repository { paths_in(&self.names(name)) } else { vec![own] };
        for path in paths {
            if !read(&path, 128).is_ok_and(|known| known == ABSENT.as_bytes()) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn write(&self, directory: &Path, file: &str, bytes: &[u8]) {
        let path = directory.join(file);
        let write = || {
            fs::create_dir_all(directory)?;
            let mut draft = NamedTempFile::new_in(directory)?;
            draft.write_all(bytes)?;
            io::Result::Ok(draft.persist(&path)?)
        };
        if write().is_err() {
            // What it held is out of date.
            let _ = fs::remove_file(&path);
        }
        if self.added.fetch_add(bytes.len() as u64 + BLOCK, Relaxed) >= self.capacity / 16 {
            self.added.store(0, Relaxed);
            self.trim();
        }
    }

    /// Keeps the files that were used last.
    fn trim(&self) {
        let files = paths_in(&self.root).into_iter().flat_map(|directory| paths_in(&directory));
        let mut files = Vec::from_iter(files.filter_map(|path| Some((path.metadata().ok()?, path))));
        files.sort_by_key(|(stat, _)| std::cmp::Reverse(stat.modified().ok()));
        let mut bytes = 0;
        for (stat, path) in files {
            bytes += stat.size().next_multiple_of(BLOCK);
            if bytes > self.capacity {
                let _ = fs::remove_file(&path);
                let _ = path.parent().map(fs::remove_dir);
            }
        }
    }
}

fn paths_in(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Counts as a use.
fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let _ = file.set_modified(SystemTime::now());
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_stays_and_the_rest_is_bounded() {
        let (dir, repository) = (tempfile::tempdir().unwrap(), Repository::parse("r.test/a").unwrap());
        let cache = ManifestCache { capacity: 8 * BLOCK, ..ManifestCache::new(dir.path().into()) };
        cache.add_document(&repository, b"used");
        for number in 0..50u8 {
            cache.add_document(&repository, &[number]);
            assert!(cache.document(&repository, Digest::of(b"used"), 4).is_some());
        }
        assert_eq!(paths_in(&cache.documents(&repository)).len(), 8);
    }
}
