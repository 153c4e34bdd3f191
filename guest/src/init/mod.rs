//! PID 1: brings the machine up, then reaps orphans and keeps the server running.
//!
//! A boot reads no disk but the modules', so a guest that has only booted can be saved and given any image. The server
//! does the rest, in [`enter_image`].

mod defaults;
pub(crate) mod handover;
mod network;
mod root;
mod run;
pub(crate) mod state;

use std::convert::Infallible;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, WaitStatus};
use rustix::system::RebootCommand;

pub(crate) use self::network::missing_hosts;
pub(crate) use self::run::{LAST_PID, LEAST_PID};
use crate::modules;

/// The server's `argv[0]`.
pub(crate) const SERVER_NAME: &str = "aenv-agent";

/// The least time between two starts of the server.
const RESTART_INTERVAL: Duration = Duration::from_millis(250);

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

pub(crate) fn run() -> ! {
    let Err(error) = boot().and_then(|()| serve());
    eprintln!("aenv-guest: fatal: {error:#}");
    // The message must leave the serial port before the machine does.
    let _ = rustix::termios::tcdrain(io::stderr());
    rustix::fs::sync();
    // Firecracker ignores a power-off, but exits on a reset, as QEMU does under `-no-reboot`.
    let _ = rustix::system::reboot(RebootCommand::Restart);
    std::process::exit(1)
}

fn boot() -> Result<()> {
    root::load_modules()?;
    root::enter_empty()?;
    root::mount_kernel_filesystems()?;
    state::create()?;
    if modules::mount()? {
        modules::static_nodes().and_then(defaults::make_static_nodes).context("cannot create devices")?;
    }
    network::configure()?;
    defaults::apply();
    // The server inherits this; the commands it starts are reset to 0.
    warn("set the OOM score", fs::write(OOM_SCORE, "-1000"));
    let files = Rlimit { current: Some(65_536), maximum: Some(1_048_576) };
    rustix::process::setrlimit(Resource::Nofile, files).context("cannot raise the open file limit")
}

/// Makes the first disk the root of every process. The clock and the random generator have been set by now.
pub(crate) fn enter_image() -> Result<()> {
    root::switch()?;
    prepare_files();
    defaults::apply_to_image();
    Ok(())
}

/// What every boot sees to on the root disk.
pub(crate) fn prepare_files() {
    network::write_files();
    warn("link the kernel's modules", modules::link());
    warn("create /tmp", root::make_shared_directory("/tmp"));
    warn("prepare /run", run::prepare());
}

/// For what is no reason to fail a boot. A full disk must still boot, or nobody could free space on it.
pub(crate) fn warn<T>(step: impl Display, outcome: io::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| eprintln!("aenv-guest: cannot {step}: {error}")).ok()
}

fn serve() -> Result<Infallible> {
    let (ours, theirs) = UnixStream::pair().context("cannot make a socket for the server")?;
    let server = start_server(OwnedFd::from(theirs).into()).context("cannot start the server")?;
    handover::offer(ours, server);
    supervise(server)
}

fn supervise(mut server: Pid) -> Result<Infallible> {
    loop {
        let started = Instant::now();
        let status = reap_until(server).context("cannot wait for the server")?;
        // The node looks for these words in the console.
        eprintln!("aenv-guest: the server ended ({status:?}); restarting it");
        thread::sleep(RESTART_INTERVAL.saturating_sub(started.elapsed()));
        server = restart_server();
    }
}

/// A guest that is out of memory or of processes may recover, so this never gives up.
fn restart_server() -> Pid {
    loop {
        if let Some(pid) = warn("restart the server", start_server(Stdio::null())) {
            return pid;
        }
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        thread::sleep(RESTART_INTERVAL);
    }
}

fn start_server(stdin: Stdio) -> io::Result<Pid> {
    agent().arg("serve").stdin(stdin).spawn().map(|child| Pid::from_child(&child))
}

fn agent() -> Command {
    // The binary is in the initramfs, which no path reaches after the switch of root.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(SERVER_NAME).env_clear().stdin(Stdio::null());
    command
}

/// Reaps every process that ends, until `server` does.
fn reap_until(server: Pid) -> io::Result<WaitStatus> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == server => return Ok(status),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Waits for a device whose driver may still be probing.
fn await_device(path: &str, driver: &str) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !fs::exists(path).unwrap_or(false) {
        anyhow::ensure!(
            Instant::now() < deadline,
            "no {path}: the VM needs the device, and the kernel or its initramfs needs {driver}"
        );
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
