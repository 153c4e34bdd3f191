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
};

use aenv_layerstore::Pointer;
use aenv_statemachine::{HostCommand, Image, LayerId, Publication, Round, SnapshotId};

use super::{ImageCache, Layers, SnapshotStore, StorageError, layers::top_layer, record::chains};
use crate::blocking;

/// A committed snapshot, and those of its layers that go with it.
type Victim = (SnapshotId, Image, HashSet<LayerId>);

pub(crate) struct Evictor {
    pub(super) layers: Arc<Layers>,
    pub(super) cache: Arc<ImageCache>,
    pub(super) store: Arc<SnapshotStore>,
    /// How much disk the layers that can be fetched again may take.
    pub(super) capacity: u64,
}

impl Evictor {
    pub(crate) async fn perform(self: Arc<Self>, round: Round) -> Result<HostCommand, StorageError> {
        let failed = StorageError::at("evict layers");
        let evictor = self.clone();
        let (victims, staying) = blocking(move || evictor.choose_victims()).await.map_err(&failed)?;
        let trim = || {
            let evictor = self.clone();
            blocking(move || evictor.cache.images.trim(evictor.capacity.saturating_sub(staying)))
        };
        // This part needs no repository.
        trim().await.map_err(&failed)?;
        if victims.is_empty() {
            return Ok(HostCommand::Evicted { round });
        }
        let mut swapped = Ok(());
        for victim in victims {
            match self.swap_for_pointers(victim).await {
                Err(StorageError::Repository(cause)) if !cause.is_permanent() => return Err(cause.into()),
                result => swapped = swapped.and(result),
            }
        }
        trim().await.map_err(&failed).and(swapped).map(|()| HostCommand::Evicted { round })
    }

    /// Also returns the size of the committed layers that stay.
    fn choose_victims(&self) -> io::Result<(Vec<Victim>, u64)> {
        // The home's own may have packed files, which no pointer can read.
        let repository = self.store.repository_id.get();
        let Some(repository) = repository.filter(|_| {
            self.store.is_shared && !self.store.repository.shares_file(&self.layers.home.layers())
        }) else {
            return Ok((Vec::new(), 0));
        };
        let committed = Publication::Committed(repository.clone());
        let (mut snapshots, mut in_use): (Vec<_>, HashSet<_>) = {
            let state = self.layers.engine.state();
            let snapshots = state.snapshots().filter(|it| state.publication(it.id) == Some(&committed));
            let own = state.snapshots().filter(|it| !it.owner.is_client()).flat_map(|it| it.image.layers());
            (snapshots.map(|it| (it.id, it.image.clone())).collect(), own.collect())
        };
        self.layers.engine.scan(|it| in_use.extend(it.vm.iter().flat_map(|_| it.layers())));
        let mut read = Vec::from_iter(in_use.iter().copied());
        while let Some(layer) = read.pop() {
            read.extend(self.layers.engine.state().bases_of(layer).filter(|base| in_use.insert(*base)));
        }
        // All guests of one kernel share the file of its modules with the node, so evicting it frees nothing.
        in_use.extend(snapshots.iter().flat_map(|(_, image)| &image.memory).flat_map(|it| it.shared()));
        let used =
            |image: &Image| fs::metadata(self.layers.home.layer(top_layer(image)?)).ok()?.accessed().ok();
        snapshots.sort_by_cached_key(|(_, image)| std::cmp::Reverse(used(image)));

        // Each file counts once, for the most recently used snapshot that has it.
        let (mut stays, mut staying, mut seen) = (HashMap::new(), 0, HashSet::new());
        let (mut victims, mut is_full) = (Vec::new(), false);
        for (id, image) in snapshots {
            let mut files = Vec::new();
            for &layer in chains(&image).flat_map(|(_, layers)| layers) {
                if seen.insert(layer)
                    && !in_use.contains(&layer)
                    && !self.layers.pointers.lock().contains_key(&layer)
                {
                    files.extend(fs::metadata(self.layers.home.layer(layer)).ok().map(|file| (layer, file)));
                }
            }
            let new = files.iter().filter(|(_, file)| !stays.contains_key(&file.ino()));
            let bytes: u64 = new.map(|(_, file)| file.len()).sum();
            is_full |= staying + bytes > self.capacity;
            staying += if is_full { 0 } else { bytes };
            files.retain(|(_, file)| !*stays.entry(file.ino()).or_insert(!is_full));
            let is_local =
                |layer| Pointer::read(&self.layers.home.layer(layer)).is_ok_and(|pointer| pointer.is_none());
            let going: HashSet<_> =
                files.into_iter().map(|(layer, _)| layer).filter(|it| is_local(*it)).collect();
            if !going.is_empty() {
                victims.push((id, image, going));
            }
        }
        Ok((victims, staying))
    }

    async fn swap_for_pointers(self: &Arc<Self>, (id, image, going): Victim) -> Result<(), StorageError> {
        let Some(found) = self.store.repository.pointers(&id.to_string()).await? else { return Ok(()) };
        let evictor = self.clone();
        // `found` pins the layers until the pointers to them have been noted.
        let swap = move || {
            let (found, _swapping) = (found, evictor.layers.swapping.lock());
            if evictor.store.stopping.is_cancelled() {
                return Ok(());
            }
            for (name, layers) in chains(&image) {
                let pointers = found.record.chains.get(&name).filter(|chain| chain.len() == layers.len());
                let pairs = layers.iter().zip(pointers.into_iter().flatten());
                for (&layer, pointer) in pairs.filter(|(layer, _)| going.contains(layer)) {
                    evictor.layers.note_pointer(layer, pointer);
                    let swapped = evictor.layers.incoming().replace(layer, |path| pointer.write(path));
                    swapped.inspect_err(|_| _ = evictor.layers.pointers.lock().remove(&layer))?;
                    metrics::counter!("aenv_cache_evictions_total").increment(1);
                }
            }
            Ok(())
        };
        blocking(swap).await.map_err(StorageError::at("swap a layer for a pointer"))
    }
}
