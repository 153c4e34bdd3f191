//! Calls to nodes.
