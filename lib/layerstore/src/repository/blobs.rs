//! Ranges of layers, for whoever reads them on demand.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use aenv_oci::Digest;
use bytes::Bytes;

use super::{
    error::{RepositoryError, Result},
    layout,
    store::Store,
};
use crate::RepositorySettings;

const RETRY_FOR: Duration = Duration::from_secs(5);
/// A guest is waiting, so a silent connection is given up sooner than an upload's would be.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// Reads the repository's layers. It pins nothing: the node does, for each pointer that it keeps.
pub(crate) struct Blobs(Store);

impl Blobs {
    /// Sends no request.
    pub(crate) fn open(settings: &RepositorySettings) -> Result<Self> {
        Store::new(settings, "reader", REQUEST_TIMEOUT).map(Self)
    }

    /// Returns exactly the bytes of `range`, which the caller checks against the chunk hashes.
    pub(crate) async fn read_range(&self, digest: Digest, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let (key, started) = (layout::layer(digest), Instant::now());
        let mut pause = Duration::from_millis(50);
        loop {
            match self.read_once(&key, range.clone()).await {
                Err(error) if !error.is_permanent() && started.elapsed() + pause < RETRY_FOR => {
                    tokio::time::sleep(pause).await;
                    pause *= 2;
                }
                outcome => return outcome,
            }
        }
    }

    async fn read_once(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let short = || RepositoryError::damaged(key, format!("it ends before byte {}", range.end));
        match self.0.get_range(key, range.clone()).await {
            Ok(Some(bytes)) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            Ok(Some(_)) => Err(short()),
            Ok(None) => Err(RepositoryError::Missing { object: key.into() }),
            // A range that starts past the end is refused in no way that can be told from an outage.
            Err(_) if matches!(self.0.size(key).await, Ok(Some(size)) if size < range.end) => Err(short()),
            Err(error) => Err(error),
        }
    }
}
