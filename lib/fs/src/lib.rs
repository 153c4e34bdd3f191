//! The file operations that `std::fs` lacks: those that survive a crash, and sockets at long paths.

use std::{
    fs::File,
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

/// Makes a file's contents, or a directory's entries, durable.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces a file so that after any crash it has either its old contents or all of the new.
pub fn write_durably(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    let mut file = File::create(&draft)?;
    file.set_permissions(PermissionsExt::from_mode(mode))?;
    file.write_all(contents)?;
    file.sync_all()?;
    std::fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), sync)
}

/// Gives a file that never changes a second name, unless `to` exists. Where a link cannot be made,
/// as past ext4's 65,000, it is a durable copy with the same time.
pub fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    if to.try_exists()? || std::fs::hard_link(from.canonicalize()?, to).is_ok() {
        return Ok(());
    }
    let draft = to.with_extension("draft");
    let copy = || {
        std::fs::copy(from, &draft)?;
        File::open(&draft)?.set_modified(from.metadata()?.modified()?)?;
        sync(&draft)
    };
    copy().inspect_err(|_| drop(std::fs::remove_file(&draft)))?;
    std::fs::rename(draft, to)
}

/// Calls `with` on a path to `dir/name` that fits a socket address, however long `dir` is.
pub fn socket_in<T>(dir: &Path, name: &str, with: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(dir)?;
    with(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into())
}

/// Takes a missing file for success: it is removed already, or it is empty.
pub fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

/// Whether a disk, or a user's share of it, is full.
pub fn is_full(kind: io::ErrorKind) -> bool {
    matches!(kind, io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// A filesystem's size, and what `df` shows as available, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

/// Of the filesystem that holds `path`. One that states no size has no end.
pub fn space(path: &Path) -> io::Result<Space> {
    let system = rustix::fs::statvfs(path)?;
    let bytes = |blocks: u64| if system.f_blocks == 0 { u64::MAX } else { blocks * system.f_frsize };
    Ok(Space { total: bytes(system.f_blocks), free: bytes(system.f_bavail) })
}
