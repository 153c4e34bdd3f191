//! The `aenv-image` crate.
