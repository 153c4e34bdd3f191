//! What uses the disk. A file that several things share counts once, for the first of them.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use aenv_protocol::api::DiskUse;
use aenv_statemachine::LayerId;

use super::{Layers, SnapshotStore, StorageError};
use crate::{blocking, config::Settings};

const REPOSITORY_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
struct Tally(HashSet<(u64, u64)>);

impl Tally {
    fn file(&mut self, file: &Metadata) -> u64 {
        if self.0.insert((file.dev(), file.ino())) { file.blocks() * 512 } else { 0 }
    }

    /// Files come and go meanwhile, and links are not followed.
    fn tree(&mut self, path: &Path) -> io::Result<u64> {
        let mut walk = || {
            let file = fs::symlink_metadata(path)?;
            let own = self.file(&file);
            if !file.is_dir() {
                return Ok(own);
            }
            fs::read_dir(path)?.try_fold(own, |sum, entry| Ok(sum + self.tree(&entry?.path())?))
        };
        aenv_fs::unless_missing(walk())
    }
}

impl SnapshotStore {
    /// What the home holds, and then a repository that is shared.
    pub(crate) async fn usage(&self, settings: &Settings) -> Result<Vec<DiskUse>, StorageError> {
        let mut uses = self.layers.usage_of_home(settings).await?;
        if self.is_shared {
            let usage = tokio::time::timeout(REPOSITORY_PATIENCE, self.repository.usage()).await;
            let (count, bytes) =
                usage.ok().and_then(Result::ok).map(|it| (it.snapshots as u64, it.bytes)).unzip();
            uses.push(DiskUse { kind: "shared repository".into(), count, bytes, limit_bytes: None });
        }
        Ok(uses)
    }
}

impl Layers {
    pub(crate) async fn usage_of_home(
        self: &Arc<Self>,
        settings: &Settings,
    ) -> Result<Vec<DiskUse>, StorageError> {
        let limits = [settings.cache_capacity(), settings.block_cache_limit(), settings.p2p.cache_limit()];
        let layers = self.clone();
        let local = blocking(move || layers.local_usage(limits)).await;
        local.map_err(StorageError::at("measure the home"))
    }

    fn local_usage(
        &self,
        [capacity, block_cache_limit, peer_cache_limit]: [u64; 3],
    ) -> io::Result<Vec<DiskUse>> {
        const HOLDERS: [&str; 5] =
            ["templates", "snapshots", "build cache", "paused sandboxes", "running sandboxes"];
        let mut held: [(usize, HashSet<LayerId>); 5] = Default::default();
        {
            let state = self.engine.state();
            let snapshots = state.snapshots().map(|it| match (it.owner.is_client(), &it.name, it.build) {
                (false, Some(_), _) | (true, _, Some(_)) => (0, it.image.layers().collect()),
                (true, _, None) => (1, it.image.layers().collect()),
                (false, None, _) => (2, it.image.layers().collect()),
            });
            let sandboxes = state.sandboxes().map(|it| (if it.vm.is_some() { 4 } else { 3 }, it.layers()));
            for (holder, layers) in snapshots.chain(sandboxes) {
                held[holder].0 += 1;
                held[holder].1.extend(layers);
            }
        }
        let (mut tally, home) = (Tally::default(), &self.home);
        let mut uses = Vec::new();
        let mut measure = |kind: &str, count, paths: Vec<PathBuf>, limit_bytes| {
            let bytes = paths.iter().map(|path| tally.tree(path)).sum::<io::Result<_>>();
            bytes
                .map(|bytes| uses.push(DiskUse { kind: kind.into(), count, bytes: Some(bytes), limit_bytes }))
        };
        for (kind, (count, layers)) in HOLDERS.into_iter().zip(held) {
            let mut paths: Vec<_> = layers.into_iter().map(|layer| home.layer(layer)).collect();
            paths.extend(HOLDERS.ends_with(&[kind]).then(|| home.vms()));
            measure(kind, Some(count as u64), paths, None)?;
        }
        for (kind, dirs, limit_bytes) in [
            ("unused image layers", vec![home.images()], Some(capacity)),
            ("remote blocks", vec![home.block_cache()], Some(block_cache_limit)),
            ("repository", vec![home.snapshot_store()], None),
            ("builds", vec![home.builds()], None),
            ("journal", vec![home.journal(), home.history()], None),
            ("other", vec![home.layers(), home.incoming(), home.vmms(), home.run()], None),
        ] {
            measure(kind, None, dirs, limit_bytes)?;
        }
        if home.peer_cache().exists() {
            measure("blocks for peers", None, vec![home.peer_cache()], Some(peer_cache_limit))?;
        }
        Ok(uses)
    }
}
