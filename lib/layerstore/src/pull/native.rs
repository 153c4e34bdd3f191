//! overlaybd layers, which need no conversion: they are pointed to, or else copied.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use aenv_oci::{
    Digest,
    digest::ChunkHashes,
    image::{Blob, Hashing, Image, Member, PullError, PullErrorKind, Store, blocking},
    registry::{Client, RegistryError, Repository},
};
use aenv_overlaybd::{Layer, Source};
use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
};

use super::{
    Images, Progress, TRANSFERS,
    cache::Entry,
    progress::{Meter, Stage},
};
use crate::{Pointer, pointer::Origin};

/// A layer's headers are small and next to one another.
const LEAST_READ: u64 = 32 << 10;

impl Images {
    pub(super) async fn adopt_all(
        &self,
        image: &Image,
        layers: &[(Blob, Option<ChunkHashes>)],
        progress: &watch::Sender<Progress>,
    ) -> Result<(Vec<Entry>, u64), PullError> {
        progress.send_replace(Progress::default());
        let remote = match &image.store {
            Store::Registry(client, repository) if image.stays_readable => Some((client, repository)),
            _ => None,
        };
        let (turns, used, mut jobs) = (&Semaphore::new(TRANSFERS), SystemTime::now(), Vec::new());
        for (blob, chunks) in layers {
            let meter = Meter::add(progress, blob.digest, blob.size);
            jobs.push(async move {
                let _turn = turns.acquire().await;
                let Some((_, repository)) = remote else {
                    return self.copy(&image.store, blob, used, meter).await;
                };
                let origin = Origin::Registry(repository.to_string());
                let entry =
                    self.point(Pointer::new(blob.digest, blob.size, origin, chunks.clone()), used).await?;
                meter.finish(Stage::Remote);
                Ok(entry)
            });
        }
        let entries = try_join_all(jobs).await?;
        for index in (0..entries.len()).rev() {
            let size = match remote {
                Some((client, repository)) => self.remote_size(client, repository, &layers[index].0).await?,
                None => entries[index].disk_bytes.unwrap_or_default(),
            };
            if size != 0 {
                return Ok((entries, size));
            }
        }
        Err(PullError::invalid(&image.name, "none of its layers states the size of the disk"))
    }

    /// The key covers the hashes too, so that an image with wrong ones spoils no other.
    async fn point(&self, pointer: Pointer, used: SystemTime) -> Result<Entry, PullError> {
        let json = serde_json::to_vec(&pointer).expect("a pointer is plain data");
        let cache = self.cache.clone();
        let claim = cache.claim(format!("pointer-{}", Digest::of(&json).hex()), used).await;
        let make = move |path: &Path| pointer.write(path).map_err(PullError::disk("write", path));
        blocking(move || cache.find(&claim)?.map_or_else(|| cache.insert(&claim, 0, make), Ok)).await
    }

    async fn copy(
        &self,
        store: &Store,
        blob: &Blob,
        used: SystemTime,
        meter: Meter,
    ) -> Result<Entry, PullError> {
        let claim = self.cache.claim(format!("blob-{}", blob.digest.hex()), used).await;
        let (cache, held) = (self.cache.clone(), claim.clone());
        if let Some(entry) = blocking(move || cache.find(&held)).await? {
            meter.finish(Stage::Cached);
            return Ok(entry);
        }
        let (cache, workspace, digest) = (self.cache.clone(), self.cache.workspace()?, blob.digest);
        let input = self.fetch(store, blob, &workspace.path().join("blob"), &meter).await?;
        let is_downloaded = matches!(store, Store::Registry(..));
        blocking(move || {
            let entry = cache.insert(&claim, 0, |path| {
                if is_downloaded {
                    fs::rename(workspace.path().join("blob"), path)
                        .map_err(PullError::disk("write", path))?;
                } else {
                    copy_checked(input, digest, path, &meter)?;
                }
                // A blob that reads as a pointer could name any layer that this node can reach.
                if !matches!(Pointer::read(path), Ok(None)) {
                    return Err(not_a_layer(digest, "it is a pointer"));
                }
                let file = File::open(path).map_err(PullError::disk("open", path))?;
                Layer::from_source("it", file).map(drop).map_err(|error| not_a_layer(digest, error))
            })?;
            meter.finish(Stage::Done);
            Ok(entry)
        })
        .await
    }

