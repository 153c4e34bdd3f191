//! What the agent itself needs of the guest's files, kept where root's `rm -rf` cannot take it.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use rustix::fs::IFlags;
use rustix::mount::{MountFlags, mount_bind};

use crate::settings::{IDENTITY_FILE, STATE_DIR};

/// The devices without which the server cannot start, or start a command, each with its source.
/// A mount point cannot be unlinked.
const PINNED: [(&str, &str); 4] = [
    ("/dev/null", "/dev/null"),
    ("/dev/urandom", "/dev/urandom"),
    ("/dev/kmsg", "/dev/kmsg"),
    ("/dev/pts/ptmx", "/dev/ptmx"),
];

pub(super) fn create() -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    super::root::mount("tmpfs", STATE_DIR, "tmpfs", flags, c"mode=711")?;
    let identity = OpenOptions::new().write(true).create_new(true).mode(0o600).open(IDENTITY_FILE);
    identity.with_context(|| format!("cannot create {IDENTITY_FILE}"))?;
    PINNED.into_iter().try_for_each(|(source, target)| {
        mount_bind(source, target).with_context(|| format!("cannot mount {source} on {target}"))
    })
}

/// From now on the directory's files can be rewritten, but none can be added or removed.
pub(crate) fn seal() -> io::Result<()> {
    Ok(rustix::fs::ioctl_setflags(File::open(STATE_DIR)?, IFlags::IMMUTABLE)?)
}
