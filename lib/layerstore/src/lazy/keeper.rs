//! The pieces that a node fetches for its peers: each once, however many ask, and kept in a bounded cache.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use aenv_oci::registry::Reference;
use bytes::Bytes;

use super::{Lazy, blob::Blob, cache::Cache};
use crate::{Access, Pointer, peers::Piece, pointer::Origin};

/// Reads pieces through a cache of its own, with this node's credentials. Every call blocks.
///
/// It has no chunk hashes, so what it gives is for its asker to check.
#[derive(Clone)]
pub struct Keeper(Lazy);

impl Keeper {
    /// No other process may write to the cache directory. A read gives its origin up after `patience`.
    pub fn open(access: Access, patience: Duration) -> io::Result<Self> {
        let access = Access { background_fill: false, peers: None, ..access };
        let cache = Cache::writer(&access.cache_dir, access.cache_bytes)?;
        Ok(Self(Lazy::new(access, cache, patience)))
    }

    pub fn read(&self, piece: &Piece) -> io::Result<Vec<Bytes>> {
        let (blob, setup) = (self.blob(piece)?, self.0.0.setup());
        if let Origin::Registry(name) = &piece.origin {
            Reference::candidates(name, &setup.access.registries).map_err(io::Error::other)?;
        }
        let (mut chunks, mut left) = (Vec::new(), piece.chunks.clone());
        while !left.is_empty() {
            let mut chunk = vec![0; blob.chunk_len(left.start)];
            if blob.read_held(&setup, left.start, 0, &mut chunk) {
                chunks.push(chunk.into());
            } else {
                chunks.extend(blob.obtain(&setup, left.clone())?);
            }
            left.start = piece.chunks.start + chunks.len() as u64;
        }
        Ok(chunks)
    }

    /// Drops a piece that has turned out wrong.
    pub fn discard(&self, piece: &Piece) {
        if let Ok(blob) = self.blob(piece) {
            let setup = self.0.0.setup();
            piece.chunks.clone().for_each(|index| _ = setup.cache.remove(blob.key.chunk(index)));
        }
    }

    fn blob(&self, piece: &Piece) -> io::Result<Arc<Blob>> {
        piece.byte_count().ok_or_else(|| io::Error::other("these chunks are not a piece of their blob"))?;
        let pointer = Pointer::new(piece.digest, piece.size, piece.origin.clone(), None);
        Ok(Arc::new(Blob::new(self.0.0.clone(), pointer, Weak::new())))
    }
}
