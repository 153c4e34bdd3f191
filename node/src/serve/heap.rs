//! When the node gives freed memory back to the host.

use std::time::Duration;

use aenv_journal::Lsn;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::blocking;

/// How often an idle node trims. Proxied traffic and queries allocate too, and commit nothing.
const LULL: Duration = Duration::from_secs(2);
const BUSY_AT_MOST: Duration = Duration::from_secs(60);

/// Trimming holds up allocations, and what it frees has to be faulted in again, so it waits for a lull.
pub(super) async fn keep_trimmed(mut committed: watch::Receiver<Lsn>) {
    loop {
        let _ = timeout(BUSY_AT_MOST, lull(&mut committed)).await;
        blocking(aenv_heap::trim).await;
    }
}

async fn lull(committed: &mut watch::Receiver<Lsn>) {
    loop {
        committed.mark_unchanged();
        sleep(LULL).await;
        if !committed.has_changed().unwrap_or(false) {
            return;
        }
    }
}
