//! The node's socket, at which its pulls and its block daemon ask for pieces.

use std::{sync::Arc, time::Duration};

use aenv_layerstore::peers::{LONGEST_REQUEST, Request, VERSION};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

use super::{Shared, exchange};

const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(crate) async fn run(shared: Arc<Shared>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => shared.spawn(answer(shared.clone(), stream)),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

/// However this ends early, the asker goes to the origin.
async fn answer(shared: Arc<Shared>, mut stream: UnixStream) -> Option<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(LONGEST_REQUEST as u64)).read_until(b'\n', &mut line).await.ok()?;
    let request = serde_json::from_slice::<Request>(&line).ok().filter(|it| it.version == VERSION)?;
    if let Some(name) = request.wrong_from {
        exchange::complain(&shared, shared.roster.named(name)?, request);
        return None;
    }
    let keeper = shared.roster.keeper(request.piece.stripe())?;
    let bytes = exchange::fetch(&shared, &keeper, &request).await?;
    stream.write_all(&keeper.name).await.ok()?;
    stream.write_all(&bytes).await.ok()
}
