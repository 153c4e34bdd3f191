//! Making another program PID 1, at the server's request.
//!
//! The first server's standard input is a socket to PID 1. At its first `/init` it sends the program's
//! path, or nothing, and closes its side. PID 1's side closes as it executes, or carries the error.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, path::Path};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};

use super::{OOM_SCORE, agent, restart_server, supervise};

/// The first argument of the process that restarts the server once PID 1 no longer does.
pub(crate) const SUPERVISE: &str = "supervise";
/// Whatever is in the root cgroup, systemd takes into a unit of its own, with that unit's limits.
const CGROUP: &str = "/sys/fs/cgroup/aenv-agent";

/// In the server.
pub(crate) fn request(program: &str) -> io::Result<()> {
    let mut init = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    init.write_all(program.as_bytes())?;
    init.shutdown(Shutdown::Write)?;
    let error = io::read_to_string(init)?;
    if error.is_empty() { Ok(()) } else { Err(io::Error::other(error)) }
}

/// In the server: lets PID 1 go on as it is.
pub(crate) fn decline() {
    // A restarted server has no socket, and PID 1 has gone on.
    let _ = rustix::net::shutdown(io::stdin(), rustix::net::Shutdown::Write);
}

/// In PID 1, which has no orphans to reap yet. Returns if it is to stay.
pub(super) fn offer(mut socket: UnixStream, server: Pid) {
    let mut program = String::new();
    if socket.read_to_string(&mut program).is_ok_and(|len| len > 0) {
        let Err(error) = execute(&program, server);
        let _ = write!(socket, "{error:#}");
    }
}

fn execute(program: &str, server: Pid) -> Result<Infallible> {
    let server = server.as_raw_pid().to_string();
    let supervisor = agent().args([SUPERVISE, &server]).spawn().context("cannot start the supervisor")?;
    fs::create_dir(CGROUP).with_context(|| format!("cannot create {CGROUP}"))?;
    for pid in [server, supervisor.id().to_string()] {
        fs::write(Path::new(CGROUP).join("cgroup.procs"), pid).context("cannot move the agent")?;
    }
    // Services would inherit it. The kernel spares PID 1 anyway.
    fs::write(OOM_SCORE, "0").context("cannot reset the OOM score")?;
    Err(Command::new(program).env_clear().exec()).with_context(|| format!("cannot execute {program}"))
}

/// The supervisor. The first server is a child of PID 1, and the later ones are its own.
pub(crate) fn watch(server: &str) -> Result<Infallible> {
    rustix::thread::set_name(c"aenv-supervisor").context("cannot name the process")?;
    let server = server.parse().ok().and_then(Pid::from_raw).context("the server's PID is not valid")?;
    if let Ok(server) = rustix::process::pidfd_open(server, PidfdFlags::empty()) {
        while rustix::event::poll(&mut [PollFd::new(&server, PollFlags::IN)], None) == Err(Errno::INTR) {}
    }
    supervise(restart_server())
}
