//! Writes a tar archive's entries at the target of a COPY, or of an upload.
//!
//! | The archive holds | Which goes |
//! |---|---|
//! | A directory's contents | into the target |
//! | A file or a link | to the target; into it, if that is a directory or is written as one |
//! | What a pattern matched | with its path below the last plain directory, into the target |

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use aenv_context::Chmod;
use aenv_protocol::step::Copy;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use tar::{Entry, EntryType};

const BUFFER: usize = 64 << 10;

pub(crate) struct Target {
    path: PathBuf,
    is_directory: bool,
    /// The path or pattern that the entries matched.
    source: PathBuf,
    owner: Option<(u32, u32)>,
    mode: Option<Chmod>,
    as_docker: bool,
    replaces: bool,
    keeps_times: bool,
}

/// What a file has besides its contents.
struct Attributes {
    owner: (u32, u32),
    mode: u32,
    /// In seconds.
    modified: Option<i64>,
    extended: Vec<(Vec<u8>, Vec<u8>)>,
    /// Whether they are for a new directory only.
    are_implied: bool,
}

/// A path's names, with `..` taken back as far as the start.
fn relative(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut kept, component| {
        match component {
            Component::Normal(name) => kept.push(name),
            Component::ParentDir => drop(kept.pop()),
            _ => {}
        }
        kept
    })
}

fn follow_links(path: &Path) -> io::Result<PathBuf> {
    aenv_context::follow_links(Path::new("/"), path)
}

impl Target {
    pub(super) fn new(job: &Copy, source: &str, owner: Option<(u32, u32)>) -> Result<Self> {
        let path = Path::new(&job.target);
        let path = if job.as_docker { follow_links(path)? } else { path.into() };
        Ok(Self {
            is_directory: job.into_directory || path.is_dir(),
            path,
            source: relative(Path::new(source)),
            owner,
            mode: job.mode.as_deref().map(str::parse).transpose().map_err(|why: String| anyhow!(why))?,
            as_docker: job.as_docker,
            replaces: job.replaces,
            keeps_times: true,
        })
    }

    /// A directory that takes the entries as they are.
    pub(super) fn plain(path: &Path) -> Self {
        let (path, source) = (path.into(), PathBuf::new());
        Self {
            path,
            is_directory: true,
            source,
            owner: None,
            mode: None,
            as_docker: true,
            replaces: false,
            keeps_times: true,
        }
    }

    /// A directory that takes the entries as new files of `owner`'s. An old time would make `make` pass one over.
    pub(crate) fn upload(path: &Path, owner: (u32, u32)) -> Self {
        let mode = "a-st".parse().ok();
        Self { owner: Some(owner), mode, as_docker: false, keeps_times: false, ..Self::plain(path) }
    }

