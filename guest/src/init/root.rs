//! From the initramfs to the image's root, with the kernel's filesystems mounted on it.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move};

use crate::settings::STATE_DIR;

const MODULES: &str = "/modules";
const ROOT_DEVICE: &str = "/dev/vda";
const NEW_ROOT: &str = "/sysroot";

/// Loads the initramfs's modules in name order, and frees the memory that their files take.
pub(super) fn load_modules() -> Result<()> {
    let mut modules = match fs::read_dir(MODULES) {
        // A kernel with its drivers built in needs none.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
            .with_context(|| format!("cannot list {MODULES}"))?,
    };
    modules.sort();
    for path in modules {
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        match rustix::system::finit_module(&file, c"", 0) {
            // NODEV is a driver for hardware that this machine lacks, such as a CPU extension.
            Ok(()) | Err(Errno::EXIST | Errno::NODEV) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot load {}", path.display())),
        }
    }
    fs::remove_dir_all(MODULES).with_context(|| format!("cannot remove {MODULES}"))
}

/// Mounts the disk and makes it the root.
pub(super) fn switch() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    super::await_device(ROOT_DEVICE, "virtio_blk")?;
    // Access times and the lazy zeroing of inode tables would make every clone write to its disk.
    mount(ROOT_DEVICE, NEW_ROOT, "ext4", MountFlags::NOATIME, c"discard,noinit_itable")?;
    let enter = || -> io::Result<()> {
        std::env::set_current_dir(NEW_ROOT)?;
        fs::create_dir_all("dev")?;
        mount_move("/dev", "dev")?;
        // An initramfs cannot be pivoted away from, only covered.
        mount_move(".", "/")?;
        chroot(".")?;
        std::env::set_current_dir("/")
    };
    enter().with_context(|| format!("cannot make {ROOT_DEVICE} the root"))
}

pub(super) fn mount_kernel_filesystems() -> Result<()> {
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let inert = data | MountFlags::NOEXEC;
    let terminals = MountFlags::NOSUID | MountFlags::NOEXEC;
    for (kind, target, flags, options) in [
        ("proc", "/proc", inert, c""),
        ("sysfs", "/sys", inert, c""),
        ("cgroup2", "/sys/fs/cgroup", inert, c""),
        ("devpts", "/dev/pts", terminals, c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", data, c"mode=1777"),
        ("tmpfs", "/run", data, c"mode=755"),
        ("tmpfs", STATE_DIR, inert, c"mode=700"),
    ] {
        mount(kind, target, kind, flags, options)?;
    }
    for (link, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        symlink(target, link).with_context(|| format!("cannot create {link}"))?;
    }
    fs::create_dir("/run/lock")
        .and_then(|()| fs::set_permissions("/run/lock", Permissions::from_mode(0o1777)))
        .context("cannot create /run/lock")
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot create {target}"))?;
    rustix::mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("cannot mount {source} ({kind}) on {target}"))
}
