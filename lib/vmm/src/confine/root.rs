//! The file system that VMMs see: the host's programs and libraries, read-only, and a few devices.
//!
//! It is made once, in a mount namespace that each VMM gets a copy of. It has no `/proc` or `/sys`.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{MountFlags, MountPropagationFlags, UnmountFlags},
    thread::{LinkNameSpaceType, UnshareFlags},
};

use super::{
    failed,
    lend::{Mounts, READ_ONLY},
    on_own_thread,
};
use crate::Host;

/// Where a VMM finds its directory.
pub(super) const VM: &str = "/vm";
const PROGRAMS: [&str; 6] = ["/usr", "/bin", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache"];
/// What a QEMU that is installed elsewhere needs of its prefix.
const IN_PREFIX: [&str; 4] = ["bin", "lib", "lib64", "share"];
const DEVICES: [&str; 3] = ["/dev/null", "/dev/urandom", "/dev/net/tun"];

pub(super) struct Root(File);

impl Root {
    pub(super) fn create(home: &Path, run: &Path, host: &Host) -> io::Result<Self> {
        let mut shown = PROGRAMS.map(PathBuf::from).to_vec();
        if let Some(qemu) = host.qemu.as_ref().filter(|it| !shown.iter().any(|dir| it.starts_with(dir))) {
            let prefix = qemu.parent().filter(|dir| dir.ends_with("bin")).and_then(Path::parent);
            shown.extend(
                prefix.map_or(vec![qemu.into()], |prefix| IN_PREFIX.map(|it| prefix.join(it)).into()),
            );
        }
        let kvm = host.kvm_cpu.is_some().then_some("/dev/kvm");
        let devices: Vec<_> = DEVICES.into_iter().chain(kvm).collect();
        Self::of(home, run, &shown, &devices)
    }

    pub(super) fn of(home: &Path, run: &Path, shown: &[PathBuf], devices: &[&str]) -> io::Result<Self> {
        on_own_thread(|| {
            unshare(UnshareFlags::NEWNS)?;
            let namespace = File::open("/proc/thread-self/ns/mnt")?;
            let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
            rustix::mount::mount_change("/", private).map_err(failed("make private", Path::new("/")))?;
            rustix::process::umask(Mode::empty());
            empty(run, MountFlags::empty())?;
            rustix::process::chdir(run)?;

            fs::create_dir(place(Path::new(VM))?)?;
            shown.iter().try_for_each(|path| show(path))?;
            for device in devices.iter().map(Path::new) {
                let number = device.metadata().map_err(failed("find", device))?.rdev();
                rustix::fs::mknodat(CWD, place(device)?, FileType::CharacterDevice, 0o666.into(), number)
                    .map_err(failed("copy", device))?;
            }
            rustix::process::pivot_root(".", ".").map_err(failed("move the root to", run))?;
            rustix::mount::unmount(".", UnmountFlags::DETACH)?;
            if home.exists() && home.parent().is_some() {
                empty(home, MountFlags::RDONLY)?;
            }
            rustix::mount::mount_remount("/", MountFlags::RDONLY | MountFlags::NOSUID, "")?;
            Ok(Self(namespace))
        })
    }

    /// Moves a thread from [`on_own_thread`] into a namespace of its own that starts as this one.
    pub(super) fn enter_copy(&self) -> io::Result<()> {
        rustix::thread::move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Mount))?;
        unshare(UnshareFlags::NEWNS)
    }
}

pub(super) fn unshare(what: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, which no caller asks for.
    Ok(unsafe { rustix::thread::unshare_unsafe(what) }?)
}

fn empty(dir: &Path, flags: MountFlags) -> io::Result<()> {
    rustix::mount::mount("aenv", dir, "tmpfs", flags | MountFlags::NOSUID, c"mode=755,size=64k")
        .map_err(failed("mount a tmpfs on", dir))
}

/// Where a path of the host goes in the root that is being made, which is the working directory.
fn place(path: &Path) -> io::Result<&Path> {
    let place = path.strip_prefix("/").unwrap_or(path);
    place.parent().map_or(Ok(()), fs::create_dir_all).map(|()| place)
}

fn show(path: &Path) -> io::Result<()> {
    let Ok(kind) = path.symlink_metadata() else { return Ok(()) };
    let place = place(path)?;
    if kind.is_symlink() {
        return symlink(fs::read_link(path)?, place);
    }
    if kind.is_dir() { fs::create_dir(place) } else { File::create(place).map(drop) }?;
    Mounts::tree(path, place, READ_ONLY | libc::MOUNT_ATTR_NODEV)?.attach()
}
