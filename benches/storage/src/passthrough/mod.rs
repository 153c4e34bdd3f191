//! The floor for a device: a process that answers each request with one `pread` or `pwrite` of a
//! raw file. It has the daemon's limits on requests, and shares no code with it.

mod fuse;
mod ublk;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail, ensure};

use crate::daemon::open_direct;

pub(crate) const FLAG: &str = "--passthrough";

pub(crate) struct Passthrough {
    /// Declared first, so that it is closed before its server is told to end.
    pub(crate) file: File,
    _server: Server,
}

struct Server(Child);

impl Passthrough {
    pub(crate) fn start(frontend: &str, raw: &Path) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([FLAG, frontend]).arg(raw).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut server, mut path) = (Server(command.spawn()?), String::new());
        BufReader::new(server.0.stdout.take().expect("it is piped")).read_line(&mut path)?;
        ensure!(path.pop() == Some('\n'), "the {frontend} passthrough did not start");
        Ok(Self { file: open_direct(path.as_ref())?, _server: server })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}

pub(crate) fn serve(frontend: &str, path: &Path) -> Result<()> {
    // As the daemon does. Linux shares the cores out by session.
    rustix::process::setsid()?;
    let raw = File::options().read(true).write(true).open(path)?;
    match frontend {
        "fuse" => fuse::serve(raw, &path.with_extension("fuse")),
        "ublk" => ublk::serve(raw),
        _ => bail!("no frontend {frontend:?}"),
    }
}

/// Names the device, and waits until its user is done.
fn lend(device: &Path) {
    println!("{}", device.display());
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
}