    pub(crate) fn unpack(mut self, archive: impl Read) -> Result<()> {
        const LONGEST_COMMENT: u64 = 16 << 10;
        const UNREADABLE: &str = "cannot read the uploaded files";
        let (mut archive, mut is_empty, mut directories) = (tar::Archive::new(archive), true, Vec::new());
        let mut buffer = vec![0; BUFFER];
        for entry in archive.entries().context(UNREADABLE)? {
            let mut entry = entry.context(UNREADABLE)?;
            let kind = entry.header().entry_type();
            if kind == EntryType::XGlobalHeader {
                // Git's comment, which is a commit, comes first.
                let record = io::read_to_string(entry.take(LONGEST_COMMENT)).unwrap_or_default();
                let is_closing = !is_empty && !self.keeps_times && record.contains(" comment=");
                if let Some(failure) = aenv_context::tree_failure(&record).filter(|_| is_closing) {
                    bail!("the archive stops short: {failure}");
                }
                continue;
            }
            let name = relative(&entry.path().context(UNREADABLE)?);
            if std::mem::take(&mut is_empty) {
                self.source = plain_prefix(&self.source, &name);
            }
            let attributes = self.attributes(&mut entry).context(UNREADABLE)?;
            let path = self.place(&name, kind.is_dir())?;
            if attributes.are_implied && path.is_dir() {
                continue;
            }
            let failed = || format!("cannot write {}", path.display());
            self.clear(&path, kind.is_dir()).with_context(failed)?;
            match kind {
                EntryType::Directory => {
                    if self.write_directory(&path).with_context(failed)? {
                        directories.push((path, attributes));
                    }
                }
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    let file = self.write_file(&mut entry, &path, &mut buffer).with_context(failed)?;
                    attributes.set(&path, Some(&file))?;
                }
                EntryType::Link => self.write_node(&entry, &path).with_context(failed)?,
                _ => self
                    .write_node(&entry, &path)
                    .with_context(failed)
                    .and_then(|()| attributes.set(&path, None))?,
            }
        }
        if is_empty {
            ensure!(self.source.as_os_str().is_empty(), "{} matches no file", self.source.display());
            self.make_directories(&self.path)
                .with_context(|| format!("cannot make {}", self.path.display()))?;
        }
        // Last, since each new entry changes its directory's time.
        directories.iter().try_for_each(|(path, attributes)| attributes.set(path, None))
    }

    fn place(&self, name: &Path, is_directory: bool) -> Result<PathBuf> {
        let Ok(rest) = name.strip_prefix(&self.source) else {
            bail!("the uploaded {name:?} is not under the source of the COPY");
        };
        Ok(match name.file_name() {
            _ if !rest.as_os_str().is_empty() => self.path.join(rest),
            Some(name) if self.is_directory && !is_directory => self.path.join(name),
            _ => self.path.clone(),
        })
    }

    fn attributes(&self, entry: &mut Entry<impl Read>) -> Result<Attributes> {
        let header = entry.header();
        let id = |id: io::Result<u64>| id.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
        let mode = header.mode()? & 0o7777;
        let mut attributes = Attributes {
            owner: self.owner.unwrap_or((id(header.uid()), id(header.gid()))),
            mode: self.mode.as_ref().map_or(mode, |it| it.apply(mode, header.entry_type().is_dir())),
            modified: self.keeps_times.then(|| header.mtime().unwrap_or(0).cast_signed()),
            extended: Vec::new(),
            are_implied: false,
        };
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            if let Some(name) = record.key_bytes().strip_prefix(b"SCHILY.xattr.") {
                attributes.extended.push((name.into(), record.value_bytes().into()));
            } else if record.key_bytes() == aenv_context::IMPLIED.as_bytes() {
                attributes.are_implied = true;
            } else if record.key_bytes() == b"mtime" && self.keeps_times {
                attributes.modified = Some(record.value()?.split('.').next().unwrap_or_default().parse()?);
            } else if record.key_bytes().starts_with(b"GNU.sparse.") {
                bail!("a file is sparse in the PAX format: pack it without --sparse, or with --format=gnu");
            }
        }
        Ok(attributes)
    }

    /// Those that are missing get the COPY's owner and mode, and can be entered by whoever can read.
    fn make_directories(&self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        let mode = self.mode.as_ref().filter(|_| self.as_docker).map_or(0o755, |it| it.apply(0o755, true));
        let (path, (uid, gid)) = (follow_links(path)?, self.owner.unwrap_or_default());
        let missing = Vec::from_iter(path.ancestors().take_while(|it| !it.is_dir()));
        missing.into_iter().rev().try_for_each(|directory| {
            fs::create_dir(directory).map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => {
                    io::Error::other(format!("{} is no directory", directory.display()))
                }
                _ => error,
            })?;
            lchown(directory, Some(uid), Some(gid))?;
            fs::set_permissions(directory, Permissions::from_mode(mode | (mode & 0o444) >> 2))
        })
    }

    /// Returns whether the directory is to have the entry's attributes.
    fn write_directory(&self, path: &Path) -> io::Result<bool> {
        let is_new = !path.is_dir();
        self.make_directories(path)?;
        Ok(!path.is_symlink() && if self.as_docker { path != self.path } else { is_new })
    }

    /// Removes what an entry of another kind could not be written over.
    fn clear(&self, path: &Path, is_directory: bool) -> io::Result<()> {
        match (self.replaces && path != self.path).then(|| path.symlink_metadata().map(|it| it.is_dir())) {
            Some(Ok(true)) if !is_directory => fs::remove_dir_all(path),
            Some(Ok(false)) => fs::remove_file(path),
            _ => Ok(()),
        }
    }

    /// Most files are new, and in a directory that is there, so that is tried first.
    fn create<T>(&self, path: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
        create().or_else(|_| {
            self.make_directories(path.parent().unwrap_or(path))?;
            // Writing in place would change where a link leads, and the file's other names.
            aenv_fs::unless_missing(fs::remove_file(path))?;
            create()
        })
    }

    fn write_file(&self, entry: &mut Entry<impl Read>, path: &Path, buffer: &mut [u8]) -> Result<File> {
        let mut file =
            self.create(path, || File::options().write(true).create_new(true).mode(0o600).open(path))?;
        let mut left = entry.size();
        while left > 0 {
            let piece = &mut buffer[..usize::try_from(left).map_or(BUFFER, |left| left.min(BUFFER))];
            entry.read_exact(piece).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => anyhow!("the uploaded archive ends in the middle of it"),
                _ => error.into(),
            })?;
            file.write_all(piece)?;
            left -= piece.len() as u64;
        }
        Ok(file)
    }

    /// For what has no contents: links, pipes and devices.
    fn write_node(&self, entry: &Entry<impl Read>, path: &Path) -> Result<()> {
        let original = PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));
        let header = entry.header();
        let node = |kind| {
            let number = |number: io::Result<Option<u32>>| number.ok().flatten().unwrap_or(0);
            let device = rustix::fs::makedev(number(header.device_major()), number(header.device_minor()));
            self.create(path, || Ok(rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?))
        };
        Ok(match header.entry_type() {
            EntryType::Symlink => self.create(path, || symlink(&original, path)),
            EntryType::Link => {
                let original = self.place(&relative(&original), false)?;
                self.create(path, || fs::hard_link(&original, path))
            }
            EntryType::Fifo => node(FileType::Fifo),
            EntryType::Char => node(FileType::CharacterDevice),
            EntryType::Block => node(FileType::BlockDevice),
            _ => bail!("its entry in the archive is of an unknown kind"),
        }?)
    }
}

