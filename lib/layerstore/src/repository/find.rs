//! Looking a snapshot up, and turning its manifest into pointers.

use std::collections::BTreeMap;

use aenv_oci::{
    Digest,
    digest::{CHUNK, ChunkHashes},
};

use super::{
    Inner, StoredSnapshot,
    error::{RepositoryError, Result, each},
    layout,
    pins::Pin,
    snapshot::{Layer, Manifest, Stored, digest_of},
    store::AT_ONCE,
};
use crate::{Pointer, pointer::Origin};

/// How often a name's claims are read while other nodes keep changing them.
const MOST_PASSES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key<'a> {
    Id(&'a str),
    /// Its `name:tag`.
    Name(&'a str),
}

/// A snapshot whose layers are pinned until this is dropped and the next
/// [`hold`](super::Repository::hold) is over. Keep it until its pointers are written.
pub struct Found {
    /// The snapshot. Its files have been checked against their digests.
    pub record: StoredSnapshot<Pointer>,
    _pin: Pin,
}

impl Inner {
    pub(super) async fn find_named(&self, name: &str) -> Result<Option<Found>> {
        // While a name changes hands, a pass can be too early for the new snapshot and too late for
        // the old. So the name is free only if a second pass finds the same claims, and none live.
        let mut before = None;
        for _ in 0..MOST_PASSES {
            let claims = self.claims(name).await?;
            for claim in &claims {
                if let Some(found) = self.find(&claim.id).await? {
                    return Ok(Some(found));
                }
            }
            if before.as_ref() == Some(&claims) {
                break;
            }
            before = Some(claims);
        }
        Ok(None)
    }

    pub(super) async fn find(&self, id: &str) -> Result<Option<Found>> {
        let Some(manifest) = Manifest::read(&self.store, id).await? else { return Ok(None) };
        let pin = self.protect(&manifest.holdings()).await?;
        self.witness(&manifest);
        let record = self.resolve(manifest).await;
        // Only a manifest that is there after the pin shows that the layers are. It comes last
        // because it also tells a part that is lost from one that has just been withdrawn.
        if !self.is_live(id).await? {
            return Ok(None);
        }
        Ok(Some(Found { record: record?, _pin: pin }))
    }

    async fn resolve(&self, manifest: Manifest) -> Result<StoredSnapshot<Pointer>> {
        let Manifest { id, name, created_at_ms, chains: layers, description, files } = manifest;
        let files = files.into_iter().map(|(name, digest)| self.read_file(&id, name, digest)).collect();
        let files = each(AT_ONCE, files).await?.into_iter().collect();
        let mut chains = BTreeMap::new();
        for (chain, layers) in layers {
            chains
                .insert(chain, each(AT_ONCE, layers.into_iter().map(|it| self.pointer(it)).collect()).await?);
        }
        Ok(StoredSnapshot { id, name, created_at_ms, chains, description, files })
    }

    pub(super) async fn read_file(
        &self,
        id: &str,
        name: String,
        digest: Digest,
    ) -> Result<(String, Vec<u8>)> {
        let key = layout::file(id, &name);
        match self.store.get(&key).await? {
            Some(bytes) if Digest::of(&bytes) == digest => Ok((name, bytes.into())),
            Some(_) => Err(RepositoryError::damaged(&key, "it does not match its digest")),
            None => Err(RepositoryError::Missing { object: key }),
        }
    }

    async fn pointer(&self, layer: Layer) -> Result<Pointer> {
        let Stored { digest, size, chunks } = match layer {
            Layer::Stored(stored) => stored,
            Layer::Remote(pointer) => return Ok(pointer),
        };
        let chunks = match chunks {
            Some(expected) => Some(self.read_chunk_hashes(digest, size, expected).await?),
            None => None,
        };
        Ok(Pointer::new(digest, size, Origin::Repository, chunks))
    }

    async fn read_chunk_hashes(&self, layer: Digest, size: u64, expected: Digest) -> Result<ChunkHashes> {
        if let Some(chunks) = self.chunk_hashes.get(&expected) {
            return Ok(chunks);
        }
        let key = layout::chunks(layer);
        match self.store.read::<ChunkHashes>(&key).await? {
            Some(chunks) if digest_of(&chunks) == expected && chunks.fits(size) => {
                let bytes_in_memory = 128 + size / CHUNK as u64 * 16;
                self.chunk_hashes.insert(expected, chunks.clone(), bytes_in_memory);
                Ok(chunks)
            }
            Some(_) => Err(RepositoryError::damaged(&key, "these are not the hashes that were committed")),
            None => Err(RepositoryError::Missing { object: key }),
        }
    }
}
