//! Keeping the cache of steps, the logs, the plans and the uploads within their limits.

use std::{collections::BTreeSet, time::Duration};

use aenv_statemachine::{BuildCommand, LayerId, Snapshot, SnapshotId, Timestamp};

use super::Builds;
use crate::engine::now;

impl Builds {
    /// Forgets every cached step. Their snapshots go soon after.
    pub(crate) fn empty_cache(&self) {
        self.cache.trim(0, now(), |_| false);
        self.engine.report(BuildCommand::Tidy);
    }

    /// Returns those of `steps` that the cache no longer has. Blocks.
    pub(super) fn tidy(&self, mut steps: Vec<SnapshotId>) -> Vec<SnapshotId> {
        let (settings, state) = (&self.settings, || self.engine.state());
        let keep = Duration::from_secs(settings.keep_secs.into());
        let oldest = Timestamp(now().0.saturating_sub(keep.as_secs() * 1000));
        let (mut counted, mut bytes) = (BTreeSet::new(), 0);
        let has_ended = |build| state().build(build).is_none_or(|it| it.status.has_ended());
        self.cache.release(has_ended);
        let cached = self.cache.trim(settings.cache_max_steps as usize, oldest, |id| {
            let layers = Vec::from_iter(state().snapshot(id).iter().flat_map(|it| own_layers(it)));
            let new = layers.into_iter().filter(|it| counted.insert(*it));
            bytes += new.map(|it| self.storage.layers.size_of(it)).sum::<u64>();
            bytes <= u64::from(settings.cache_max_mib) << 20
        });
        let logs = self.logs.retain(|build| state().build(build).is_some());
        let plans = self.plans.remove(has_ended);
        let imports = self.storage.images.imports.collect(&self.plans.images());
        if let Err(error) =
            logs.and(plans).and(imports).and(self.uploads.collect(keep)).and(self.cache.save())
        {
            tracing::warn!(%error, "cannot clear up builds' files");
        }
        steps.retain(|id| !cached.contains(id));
        steps
    }
}

/// The layers of a step's disks that are not their images' or stages'.
fn own_layers(snapshot: &Snapshot) -> impl Iterator<Item = LayerId> {
    let shared = snapshot.context.iter().flat_map(|it| it.image_layers.iter().copied());
    let disks = snapshot.image.disks.iter().zip(shared.chain(std::iter::repeat(1)));
    disks.flat_map(|(disk, shared)| disk.layers.iter().skip(shared as usize).copied())
}
