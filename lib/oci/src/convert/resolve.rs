//! Where a path from an archive leads, with the image's root as `/`.

use super::error::{Result, refused, within};
use super::ext4::{Dir, Filesystem, Kind};
use super::limits;

/// A directory that need not exist, by a path without symbolic links.
pub(super) struct Place {
    pub(super) names: Vec<Vec<u8>>,
    /// `None` if something on the way is missing or is not a directory.
    pub(super) dir: Option<Dir>,
}

/// Splits a path, settling `.` and `..` by its text alone. `..` stops at the root.
pub(super) fn components(path: &[u8]) -> Result<Vec<&[u8]>> {
    check_path(path)?;
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names)
}

pub(super) fn check_path(path: &[u8]) -> Result<()> {
    within("a path", path.len() as u64, limits::PATH as u64)?;
    if path.contains(&0) {
        return Err(refused("a path contains a NUL byte"));
    }
    Ok(())
}

/// Follows every symbolic link in `path`. A link may lead through names that do not exist.
pub(super) fn directory(filesystem: &mut Filesystem, path: &[&[u8]]) -> Result<Place> {
    let mut pending: Vec<Vec<u8>> = path.iter().rev().map(|name| name.to_vec()).collect();
    // Each name so far, what it is if a directory, and the length of the path up to it.
    let mut trail: Vec<(Vec<u8>, Option<Dir>, usize)> = Vec::new();
    let mut followed = 0;
    while let Some(name) = pending.pop() {
        match &name[..] {
            b"" | b"." => continue,
            b".." => {
                trail.pop();
                continue;
            }
            _ => {}
        }
        let (here, len) = trail.last().map_or((Some(Dir::ROOT), 0), |&(_, dir, len)| (dir, len));
        let child = here.map(|dir| filesystem.lookup(dir, &name)).transpose()?.flatten();
        if let Some(link) = child.filter(|child| child.kind == Kind::Symlink) {
            followed += 1;
            if followed > limits::SYMLINKS {
                return Err(refused(format!(
                    "a path loops through over {} symbolic links",
                    limits::SYMLINKS
                )));
            }
            let target = filesystem.read_symlink(link)?;
            if target.starts_with(b"/") {
                trail.clear();
            }
            pending.extend(target.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec));
            continue;
        }
        let len = len + 1 + name.len();
        if len > limits::PATH {
            return Err(refused(format!("symbolic links make a path longer than {} bytes", limits::PATH)));
        }
        trail.push((name, here.zip(child).and_then(|(dir, child)| dir.enter(child)), len));
    }
    let dir = trail.last().map_or(Some(Dir::ROOT), |step| step.1);
    Ok(Place { names: trail.into_iter().map(|step| step.0).collect(), dir })
}
