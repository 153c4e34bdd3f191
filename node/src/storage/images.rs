//! From an OCI image to the disks of a VM that can boot.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use aenv_fs::link_or_copy;
use aenv_layerstore::{
    Access,
    pull::{ImageSource, Images, Progress, Pulled, Stage},
};
use aenv_oci::registry::Login;
use aenv_statemachine::{Context, Disk, Drive, HostCommand, Image, Machine, Part};
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::watch;

use super::{
    Incoming, StorageError,
    imports::{Imports, UPLOAD},
    layers::{Layers, USUAL_FREE, measure},
};
use crate::{
    blocking, failpoint,
    secrets::{Secrets, random},
    variables::Environment,
};

const GIB: u64 = 1 << 30;
pub(super) const KEPT_FOR: Duration = Duration::from_secs(30 * 60);

/// How large a disk is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    Default,
    Exactly(u64),
    /// Large enough to leave about this many bytes free.
    Free(u64),
}

pub(crate) struct Root {
    pub(crate) image: Arc<Pulled>,
    pub(crate) size: Size,
}

/// A disk besides the root.
pub(crate) struct Attached {
    pub(crate) image: Arc<Pulled>,
    pub(crate) size: Size,
    pub(crate) drive: Drive,
}

/// Disks that are in `layers/` for as long as `incoming` lives, or the journal then needs them.
pub(crate) struct Staged {
    pub(crate) image: Image,
    pub(crate) context: Context,
    pub(crate) env: Environment,
    pub(crate) incoming: Incoming,
}

/// An image that stays in the cache until a request takes it by this name.
struct Kept {
    name: String,
    ticket: [u8; 16],
    image: Arc<Pulled>,
}

pub(crate) struct ImageCache {
    pub(super) layers: Arc<Layers>,
    pub(super) images: Images,
    pub(crate) imports: Imports,
    /// Images that were pulled for a request that is yet to come.
    kept: Mutex<Vec<Kept>>,
}

impl ImageCache {
    pub(super) fn open(
        layers: Arc<Layers>,
        access: Access,
        secrets: Arc<Secrets>,
    ) -> Result<Self, StorageError> {
        let images = Images::open(&layers.home.images(), access.registries)?;
        let images = access.peers.into_iter().fold(images, Images::with_peers);
        let imports = Imports::open(layers.home.images().join("imports"), secrets);
        let imports = imports.map_err(StorageError::at("make the directory of imported images"))?;
        Ok(Self { layers, images, imports, kept: Mutex::default() })
    }

    /// Pulls an image from a registry, or takes one that was kept. A caller that hangs up cancels
    /// nothing, so a client that gives up and asks again gets further.
    pub(crate) async fn pull(
        self: &Arc<Self>,
        image: &str,
        login: Option<Login>,
        progress: watch::Sender<Progress>,
    ) -> Result<Arc<Pulled>, StorageError> {
        let taken = self.kept.lock().extract_if(.., |kept| kept.name == image).next();
        match taken {
            Some(kept) => Ok(kept.image),
            None if image.starts_with(UPLOAD) => {
                let (cache, name) = (self.clone(), image.to_owned());
                let found = blocking(move || cache.imports.get(&name)).await;
                let found = found.map_err(StorageError::at("read the imported image"))?;
                found.map(Arc::new).ok_or_else(|| StorageError::NoUpload(image.into()))
            }
            None => self.fetch(ImageSource::Registry { name: image.into(), login }, None, progress).await,
        }
    }

    /// Pulls an image ahead of its use, and returns the name under which it is kept.
    pub(crate) async fn pull_ahead(
        self: &Arc<Self>,
        image: &str,
        progress: watch::Sender<Progress>,
    ) -> Result<String, StorageError> {
        let image = self.pull(image, None, progress).await?;
        Ok(self.keep(image.name.clone(), image))
    }

    /// Whether an image waits for its use under this name.
    pub(crate) fn keeps(&self, name: &str) -> bool {
        self.imports.find(name).is_some() || self.kept.lock().iter().any(|kept| kept.name == name)
    }

    /// A file for an archive, which goes when it is dropped, or else at the next start.
    pub(crate) fn new_archive(&self) -> Result<NamedTempFile, StorageError> {
        let made = tempfile::Builder::new().prefix("archive-").tempfile_in(self.layers.home.incoming());
        made.map_err(StorageError::at("store the archive"))
    }

    /// Converts the image in an archive, and returns the name under which it is kept.
    pub(crate) async fn import(
        self: &Arc<Self>,
        archive: NamedTempFile,
        tag: Option<String>,
        progress: watch::Sender<Progress>,
    ) -> Result<String, StorageError> {
        let source = ImageSource::Archive { path: archive.path().into(), tag };
        let image = self.fetch(source, Some(archive), progress).await?;
        let cache = self.clone();
        blocking(move || cache.imports.keep(&image))
            .await
            .map_err(StorageError::at("keep the imported image"))
    }

