//! Which hidden snapshot holds the result of which step.
//!
//! The journal has the snapshots, and this index only their keys. An entry whose snapshot is gone
//! is a miss, and a snapshot with no entry is deleted, so a crash between the two does no harm.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    num::NonZeroUsize,
    path::PathBuf,
};

use aenv_fs::{unless_missing, write_durably};
use aenv_statemachine::{BuildId, SnapshotId, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// What a step left.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Layer {
    pub(super) snapshot: SnapshotId,
    /// Which of its disks. Only a cache mount's is not the root.
    pub(super) disk: usize,
    /// The home of the user that the next step runs as, which only the guest could tell.
    pub(super) home: String,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    snapshot: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    disk: Option<NonZeroUsize>,
    home: String,
    used: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Index {
    version: u32,
    steps: BTreeMap<String, Entry>,
    #[serde(skip)]
    is_changed: bool,
    /// What running builds have taken, and may boot from later.
    #[serde(skip)]
    taken: BTreeSet<(BuildId, SnapshotId)>,
}

pub(super) struct Cache {
    path: PathBuf,
    index: Mutex<Index>,
    /// Orders the writers, so that an older index never replaces a newer one.
    saving: Mutex<()>,
}

impl Cache {
    /// A damaged index is an empty cache.
    pub(super) fn open(path: PathBuf) -> io::Result<Self> {
        let bytes = unless_missing(fs::read(&path))?;
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if json["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            let problem = format!("{} was written by a newer release: upgrade aenv", path.display());
            return Err(io::Error::other(problem));
        }
        let index = serde_json::from_value(json).unwrap_or(Index { version: VERSION, ..Index::default() });
        Ok(Self { path, index: Mutex::new(index), saving: Mutex::new(()) })
    }

    /// Its snapshot then stays for as long as `build` runs.
    pub(super) fn get(&self, key: &str, now: Timestamp, build: BuildId) -> Option<Layer> {
        let index = &mut *self.index.lock();
        let entry = index.steps.get_mut(key)?;
        (entry.used, index.is_changed) = (now.0, true);
        let snapshot = entry.snapshot.parse().ok()?;
        index.taken.insert((build, snapshot));
        Some(Layer { snapshot, disk: entry.disk.map_or(0, usize::from), home: entry.home.clone() })
    }

    pub(super) fn release(&self, has_ended: impl Fn(BuildId) -> bool) {
        self.index.lock().taken.retain(|(taker, _)| !has_ended(*taker));
    }

    pub(super) fn put(&self, key: String, Layer { snapshot, disk, home }: Layer, now: Timestamp) {
        let mut index = self.index.lock();
        index.steps.insert(
            key,
            Entry { snapshot: snapshot.to_string(), disk: NonZeroUsize::new(disk), home, used: now.0 },
        );
        index.is_changed = true;
    }

    /// Keeps the entries that were used last, up to `most`, none from before `oldest`, and for as
    /// long as each one's snapshot still `fits`. Returns their snapshots, and those taken.
    pub(super) fn trim(
        &self,
        most: usize,
        oldest: Timestamp,
        mut fits: impl FnMut(SnapshotId) -> bool,
    ) -> BTreeSet<SnapshotId> {
        let mut index = self.index.lock();
        let before = index.steps.len();
        let mut steps: Vec<_> = std::mem::take(&mut index.steps).into_iter().collect();
        steps.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.used));
        index.steps = steps
            .into_iter()
            .take(most)
            .take_while(|(_, entry)| entry.used >= oldest.0 && entry.snapshot.parse().is_ok_and(&mut fits))
            .collect();
        index.is_changed |= index.steps.len() != before;
        let kept = index.steps.values().filter_map(|entry| entry.snapshot.parse().ok());
        kept.chain(index.taken.iter().map(|(_, snapshot)| *snapshot)).collect()
    }

    /// Blocks.
    pub(super) fn save(&self) -> io::Result<()> {
        let _saving = self.saving.lock();
        let bytes = {
            let mut index = self.index.lock();
            if !std::mem::take(&mut index.is_changed) {
                return Ok(());
            }
            serde_json::to_vec(&*index)?
        };
        write_durably(&self.path, &bytes, 0o600).inspect_err(|_| self.index.lock().is_changed = true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../fixtures/build-cache-v1.json");

    fn layer(snapshot: u128) -> Layer {
        Layer { snapshot: snapshot.into(), disk: 0, home: "/home/user".into() }
    }

    #[test]
    fn version_1_is_read_and_written_a_damaged_one_is_empty_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("cache.json");
        let open = |text: &str| fs::write(&path, text).and_then(|()| Cache::open(path.clone()));
        let now = Timestamp(1_798_191_000_000);
        assert_eq!(open(VERSION_1).unwrap().get("00ff", now, 1.into()), Some(layer(7)));
        assert!(open(&VERSION_1.replacen(":1,", ":2,", 1)).is_err());
        let damaged = open(&VERSION_1[..30]).unwrap();
        assert_eq!(damaged.get("00ff", now, 1.into()), None);
        damaged.put("00ff".into(), layer(7), now);
        damaged.save().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), VERSION_1);
    }

    #[test]
    fn steps_that_were_used_last_or_that_a_running_build_took_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::open(dir.path().join("cache.json")).unwrap();
        (1..=3).for_each(|n: u64| cache.put(n.to_string(), layer(n.into()), Timestamp(n)));
        cache.get("1", Timestamp(4), 1.into());
        assert_eq!(cache.trim(2, Timestamp(0), |_| true), [1.into(), 3.into()].into());
        assert_eq!(cache.trim(2, Timestamp(4), |_| true), [1.into()].into());
        assert_eq!(cache.trim(2, Timestamp(0), |_| false), [1.into()].into());
        cache.release(|_| true);
        assert_eq!(cache.trim(2, Timestamp(0), |_| false), [].into());
    }
}
