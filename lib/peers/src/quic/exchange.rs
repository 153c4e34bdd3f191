//! One request to a keeper, on a stream of its own.
//!
//! The request is JSON. The keeper sends one byte at once, and then the piece if it can get it.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use aenv_layerstore::peers::{LONGEST_REQUEST, Piece, Request, VERSION};
use bytes::Bytes;
use iroh::endpoint::{Connection, RecvStream, SendStream};
use tokio::{task::spawn_blocking, time::timeout};

use super::{Shared, roster::Member};
use crate::Settings;

/// Why a keeper is not asked again for a while.
#[derive(Debug, thiserror::Error)]
enum Lapse {
    #[error("it did not acknowledge a request within p2p.lookup_timeout_ms")]
    Silent,
    #[error("it did not send a piece within p2p.fetch_timeout_ms")]
    Slow,
    #[error("it took long to find that it cannot get a piece")]
    SlowToDecline,
    #[error("it sent a piece of the wrong length")]
    WrongLength,
    #[error("it sent other bytes than the layer's")]
    WrongBytes,
    #[error("its answer broke off: {0}")]
    Broken(io::Error),
}

fn broken(cause: impl Into<io::Error>) -> Lapse {
    Lapse::Broken(cause.into())
}

/// The piece from `keeper`, or nothing after a bounded wait.
pub(crate) async fn fetch(shared: &Arc<Shared>, keeper: &Member, request: &Request) -> Option<Bytes> {
    let (length, asked) = (request.piece.byte_count()?, Instant::now());
    let fetching = async {
        let Some(connection) = &keeper.connection else {
            return Ok(read(shared, request.piece.clone()).await.concat());
        };
        let mut answer = send(shared, connection, request).await?;
        let bytes = answer.read_to_end(length).await.map_err(|cause| broken(io::Error::other(cause)))?;
        shared.received_bytes.fetch_add(bytes.len() as u64, Relaxed);
        Ok(bytes)
    };
    let Settings { lookup_timeout, fetch_timeout, .. } = shared.settings;
    let lapse = match timeout(fetch_timeout, fetching).await {
        Ok(Ok(bytes)) if bytes.len() == length => return Some(bytes.into()),
        Ok(Ok(bytes)) if !bytes.is_empty() => Lapse::WrongLength,
        // It may lack the login for one registry, and do well with the others.
        Ok(Ok(_)) if asked.elapsed() < lookup_timeout.min(fetch_timeout) => return None,
        Ok(Ok(_)) => Lapse::SlowToDecline,
        // It has left, and is welcome back.
        Ok(Err(Lapse::Broken(_)))
            if keeper.connection.as_ref().is_some_and(|it| it.close_reason().is_some()) =>
        {
            return None;
        }
        Ok(Err(lapse)) => lapse,
        Err(_) => Lapse::Slow,
    };
    shared.roster.shun(keeper.address, &lapse);
    None
}

/// Shuns a keeper that sent wrong bytes, and has it drop them: they may have been its origin's mistake.
pub(crate) fn complain(shared: &Arc<Shared>, keeper: Member, request: Request) {
    shared.roster.shun(keeper.address, &Lapse::WrongBytes);
    let node = shared.clone();
    shared.spawn(async move {
        match &keeper.connection {
            Some(connection) => drop(send(&node, connection, &request).await),
            None => discard(node, request.piece).await,
        }
    });
}

/// Returns the rest of the answer, once the keeper has acknowledged the request.
async fn send(shared: &Shared, connection: &Connection, request: &Request) -> Result<RecvStream, Lapse> {
    let sending = async {
        let (mut question, mut answer) = connection.open_bi().await.map_err(broken)?;
        question.write_all(&serde_json::to_vec(request).map_err(broken)?).await.map_err(broken)?;
        question.finish().map_err(broken)?;
        answer.read_exact(&mut [0]).await.map_err(|cause| broken(io::Error::other(cause)))?;
        Ok(answer)
    };
    timeout(shared.settings.lookup_timeout, sending).await.unwrap_or(Err(Lapse::Silent))
}

pub(crate) async fn serve(shared: Arc<Shared>, mut question: RecvStream, mut answer: SendStream) {
    let serving = async {
        let request = question.read_to_end(LONGEST_REQUEST).await.ok()?;
        answer.write_all(&[0]).await.ok()?;
        let request = serde_json::from_slice::<Request>(&request).ok().filter(|it| it.version == VERSION)?;
        if request.wrong_from.is_some() {
            discard(shared.clone(), request.piece).await;
            return None;
        }
        let _turn = shared.serving.acquire().await.ok()?;
        for part in read(&shared, request.piece).await {
            shared.sent_bytes.fetch_add(part.len() as u64, Relaxed);
            answer.write_chunk(part).await.ok()?;
        }
        Some(())
    };
    // Dropping the stream finishes it, however far it has got.
    let _ = timeout(shared.settings.fetch_timeout, serving).await;
}

/// Empty if the source cannot get it.
async fn read(shared: &Arc<Shared>, piece: Piece) -> Vec<Bytes> {
    let node = shared.clone();
    let read = spawn_blocking(move || node.source.read(&piece)).await.map_err(io::Error::other).flatten();
    read.inspect_err(|error| tracing::debug!(%error, "cannot get a piece for a peer")).unwrap_or_default()
}

async fn discard(shared: Arc<Shared>, piece: Piece) {
    let _ = spawn_blocking(move || shared.source.discard(&piece)).await;
}
