//! From the initramfs to the image's root, with the kernel's filesystems mounted on it.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chroot};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount_move};

use crate::disks::{self, ROOT_DEVICE};
use crate::modules::load::insert;

const MODULES: &str = "/modules";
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
        insert(&path)?;
    }
    fs::remove_dir_all(MODULES).with_context(|| format!("cannot remove {MODULES}"))
}

/// Mounts the disk and makes it the root.
pub(super) fn switch() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    super::await_device(ROOT_DEVICE, "virtio_blk")?;
    let (device, root) = (Path::new(ROOT_DEVICE), Path::new(NEW_ROOT));
    make_directory(NEW_ROOT)
        .and_then(|()| disks::mount_ext4(device, root, false))
        .with_context(|| format!("cannot mount {ROOT_DEVICE} (ext4) on {NEW_ROOT}"))?;
    // A converted image may have no room even for a directory. The first init reports a failure.
    super::warn("grow the root filesystem", disks::grow(device, root));
    let enter = || -> io::Result<()> {
        std::env::set_current_dir(NEW_ROOT)?;
        // Until the root has changed, a link here would lead into the initramfs.
        if Path::new("dev").is_symlink() {
            fs::remove_file("dev")?;
        }
        make_directory("dev")?;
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
        ("bpf", "/sys/fs/bpf", inert, c"mode=700"),
        ("fusectl", "/sys/fs/fuse/connections", inert, c""),
        ("devpts", "/dev/pts", terminals, c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", data, c"mode=1777"),
        ("mqueue", "/dev/mqueue", inert, c""),
        ("hugetlbfs", "/dev/hugepages", data, c""),
    ] {
        mount(kind, target, kind, flags, options)?;
    }
    Ok(())
}

/// Gives an image that has no such directory one that everybody can write to.
pub(super) fn make_shared_directory(path: &str) -> io::Result<()> {
    if Path::new(path).is_dir() {
        return Ok(());
    }
    make_directory(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o1777))
}

/// Replaces a file or a dangling link that is in the way.
pub(super) fn make_directory(path: &str) -> io::Result<()> {
    match fs::create_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(path)?;
            fs::create_dir(path)
        }
        made => made,
    }
}

pub(super) fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    make_directory(target).with_context(|| format!("cannot create {target}"))?;
    rustix::mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("cannot mount {source} ({kind}) on {target}"))
}
