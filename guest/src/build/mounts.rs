//! `RUN --mount`, and the disks that a step takes files from. None of it stays on the root disk.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use aenv_protocol::step::{Mount, Source};
use aenv_protocol::templates::Access;
use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::input::Part;
use super::unpack::Target;
use crate::disks;

/// Sources are gathered in a tmpfs here, which is then covered with the one that the step gets.
const STAGING: &str = "/dev/shm";

/// A step's mounts.
#[derive(Default)]
pub(super) struct Mounted {
    /// Each target, with the file or directories that were made for it, innermost first.
    targets: Vec<(PathBuf, Vec<PathBuf>)>,
}

fn mount_tmpfs(target: &Path, size: u64) -> io::Result<()> {
    let size = if size == 0 { String::new() } else { format!(",size={size}") };
    let (flags, options) =
        (MountFlags::NOSUID | MountFlags::NODEV, CString::new(format!("mode=1777{size}"))?);
    fs::create_dir_all(target)?;
    Ok(rustix::mount::mount("tmpfs", target, "tmpfs", flags, &*options)?)
}

pub(super) fn begin_staging() -> Result<()> {
    mount_tmpfs(Path::new(STAGING), 0).context("cannot mount a tmpfs")
}

/// Mounts a disk, unless it is mounted, and returns its root. Staging has begun.
pub(super) fn disk(index: u8) -> Result<PathBuf> {
    // Disks are named in the order that they were attached.
    let device = PathBuf::from(format!("/dev/vd{}", char::from(b'a' + index)));
    let root = Path::new(STAGING).join(format!("disk-{index}"));
    if !root.exists() {
        fs::create_dir(&root)
            .and_then(|()| disks::mount_ext4(&device, &root, false))
            .and_then(|()| disks::grow(&device, &root))
            .with_context(|| format!("cannot mount {}", device.display()))?;
    }
    Ok(root)
}

/// A detached mount of `path`, in which links and `..` stay below `root`.
pub(super) fn detached(root: &Path, path: &str) -> io::Result<OwnedFd> {
    let (flags, path) = (OFlags::PATH | OFlags::CLOEXEC, format!("./{path}"));
    let file = rustix::fs::openat2(File::open(root)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(rustix::mount::open_tree(file, "", flags)?)
}

fn grant(path: &Path, Access { uid, gid, mode }: Access) -> io::Result<()> {
    chown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

impl Mounted {
    pub(super) fn all(mounts: &[Mount]) -> Result<Self> {
        let failed = |mount: &Mount| format!("cannot mount on {}", mount.target);
        let (mut mounted, mut staged) = (Self::default(), Vec::new());
        begin_staging()?;
        for (number, mount) in mounts.iter().enumerate() {
            staged.push((stage(&mount.source, number).with_context(|| failed(mount))?, mount));
        }
        if !mounts.is_empty() {
            begin_staging()?;
        }
        // One inside another comes after it, or it would be covered.
        staged.sort_by_key(|(_, mount)| Path::new(&mount.target).components().count());
        for (source, mount) in &staged {
            mounted.attach(source, Path::new(&mount.target)).with_context(|| failed(mount))?;
        }
        // Last, as an inner one may have needed a place made for it.
        for (_, mount) in staged.iter().filter(|(_, mount)| !mount.writable) {
            rustix::mount::mount_remount(&*mount.target, MountFlags::BIND | MountFlags::RDONLY, "")
                .with_context(|| failed(mount))?;
        }
        Ok(mounted)
    }

    fn attach(&mut self, source: &OwnedFd, target: &Path) -> io::Result<()> {
        let is_directory = rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode).is_dir();
        let resolved = aenv_context::follow_links(Path::new("/"), target)?;
        let stubs = Vec::from_iter(resolved.ancestors().take_while(|it| !it.exists()).map(PathBuf::from));
        for stub in stubs.iter().rev() {
            if is_directory || *stub != resolved { fs::create_dir(stub) } else { fs::write(stub, "") }?;
        }
        rustix::mount::move_mount(source, "", CWD, &resolved, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        self.targets.push((resolved, stubs));
        Ok(())
    }

    /// The step has ended. It may have unmounted some itself, or put files beside a stub, which then stays.
    pub(super) fn remove(self) {
        // A stub may be inside another mount.
        for (target, _) in &self.targets {
            let _ = rustix::mount::mount_remount(target, MountFlags::BIND, "");
        }
        for (target, stubs) in self.targets.iter().rev() {
            let _ = rustix::mount::unmount(target, UnmountFlags::DETACH);
            for stub in stubs {
                let _ = fs::remove_dir(stub).or_else(|_| fs::remove_file(stub));
            }
        }
    }
}

/// A detached mount of the source.
fn stage(source: &Source, number: usize) -> Result<OwnedFd> {
    let name = format!("mount-{number}");
    let own = Path::new(STAGING).join(&name);
    let (root, path) = match source {
        Source::Disk { disk: index, path } => (disk(*index)?, &**path),
        Source::Archive { disk: index, path } => {
            let root = disk(*index)?.join(name);
            if root.exists() {
                fs::remove_dir_all(&root).context("cannot remove an earlier step's files")?;
            }
            Target::plain(&root).unpack(Part::next())?;
            (root, &**path)
        }
        Source::Cache { disk: index, access } => {
            let root = disk(*index)?.join("cache");
            if !root.exists() {
                fs::create_dir(&root).and_then(|()| grant(&root, *access))?;
            }
            (root, "")
        }
        Source::Tmpfs { size } => mount_tmpfs(&own, *size).map(|()| (own, ""))?,
        Source::File { contents, access } => {
            fs::write(&own, contents).and_then(|()| grant(&own, *access))?;
            (STAGING.into(), &*name)
        }
    };
    detached(&root, path).with_context(|| format!("cannot open its source {path:?}"))
}
