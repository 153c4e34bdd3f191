//! Publishes a stack of layers as an overlaybd image, which other implementations can read too.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_oci::{
    Digest,
    digest::{ChunkHashes, Measured, measure},
    image::{PullError, RunConfig, blocking, config, overlaybd_manifest},
    registry::{Client, Login, Reference, Repository, Version},
};
use aenv_overlaybd::Packing;
use tempfile::TempDir;
use tokio::sync::watch;

use super::{
    Images, Progress,
    progress::{Meter, Stage},
};
use crate::{Pointer, lazy::Lazy, pointer::Origin};

/// Other implementations stack no more.
const MOST_LAYERS: usize = 255;

/// A layer that the target has.
struct Sent {
    digest: Digest,
    size: u64,
    chunks: Option<ChunkHashes>,
}

struct Push<'a> {
    images: &'a Images,
    client: Client,
    lazy: &'a Lazy,
    target: &'a Repository,
    progress: watch::Sender<Progress>,
}

impl Images {
    /// Publishes `layers`, which are files or pointers, lowest first. Returns `name@digest`.
    pub async fn push(
        &self,
        lazy: &Lazy,
        layers: &[PathBuf],
        config: &RunConfig,
        target: &str,
        login: Option<Login>,
        progress: watch::Sender<Progress>,
    ) -> Result<String, PullError> {
        let target = Reference::candidates(target, self.client.settings())?.swap_remove(0);
        if matches!(target.version, Version::Digest(_)) {
            return Err(PullError::invalid(target, "an image is pushed to a tag, not to a digest"));
        }
        if layers.is_empty() {
            return Err(PullError::invalid(target, "there are no layers to push"));
        }
        progress.send_replace(Progress::default());
        let client = self.client.with_login(login);
        let push = Push { images: self, client, lazy, target: &target.repository, progress };
        // A wrong login should be found before anything has been packed.
        push.client.has_blob(push.target, Digest::of(b"")).await?;

        // The highest layers are the ones merged, since the lowest are shared with other images.
        let (single, merged) = layers.split_at(layers.len().min(MOST_LAYERS - 1));
        let mut sent = Vec::new();
        for group in single.chunks(1).chain((!merged.is_empty()).then_some(merged)) {
            sent.push(push.send(group).await?);
        }
        let manifest = push.describe(&sent, config).await?;
        let digest = Digest::of(manifest.as_bytes());
        push.client.put_manifest(&target, manifest.into()).await?;
        Ok(format!("{}@{digest}", target.repository))
    }
}

impl Push<'_> {
    /// Sends `layers` as one.
    async fn send(&self, layers: &[PathBuf]) -> Result<Sent, PullError> {
        if let [path] = layers {
            let path = path.clone();
            let pointer =
                blocking(move || Pointer::read(&path).map_err(PullError::disk("read", &path))).await?;
            if let Some(Pointer { digest, size, chunks, origin: Origin::Registry(origin), .. }) = pointer {
                return self.relay(Sent { digest, size, chunks }, &Repository::parse(&origin)?).await;
            }
        }
        let (lazy, layers, workspace) = (self.lazy.clone(), layers.to_vec(), self.images.cache.workspace()?);
        let (workspace, Measured { digest, size, chunks }) = blocking(move || {
            let measured = pack(&lazy, &layers, &workspace)?;
            Ok((workspace, measured))
        })
        .await?;
        let (layer, meter) =
            (Sent { digest, size, chunks: Some(chunks) }, Meter::add(&self.progress, digest, size));
        if self.client.has_blob(self.target, digest).await? {
            meter.finish(Stage::Cached);
        } else {
            self.upload(&layer, &blob_path(&workspace), meter).await?;
        }
        Ok(layer)
    }

    /// Sends a blob of a registry as it is, so that it keeps its digest.
    async fn relay(&self, layer: Sent, origin: &Repository) -> Result<Sent, PullError> {
        let meter = Meter::add(&self.progress, layer.digest, layer.size);
        if self.client.has_blob(self.target, layer.digest).await?
            || self.client.mount(self.target, layer.digest, origin).await
        {
            meter.finish(Stage::Cached);
            return Ok(layer);
        }
        let workspace = self.images.cache.workspace()?;
        let path = blob_path(&workspace);
        let progress = |done| meter.set(Stage::Downloading, done);
        // The push's login is for the target alone.
        self.images.client.download(origin, layer.digest, layer.size, &path, &progress).await?;
        self.upload(&layer, &path, meter).await?;
        Ok(layer)
    }

    async fn upload(&self, layer: &Sent, path: &Path, meter: Meter) -> Result<(), PullError> {
        let file = File::open(path).map_err(PullError::disk("open", path))?;
        let moving = meter.clone();
        let progress = Arc::new(move |done| moving.set(Stage::Uploading, done));
        self.client.upload(self.target, layer.digest, layer.size, file, progress).await?;
        meter.finish(Stage::Done);
        Ok(())
    }

    /// Sends the config, and returns the manifest.
    async fn describe(&self, layers: &[Sent], run: &RunConfig) -> Result<String, PullError> {
        let digests: Vec<_> = layers.iter().map(|it| it.digest).collect();
        let chunks: BTreeMap<_, _> =
            layers.iter().filter_map(|it| Some((it.digest, it.chunks.clone()?))).collect();
        let config = config::write(run, &digests, &chunks);
        if config.len() > config::LARGEST_CONFIG {
            return Err(PullError::invalid(self.target, "the image's config would be larger than 32 MiB"));
        }
        let (digest, size) = (Digest::of(&config), config.len() as u64);
        if !self.client.has_blob(self.target, digest).await? {
            let workspace = self.images.cache.workspace()?;
            let path = blob_path(&workspace);
            let store = move || fs::write(&path, config).and_then(|()| File::open(&path));
            let failed = PullError::disk("write in", workspace.path());
            let file = blocking(move || store().map_err(failed)).await?;
            self.client.upload(self.target, digest, size, file, Arc::new(|_| ())).await?;
        }
        Ok(overlaybd_manifest((digest, size), layers.iter().map(|it| (it.digest, it.size))))
    }
}

fn blob_path(workspace: &TempDir) -> PathBuf {
    workspace.path().join("blob")
}

fn pack(lazy: &Lazy, paths: &[PathBuf], workspace: &TempDir) -> Result<Measured, PullError> {
    let output = blob_path(workspace);
    let layers = paths.iter().map(|path| lazy.layer(path).map(Arc::new)).collect::<Result<Vec<_>, _>>()?;
    if let [layer] = &layers[..] {
        layer.pack(&output, Packing::default())?;
    } else {
        let merged = workspace.path().join("merged");
        aenv_overlaybd::merge(&layers, &merged)?;
        aenv_overlaybd::pack(&merged, &output, Packing::default())?;
    }
    File::open(&output).and_then(measure).map_err(PullError::disk("read", &output))
}
