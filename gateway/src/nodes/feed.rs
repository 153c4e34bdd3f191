//! Reading a node's feed, line by line.

use std::time::Duration;

use aenv_protocol::{
    api::routes::FollowFeed,
    cluster::{Feed, FeedStart},
};
use futures_util::{Stream, TryStreamExt, stream};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{NodeError, Nodes};

/// A node writes a line each second.
const SILENCE: Duration = Duration::from_secs(4);
/// Room for a reset that lists a million sandboxes.
const LONGEST_LINE: usize = 64 << 20;

impl Nodes {
    /// The lines after a journal's position, or from a reset. The last item is always an error.
    pub(crate) fn feed(
        &self,
        url: &str,
        after: Option<(String, u64)>,
    ) -> impl Stream<Item = Result<Feed, NodeError>> + Send + Unpin + use<> {
        let (nodes, url) = (self.clone(), url.to_owned());
        let (journal, after) = after.unzip();
        let opened = async move {
            let answer =
                timeout(SILENCE, nodes.open(&url, FollowFeed, &[], &FeedStart { journal, after })).await;
            let body = answer.map_err(|_| NodeError::Silent { url: url.clone() })??;
            let lines = Lines { url, body, buffer: Vec::new(), searched: 0 };
            Ok(stream::try_unfold(lines, |mut lines| async { Ok(Some((lines.next().await?, lines))) }))
        };
        Box::pin(stream::once(opened).try_flatten())
    }
}

struct Lines {
    url: String,
    body: Incoming,
    buffer: Vec<u8>,
    /// This much of the buffer has no line's end.
    searched: usize,
}

impl Lines {
    async fn next(&mut self) -> Result<Feed, NodeError> {
        loop {
            let Some(end) = self.buffer[self.searched..].iter().position(|byte| *byte == b'\n') else {
                self.searched = self.buffer.len();
                self.fill().await?;
                continue;
            };
            let rest = self.buffer.split_off(std::mem::take(&mut self.searched) + end + 1);
            let line = std::mem::replace(&mut self.buffer, rest);
            return serde_json::from_slice(&line).map_err(|error| NodeError::malformed(&self.url, error));
        }
    }

    async fn fill(&mut self) -> Result<(), NodeError> {
        let url = &self.url;
        if self.buffer.len() > LONGEST_LINE {
            return Err(NodeError::malformed(url, "a line of its feed is longer than 64 MiB"));
        }
        match timeout(SILENCE, self.body.frame()).await {
            Ok(Some(Ok(frame))) => {
                self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
                Ok(())
            }
            Ok(Some(Err(error))) => Err(NodeError::broken(url, &error)),
            Ok(None) => Err(NodeError::Broken { url: url.clone(), cause: "its feed ended".into() }),
            Err(_) => Err(NodeError::Silent { url: url.clone() }),
        }
    }
}
