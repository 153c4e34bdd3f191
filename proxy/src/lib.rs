//! The `aenv-proxy` crate.
