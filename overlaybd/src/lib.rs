//! The `aenv-overlaybd` crate.
