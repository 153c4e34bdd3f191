//! The processes that a node starts from its own executable.

use std::{path::Path, process::Command};

#[derive(Clone, Copy)]
pub enum DaemonKind {
    /// Its command must call `aenv_ublkd::run`.
    Block,
    /// Its command must call `aenv_front::run`.
    Front,
    /// Its command must call [`crate::try_ublk`], and ends when that returns.
    UblkTrial,
}

/// Gives the command that runs a daemon in a directory.
pub type SpawnDaemon = fn(DaemonKind, &Path) -> Command;
