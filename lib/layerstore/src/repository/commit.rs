//! Publishing a snapshot: its layers, its files, its claim to a name, and last `snapshot.json`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use aenv_oci::{Digest, digest::ChunkHashes};
use bytes::Bytes;

use super::{
    Holdings, Inner, StoredSnapshot, document,
    error::{RepositoryError, Result, each, joined},
    layout,
    names::Claim,
    snapshot::{LARGEST_FILE, Layer, Manifest, Stored},
    source::Upload,
    store::AT_ONCE,
};

const UPLOADS_AT_ONCE: usize = 4;

/// A layer that the repository has to have, and the path that it may be uploaded from.
pub(super) struct Needed {
    pub(super) stored: Stored,
    pub(super) path: PathBuf,
    pub(super) chunks: Option<ChunkHashes>,
}

impl Inner {
    pub(super) async fn commit(self: Arc<Self>, record: StoredSnapshot<PathBuf>) -> Result<()> {
        let (id, name) = (record.id.clone(), record.name.clone());
        let withdrawn = || RepositoryError::Withdrawn { id: id.clone() };
        // The pin keeps a tombstone that is written from now on, however long the hashing takes.
        let snapshots = BTreeSet::from([id.clone()]);
        let _pin = self.protect(&Holdings { snapshots, ..Holdings::default() }).await?;
        if self.is_withdrawn(&id).await? {
            return Err(withdrawn());
        }
        if self.store.exists(&layout::manifest(&id)).await? {
            self.store.sync(&layout::snapshot(&id)).await?;
        } else {
            self.publish(record).await?;
        }
        if let Some(name) = &name {
            self.settle(name).await?;
        }
        if self.is_withdrawn(&id).await? {
            self.retire(&id).await?;
            return Err(withdrawn());
        }
        Ok(())
    }

    async fn publish(self: &Arc<Self>, record: StoredSnapshot<PathBuf>) -> Result<()> {
        let inner = self.clone();
        let describe = tokio::task::spawn_blocking(move || Ok((inner.describe(&record)?, record.files)));
        let ((manifest, needed), files) = joined(describe).await??;
        let bytes = encode(&manifest)?;

        let _pin = self.protect(&manifest.holdings()).await?;
        let unsure = self.without_witnessed(needed).await?;
        if !unsure.is_empty() {
            let if_absent = |it: Needed| async move { Ok((!self.has(it.stored).await?).then_some(it)) };
            let absent = each(AT_ONCE, unsure.into_iter().map(if_absent).collect()).await?;
            each(UPLOADS_AT_ONCE, absent.into_iter().flatten().map(|it| self.upload(it)).collect()).await?;
            self.store.sync(layout::LAYERS).await?;
        }

        let mut objects: Vec<(String, Bytes)> = files
            .into_iter()
            .map(|(name, bytes)| (layout::file(&manifest.id, &name), bytes.into()))
            .collect();
        objects.extend(Claim::of(&manifest).map(|claim| (claim.key(), Bytes::new())));
        each(AT_ONCE, objects.iter().map(|(key, bytes)| self.store.put(key, bytes.clone())).collect())
            .await?;
        self.store.put(&layout::manifest(&manifest.id), bytes).await?;
        self.witness(&manifest);
        Ok(())
    }

    /// Blocks.
    fn describe(&self, record: &StoredSnapshot<PathBuf>) -> Result<(Manifest, Vec<Needed>)> {
        let (mut chains, mut needed) = (BTreeMap::new(), BTreeMap::new());
        for (name, paths) in &record.chains {
            let mut chain = Vec::new();
            for path in paths {
                let source = self.sources.read(path, &self.packing);
                let source = source.map_err(|cause| RepositoryError::Layer { path: path.clone(), cause })?;
                if let Layer::Stored(stored) = source.layer {
                    needed
                        .insert(stored.digest, Needed { stored, path: path.clone(), chunks: source.chunks });
                }
                chain.push(source.layer);
            }
            chains.insert(name.clone(), chain);
        }
        let manifest = Manifest {
            id: record.id.clone(),
            name: record.name.clone(),
            created_at_ms: record.created_at_ms,
            chains,
            description: record.description.clone(),
            files: record.files.iter().map(|(name, bytes)| (name.clone(), Digest::of(bytes))).collect(),
        };
        Ok((manifest, needed.into_values().collect()))
    }

    pub(super) fn witness(&self, manifest: &Manifest) {
        let id = Arc::<str>::from(manifest.id.as_str());
        manifest.stored().into_iter().for_each(|digest| self.witnesses.insert(digest, id.clone(), 1));
    }

    /// Leaves out the layers of snapshots that are still there: one request answers for a whole chain.
    async fn without_witnessed(&self, needed: Vec<Needed>) -> Result<Vec<Needed>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for layer in needed {
            groups.entry(self.witnesses.get(&layer.stored.digest)).or_default().push(layer);
        }
        let checks = groups.into_iter().map(|(witness, layers)| async move {
            Ok(match witness {
                Some(id) if self.store.exists(&layout::manifest(&id)).await? => Vec::new(),
                _ => layers,
            })
        });
        Ok(each(AT_ONCE, checks.collect()).await?.into_iter().flatten().collect())
    }

    async fn has(&self, stored: Stored) -> Result<bool> {
        let size = self.store.size(&layout::layer(stored.digest)).await?;
        Ok(size.is_some_and(|size| size == stored.size || self.packing.is_own()))
    }

    pub(super) async fn upload(self: &Arc<Self>, Needed { stored, path, chunks }: Needed) -> Result<()> {
        let inner = self.clone();
        let reopen = tokio::task::spawn_blocking(move || {
            inner
                .sources
                .reopen(&path, stored, chunks, &inner.packing)
                .map_err(|cause| RepositoryError::Layer { path, cause })
        });
        let key = layout::layer(stored.digest);
        match joined(reopen).await?? {
            // In this order, a layer that is there has its hashes beside it.
            Some(Upload { file, chunks, is_packed }) => {
                if is_packed {
                    self.mark_packed().await?;
                }
                self.store.write(&layout::chunks(stored.digest), &chunks).await?;
                self.store.put_file(&key, Arc::new(file), stored.size).await
            }
            // Another commit may have uploaded it since, and had it swapped for a pointer.
            None if self.has(stored).await? => Ok(()),
            None => Err(RepositoryError::Missing { object: key }),
        }
    }
}

/// Refuses a manifest that could not be read back, which would stop every collection.
fn encode(manifest: &Manifest) -> Result<Bytes> {
    let bytes = document::encode(manifest);
    let problem = if bytes.len() > LARGEST_FILE {
        format!("its {} is larger than {} MiB", layout::MANIFEST, LARGEST_FILE >> 20)
    } else if document::decode::<Manifest>(layout::MANIFEST, &bytes).is_err() {
        "its description is nested too deeply".into()
    } else {
        return Ok(bytes.into());
    };
    Err(RepositoryError::Invalid(format!("snapshot {}: {problem}", manifest.id)))
}
