//! The API and the proxy, in front of every node.
