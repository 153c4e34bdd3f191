//! The `aenv-journal` crate.
