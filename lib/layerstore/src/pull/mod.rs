//! From the name of an image to its layers, and back.
//!
//! ```text
//! registry -- resolve --+              +-- ordinary: download, convert --+
//!                       +--> Image --> +                                 +--> cache --> Pulled
//! archive --- layout ---+              +-- native: point, or copy -------+
//! ```
//!
//! Nothing reaches the cache before its digests have been checked, and all unfinished work is in
//! the cache's scratch directory, which [`Images::open`] empties.

mod cache;
mod native;
mod ordinary;
mod progress;
mod push;

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_oci::{
    image::{Blob, Image, Layers, Member, PullError, RunConfig, Store, blocking},
    registry::{Client, Login, RegistrySettings},
};
use tokio::sync::{Semaphore, watch};

pub use self::progress::{LayerProgress, Progress, Stage};
use self::{
    cache::{Cache, Entry},
    progress::Meter,
};
use crate::peers::{self, PeerClient, PeerSettings};

/// How many layers of one image are transferred at once.
const TRANSFERS: usize = 3;
const MOST_CONVERSIONS: usize = 8;
/// Another format gets another directory.
const MANIFESTS: &str = "manifests-v1";

#[derive(Clone, Debug)]
pub enum ImageSource {
    Registry {
        /// Its name, as Docker spells it.
        name: String,
        /// Used instead of the login in Docker's `config.json`.
        login: Option<Login>,
    },
    Archive {
        /// An OCI layout, or a tar file (plain, gzip or zstd) of one or from `docker save`.
        path: PathBuf,
        /// Which image, if there are several.
        tag: Option<String>,
    },
}

/// An image whose layers stay in the cache while this value lives.
#[derive(Debug)]
pub struct Pulled {
    /// The image's full name, ending in the digest of its manifest.
    pub name: String,
    /// Set if its registry was out of reach, so that its tag may have moved.
    pub warning: Option<String>,
    /// Layer files or [pointers](crate::Pointer), lowest first, synced.
    pub layers: Vec<PathBuf>,
    /// The size of the disk that they make.
    pub disk_bytes: u64,
    pub config: RunConfig,
    _entries: Vec<Entry>,
}

impl Pulled {
    /// An image whose layer files the caller keeps.
    pub fn new(name: String, layers: Vec<PathBuf>, disk_bytes: u64, config: RunConfig) -> Self {
        Self { name, warning: None, layers, disk_bytes, config, _entries: Vec::new() }
    }
}

/// A cache of images' layers, and the means to fill it. Clones share both.
#[derive(Clone)]
pub struct Images {
    cache: Arc<Cache>,
    client: Client,
    conversions: Arc<Semaphore>,
    peer_client: Option<Arc<PeerClient>>,
}

impl Images {
    /// Opens the cache in `dir`, which no other process may be using, and clears unfinished work.
    pub fn open(dir: &Path, registries: RegistrySettings) -> Result<Self, PullError> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            cache: Arc::new(Cache::open(dir)?),
            client: Client::new(registries)?.with_cache(dir.join(MANIFESTS)),
            conversions: Arc::new(Semaphore::new((cores / 2).clamp(2, MOST_CONVERSIONS))),
            peer_client: None,
        })
    }

    /// Has pulls ask other nodes for a registry's layers first.
    #[must_use]
    pub fn with_peers(self, peers: PeerSettings) -> Self {
        Self { peer_client: Some(Arc::new(PeerClient::new(peers))), ..self }
    }

    /// Makes an image's layers available. If this is dropped, a conversion that has begun still
    /// ends and is cached.
    pub async fn pull(
        &self,
        source: &ImageSource,
        progress: watch::Sender<Progress>,
    ) -> Result<Pulled, PullError> {
        let image = match source {
            ImageSource::Registry { name, login } => Image::in_registry(&self.client, name, login).await?,
            ImageSource::Archive { path, tag } => {
                Image::in_archive(path, self.cache.scratch(), tag.as_deref()).await?
            }
        };
        if let Some(warning) = &image.warning {
            tracing::warn!("{warning}");
        }
        let streamed = async {
            let Some(referrer) = image.overlaybd_referrer().await? else { return Ok(None) };
            self.layers(&referrer, &progress).await.map(Some)
        };
        let streamed = streamed.await.unwrap_or_else(|error| {
            tracing::warn!(image = image.name, %error, "no usable overlaybd referrer, so converting");
            None
        });
        let (entries, disk_bytes) = match streamed {
            Some(layers) => layers,
            None => self.layers(&image, &progress).await?,
        };
        let layers = entries.iter().map(|entry| entry.path.clone()).collect();
        let Image { name, warning, config, .. } = image;
        Ok(Pulled { name, warning, layers, disk_bytes, config, _entries: entries })
    }

    async fn layers(
        &self,
        image: &Image,
        progress: &watch::Sender<Progress>,
    ) -> Result<(Vec<Entry>, u64), PullError> {
        match &image.layers {
            Layers::Ordinary(layers) => {
                let entries = self.convert_all(&image.store, layers, progress).await?;
                let disk_bytes = entries.iter().filter_map(|it| it.disk_bytes).rfind(|&size| size != 0);
                Ok((entries, disk_bytes.unwrap_or_default()))
            }
            Layers::Native(layers) => self.adopt_all(image, layers, progress).await,
        }
    }

    /// Opens a blob. A registry's is first downloaded to `path` and checked. An archive's is read
    /// where it is, and the reader checks it.
    async fn fetch(
        &self,
        store: &Store,
        blob: &Blob,
        path: &Path,
        meter: &Meter,
    ) -> Result<Member, PullError> {
        match store.clone() {
            Store::Registry(client, repository) => {
                let progress = |done| meter.set(Stage::Downloading, done);
                progress(0);
                let (digest, size) = (blob.digest, blob.size);
                match &self.peer_client {
                    Some(peer_client) => {
                        peers::download(peer_client, &client, &repository, (digest, size), path, &progress)
                            .await?
                    }
                    None => client.download(&repository, digest, size, path, &progress).await?,
                }
                File::open(path).and_then(Member::whole).map_err(PullError::disk("open", path))
            }
            Store::Archive(archive) => {
                let blob = blob.clone();
                blocking(move || archive.blob(&blob)).await
            }
        }
    }

    /// Removes unused layers, least recently used first, until they fit. This blocks.
    pub fn trim(&self, most_unused_bytes: u64) -> io::Result<()> {
        self.cache.trim(most_unused_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_and_a_push_can_move_between_threads() {
        fn is_send(_: impl Send) {}
        let _ = |images: &Images, source: &ImageSource, lazy: &crate::lazy::Lazy| {
            is_send(images.pull(source, watch::Sender::default()));
            is_send(images.push(lazy, &[], &RunConfig::default(), "", None, watch::Sender::default()));
        };
    }
}
