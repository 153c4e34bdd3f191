//! The daemon's log is its standard error, which the client points at `DIR/daemon.log`.

use std::fmt::Display;
use std::io::{self, Write};

use tracing_subscriber::filter::LevelFilter;

/// Adds the warnings of the code that reads remote layers.
pub(crate) fn include_warnings() {
    // Reporting a failed write would panic on a full disk.
    let format = tracing_subscriber::fmt().log_internal_errors(false).with_ansi(false);
    let _ = format.with_max_level(LevelFilter::WARN).with_writer(io::stderr).try_init();
}

/// Unlike `eprintln!`, this does not panic when the disk is full.
pub(crate) fn log(message: impl Display) {
    let line = format!("{:.3} [{}] {message}\n", jiff::Timestamp::now(), std::process::id());
    let _ = io::stderr().write_all(line.as_bytes());
}
