//! A whole blob from peers. It has no hash but its digest, so it is judged when all of it is there.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path, sync::Arc};

use aenv_oci::{
    Digest,
    digest::CHUNK,
    registry::{Client, RegistryError, Repository},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sha2::{Digest as _, Sha256};
use tokio::{io::AsyncWriteExt, task::spawn_blocking};

use super::{PeerClient, Piece, STRIPE};
use crate::pointer::Origin;

const PIECES_AT_ONCE: usize = 4;

/// What a keeper sent, in enough detail to tell afterwards whether it was wrong.
struct Receipt {
    piece: Piece,
    keeper: [u8; 8],
    crc: u32,
}

/// As [`Client::download`], to which it falls back. Its errors are that one's.
pub(crate) async fn download(
    peer_client: &Arc<PeerClient>,
    client: &Client,
    repository: &Repository,
    (digest, size): (Digest, u64),
    path: &Path,
    progress: &(dyn Fn(u64) + Sync),
) -> Result<(), RegistryError> {
    let mut receipts = Vec::new();
    // Knowing a digest entitles nobody to its blob: the registry must give this client some of it.
    if size > 0 && client.serves_ranges(repository, digest).await {
        let (origin, chunks) = (Origin::Registry(repository.to_string()), size.div_ceil(CHUNK as u64));
        let piece = |stripe| Piece::first_of(&origin, digest, size, stripe * STRIPE..chunks);
        let fetch = |stripe| fetch(peer_client.clone(), client, repository, piece(stripe));
        let mut pieces = stream::iter(0..chunks.div_ceil(STRIPE)).map(fetch).buffered(PIECES_AT_ONCE);
        let assemble = async {
            let (mut file, mut hasher, mut done) =
                (tokio::fs::File::create(path).await.ok()?, Sha256::new(), 0);
            while let Some(piece) = pieces.next().await {
                let (bytes, receipt) = piece?;
                receipts.extend(receipt);
                file.write_all(&bytes).await.ok()?;
                done += bytes.len() as u64;
                hasher = spawn_blocking(move || hasher.chain_update(bytes)).await.ok()?;
                progress(done);
            }
            file.flush().await.ok().map(|()| Digest::from(hasher))
        };
        if assemble.await == Some(digest) {
            return Ok(());
        }
    }
    client.download(repository, digest, size, path, progress).await?;
    let (peer_client, path) = (peer_client.clone(), path.to_owned());
    let _ = spawn_blocking(move || blame(&peer_client, &receipts, &path)).await;
    Ok(())
}

/// A piece from its keeper, or else from the registry.
async fn fetch(
    peer_client: Arc<PeerClient>,
    client: &Client,
    repository: &Repository,
    piece: Piece,
) -> Option<(Bytes, Option<Receipt>)> {
    let (digest, range) = (piece.digest, piece.bytes());
    let ask = move || {
        let answer = peer_client.ask(&piece)?;
        let receipt = Receipt { piece, keeper: answer.keeper, crc: crc32c::crc32c(&answer.bytes) };
        Some((answer.bytes, Some(receipt)))
    };
    match spawn_blocking(ask).await.ok()? {
        None => Some((client.read_range(&repository.to_string(), digest, range).await.ok()?, None)),
        answered => answered,
    }
}

/// Complains of each piece that differs from the true blob at `path`.
fn blame(peer_client: &PeerClient, receipts: &[Receipt], path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    for Receipt { piece, keeper, crc } in receipts {
        let mut right = vec![0; piece.byte_count().unwrap_or_default()];
        file.read_exact_at(&mut right, piece.bytes().start)?;
        if crc32c::crc32c(&right) != *crc {
            peer_client.complain(piece, *keeper);
        }
    }
    Ok(())
}
