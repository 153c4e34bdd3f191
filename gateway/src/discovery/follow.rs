//! Following the feeds of a changing set of URLs.

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::watch;

use crate::{nodes::Nodes, scheduler::fleet::Fleet};

/// Where a node is said to be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Endpoint {
    /// A scheme, a host and a port, with no slash at the end.
    pub(crate) url: String,
    pub(crate) schedulable: bool,
}

/// Runs until it is dropped, also after the sender of `endpoints` has gone. Begin with an empty set.
pub(crate) async fn follow(_: Arc<Fleet>, _: Nodes, _endpoints: watch::Receiver<BTreeSet<Endpoint>>) {
    std::future::pending().await
}
