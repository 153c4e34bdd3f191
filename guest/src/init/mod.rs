//! PID 1: brings the machine up, then reaps orphans and keeps the server running.

mod network;
mod root;
mod run;
pub(crate) mod state;

use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, WaitStatus};
use rustix::system::RebootCommand;

/// The server's `argv[0]`.
pub(crate) const SERVER_NAME: &str = "aenv-agent";

/// The least time between two starts of the server.
const RESTART_INTERVAL: Duration = Duration::from_millis(250);

/// Kernel settings whose absence is no reason to fail a boot.
const TUNING: [(&str, &str); 4] = [
    // The server inherits this; the commands it starts are reset to 0.
    ("/proc/self/oom_score_adj", "-1000"),
    // Each directory watch is an instance, and each directory below it a watch.
    ("/proc/sys/fs/inotify/max_user_instances", "1024"),
    ("/proc/sys/fs/inotify/max_user_watches", "524288"),
    ("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"),
];

pub(crate) fn run() -> ! {
    let Err(error) = boot().and_then(|()| supervise());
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
    root::switch()?;
    root::mount_kernel_filesystems()?;
    state::create()?;
    network::configure()?;
    // A full disk must still boot, or nobody could free space on it.
    for (path, outcome) in [("/tmp", root::make_shared_directory("/tmp")), (run::RUN, run::prepare())] {
        if let Err(error) = outcome {
            eprintln!("aenv-guest: cannot prepare {path}: {error}");
        }
    }
    for (path, value) in TUNING {
        if let Err(error) = fs::write(path, value) {
            eprintln!("aenv-guest: cannot set {path}: {error}");
        }
    }
    let files = Rlimit { current: Some(65_536), maximum: Some(1_048_576) };
    rustix::process::setrlimit(Resource::Nofile, files).context("cannot raise the open file limit")
}

fn supervise() -> Result<Infallible> {
    let mut server = start_server().context("cannot start the server")?;
    loop {
        let started = Instant::now();
        let status = reap_until(server).context("cannot wait for the server")?;
        eprintln!("aenv-guest: the server ended ({status:?}); restarting it");
        thread::sleep(RESTART_INTERVAL.saturating_sub(started.elapsed()));
        // A guest that is out of memory or of processes may recover, so this is never fatal.
        server = loop {
            match start_server() {
                Ok(pid) => break pid,
                Err(error) => eprintln!("aenv-guest: cannot restart the server: {error}"),
            }
            while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
            thread::sleep(RESTART_INTERVAL);
        };
    }
}

fn start_server() -> io::Result<Pid> {
    // The binary is in the initramfs, which no path reaches after the switch of root.
    Command::new("/proc/self/exe")
        .arg0(SERVER_NAME)
        .arg("serve")
        .env_clear()
        .stdin(Stdio::null())
        .spawn()
        .map(|child| Pid::from_child(&child))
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