    async fn fetch(
        self: &Arc<Self>,
        source: ImageSource,
        archive: Option<NamedTempFile>,
        progress: watch::Sender<Progress>,
    ) -> Result<Arc<Pulled>, StorageError> {
        let cache = self.clone();
        let pulling = tokio::spawn(async move {
            let pulled = cache.images.pull(&source, progress.clone()).await;
            failpoint::reached("image-fetched");
            count_lookups(&progress.borrow());
            blocking(move || drop(archive)).await;
            cache.layers.engine.report(HostCommand::Pulled);
            pulled
        });
        let pulled = pulling.await.map_err(|error| StorageError::at("pull the image")(error.into()))?;
        Ok(Arc::new(pulled?))
    }

    fn keep(self: &Arc<Self>, name: String, image: Arc<Pulled>) -> String {
        let (ticket, cache): (_, Weak<Self>) = (random(), Arc::downgrade(self));
        self.kept.lock().push(Kept { name: name.clone(), ticket, image });
        tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            cache.upgrade().inspect(|cache| cache.kept.lock().retain(|kept| kept.ticket != ticket));
        });
        name
    }

    /// Gives the images' layers names in `layers/`. They are links, so every user shares one copy.
    pub(crate) async fn stage(
        self: &Arc<Self>,
        root: Root,
        drives: Vec<Attached>,
        machine: Machine,
    ) -> Result<Staged, StorageError> {
        let cache = self.clone();
        blocking(move || {
            let mut incoming = cache.layers.incoming();
            let config = root.image.config.clone();
            let mut context = Context {
                image: Some(root.image.name.clone()),
                // An image that names no user runs as root, even if it has the account that the agent prefers.
                user: config.user.or_else(|| Some("root".into())),
                workdir: config.workdir,
                labels: config.labels,
                ports: config.ports,
                volumes: config.volumes,
                ..Context::default()
            };

            let mut disks = vec![cache.link(&mut incoming, 0, &root.image, root.size)?];
            for (index, Attached { image, size, mut drive }) in (1..=u8::MAX).zip(drives) {
                disks.push(cache.link(&mut incoming, index, &image, size)?);
                drive.image.clone_from(&image.name);
                context.drives.push(drive);
            }
            let count = |disk: &Disk| disk.layers.len().try_into().unwrap_or(u32::MAX);
            context.image_layers = disks.iter().map(count).collect();
            incoming.place().map_err(StorageError::at("link the image's layers"))?;
            Ok(Staged { image: Image { machine, disks, memory: None }, context, env: config.env, incoming })
        })
        .await
    }

    fn link(
        &self,
        incoming: &mut Incoming,
        index: u8,
        image: &Pulled,
        size: Size,
    ) -> Result<Disk, StorageError> {
        let failed = StorageError::at("link the image's layers");
        let (mut layers, mut content) = (Vec::new(), 0);
        for path in &image.layers {
            let (bytes, _) = measure(path).map_err(&failed)?;
            content = bytes.saturating_add(content);
            layers.push(incoming.add(Part::Disk(index), |to| link_or_copy(path, to)).map_err(&failed)?);
        }
        let too_small = || StorageError::DiskTooSmall {
            image: image.name.clone(),
            least_mib: image.disk_bytes.div_ceil(1 << 20),
        };
        Ok(Disk { bytes: size.of(image.disk_bytes, content).ok_or_else(too_small)?, layers })
    }
}

impl Size {
    /// For a filesystem of `filesystem` bytes in layers of `content` bytes. It can only grow.
    fn of(self, filesystem: u64, content: u64) -> Option<u64> {
        match self {
            Self::Default => Self::Free(USUAL_FREE).of(filesystem, content),
            Self::Exactly(bytes) => (bytes >= filesystem).then_some(bytes),
            Self::Free(0) => Some(filesystem),
            Self::Free(free) => {
                // Inode tables take a sixty-fourth of a filesystem.
                let wanted = content.min(filesystem) + free + free / 64;
                Some(wanted.next_multiple_of(GIB).max(filesystem))
            }
        }
    }
}

fn count_lookups(progress: &Progress) {
    for (stage, result) in [(Stage::Cached, "hit"), (Stage::Done, "miss")] {
        let layers = progress.layers.iter().filter(|layer| layer.stage == stage).count();
        metrics::counter!("aenv_cache_lookups_total", "cache" => "image_layers", "result" => result)
            .increment(layers as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_has_room_to_spare_and_is_never_smaller_than_its_filesystem() {
        assert_eq!(Size::Default.of(20 * GIB, 20 * GIB), Some(37 * GIB));
        assert_eq!(Size::Default.of(64 * GIB, GIB), Some(64 * GIB));
        assert_eq!(Size::Free(0).of(GIB / 8, 1), Some(GIB / 8));
        assert_eq!(Size::Exactly(GIB).of(2 * GIB, 1), None);
    }
}
