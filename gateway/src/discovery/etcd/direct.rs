//! A node's own feed, for a scheduler that cannot get it from etcd.

use std::time::Duration;

use aenv_protocol::cluster::{Address, Feed};
use futures_util::{Stream, StreamExt, stream};
use tokio::time::sleep;

use super::records::Position;
use crate::nodes::Nodes;

const RETRY: Duration = Duration::from_secs(1);

/// The node's lines after `at`, for ever, and `None` each time that it does not answer.
pub(super) fn lines(nodes: Nodes, to: Address, at: Option<Position>) -> impl Stream<Item = Option<Feed>> {
    let open = move |url: &str, at: &Option<Position>| {
        nodes.feed(url, at.clone().map(|at| (at.journal, at.position)))
    };
    let feed = open(&to.url, &at);
    stream::unfold((Some(feed), open, to, at), |(feed, open, to, at)| async move {
        let mut feed = match feed {
            Some(feed) => feed,
            None => {
                sleep(RETRY).await;
                open(&to.url, &at)
            }
        };
        // Another node may have been given the address.
        let is_its_own = |line: &Feed| line.status.as_ref().is_none_or(|status| status.node == to.node);
        Some(match feed.next().await.and_then(Result::ok).filter(is_its_own) {
            Some(line) => {
                let at = Some(Position::of(&line));
                (Some(line), (Some(feed), open, to, at))
            }
            None => (None, (None, open, to, at)),
        })
    })
}
