//! Nodes fetch layers from each other.
