//! Keeping the layers that can be fetched again within `[image.cache] capacity_gb`.
//!
//! Converted layers that nothing uses go first. Then the layers of committed snapshots, least
//! recently used first, give way to pointers into the repository. Layers that a VM reads stay, and
//! so do those that the repository links to, since dropping them would free nothing.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::{Duration, Instant},
};

use aenv_layerstore::Pointer;
use aenv_statemachine::{Image, LayerId, Publication, SnapshotId};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

use super::{Storage, StorageError, pace::Pace, record::chains};
use crate::executor::blocking;

const SETTLE: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(300);

/// A committed snapshot, and those of its layers that go with it.
type Victim = (SnapshotId, Image, HashSet<LayerId>);

impl Storage {
    /// The time of a snapshot's last use is the access time of its top layer, which survives restarts.
    pub(super) fn mark_used(&self, id: SnapshotId) {
        let (now, mut last) = (Instant::now(), self.last_used.lock());
        // The order of use is all that counts, and a run of one snapshot does not change it.
        if last.is_some_and(|(used, at)| used == id && now < at + SETTLE) {
            return;
        }
        *last = Some((id, now));
        drop(last);
        let top = self.engine.state().snapshot(id).and_then(|snapshot| top_layer(&snapshot.image));
        let Some(path) = top.map(|layer| self.home.layer(layer)) else { return };
        let time = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
        let times = Timestamps { last_access: time(UTIME_NOW), last_modification: time(UTIME_OMIT) };
        tokio::task::spawn_blocking(move || rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty()));
    }

    pub(super) async fn keep_within_capacity(self: Arc<Self>) {
        let mut pace = Pace::new(&self.engine, SETTLE, IDLE);
        loop {
            match self.evict().await {
                Ok(()) => pace.next(self.pulled.notified()).await,
                Err(error) => {
                    tracing::warn!(%error, "cannot bring the image cache within its capacity");
                    pace.back_off().await;
                }
            }
        }
    }

    async fn evict(self: &Arc<Self>) -> Result<(), StorageError> {
        let failed = StorageError::at("evict layers");
        let storage = self.clone();
        let (victims, staying) = blocking(move || storage.choose_victims()).await.map_err(&failed)?;
        let trim = || {
            let storage = self.clone();
            blocking(move || storage.images.trim(storage.capacity.saturating_sub(staying)))
        };
        // This part needs no repository.
        trim().await.map_err(&failed)?;
        if victims.is_empty() {
            return Ok(());
        }
        let mut swapped = Ok(());
        for victim in victims {
            match self.swap_for_pointers(victim).await {
                Err(StorageError::Repository(cause)) if !cause.is_permanent() => return Err(cause.into()),
                result => swapped = swapped.and(result),
            }
        }
        trim().await.map_err(&failed).and(swapped)
    }

    /// Also returns the size of the committed layers that stay.
    fn choose_victims(&self) -> io::Result<(Vec<Victim>, u64)> {
        let repository = self.repository_id.get();
        let Some(repository) = repository.filter(|_| !self.repository.shares_file(&self.home.layers()))
        else {
            return Ok((Vec::new(), 0));
        };
        let committed = Publication::Committed(repository.clone());
        let (mut snapshots, mut in_use): (Vec<_>, HashSet<_>) = {
            let state = self.engine.state();
            let snapshots = state.snapshots().filter(|it| state.publication(it.id) == Some(&committed));
            let own = state.snapshots().filter(|it| !it.owner.is_client()).flat_map(|it| it.image.layers());
            (snapshots.map(|it| (it.id, it.image.clone())).collect(), own.collect())
        };
        self.engine.scan(|it| in_use.extend(it.vm.iter().flat_map(|_| it.layers())));
        // All guests of one kernel share the file of its modules with the node, so evicting it frees nothing.
        in_use.extend(snapshots.iter().filter_map(|(_, image)| image.memory.as_ref()?.modules()));
        let used = |image: &Image| fs::metadata(self.home.layer(top_layer(image)?)).ok()?.accessed().ok();
        snapshots.sort_by_cached_key(|(_, image)| std::cmp::Reverse(used(image)));

        // Each file counts once, for the most recently used snapshot that has it.
        let (mut stays, mut staying, mut seen) = (HashMap::new(), 0, HashSet::new());
        let (mut victims, mut is_full) = (Vec::new(), false);
        for (id, image) in snapshots {
            let mut files = Vec::new();
            for &layer in chains(&image).flat_map(|(_, layers)| layers) {
                if seen.insert(layer)
                    && !in_use.contains(&layer)
                    && !self.pointers.lock().contains_key(&layer)
                {
                    files.extend(fs::metadata(self.home.layer(layer)).ok().map(|file| (layer, file)));
                }
            }
            let new = files.iter().filter(|(_, file)| !stays.contains_key(&file.ino()));
            let bytes: u64 = new.map(|(_, file)| file.len()).sum();
            is_full |= staying + bytes > self.capacity;
            staying += if is_full { 0 } else { bytes };
            files.retain(|(_, file)| !*stays.entry(file.ino()).or_insert(!is_full));
            let is_local =
                |layer| Pointer::read(&self.home.layer(layer)).is_ok_and(|pointer| pointer.is_none());
            let going: HashSet<_> =
                files.into_iter().map(|(layer, _)| layer).filter(|it| is_local(*it)).collect();
            if !going.is_empty() {
                victims.push((id, image, going));
            }
        }
        Ok((victims, staying))
    }

    async fn swap_for_pointers(self: &Arc<Self>, (id, image, going): Victim) -> Result<(), StorageError> {
        let Some(found) = self.repository.pointers(&id.to_string()).await? else { return Ok(()) };
        let storage = self.clone();
        // `found` pins the layers until the pointers to them have been noted.
        let swap = move || {
            let (found, _swapping) = (found, storage.swapping.lock());
            if storage.stopping.is_cancelled() {
                return Ok(());
            }
            for (name, layers) in chains(&image) {
                let pointers = found.record.chains.get(&name).filter(|chain| chain.len() == layers.len());
                let pairs = layers.iter().zip(pointers.into_iter().flatten());
                for (&layer, pointer) in pairs.filter(|(layer, _)| going.contains(layer)) {
                    storage.note_pointer(layer, pointer);
                    storage.incoming().replace(layer, |path| pointer.write(path)).inspect_err(|_| {
                        storage.pointers.lock().remove(&layer);
                    })?;
                    metrics::counter!("aenv_cache_evictions_total").increment(1);
                }
            }
            Ok(())
        };
        blocking(swap).await.map_err(StorageError::at("swap a layer for a pointer"))
    }
}

fn top_layer(image: &Image) -> Option<LayerId> {
    image.disks.first()?.layers.last().copied()
}
