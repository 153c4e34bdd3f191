//! From a name or an archive to one image: its config, and a checked list of its layers.

use std::{collections::BTreeSet, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    PullError, PullErrorKind, RunConfig,
    archive::Archive,
    blocking,
    config::{Config, LARGEST_CONFIG},
    manifest::{Descriptor, LayerKind, Manifest},
};
use crate::{
    Digest,
    digest::ChunkHashes,
    registry::{Client, LARGEST_MANIFEST, Login, Reference, RegistryError, Repository},
};

const MOST_LAYERS: usize = 512;
pub(super) const LARGEST_BLOB: u64 = 1 << 40;
/// How many manifests are read in search of our platform, however the indexes nest.
const MOST_MANIFESTS: usize = 16;
const REFERRER_TIMEOUT: Duration = Duration::from_secs(20);
const OVERLAYBD_ARTIFACTS: [&str; 2] =
    ["application/vnd.containerd.overlaybd.native.v1+json", "application/vnd.azure.artifact.streaming.v1"];

/// Where an image's parts are.
#[derive(Clone)]
pub enum Store {
    Registry(Client, Repository),
    Archive(Arc<Archive>),
}

/// A layer as its store has it.
#[derive(Clone)]
pub struct Blob {
    /// Of its bytes as stored.
    pub digest: Digest,
    /// In bytes.
    pub size: u64,
    /// In the old form of `docker save`, the file that holds it. `digest` is then its diff ID.
    pub(super) member: Option<String>,
}

/// An image's layers, lowest first.
pub enum Layers {
    /// Tar archives, each with its digest once decompressed.
    Ordinary(Vec<(Blob, Digest)>),
    /// overlaybd layers, with their chunk hashes if aenv pushed them.
    Native(Vec<(Blob, Option<ChunkHashes>)>),
}

/// An image for linux/amd64.
pub struct Image {
    /// Its full name, ending in a digest.
    pub name: String,
    /// Set if its registry was out of reach, so that its tag may have moved.
    pub warning: Option<String>,
    pub store: Store,
    /// Whether the block daemon could read the store later, without the caller.
    pub stays_readable: bool,
    /// The digest of this platform's manifest.
    pub(super) manifest: Digest,
    pub config: RunConfig,
    pub layers: Layers,
}

impl Store {
    pub(super) async fn manifest(&self, digest: Digest) -> Result<Bytes, PullError> {
        match self {
            Self::Registry(client, place) => Ok(client.manifest(place, digest).await?),
            Self::Archive(_) => self.small_blob(digest, LARGEST_MANIFEST).await,
        }
    }

    async fn small_blob(&self, digest: Digest, limit: usize) -> Result<Bytes, PullError> {
        match self.clone() {
            Self::Registry(client, repository) => Ok(client.small_blob(&repository, digest, limit).await?),
            Self::Archive(archive) => blocking(move || archive.small_blob(digest, limit)).await,
        }
    }
}

impl Image {
    /// Looks for `name` in each registry that it may mean.
    pub async fn in_registry(client: &Client, name: &str, login: &Option<Login>) -> Result<Self, PullError> {
        let candidates = Reference::candidates(name, client.settings())?;
        let (client, repository, root) = client.look_up(candidates, login).await?;
        let full = format!("{repository}@{}", Digest::of(&root.bytes));
        let warning =
            root.outage.map(|error| format!("{name} is taken for {full}, which it last meant: {error}"));
        let image = Self::load(Store::Registry(client, repository), full, root.bytes).await?;
        Ok(Self { stays_readable: login.is_none(), warning, ..image })
    }

    /// The image that `tag` chooses in an archive, which is unpacked in `scratch` if it is compressed.
    pub async fn in_archive(path: &Path, scratch: &Path, tag: Option<&str>) -> Result<Self, PullError> {
        let (path, scratch) = (path.to_owned(), scratch.to_owned());
        let archive = blocking(move || Archive::open(&path, &scratch)).await?;
        super::layout::load(Arc::new(archive), tag.map(Into::into)).await
    }

    /// Follows `root`, a manifest or an index, to the image for linux/amd64.
    pub(super) async fn load(store: Store, name: String, root: Bytes) -> Result<Self, PullError> {
        let (mut bytes, mut pending, mut others) = (root, Vec::new(), BTreeSet::new());
        let mut failure = None;
        for _ in 0..MOST_MANIFESTS {
            let Manifest { mut manifests, config, layers, .. } = Manifest::parse(&bytes, &name)?;
            if let Some(config) = config {
                match Self::assemble(&store, &name, Digest::of(&bytes), &config, &layers).await {
                    // An entry that states no platform may turn out to be for another.
                    Err(error) if error.kind() == PullErrorKind::Invalid => failure = failure.or(Some(error)),
                    outcome => return outcome,
                }
            }
            manifests.retain(Descriptor::is_image);
            others.extend(manifests.iter().filter_map(|it| Some(it.platform.as_ref()?.to_string())));
            manifests.retain(|it| it.rank().is_some());
            manifests.sort_by_key(Descriptor::rank);
            pending.extend(manifests.iter().take(MOST_MANIFESTS).rev().map(|it| it.digest));
            let Some(next) = pending.pop() else {
                let others = Vec::from_iter(others).join(", ");
                let problem = format!("it has no image for linux/amd64 (it has: {others})");
                return Err(failure.unwrap_or_else(|| PullError::invalid(&name, problem)));
            };
            bytes = store.manifest(next).await?;
        }
        Err(PullError::invalid(name, "no image for linux/amd64 is among its first 16 manifests"))
    }

