//! From the initramfs to an empty root, and later to the image's, with the kernel's filesystems mounted on it.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, chroot};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, UnmountFlags, mount_move, move_mount, unmount};
use rustix::process::pivot_root;

use crate::disks::{self, ROOT_DEVICE};
use crate::modules::load::insert;

const MODULES: &str = "/modules";
const NEW_ROOT: &str = "/sysroot";
/// Every mount of a boot is at or below one of these.
const KERNEL_TREES: [&str; 3] = ["/dev", "/proc", "/sys"];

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

/// Covers the initramfs, which cannot be pivoted away from, with an empty root that can.
pub(super) fn enter_empty() -> Result<()> {
    mount("tmpfs", NEW_ROOT, "tmpfs", MountFlags::empty(), c"mode=755")?;
    let enter = || -> io::Result<()> {
        std::env::set_current_dir(NEW_ROOT)?;
        mount_move(".", "/")?;
        chroot(".")?;
        std::env::set_current_dir("/")
    };
    enter().context("cannot leave the initramfs")?;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    super::await_device(ROOT_DEVICE, "virtio_blk")
}

/// Mounts the disk in place of the empty root, and takes the kernel's filesystems along.
pub(super) fn switch() -> Result<()> {
    let (device, root) = (Path::new(ROOT_DEVICE), Path::new(NEW_ROOT));
    make_directory(NEW_ROOT)
        .and_then(|()| disks::mount_ext4(device, root, false))
        .with_context(|| format!("cannot mount {ROOT_DEVICE} (ext4) as the root"))?;
    // A converted image may have no room even for a directory.
    disks::grow(device, root)
        .with_context(|| format!("cannot grow the root filesystem to fill {ROOT_DEVICE}"))?;
    let enter = || -> io::Result<()> {
        let mounts: Vec<_> = KERNEL_TREES.iter().map(File::open).collect::<Result<_, _>>()?;
        std::env::set_current_dir(NEW_ROOT)?;
        // The empty root then lies on top of the new one, where no path leads to it.
        pivot_root(".", ".")?;
        if Path::new("/dev").is_symlink() {
            fs::remove_file("/dev")?;
        }
        for (mount, place) in mounts.iter().zip(KERNEL_TREES) {
            make_directory(place)?;
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
            move_mount(mount, "", CWD, place, flags)?;
        }
        unmount(".", UnmountFlags::DETACH)?;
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
