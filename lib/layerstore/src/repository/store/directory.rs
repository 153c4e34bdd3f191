//! A repository in a directory.
//!
//! `object_store` reads it. Writing and listing are ours, because its local store makes files that
//! all may read, hides the temporary files of a killed writer from listings, does not sync a
//! deletion, and leaves out of a listing a file that it fails to `stat`, which to a collection would
//! be a snapshot that needs no layers.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Seek, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use aenv_fs::{sync, unless_missing};
use object_store::local::LocalFileSystem;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use tempfile::TempPath;
use tokio::sync::OnceCell;

use super::Entry;
use crate::repository::layout;

/// These stay when they are empty. The directories in them do not.
const FIXED: [&str; 7] = [
    layout::LAYERS,
    layout::SNAPSHOTS,
    layout::NAMES,
    layout::WITHDRAWN,
    layout::NODES,
    layout::CONDEMNED,
    layout::UPLOADS,
];
/// How often a writer makes a directory that others, finding it empty, keep removing.
const ATTEMPTS: usize = 100;

pub(super) struct Directory {
    root: PathBuf,
    node: String,
    reader: OnceCell<LocalFileSystem>,
}

impl Directory {
    pub(super) fn new(root: &Path, node: &str) -> Self {
        Self { root: root.into(), node: node.into(), reader: OnceCell::new() }
    }

    pub(super) async fn reader(&self) -> io::Result<&LocalFileSystem> {
        Ok(self.reader.get_or_try_init(|| async { LocalFileSystem::new_with_prefix(&self.root) }).await?)
    }

    pub(super) fn prepare(&self) -> io::Result<()> {
        if self.root.as_os_str().is_empty() {
            return Err(io::Error::other("no directory is set for it"));
        }
        let root = std::path::absolute(&self.root)?;
        let new = root.ancestors().take_while(|it| !it.exists()).count();
        for directory in FIXED {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(directory))?;
        }
        root.join(layout::LAYERS).ancestors().skip(1).take(2 + new).try_for_each(sync)
    }

    pub(super) fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let staged = self.staged()?;
        fill(&staged, |file| file.write_all(bytes))?;
        self.publish(&staged, key)
    }

    pub(super) fn create(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let (staged, path) = (self.staged()?, self.root.join(key));
        fill(&staged, |file| file.write_all(bytes))?;
        match fs::hard_link(&staged, &path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => sync(parent(&path)),
        }
    }

    pub(super) fn put_file(&self, key: &str, mut file: &File) -> io::Result<()> {
        let staged = self.staged()?;
        // By descriptor, because the file's name may be a pointer's by now.
        let source = format!("/proc/self/fd/{}", file.as_raw_fd());
        if rustix::fs::linkat(CWD, source, CWD, &*staged, AtFlags::SYMLINK_FOLLOW).is_ok() {
            file.sync_all()?;
        } else {
            file.rewind()?;
            fill(&staged, |copy| io::copy(&mut file, copy).map(drop))?;
        }
        self.publish(&staged, key)
    }

    /// A name under `uploads/`, which is removed on drop. That is also needed after a rename, which does
    /// nothing if both names are links to one file.
    fn staged(&self) -> io::Result<TempPath> {
        TempPath::try_from_path(self.root.join(layout::scratch(layout::UPLOADS, &self.node)))
    }

    fn publish(&self, staged: &Path, key: &str) -> io::Result<()> {
        let path = self.root.join(key);
        let directory = parent(&path);
        let mut attempts = 0;
        while let Err(error) = fs::rename(staged, &path) {
            attempts += 1;
            if error.kind() != ErrorKind::NotFound || attempts == ATTEMPTS {
                return Err(error);
            }
            match DirBuilder::new().mode(0o700).create(directory) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        unless_missing(sync(directory))?;
        if attempts > 0 { sync(parent(directory)) } else { Ok(()) }
    }

    pub(super) fn sync(&self, directory: &str) -> io::Result<()> {
        let path = self.root.join(directory);
        unless_missing(sync(&path))?;
        if self.is_fixed(&path) { Ok(()) } else { sync(parent(&path)) }
    }

    pub(super) fn delete(&self, keys: &[String]) -> io::Result<()> {
        let mut directories = BTreeSet::new();
        for path in keys.iter().map(|key| self.root.join(key)) {
            unless_missing(fs::remove_file(&path))?;
            directories.insert(parent(&path).to_owned());
        }
        for directory in &directories {
            let changed = if self.prune(directory) { parent(directory) } else { directory };
            unless_missing(sync(changed))?;
        }
        Ok(())
    }

    fn is_fixed(&self, directory: &Path) -> bool {
        directory == self.root || FIXED.iter().any(|fixed| self.root.join(fixed) == directory)
    }

    /// Removes `directory` if it is empty and may go.
    fn prune(&self, directory: &Path) -> bool {
        !self.is_fixed(directory) && fs::remove_dir(directory).is_ok()
    }

    /// Also removes the empty directories that it meets, which a killed node may have left.
    pub(super) fn list(&self, directory: &str) -> io::Result<Vec<Entry>> {
        let mut found = Vec::new();
        let mut pending = vec![(self.root.join(directory), String::new())];
        while let Some((directory, prefix)) = pending.pop() {
            let entries = self.entries(&directory)?;
            if entries.is_empty() {
                self.prune(&directory);
            }
            for entry in entries {
                let Some(stat) = unless_missing(fs::metadata(entry.path()).map(Some))? else { continue };
                let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
                if stat.is_dir() {
                    pending.push((entry.path(), name + "/"));
                } else {
                    let stamp = format!("{} {} {}", stat.ino(), stat.ctime(), stat.ctime_nsec());
                    found.push(Entry { name, size: stat.len(), stamp });
                }
            }
        }
        Ok(found)
    }

    pub(super) fn children(&self, directory: &str) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in self.entries(&self.root.join(directory))? {
            if unless_missing(fs::metadata(entry.path()).map(Some))?.is_some_and(|stat| stat.is_dir()) {
                names.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
        Ok(names)
    }

    /// A fixed directory that is gone is an error, as when the filesystem has been unmounted.
    fn entries(&self, directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
        match fs::read_dir(directory).and_then(Iterator::collect) {
            Err(error) if error.kind() == ErrorKind::NotFound && !self.is_fixed(directory) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// A link cannot cross mounts, even two of one filesystem.
    pub(super) fn shares_file(&self, local: &Path) -> bool {
        let mount = |path: &Path| {
            let stat = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
            Some((stat.stx_dev_major, stat.stx_dev_minor, stat.stx_mnt_id))
        };
        mount(local).is_some_and(|it| Some(it) == mount(&self.root))
    }
}

fn fill(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    write(&mut file)?;
    file.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent().expect("it is below the root")
}
