//! The daemon's log is its standard error, which the client points at `DIR/daemon.log`.

use std::fmt::Display;
use std::io::{self, Write};

/// Unlike `eprintln!`, this does not panic when the disk is full.
pub(crate) fn log(message: impl Display) {
    let line = format!("{:.3} [{}] {message}\n", jiff::Timestamp::now(), std::process::id());
    let _ = io::stderr().write_all(line.as_bytes());
}
