//! A daemon's log is its standard error, which whoever starts it points at a file.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::Path,
    process::{Command, Stdio},
};

use tracing_subscriber::filter::LevelFilter;

const LONGEST: u64 = 1 << 20;

/// Adds the warnings of the libraries that the daemon uses.
pub fn include_warnings() {
    // Reporting a failed write would panic on a full disk.
    let format = tracing_subscriber::fmt().log_internal_errors(false).with_ansi(false);
    let _ = format.with_max_level(LevelFilter::WARN).with_writer(io::stderr).try_init();
}

/// Unlike `eprintln!`, this does not panic when the disk is full.
pub fn log(message: impl Display) {
    let line = format!("{:.3} [{}] {message}\n", jiff::Timestamp::now(), std::process::id());
    let _ = io::stderr().write_all(line.as_bytes());
}

/// What a daemon has written since it was started.
pub struct Log(File);

impl Log {
    /// Sends the output of `command` to the end of `path`. A long log is set aside first.
    pub fn of(command: &mut Command, path: &Path) -> io::Result<Self> {
        if fs::metadata(path).is_ok_and(|log| log.len() > LONGEST) {
            let _ = fs::rename(path, path.with_extension("log.old"));
        }
        let open = || File::options().read(true).append(true).create(true).open(path);
        command.stdout(Stdio::null()).stderr(open()?);
        let mut log = open()?;
        log.seek(io::SeekFrom::End(0)).map(|_| Self(log))
    }

    /// Why a daemon that has ended did so.
    pub fn last_words(mut self) -> String {
        let mut output = String::new();
        let _ = self.0.read_to_string(&mut output);
        output.lines().rfind(|line| !line.is_empty()).unwrap_or("it ended without a message").into()
    }
}
