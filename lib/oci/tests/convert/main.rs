//! Converted layers, judged by e2fsck, read by debugfs, and compared with what umoci unpacks.
//! The tests need root, as umoci does for owners and devices.

mod chain;
mod cost;
mod hostile;
mod layer;
mod random;
mod semantics;
mod tree;
