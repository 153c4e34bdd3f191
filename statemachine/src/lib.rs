//! The `aenv-statemachine` crate.
