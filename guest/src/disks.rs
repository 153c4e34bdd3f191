//! Mounts the drives, and grows filesystems to fill their disks. Everything here blocks.
//!
//! Both VMMs present disks in the order that they were attached, so the root is `vda` and the
//! drives follow it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_protocol::agent::{Drive, MAX_DRIVES};
use http::StatusCode;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use crate::sys::ext4;
use crate::web::{HttpError, bad_request, failed};

pub(crate) const ROOT_DEVICE: &str = "/dev/vda";
const SIZE_PATIENCE: Duration = Duration::from_secs(10);

/// A guest is saved ahead of its image with disks of no size. The VMM has announced the real ones, but
/// the kernel takes that in on a thread of its own.
pub(crate) fn await_sizes() -> Result<(), HttpError> {
    let deadline = Instant::now() + SIZE_PATIENCE;
    for disk in fs::read_dir("/sys/block").map_err(failed("list the disks"))?.flatten() {
        let is_virtio = disk.file_name().as_encoded_bytes().starts_with(b"vd");
        while is_virtio && fs::read(disk.path().join("size")).map_err(failed("measure a disk"))? == b"0\n" {
            if Instant::now() > deadline {
                let message = format!("the disk {} has no size", disk.file_name().display());
                return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, message));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(())
}

pub(crate) fn mount_ext4(device: &Path, target: &Path, read_only: bool) -> io::Result<()> {
    // Access times and the lazy zeroing of inode tables would make every clone write to its disk.
    let flags = if read_only { MountFlags::NOATIME | MountFlags::RDONLY } else { MountFlags::NOATIME };
    Ok(rustix::mount::mount(device, target, "ext4", flags, c"discard,noinit_itable")?)
}

/// Grows the filesystem that `device` holds and `mounted` is on, if the device is larger.
pub(crate) fn grow(device: &Path, mounted: &Path) -> io::Result<()> {
    let mut device = File::open(device)?;
    // `statfs` leaves out the blocks that hold metadata, so only the superblock tells the size.
    let mut superblock = [0; 1024];
    device.read_exact_at(&mut superblock, 1024)?;
    let word = |offset: usize| u64::from(u32::from_le_bytes(superblock.as_chunks().0[offset / 4]));
    let is_64_bit = word(0x60) & 0x80 != 0;
    let blocks = word(0x04) | if is_64_bit { word(0x150) << 32 } else { 0 };
    let room = device.seek(SeekFrom::End(0))? >> (10 + word(0x18).min(6));
    if room <= blocks {
        return Ok(());
    }
    // Unless it may zero the new inode tables later, Linux does so now: 1 GiB for every 64.
    let remount = |options| rustix::mount::mount_remount(mounted, MountFlags::NOATIME, options);
    remount(c"init_itable")?;
    let grown = ext4::resize(&File::open(mounted)?, room);
    remount(c"noinit_itable")?;
    grown
}

/// Mounts all of the drives or none. `devices` is the directory that holds `vdb` and the rest.
pub(crate) fn mount_drives(devices: &Path, drives: &[Drive]) -> Result<(), HttpError> {
    if drives.len() > MAX_DRIVES {
        return Err(bad_request(format!("a sandbox has at most {MAX_DRIVES} drives")));
    }
    let mut drives: Vec<_> = drives.iter().zip('b'..).collect();
    // A drive inside another comes after it, or it would be covered.
    drives.sort_by_key(|(drive, _)| Path::new(&drive.mount_path).components().count());
    let mut mounted = Vec::new();
    for (drive, letter) in drives {
        let device = devices.join(format!("vd{letter}"));
        if let Err(mut error) = mount_drive(&device, drive, &mut mounted) {
            for target in mounted.iter().rev() {
                let _ = rustix::mount::unmount(target, UnmountFlags::DETACH);
            }
            error
                .message
                .insert_str(0, &format!("the drive for {:?} ({}): ", drive.mount_path, device.display()));
            return Err(error);
        }
    }
    Ok(())
}

/// Adds the mount point to `mounted` as soon as there is something to undo.
fn mount_drive(device: &Path, drive: &Drive, mounted: &mut Vec<PathBuf>) -> Result<(), HttpError> {
    let target = mount_point(Path::new(&drive.mount_path))?;
    if let Some(other) = mounted.iter().find(|other| other.starts_with(&target)) {
        return Err(bad_request(format!("it would cover the drive at {}", other.display())));
    }
    mount_ext4(device, &target, drive.read_only).map_err(|error| match error.kind() {
        ErrorKind::NotFound => bad_request("the VM has no such disk"),
        _ => failed("mount it as ext4")(error),
    })?;
    mounted.push(target.clone());
    if !drive.read_only {
        grow(device, &target).map_err(failed("grow its filesystem"))?;
    }
    match drive.sub_path.as_deref() {
        None | Some("") => Ok(()),
        Some(sub_path) => narrow(&target, sub_path),
    }
}

/// Creates the directory, and returns it with the image's links resolved.
fn mount_point(path: &Path) -> Result<PathBuf, HttpError> {
    if !path.is_absolute() || path.components().any(|component| component == Component::ParentDir) {
        return Err(bad_request("its mount path must be absolute, without `..`"));
    }
    let target = fs::create_dir_all(path)
        .and_then(|()| path.canonicalize())
        .map_err(|error| bad_request(format!("cannot create its mount point: {error}")))?;
    let needed = ["/dev", "/proc", "/sys"].map(Path::new);
    match needed.iter().find(|needed| needed.starts_with(&target) || target.starts_with(needed)) {
        Some(needed) => {
            Err(bad_request(format!("it would overlap {}, which the guest needs", needed.display())))
        }
        None => Ok(target),
    }
}

/// Replaces the mount at `target` by one of its directories. Links and `..` stay inside the drive.
fn narrow(target: &Path, sub_path: &str) -> Result<(), HttpError> {
    let root = File::open(target).map_err(failed("open it"))?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::openat2(root, sub_path, flags, Mode::empty(), ResolveFlags::IN_ROOT)
        .map_err(|error| match error {
            Errno::NOENT | Errno::NOTDIR => bad_request(format!("it has no directory {sub_path:?}")),
            _ => bad_request(format!("cannot open its directory {sub_path:?}: {error}")),
        })?;
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    rustix::mount::open_tree(directory, "", flags)
        .and_then(|tree| {
            rustix::mount::unmount(target, UnmountFlags::DETACH)?;
            rustix::mount::move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        })
        .map_err(failed(format_args!("mount its directory {sub_path:?}")))
}
