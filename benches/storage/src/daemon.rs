//! A block daemon of this program's own.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_ublkd::{Client, DeviceSpec, Frontend, Role};
use anyhow::{Context, Result};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::runtime::{self, Runtime};

pub(crate) const FLAG: &str = "--daemon";
const NAME: &str = "disk";

/// It is shut down when this is dropped.
pub(crate) struct Daemon {
    client: Client,
    runtime: Runtime,
    upper: PathBuf,
}

/// As a VMM opens a disk: past the page cache.
pub(crate) fn open_direct(path: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

impl Daemon {
    /// Also moves this thread into a mount namespace, so that no mount outlasts the program.
    pub(crate) fn start(dir: &Path) -> Result<Self> {
        // SAFETY: only unsharing the descriptor table is unsound, and that stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.context("the block daemon needs root")?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let (home, mut command) = (dir.join("daemon"), Command::new(std::env::current_exe()?));
        command.arg(FLAG).arg(&home);
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(Client::attach(&home, command))?;
        Ok(Self { client, runtime, upper: dir.join("device.upper") })
    }

    /// Runs `work` on a new device.
    pub(crate) fn with<T>(
        &self,
        (frontend, role): (Frontend, Role),
        lowers: &[PathBuf],
        size: u64,
        work: impl FnOnce(&File) -> Result<T>,
    ) -> Result<T> {
        let upper = Some(self.upper.clone());
        let spec = DeviceSpec { name: NAME.into(), size, lowers: lowers.into(), upper, frontend, role };
        let outcome = work(&open_direct(&self.runtime.block_on(self.client.open(&spec))?)?);
        let upper = File::options().write(true).open(&self.upper)?;
        self.runtime.block_on(self.client.close(NAME))?;
        // The daemon would free it later, during the baseline's sample.
        upper.set_len(0)?;
        outcome
    }

    /// Opens an empty disk, which stays until it is closed.
    pub(crate) fn open(&self, name: &str, frontend: Frontend, size: u64) -> Result<PathBuf> {
        let (upper, role) = (Some(self.upper.with_file_name(format!("{name}.upper"))), Role::Disk);
        let spec = DeviceSpec { name: name.into(), size, lowers: Vec::new(), upper, frontend, role };
        Ok(self.runtime.block_on(self.client.open(&spec))?)
    }

    pub(crate) fn close(&self, name: &str) -> Result<()> {
        Ok(self.runtime.block_on(self.client.close(name))?)
    }

    /// The server's directory in `/proc`.
    pub(crate) fn process(&self) -> Result<PathBuf> {
        let pid = std::fs::read_to_string(self.upper.with_file_name("daemon/server.pid"))?;
        Ok(Path::new("/proc").join(pid.trim()))
    }

    pub(crate) fn seal(&self, layer: &Path) -> Result<()> {
        Ok(self.runtime.block_on(self.client.seal(NAME, layer))?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Err(error) = self.runtime.block_on(self.client.shutdown()) {
            eprintln!("cannot stop the block daemon: {error}");
        }
    }
}