    async fn assemble(
        store: &Store,
        name: &str,
        manifest: Digest,
        config: &Descriptor,
        layers: &[Descriptor],
    ) -> Result<Self, PullError> {
        let invalid = |problem: String| PullError::invalid(name, problem);
        if !config.is_image_config() {
            return Err(invalid(format!("it is not an image: its config is {:?}", config.media_type)));
        }
        if config.size > LARGEST_CONFIG as u64 {
            return Err(invalid("its config is larger than 32 MiB".into()));
        }
        let (mut native, mut ordinary) = (Vec::new(), Vec::new());
        for layer in layers {
            let blob = Blob { digest: layer.digest, size: layer.size, member: None };
            match layer.layer_kind().map_err(|it| invalid(format!("layer {} {it}", layer.digest)))? {
                _ if blob.size > LARGEST_BLOB => return Err(invalid("a layer is larger than 1 TiB".into())),
                LayerKind::Native => native.push(blob),
                LayerKind::Ordinary => ordinary.push(blob),
                LayerKind::Acceleration => {}
            }
        }
        check_count(layers.len(), name)?;
        let config = Config::parse(&store.small_blob(config.digest, LARGEST_CONFIG).await?, name)?;
        let layers = if native.is_empty() {
            let diff_ids = diff_ids(&config, ordinary.len(), name)?;
            Layers::Ordinary(ordinary.into_iter().zip(diff_ids).collect())
        } else if ordinary.is_empty() {
            let chunks = config.chunks(name)?;
            let with_hashes = |blob: Blob| match chunks.get(&blob.digest) {
                Some(hashes) if !hashes.fits(blob.size) => {
                    Err(invalid(format!("the chunk hashes of {} do not fit its size", blob.digest)))
                }
                hashes => Ok((blob, hashes.cloned())),
            };
            Layers::Native(native.into_iter().map(with_hashes).collect::<Result<_, _>>()?)
        } else {
            return Err(invalid("it mixes overlaybd layers with ordinary ones".into()));
        };
        let config = config.into_run_config();
        Ok(Self {
            name: name.into(),
            warning: None,
            store: store.clone(),
            stays_readable: false,
            manifest,
            config,
            layers,
        })
    }

    /// The same image in overlaybd's format, if somebody has attached one to it. Nothing ties its layers to
    /// the image's digest, so it is sought only where the operator trusts all who can push.
    pub async fn overlaybd_referrer(&self) -> Result<Option<Self>, PullError> {
        let (Store::Registry(client, repository), Layers::Ordinary(_)) = (&self.store, &self.layers) else {
            return Ok(None);
        };
        let path = format!("{repository}/");
        let covers = |prefix: &String| path.starts_with(&format!("{}/", prefix.trim_end_matches('/')));
        if !client.settings().referrer_prefixes.iter().flatten().any(covers) {
            return Ok(None);
        }
        let lookup = async {
            let index = match client.referrers(repository, self.manifest).await {
                Err(RegistryError::NotFound { .. }) => return Ok(None),
                index => Manifest::parse(&index?, &self.name)?,
            };
            let is_overlaybd = |it: &&Descriptor| {
                it.artifact_type.as_deref().is_some_and(|kind| OVERLAYBD_ARTIFACTS.contains(&kind))
            };
            let Some(found) = index.manifests.iter().find(is_overlaybd) else { return Ok(None) };
            let name = format!("{repository}@{}", found.digest);
            let image =
                Self::load(self.store.clone(), name, self.store.manifest(found.digest).await?).await?;
            let image = Self { stays_readable: self.stays_readable, ..image };
            Ok(matches!(image.layers, Layers::Native(_)).then_some(image))
        };
        let late = |_| PullError::invalid(&self.name, "its referrers took more than 20 s to read");
        tokio::time::timeout(REFERRER_TIMEOUT, lookup).await.map_err(late)?
    }
}

pub(super) fn check_count(layers: usize, image: &str) -> Result<(), PullError> {
    if layers > MOST_LAYERS {
        let problem = format!("it has {layers} layers, and the limit is {MOST_LAYERS}");
        return Err(PullError::invalid(image, problem));
    }
    Ok(())
}

pub(super) fn diff_ids(config: &Config, layers: usize, image: &str) -> Result<Vec<Digest>, PullError> {
    let listed = &config.rootfs.diff_ids;
    if listed.len() != layers {
        let problem = format!("it has {layers} layers, but its config lists {} diff IDs", listed.len());
        return Err(PullError::invalid(image, problem));
    }
    let parsed: Result<_, _> = listed.iter().map(|it| it.parse()).collect();
    parsed.map_err(|error| PullError::invalid(image, format!("its config has a bad diff ID: {error}")))
}
