//! The kernel's modules: a read-only disk that the node attaches after all others.

mod index;
pub(crate) mod load;

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) use index::{StaticNode, static_nodes};

use crate::disks;

/// Outside the image's tree, which tasks copy, archive, `chown -R` and `rm -rf`.
const MOUNT: &str = "/dev/.aenv/modules";
/// A link to this kernel's directory there. A link to a path this short takes no block of the root disk.
const SHORTCUT: &str = "/dev/.aenv/kernel";
/// Where an image's own `modprobe` looks.
const USUAL_PLACE: &str = "/lib/modules";

/// Has the kernel load modules on demand. Returns false if the VM has no such disk.
pub(crate) fn mount() -> Result<bool> {
    let Some(device) = find_disk().context("cannot list the disks")? else { return Ok(false) };
    fs::create_dir(MOUNT)
        .and_then(|()| disks::mount_ext4(&device, Path::new(MOUNT), true))
        .with_context(|| format!("cannot mount the kernel's modules ({})", device.display()))?;
    symlink(of_this_kernel(MOUNT), SHORTCUT).with_context(|| format!("cannot create {SHORTCUT}"))?;
    // The agent's own binary is in the initramfs, which has no path any more.
    fs::File::create_new(load::HELPER)
        .and_then(|_| Ok(rustix::mount::mount_bind("/proc/self/exe", load::HELPER)?))
        .with_context(|| format!("cannot create {}", load::HELPER))?;
    fs::write("/proc/sys/kernel/modprobe", load::HELPER).context("cannot set the kernel's modprobe")?;
    Ok(true)
}

/// To the VMM, every other disk is writable.
fn find_disk() -> io::Result<Option<PathBuf>> {
    for disk in fs::read_dir("/sys/block")? {
        let disk = disk?;
        if fs::read(disk.path().join("ro"))?.starts_with(b"1") {
            return Ok(Some(Path::new("/dev").join(disk.file_name())));
        }
    }
    Ok(None)
}

/// The directory of the running kernel's modules, below `parent`.
fn of_this_kernel(parent: &str) -> PathBuf {
    Path::new(parent).join(&*rustix::system::uname().release().to_string_lossy())
}

/// Fills `/lib/modules/RELEASE` with links, so that it stays a directory in which packages can be
/// installed. What the image has there is left as it is.
pub(crate) fn link() -> io::Result<()> {
    // In an image with no programs yet, a `/lib` of ours could stand in the way of its own.
    let has_programs = ["/lib", "/bin"].into_iter().any(|dir| Path::new(dir).is_dir());
    if !has_programs || !Path::new(MOUNT).exists() {
        return Ok(());
    }
    let place = of_this_kernel(USUAL_PLACE);
    fs::create_dir_all(&place)?;
    for entry in fs::read_dir(SHORTCUT)? {
        let entry = entry?;
        match symlink(entry.path(), place.join(entry.file_name())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    for release in fs::read_dir(USUAL_PLACE)?.flatten().filter(|release| release.path() != place) {
        unlink(&release.path())?;
    }
    Ok(())
}

/// Removes the links that a boot with another kernel made, and their directory if that empties it.
fn unlink(release: &Path) -> io::Result<()> {
    let entries = fs::read_dir(release).into_iter().flatten().flatten().map(|entry| entry.path());
    let ours: Vec<_> =
        entries.filter(|path| path.read_link().is_ok_and(|to| to.starts_with(SHORTCUT))).collect();
    ours.iter().try_for_each(fs::remove_file)?;
    if !ours.is_empty() {
        let _ = fs::remove_dir(release);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_links_to_another_kernel_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let [ours, mixed, empty] = ["ours", "mixed", "empty"].map(|name| root.path().join(name));
        [&ours, &mixed, &empty].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        symlink(format!("{SHORTCUT}/kernel"), ours.join("kernel")).unwrap();
        symlink(format!("{SHORTCUT}/kernel"), mixed.join("kernel")).unwrap();
        symlink("/usr/src/linux", mixed.join("build")).unwrap();
        [&ours, &mixed, &empty].into_iter().for_each(|dir| unlink(dir).unwrap());
        assert!(!ours.exists() && empty.exists());
        assert!(mixed.join("build").is_symlink() && !mixed.join("kernel").is_symlink());
    }
}
