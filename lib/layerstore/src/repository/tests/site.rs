//! A repository, and nodes' files to commit to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    time::Duration,
};

use aenv_oci::{Digest, digest::measure};
use tempfile::TempDir;

use super::Gate;
use crate::{
    Pointer, RepositorySettings,
    repository::{Blobs, Found, Holdings, Key, Repository, StoredSnapshot, layout, store::Store},
};

pub(super) struct Site {
    pub(super) settings: RepositorySettings,
    pub(super) local: TempDir,
    /// The test's own way in.
    pub(super) store: Store,
}

/// In memory if it can be: the tests sync thousands of times.
pub(super) fn fast_directory() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

impl Site {
    pub(super) fn new(settings: RepositorySettings) -> Self {
        Self::with(settings, fast_directory())
    }

    pub(super) fn directory() -> Self {
        Self::directory_in(fast_directory())
    }

    pub(super) fn directory_in(local: TempDir) -> Self {
        Self::with(RepositorySettings::Posix(local.path().join("store/repository")), local)
    }

    fn with(settings: RepositorySettings, local: TempDir) -> Self {
        Self { store: Store::new(&settings, "test", Duration::from_secs(60)).unwrap(), settings, local }
    }

    pub(super) fn root(&self) -> PathBuf {
        self.local.path().join("store/repository")
    }

    /// A new run of the node.
    pub(super) async fn node(&self, id: &str) -> Repository {
        let node = Repository::new(&self.settings, id).unwrap();
        node.recover().await.unwrap();
        gate(&node).take_log();
        node
    }

    /// A new file.
    pub(super) fn layer(&self, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.local.path().join(layout::random_id());
        fs::write(&path, content).unwrap();
        path
    }

    pub(super) fn pointer(&self, pointer: &Pointer) -> PathBuf {
        let path = self.local.path().join(layout::random_id());
        pointer.write(&path).unwrap();
        path
    }

    pub(super) fn record(&self, id: &str, layers: &[&str]) -> StoredSnapshot<PathBuf> {
        StoredSnapshot {
            id: id.into(),
            chains: BTreeMap::from([("disk0".into(), layers.iter().map(|it| self.layer(it)).collect())]),
            description: serde_json::json!({ "of": id }),
            files: BTreeMap::from([("vmstate".into(), format!("state of {id}").into())]),
            ..StoredSnapshot::default()
        }
    }

    /// Named `app:v1`.
    pub(super) fn named(&self, id: &str, created_at_ms: u64, layers: &[&str]) -> StoredSnapshot<PathBuf> {
        StoredSnapshot { name: Some("app:v1".into()), created_at_ms, ..self.record(id, layers) }
    }

    /// The bytes of a layer, checked against its pointer.
    pub(super) async fn read(&self, pointer: &Pointer) -> Vec<u8> {
        let blobs = Blobs::open(&self.settings).unwrap();
        let bytes = blobs.read_range(pointer.digest, 0..pointer.size).await.unwrap();
        let blob = measure(&bytes[..]).unwrap();
        assert_eq!((blob.digest, Some(blob.chunks)), (pointer.digest, pointer.chunks.clone()));
        bytes.into()
    }

    pub(super) async fn contents(&self, found: &Found) -> Vec<String> {
        assert_eq!(found.record.files["vmstate"], format!("state of {}", found.record.id).as_bytes());
        let mut contents = Vec::new();
        for pointer in &found.record.chains["disk0"] {
            contents.push(String::from_utf8(self.read(pointer).await).unwrap());
        }
        contents
    }

    /// The contents of a snapshot's layers.
    pub(super) async fn look_up(&self, node: &Repository, key: Key<'_>) -> Option<Vec<String>> {
        Some(self.contents(&node.find(key).await.unwrap()?).await)
    }

    pub(super) async fn keys(&self, directory: &str) -> Vec<String> {
        let mut names: Vec<_> =
            self.store.list(directory).await.unwrap().into_iter().map(|it| it.name).collect();
        names.sort();
        names
    }

    /// Asserts that there is nothing but these snapshots and layers, the marker and the nodes' pins.
    pub(super) async fn assert_holds_only(&self, snapshots: &[&str], layers: &[&str]) {
        let owners = |names: Vec<String>, owner: fn(&str) -> &str| {
            names.iter().map(|it| owner(it).to_owned()).collect::<BTreeSet<_>>()
        };
        let expected: BTreeSet<_> = snapshots.iter().map(|id| id.to_string()).collect();
        assert_eq!(owners(self.keys(layout::SNAPSHOTS).await, |it| it.split_once('/').unwrap().0), expected);
        assert!(
            owners(self.keys(layout::NAMES).await, |it| it.rsplit_once('.').unwrap().1).is_subset(&expected)
        );
        let mut blobs: Vec<_> = layers.iter().map(|it| digest(it).hex()).collect();
        blobs.extend(blobs.clone().iter().map(|hex| format!("{hex}.chunks")));
        blobs.sort();
        assert_eq!(self.keys(layout::LAYERS).await, blobs);
        for directory in [layout::WITHDRAWN, layout::CONDEMNED, layout::UPLOADS] {
            assert_eq!(self.keys(directory).await, [""; 0], "in {directory}");
        }
    }
}

pub(super) fn gate(node: &Repository) -> &Gate {
    &node.0.store.gate
}

pub(super) fn digest(content: &str) -> Digest {
    Digest::of(content.as_bytes())
}

pub(super) async fn hold(node: &Repository, snapshots: &[&str], layers: &[&str]) {
    let holdings = Holdings {
        layers: layers.iter().map(|it| digest(it)).collect(),
        snapshots: snapshots.iter().map(|id| id.to_string()).collect(),
    };
    node.hold(|| Ok(holdings)).await.unwrap();
}

/// Holds nothing, collects, and returns how many layers that freed.
pub(super) async fn tidy(node: &Repository) -> usize {
    hold(node, &[], &[]).await;
    collect(node).await
}

/// Returns how many layers it freed.
pub(super) async fn collect(node: &Repository) -> usize {
    let before = node.usage().await.unwrap().layers;
    node.collect().await.unwrap();
    before - node.usage().await.unwrap().layers
}

/// The ID that `app:v1` points at.
pub(super) async fn owner(node: &Repository) -> Option<String> {
    node.find(Key::Name("app:v1")).await.unwrap().map(|found| found.record.id)
}
