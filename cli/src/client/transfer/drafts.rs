//! Where a download is written until all of it has come.
//!
//! The guest chooses the names and links, and none may lead out of the target. So each name has to be directly in
//! a directory that the download has named before, and each file is made anew, which follows no link.
//!
//! What is new in a directory that exists is a draft with a temporary name there. A new directory is one draft
//! with all that it holds.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, FileType, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;
use rustix::process::{geteuid, umask};
use tempfile::TempPath;

use super::PERMISSIONS;

pub(super) const MOST_ENTRIES: usize = 1_000_000;
const LONGEST_PATH: usize = 4096;

/// Names are paths below the target, which itself has the empty name. Dropping this removes all that it wrote.
pub(super) struct Drafts {
    target: PathBuf,
    force: bool,
    /// Where each name is for now.
    places: HashMap<Vec<u8>, (PathBuf, Kind)>,
    /// With where each goes.
    drafts: Vec<(TempPath, PathBuf)>,
    /// The new directories, parents first. A mode may forbid writing, so it is set last.
    modes: Vec<(PathBuf, u32)>,
    /// The read-only directories that were there, which are writable for now, with their modes.
    opened: Vec<(PathBuf, Permissions)>,
    /// The bits of a mode that the guest may set.
    allowed: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    File,
    Link,
    NewDirectory,
    OldDirectory,
}

pub(super) fn plain(name: &[u8]) -> Result<&OsStr> {
    let is_plain = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
    ensure!(is_plain, "{:?} cannot be a file's name here", OsStr::from_bytes(name));
    Ok(OsStr::from_bytes(name))
}

impl Drafts {
    pub(super) fn new(target: &Path, force: bool) -> Self {
        // Only setting it tells what it was.
        let mask = umask(Mode::RWXG | Mode::RWXO);
        umask(mask);
        #[allow(clippy::useless_conversion, reason = "the type is narrower on macOS")]
        let allowed = if geteuid().is_root() { PERMISSIONS } else { PERMISSIONS & !u32::from(mask.bits()) };
        let (drafts, modes, opened) = Default::default();
        Self { target: target.into(), force, places: HashMap::new(), drafts, modes, opened, allowed }
    }

    pub(super) fn directory(&mut self, name: &[u8], mode: u32) -> Result<()> {
        let (path, is_new) = self.place(name)?;
        if !is_new && let Some(found) = path.symlink_metadata().ok().filter(|found| found.is_dir()) {
            // An earlier download may have made it read-only.
            let old = found.permissions();
            let writable = Permissions::from_mode(old.mode() | 0o700);
            if self.force && old != writable && fs::set_permissions(&path, writable).is_ok() {
                self.opened.push((path.clone(), old));
            }
            self.places.insert(name.into(), (path, Kind::OldDirectory));
            return Ok(());
        }
        self.make(name, Kind::NewDirectory, |path| DirBuilder::new().mode(0o700).create(path))?;
        self.modes.push((self.places[name].0.clone(), mode));
        Ok(())
    }

    pub(super) fn file(&mut self, name: &[u8], mode: u32) -> Result<File> {
        let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
        let file = self.make(name, Kind::File, create)?;
        // Some filesystems have no modes, and refuse them.
        let _ = file.set_permissions(Permissions::from_mode(mode & self.allowed));
        Ok(file)
    }

    pub(super) fn symlink(&mut self, name: &[u8], original: &[u8]) -> Result<()> {
        self.make(name, Kind::Link, |path| symlink(OsStr::from_bytes(original), path))
    }

    pub(super) fn hard_link(&mut self, name: &[u8], original: &[u8]) -> Result<()> {
        let Some((original, Kind::File)) = self.places.get(original).cloned() else {
            bail!("{:?} is a hard link to no file of this download", OsStr::from_bytes(name));
        };
        self.make(name, Kind::File, |path| fs::hard_link(&original, path))
    }

    /// Gives every draft its name.
    pub(super) fn commit(mut self) -> Result<()> {
        ensure!(!self.places.is_empty(), "the sandbox sent nothing");
        for (path, mode) in self.modes.iter().rev() {
            let _ = fs::set_permissions(path, Permissions::from_mode(mode & self.allowed));
        }
        while let Some((draft, path)) = self.drafts.pop() {
            // Not every filesystem can move a directory without replacing, and it can replace only an empty one.
            let replaces = self.force || draft.symlink_metadata()?.is_dir();
            let named = if replaces { draft.persist(&path) } else { draft.persist_noclobber(&path) };
            if let Err(failed) = named {
                self.drafts.push((failed.path, PathBuf::new()));
                return Err(failed.error).with_context(|| format!("cannot write {path:?}"));
            }
        }
        Ok(())
    }

    /// Where a name goes, and whether that is within a draft.
    fn place(&self, name: &[u8]) -> Result<(PathBuf, bool)> {
        let shown = OsStr::from_bytes(name);
        ensure!(name.len() <= LONGEST_PATH, "a path in the sandbox is longer than {LONGEST_PATH} bytes");
        ensure!(self.places.len() < MOST_ENTRIES, "there are over {MOST_ENTRIES} files");
        ensure!(!self.places.contains_key(name), "the sandbox sent {shown:?} twice");
        let (parent, last) = match name.iter().rposition(|byte| *byte == b'/') {
            _ if name.is_empty() => return Ok((self.target.clone(), false)),
            Some(slash @ 1..) => (&name[..slash], &name[slash + 1..]),
            _ => (&name[..0], name),
        };
        match self.places.get(parent) {
            Some((path, kind @ (Kind::NewDirectory | Kind::OldDirectory))) => {
                Ok((path.join(plain(last)?), *kind == Kind::NewDirectory))
            }
            _ => bail!("{shown:?} is in no directory of this download"),
        }
    }

    fn make<T>(&mut self, name: &[u8], kind: Kind, create: impl Fn(&Path) -> io::Result<T>) -> Result<T> {
        let (path, is_new) = self.place(name)?;
        let failed = || format!("cannot write {:?}", self.target.join(OsStr::from_bytes(name)));
        if is_new {
            let made = create(&path).with_context(failed)?;
            self.places.insert(name.into(), (path, kind));
            return Ok(made);
        }
        match path.symlink_metadata() {
            Ok(found) => self.check_replaceable(&path, found.file_type(), kind)?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(failed),
        }
        let parent = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        if name.is_empty() {
            fs::create_dir_all(parent).with_context(failed)?;
        }
        let draft = tempfile::Builder::new().prefix(".aenv").rand_bytes(12).make_in(parent, create);
        let (made, draft) = draft.with_context(failed)?.into_parts();
        self.places.insert(name.into(), (draft.to_path_buf(), kind));
        self.drafts.push((draft, path));
        Ok(made)
    }

    fn check_replaceable(&self, path: &Path, found: FileType, kind: Kind) -> Result<()> {
        let is_alike = (kind == Kind::File && found.is_file()) || (kind == Kind::Link && found.is_symlink());
        ensure!(is_alike, "{path:?} is in the way: it is a link, or another kind of file");
        ensure!(self.force, "{path:?} exists: --force replaces it");
        Ok(())
    }
}

impl Drop for Drafts {
    /// A draft that is no directory removes itself.
    fn drop(&mut self) {
        for (path, _) in self.modes.iter().filter(|_| !self.drafts.is_empty()) {
            let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        }
        for (draft, _) in self.drafts.drain(..) {
            let _ = fs::remove_dir_all(&draft);
        }
        for (path, old) in self.opened.drain(..).rev() {
            let _ = fs::set_permissions(path, old);
        }
    }
}
