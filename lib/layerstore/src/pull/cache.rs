//! The layers that pulls have produced, on disk.
//!
//! ```text
//! entries/KEY/layer     a layer or a pointer. The node hard-links it, so it is never written again
//! entries/KEY/record    its digest and depth, as JSON. Its mtime is the entry's last use
//! scratch/              unfinished work
//! ```
//!
//! An entry is built in `scratch/` and renamed into place, and leaves the same way.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::SystemTime,
};

use aenv_fs::unless_missing;
use aenv_oci::{
    Digest,
    image::{Cause, Hashing, PullError},
};
use aenv_overlaybd::Layer;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::OwnedMutexGuard;

use crate::Pointer;

const VERSION: u64 = 1;
const LAYER: &str = "layer";
const RECORD: &str = "record";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct EntryInfo {
    version: u64,
    digest: Digest,
    /// How many layers are beneath it.
    depth: usize,
}

/// While one exists its entry is not trimmed. Whoever locks it may check or replace the entry.
type Pin = Arc<tokio::sync::Mutex<()>>;

/// The sole right to check or make one entry.
pub(super) struct Claim {
    key: String,
    guard: OwnedMutexGuard<()>,
    /// One time for all of an image's layers, so that no parent looks older than its child.
    used: SystemTime,
}

/// A sound entry, which stays while this lives.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) path: PathBuf,
    /// What the layer states. Absent for a pointer.
    pub(super) disk_bytes: Option<u64>,
    _pin: Pin,
}

pub(super) struct Cache {
    entries: PathBuf,
    scratch: PathBuf,
    pins: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// The size and mtime that each layer had when this process last hashed it.
    hashed: Mutex<HashMap<String, (u64, SystemTime)>>,
}

struct Listed {
    key: String,
    bytes: u64,
    used: SystemTime,
}

impl Cache {
    pub(super) fn open(dir: &Path) -> Result<Self, PullError> {
        let (entries, scratch) = (dir.join("entries"), dir.join("scratch"));
        unless_missing(fs::remove_dir_all(&scratch)).map_err(PullError::disk("clear", &scratch))?;
        for dir in [&entries, &scratch] {
            fs::create_dir_all(dir).map_err(PullError::disk("create", dir))?;
        }
        Ok(Self { entries, scratch, pins: Mutex::default(), hashed: Mutex::default() })
    }

    pub(super) fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub(super) fn workspace(&self) -> Result<TempDir, PullError> {
        TempDir::with_prefix_in("", &self.scratch).map_err(PullError::disk("write in", &self.scratch))
    }

    pub(super) async fn claim(&self, key: String, used: SystemTime) -> Arc<Claim> {
        let pin = {
            let mut pins = self.pins.lock();
            if pins.len() == pins.capacity() {
                pins.retain(|_, pin| pin.strong_count() > 0);
            }
            let pin = pins.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            pins.insert(key.clone(), Arc::downgrade(&pin));
            pin
        };
        Arc::new(Claim { key, guard: pin.lock_owned().await, used })
    }

    /// The claimed entry, unless it is absent or damaged.
    pub(super) fn find(&self, claim: &Claim) -> Result<Option<Entry>, PullError> {
        let dir = self.entries.join(&claim.key);
        if !dir.exists() {
            return Ok(None);
        }
        let checked =
            read_record(&dir)?.ok_or_else(|| io::Error::other("its record is damaged")).and_then(|record| {
                let path = dir.join(LAYER);
                let stamp = stamp(&path)?;
                if self.hashed.lock().get(&claim.key) != Some(&stamp) && hash(&path)? != record.digest {
                    return Err(io::Error::other("it does not have the digest that was recorded"));
                }
                self.hashed.lock().insert(claim.key.clone(), stamp);
                Ok(self.entry(claim, inspect(&path).map_err(io::Error::other)?))
            });
        let warn =
            |error: &io::Error| tracing::warn!(entry = %dir.display(), %error, "replacing a cached layer");
        Ok(checked.inspect_err(warn).ok())
    }

    /// Has `make` write the claimed entry's file, and publishes it.
    pub(super) fn insert(
        &self,
        claim: &Claim,
        depth: usize,
        make: impl FnOnce(&Path) -> Result<(), PullError>,
    ) -> Result<Entry, PullError> {
        let workspace = self.workspace()?;
        let (staged, dir) = (workspace.path().join("entry"), self.entries.join(&claim.key));
        let path = staged.join(LAYER);
        fs::create_dir(&staged).map_err(PullError::disk("create", &staged))?;
        make(&path)?;
        let disk_bytes = inspect(&path)?;
        let publish = || {
            let record = EntryInfo { version: VERSION, digest: hash(&path)?, depth };
            let mut file = File::create_new(staged.join(RECORD))?;
            file.write_all(&serde_json::to_vec(&record)?)?;
            file.set_modified(claim.used)?;
            file.sync_all()?;
            File::open(&path)?.sync_all()?;
            File::open(&staged)?.sync_all()?;
            self.hashed.lock().insert(claim.key.clone(), stamp(&path)?);
            unless_missing(fs::rename(&dir, workspace.path().join("replaced")))?;
            fs::rename(&staged, &dir)?;
            File::open(&self.entries)?.sync_all()?;
            Ok(self.entry(claim, disk_bytes))
        };
        publish().map_err(PullError::disk("write", &dir))
    }

