//! Showing a VMM single files of the host.
//!
//! A VM's directory links to each file that it needs. The node follows the link. For the VMM it
//! would lead nowhere, so in its namespace the file itself is mounted over the link.

#![allow(unsafe_code)]

use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{MoveMountFlags, OpenTreeFlags},
};

use super::{failed, root::VM};

pub(super) const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY;

/// An entry of a VM's directory.
#[derive(Clone)]
pub struct Lent {
    name: String,
    is_writable: bool,
}

impl Lent {
    pub(crate) fn to_read(name: impl Into<String>) -> Self {
        Self { name: name.into(), is_writable: false }
    }

    pub fn to_write(name: impl Into<String>) -> Self {
        Self { name: name.into(), is_writable: true }
    }

    /// Links an ordinary file into `dir`. One whose mode keeps other users out is copied instead.
    pub(crate) fn link(file: &Path, dir: &Path, name: &str) -> io::Result<Self> {
        let (mode, link) = (file.metadata().map_err(failed("find", file))?.mode(), dir.join(name));
        if mode & 0o5 == (mode >> 6) & 0o5 {
            symlink(file, link)?;
        } else {
            fs::copy(file, &link).and_then(|_| set_mode(&link, 0o555))?;
        }
        Ok(Self::to_read(name))
    }
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes a file for a VMM to write. Nobody else but root can reach its directory.
pub fn writable(dir: &Path, name: &str) -> io::Result<File> {
    let file = File::options().create(true).append(true).open(dir.join(name))?;
    file.set_permissions(Permissions::from_mode(0o666)).map(|()| file)
}

/// Mounts that are in no namespace yet, and where each is to go.
pub(super) struct Mounts(Vec<(OwnedFd, PathBuf)>);

impl Mounts {
    /// A copy of what is mounted at and below `source`. Devices work in it unless `attributes` say no.
    pub(super) fn tree(source: &Path, place: &Path, attributes: u64) -> io::Result<Self> {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        let tree =
            rustix::mount::open_tree(CWD, source, flags).map_err(failed("copy the mount of", source))?;
        let change = libc::mount_attr {
            attr_set: attributes | libc::MOUNT_ATTR_NOSUID,
            attr_clr: libc::MOUNT_ATTR_NODEV & !attributes,
            // Otherwise what is mounted on it would show on the host too.
            propagation: libc::MS_PRIVATE,
            userns_fd: 0,
        };
        let (whole, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&change));
        let (fd, path, change) = (tree.as_raw_fd(), c"".as_ptr(), &raw const change);
        // SAFETY: the kernel reads an empty string, and `size` bytes of `change`.
        let result = unsafe { libc::syscall(libc::SYS_mount_setattr, fd, path, whole, change, size) };
        match result {
            0 => Ok(Self(vec![(tree, place.into())])),
            _ => Err(failed("restrict the mount of", source)(io::Error::last_os_error())),
        }
    }

    /// Mounts them in the calling thread's namespace.
    pub(super) fn attach(self) -> io::Result<()> {
        self.0.into_iter().try_for_each(|(tree, place)| {
            rustix::mount::move_mount(tree, "", CWD, &place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
                .map_err(failed("mount", &place))
        })
    }
}

pub(super) fn directory(dir: &Path) -> io::Result<Mounts> {
    Mounts::tree(dir, Path::new(VM), libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC)
}

/// The mounts for `files`, which are to be attached from within the VM's directory.
pub(super) fn detach(dir: &Path, files: &[Lent]) -> io::Result<Mounts> {
    let mut mounts = Vec::new();
    for Lent { name, is_writable } in files {
        let (mut source, mut attributes) = (dir.join(name), if *is_writable { 0 } else { READ_ONLY });
        let found = source.metadata().map_err(failed("find", &source))?;
        if found.file_type().is_block_device() {
            // The one in `/dev` is root's, and is shared with whoever has that number next.
            source.add_extension("node");
            rustix::fs::mknodat(CWD, &source, FileType::BlockDevice, Mode::empty(), found.rdev())?;
            set_mode(&source, if *is_writable { 0o666 } else { 0o444 })?;
        } else {
            attributes |= libc::MOUNT_ATTR_NODEV;
        }
        mounts.extend(Mounts::tree(&source, Path::new(name), attributes)?.0);
    }
    Ok(Mounts(mounts))
}
