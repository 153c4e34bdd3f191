//! The `aenv-protocol` crate.
