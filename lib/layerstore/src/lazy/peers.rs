//! A blob's chunks from peers.

use std::time::{Duration, Instant};

use aenv_oci::digest::chunk_hash;

use super::{Setup, blob::Blob, cache::Need, flight::Run, origins::Fault};
use crate::{Pointer, peers::Piece, pointer::Origin};

/// How long a registry's word lasts that this node may read a blob.
const ENTITLED_FOR: Duration = Duration::from_secs(300);

impl Blob {
    /// Lands the chunks of `run` that peers send, up to the first that is missing or wrong.
    ///
    /// A chunk without a hash could not be told from a forgery, so those come from the origin alone.
    pub(super) fn fetch_from_peers(&self, setup: &Setup, run: &mut Run, need: Need) -> Result<(), Fault> {
        let Pointer { origin, digest, size, chunks, .. } = &self.pointer;
        let Some((peer_client, hashes)) = setup.peer_client.as_ref().zip(chunks.as_ref()) else {
            return Ok(());
        };
        self.prove_entitlement(setup)?;
        while !run.chunks.is_empty() {
            let piece = Piece::first_of(origin, *digest, *size, run.chunks.clone());
            let Some(mut answer) = peer_client.ask(&piece) else { break };
            for index in piece.chunks.clone() {
                let chunk = answer.bytes.split_to(self.chunk_len(index));
                if hashes.get(index) != Some(chunk_hash(&chunk)) {
                    peer_client.complain(&piece, answer.keeper);
                    return Ok(());
                }
                self.land(setup, run, need, chunk);
            }
        }
        Ok(())
    }

    /// A keeper reads with its own login, so the registry must first give this node a byte of the blob.
    fn prove_entitlement(&self, setup: &Setup) -> Result<(), Fault> {
        let is_proven = self.entitled_at.lock().is_some_and(|at| at.elapsed() < ENTITLED_FOR);
        if !is_proven && self.pointer.origin != Origin::Repository {
            setup.origins.read(&self.pointer, 0..1)?;
            *self.entitled_at.lock() = Some(Instant::now());
        }
        Ok(())
    }
}
