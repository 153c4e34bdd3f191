//! The `aenv-ublkd` crate.
