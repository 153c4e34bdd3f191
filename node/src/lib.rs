//! The `aenv-node` crate.