    async fn remote_size(
        &self,
        client: &Client,
        repository: &Repository,
        blob: &Blob,
    ) -> Result<u64, PullError> {
        let learn = async {
            let size = match self.probe(client, repository, blob).await {
                // What was read may have been a mirror's.
                Err(error) if error.kind() == PullErrorKind::Invalid => {
                    client.suspect(repository, blob.digest);
                    self.probe(client, repository, blob).await
                }
                size => size,
            };
            size.map(|it| Bytes::from(it.to_string()))
        };
        let note =
            client.noted(repository, format!("the size of the disk in {}", blob.digest), learn).await?;
        serde_json::from_slice(&note).map_err(|error| not_a_layer(blob.digest, error))
    }

    /// Reads a remote layer's headers and index, which also shows that it is one.
    async fn probe(&self, client: &Client, repository: &Repository, blob: &Blob) -> Result<u64, PullError> {
        let digest = blob.digest;
        let failure = Arc::new(Mutex::new(None));
        let source = Probe {
            runtime: Handle::current(),
            client: client.clone(),
            repository: repository.to_string(),
            blob: blob.clone(),
            last: Mutex::default(),
            failure: failure.clone(),
        };
        blocking(move || match Layer::from_source("it", source) {
            Ok(layer) => Ok(layer.size()),
            Err(error) => Err(failure.lock().take().map_or_else(|| not_a_layer(digest, error), Into::into)),
        })
        .await
    }
}

fn not_a_layer(digest: Digest, problem: impl std::fmt::Display) -> PullError {
    PullError::invalid(format!("layer {digest}"), problem)
}

fn copy_checked(input: Member, digest: Digest, path: &Path, meter: &Meter) -> Result<(), PullError> {
    let mut input = Hashing::new(input, |done| meter.set(Stage::Downloading, done));
    File::create_new(path)
        .and_then(|mut file| io::copy(&mut BufReader::with_capacity(1 << 20, &mut input), &mut file))
        .map_err(PullError::disk("copy a layer to", path))?;
    if input.finish(0).ok() != Some(digest) {
        return Err(not_a_layer(digest, "it is damaged: its bytes have another digest"));
    }
    Ok(())
}

/// A remote blob, read with the pull's own tokens. Unlike the block cache's reader, it fetches less
/// than a chunk, and keeps the registry's error, whose kind the caller needs.
struct Probe {
    runtime: Handle,
    client: Client,
    repository: String,
    blob: Blob,
    last: Mutex<(u64, Bytes)>,
    failure: Arc<Mutex<Option<RegistryError>>>,
}

impl Source for Probe {
    fn size(&self) -> io::Result<u64> {
        Ok(self.blob.size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(buf.len() as u64).filter(|&end| end <= self.blob.size);
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut last = self.last.lock();
        if offset < last.0 || end > last.0 + last.1.len() as u64 {
            let end = end.max(offset + LEAST_READ).min(self.blob.size);
            let start = offset.min(end.saturating_sub(LEAST_READ));
            let read = self.client.read_range(&self.repository, self.blob.digest, start..end);
            let bytes = self.runtime.block_on(read).map_err(|error| {
                *self.failure.lock() = Some(error);
                io::Error::other("the registry failed")
            })?;
            *last = (start, bytes);
        }
        let skip = usize::try_from(offset - last.0).map_err(io::Error::other)?;
        buf.copy_from_slice(&last.1[skip..][..buf.len()]);
        Ok(())
    }
}