    fn entry(&self, claim: &Claim, disk_bytes: Option<u64>) -> Entry {
        let dir = self.entries.join(&claim.key);
        // If this fails, the entry is only trimmed sooner.
        let _ = File::open(dir.join(RECORD))
            .and_then(|file| file.set_modified(file.metadata()?.modified()?.max(claim.used)));
        let pin = OwnedMutexGuard::mutex(&claim.guard).clone();
        Entry { path: dir.join(LAYER), disk_bytes, _pin: pin }
    }

    /// The entries that no pull holds, and whose layers are linked nowhere else.
    fn unused(&self) -> io::Result<Vec<Listed>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(&self.entries)? {
            let entry = entry?;
            let key = entry.file_name().to_string_lossy().into_owned();
            let is_pinned = self.pins.lock().get(&key).is_some_and(|pin| pin.strong_count() > 0);
            let [layer, record] = [LAYER, RECORD].map(|name| entry.path().join(name).metadata().ok());
            if is_pinned || layer.as_ref().is_some_and(|it| it.nlink() != 1) {
                continue;
            }
            all.push(Listed {
                key,
                bytes: layer.iter().chain(&record).map(|it| it.blocks() * 512).sum(),
                used: record.and_then(|it| it.modified().ok()).unwrap_or(SystemTime::UNIX_EPOCH),
            });
        }
        Ok(all)
    }

    pub(super) fn trim(&self, most_unused_bytes: u64) -> io::Result<()> {
        let unused = self.unused()?;
        let mut bytes: u64 = unused.iter().map(|it| it.bytes).sum();
        if bytes <= most_unused_bytes {
            return Ok(());
        }
        // A newer version's entries are left alone.
        let with_depth = |it: Listed| {
            let record = read_record(&self.entries.join(&it.key)).ok()?;
            Some((it.used, Reverse(record.map_or(0, |record| record.depth)), it.key, it.bytes))
        };
        let mut unused: Vec<_> = unused.into_iter().filter_map(with_depth).collect();
        unused.sort();
        for (_, _, key, size) in unused {
            if bytes <= most_unused_bytes {
                break;
            }
            // Renaming needs no free block, so this works on a full disk.
            let (dir, grave) = (self.entries.join(&key), self.scratch.join(&key));
            let pins = self.pins.lock();
            let is_linked = dir.join(LAYER).metadata().is_ok_and(|it| it.nlink() > 1);
            if !is_linked && pins.get(&key).is_none_or(|pin| pin.strong_count() == 0) {
                unless_missing(fs::rename(&dir, &grave))?;
                self.hashed.lock().remove(&key);
                drop(pins);
                unless_missing(fs::remove_dir_all(&grave))?;
            }
            bytes -= size;
        }
        Ok(())
    }
}

/// `None` if it is damaged.
fn read_record(dir: &Path) -> Result<Option<EntryInfo>, PullError> {
    let read = |file: File| serde_json::from_reader(BufReader::new(file.take(64 << 10))).ok();
    let value: serde_json::Value = File::open(dir.join(RECORD)).ok().and_then(read).unwrap_or_default();
    if value["version"].as_u64().is_some_and(|version| version > VERSION) {
        return Err(Cause::NewerCache(dir.into()).into());
    }
    Ok(serde_json::from_value(value).ok())
}

/// Checks a file's structure, and gives its disk's size unless it is a pointer.
fn inspect(path: &Path) -> Result<Option<u64>, PullError> {
    match Pointer::read(path).map_err(PullError::disk("read", path))? {
        Some(_) => Ok(None),
        None => {
            refuse_packed(path)?;
            Ok(Some(Layer::open(path)?.size()))
        }
    }
}

/// A tar file begins with a name, so one can pose as a packed file, which could refer to any layer.
fn refuse_packed(path: &Path) -> Result<(), PullError> {
    let size = File::open(path).and_then(|file| crate::packed::unpacked_size(&file));
    match size.map_err(PullError::disk("read", path))? {
        Some(_) => Err(PullError::invalid(path.display(), "it poses as one of a node's packed layers")),
        None => Ok(()),
    }
}

fn stamp(path: &Path) -> io::Result<(u64, SystemTime)> {
    path.metadata().and_then(|it| Ok((it.len(), it.modified()?)))
}

fn hash(path: &Path) -> io::Result<Digest> {
    Hashing::new(BufReader::with_capacity(1 << 20, File::open(path)?), |_| ()).finish(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../fixtures/pull-record-v1.json");

    #[test]
    fn version_1_is_read_and_a_newer_entry_is_refused_and_kept() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(dir.path()).unwrap();
        let entry = cache.entries.join("key");
        fs::create_dir(&entry).unwrap();
        fs::write(entry.join(RECORD), VERSION_1).unwrap();
        let record = EntryInfo { version: 1, digest: Digest::of(b"layer"), depth: 1 };
        assert_eq!(serde_json::to_string(&record).unwrap(), VERSION_1.trim_end());
        assert_eq!(read_record(&entry).unwrap(), Some(record));

        fs::write(entry.join(RECORD), VERSION_1.replace("\"version\":1", "\"version\":2")).unwrap();
        assert!(read_record(&entry).unwrap_err().to_string().contains("newer aenv"));
        cache.trim(0).unwrap();
        assert!(entry.exists());
    }
}
