//! What is known of the nodes: discovery writes it, and placement and lookups read it.

use aenv_protocol::cluster::{Address, Feed};

use super::NodeView;

#[derive(Default)]
pub(crate) struct Fleet {}

impl Fleet {
    /// Takes in a line of a node's feed. Give a sandbox no earlier than the status that counts it.
    /// A node is alive from its first line, unless [`Self::set_alive`] says otherwise: no clock runs here.
    pub(crate) fn apply(&self, _to: &Address, _line: Feed) {}

    /// Holds until it is called again, and may come before the node's first line.
    pub(crate) fn set_alive(&self, _node: &str, _alive: bool) {}

    pub(crate) fn set_schedulable(&self, _node: &str, _schedulable: bool) {}

    /// Drops a node that has left for good, with its bindings.
    pub(crate) fn forget(&self, _node: &str) {}

    /// Discovery has told of every node that it knew at the start. Until then nothing is refused for
    /// want of a node. `follow` calls this itself.
    pub(crate) fn set_listed(&self) {}

    /// The node that a sandbox is bound to.
    pub(crate) fn owner(&self, _sandbox: &str) -> Option<Address> {
        None
    }

    /// Every node that has been heard from, by ID.
    pub(crate) fn nodes(&self) -> Vec<NodeView> {
        Vec::new()
    }
}
