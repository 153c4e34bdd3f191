//! The `aenv-replay` crate.
