//! Runs the host's programs on behalf of a setup.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitStatus};

use crate::SetupError;

/// Verifies everything that is downloaded.
pub(crate) const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Each program or file that a setup needs, with its Debian package.
const NEEDED: [(&str, &str); 8] = [
    ("apt-get", "apt"),
    ("depmod", "kmod"),
    ("dpkg-deb", "dpkg"),
    ("mke2fs", "e2fsprogs"),
    ("mmdebstrap", "mmdebstrap"),
    ("unshare", "util-linux"),
    ("xz", "xz-utils"),
    (KEYRING, "debian-archive-keyring"),
];
const LINES_IN_AN_ERROR: usize = 20;

/// Fails with every missing package at once.
pub(crate) fn check_installed() -> Result<(), SetupError> {
    let path = search_path();
    let packages: Vec<_> = NEEDED
        .into_iter()
        .filter(|(file, _)| !env::split_paths(&path).any(|dir| dir.join(file).is_file()))
        .map(|(_, package)| package)
        .collect();
    if packages.is_empty() { Ok(()) } else { Err(SetupError::MissingTools { packages }) }
}

/// `su` without a login leaves the `sbin` directories out of `PATH`.
fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Runs programs in one directory.
///
/// Each gets the setup's empty lock file as its standard input. A program that outlives a killed
/// setup therefore keeps the lock, and the next setup does not clear the directory under it.
pub(crate) struct Tools<'a> {
    pub(crate) dir: &'a Path,
    pub(crate) lock: &'a File,
}

impl Tools<'_> {
    pub(crate) fn output(&self, command: &mut Command) -> Result<Vec<u8>, SetupError> {
        let tool = command.get_program().display().to_string();
        match self.prepare(command).and_then(Command::output) {
            Ok(output) if output.status.success() => Ok(output.stdout),
            Ok(output) => Err(failure(tool, output.status, &String::from_utf8_lossy(&output.stderr))),
            Err(cause) => Err(SetupError::StartTool { tool, cause }),
        }
    }

    pub(crate) fn text(&self, command: &mut Command) -> Result<String, SetupError> {
        Ok(String::from_utf8_lossy(&self.output(command)?).into_owned())
    }

    /// Runs `command`, called `tool` in errors, and hands over each line it prints.
    pub(crate) fn follow(
        &self,
        tool: &str,
        mut command: Command,
        mut on_line: impl FnMut(&str),
    ) -> Result<(), SetupError> {
        let mut printed = String::new();
        let run = || -> io::Result<ExitStatus> {
            let (reader, writer) = io::pipe()?;
            self.prepare(&mut command)?;
            let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
            // The command holds the pipe's write end, which would keep the loop from ending.
            drop(command);
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                on_line(&line);
                printed.extend([&line, "\n"]);
            }
            child.wait()
        };
        let tool = tool.to_owned();
        match run() {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(failure(tool, status, &printed)),
            Err(cause) => Err(SetupError::StartTool { tool, cause }),
        }
    }

    fn prepare<'c>(&self, command: &'c mut Command) -> io::Result<&'c mut Command> {
        Ok(command
            .current_dir(self.dir)
            .env("PATH", search_path())
            .env("LC_ALL", "C.UTF-8")
            .stdin(self.lock.try_clone()?))
    }
}

fn failure(tool: String, status: ExitStatus, printed: &str) -> SetupError {
    let lines: Vec<_> = printed.lines().collect();
    SetupError::Tool {
        tool,
        status,
        output: lines[lines.len().saturating_sub(LINES_IN_AN_ERROR)..].join("\n"),
    }
}
