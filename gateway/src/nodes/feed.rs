//! Reading a node's feed, line by line.

use std::{mem, time::Duration};

use aenv_protocol::{
    api::routes::FollowFeed,
    cluster::{Feed, FeedStart},
};
use async_stream::try_stream;
use futures_util::stream::BoxStream;
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{NodeError, Nodes};

/// A node writes a line each second.
const SILENCE: Duration = Duration::from_secs(4);
/// Room for a reset that lists a million sandboxes.
const LONGEST_LINE: usize = 64 << 20;

/// A place in a node's journal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) journal: String,
    pub(crate) position: u64,
}

impl Position {
    pub(crate) fn of(line: &Feed) -> Self {
        Self { journal: line.journal.clone(), position: line.position }
    }

    /// Positions in two journals have no order.
    pub(crate) fn is_before(&self, other: &Self) -> bool {
        self.journal == other.journal && self.position < other.position
    }
}

impl Nodes {
    /// The lines after a position, or from a reset. The last item is always an error.
    pub(crate) fn feed(
        &self,
        url: &str,
        after: Option<Position>,
    ) -> BoxStream<'static, Result<Feed, NodeError>> {
        let (nodes, url) = (self.clone(), url.to_owned());
        let (journal, after) = after.map(|at| (at.journal, at.position)).unzip();
        Box::pin(try_stream! {
            let silent = |_| NodeError::Silent(url.clone());
            let ended = || NodeError::Broken { url: url.clone(), cause: "its feed ended".into() };
            let start = FeedStart { journal, after };
            let opened = timeout(SILENCE, nodes.open(&url, FollowFeed, &[], &start)).await.map_err(silent)?;
            let (mut body, mut line) = (opened?, Vec::new());
            while line.len() <= LONGEST_LINE {
                let frame = timeout(SILENCE, body.frame()).await.map_err(silent)?.ok_or_else(ended)?;
                let data = frame.map_err(|error| NodeError::broken(&url, &error))?.into_data();
                for piece in data.unwrap_or_default().split_inclusive(|byte| *byte == b'\n') {
                    line.extend_from_slice(piece);
                    if line.ends_with(b"\n") {
                        let parsed = serde_json::from_slice(&mem::take(&mut line));
                        yield parsed.map_err(|error| NodeError::malformed(&url, error))?;
                    }
                }
            }
            Err(NodeError::malformed(&url, "a line of its feed is longer than 64 MiB"))?;
        })
    }
}