impl Attributes {
    /// The owner is first, since a change of it clears the set-user-ID bit and capabilities. If the file is `open`,
    /// its path need not be looked up again.
    fn set(&self, path: &Path, open: Option<&File>) -> Result<()> {
        let set = || -> io::Result<()> {
            let ((uid, gid), mode) = (self.owner, Permissions::from_mode(self.mode));
            match open {
                Some(file) => fchown(file, Some(uid), Some(gid)).and_then(|()| file.set_permissions(mode))?,
                None if path.is_symlink() => lchown(path, Some(uid), Some(gid))?,
                None => lchown(path, Some(uid), Some(gid)).and_then(|()| fs::set_permissions(path, mode))?,
            }
            for (name, value) in &self.extended {
                // An archive from another system has kinds that Linux does not.
                match rustix::fs::lsetxattr(path, &**name, value, XattrFlags::empty()) {
                    Ok(()) | Err(rustix::io::Errno::NOTSUP | rustix::io::Errno::PERM) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            let Some(modified) = self.modified else { return Ok(()) };
            let time = Timespec { tv_sec: modified, tv_nsec: 0 };
            let times = Timestamps { last_access: time, last_modification: time };
            Ok(match open {
                Some(file) => rustix::fs::futimens(file, &times),
                None => rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW),
            }?)
        };
        set().with_context(|| format!("cannot set the owner, mode and time of {}", path.display()))
    }
}

/// The leading names of `source` that are no pattern. A name with a `[` may well be plain, as in
/// `pages/[id].js`, and is if `first`, the archive's first path, has it.
fn plain_prefix(source: &Path, first: &Path) -> PathBuf {
    source.iter().zip(first).take_while(|(pattern, name)| pattern == name).map(|(name, _)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_directories_and_patterns_go_where_a_dockerfile_puts_them() {
        for (source, name, target, wanted) in [
            ("src/a.txt", "src/a.txt", "/app/b.txt", "/app/b.txt"),
            ("./src/a.txt", "src/a.txt", "/app/", "/app/a.txt"),
            ("src", "src/lib/a.txt", "/app", "/app/lib/a.txt"),
            (".", "./a.txt", "/", "/a.txt"),
            ("src/*.txt", "src/a.txt", "/app", "/app/a.txt"),
            ("src/**/a.*", "src/lib/a.txt", "/app", "/app/lib/a.txt"),
            ("pages/[id].js", "pages/[id].js", "/app/x.js", "/app/x.js"),
            (".", "../../etc/passwd", "/app", "/app/etc/passwd"),
        ] {
            let name = relative(Path::new(name));
            let source = plain_prefix(&relative(Path::new(source)), &name);
            let target =
                Target { source, is_directory: target.ends_with('/'), ..Target::plain(target.as_ref()) };
            assert_eq!(target.place(&name, false).unwrap(), Path::new(wanted));
        }
    }

    #[test]
    fn archive_that_is_cut_short_is_refused() {
        let (dir, mut header) = (tempfile::tempdir().unwrap(), tar::Header::new_gnu());
        header.set_path("a").unwrap();
        header.set_mode(0o644);
        header.set_size(1 << 40);
        header.set_cksum();
        let error = Target::plain(dir.path()).unpack(header.as_bytes().chain(&b"short"[..])).unwrap_err();
        assert!(format!("{error:#}").contains("ends in the middle"));
    }
}
