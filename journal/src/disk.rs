//! The few file operations that the journal needs, and their real implementation.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// One of the journal's two directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Area {
    /// What start-up reads.
    Live,
    /// Older history.
    Archive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// An existing file, to read.
    Read,
    /// An existing file, to read and write.
    Write,
    /// A new file, to read and write.
    Create,
}

/// A place to keep a journal. No change is durable until it is synced.
pub trait Disk: Clone + Send + Sync + 'static {
    /// An open file. It stays usable when renamed or removed.
    type File: DiskFile;
    /// The writer's lock, released on drop.
    type Lock: Send + Sync + 'static;

    /// Creates both directories and takes the lock, or gives `None` if it is held.
    fn lock(&self) -> io::Result<Option<Self::Lock>>;
    /// The directory's path, for messages.
    fn path(&self, area: Area) -> PathBuf;
    /// The names in a directory, in any order.
    fn list(&self, area: Area) -> io::Result<Vec<String>>;
    fn open(&self, area: Area, name: &str, access: Access) -> io::Result<Self::File>;
    /// Renames a file atomically, replacing any at the target.
    fn rename(&self, from: (Area, &str), to: (Area, &str)) -> io::Result<()>;
    fn remove(&self, area: Area, name: &str) -> io::Result<()>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, area: Area) -> io::Result<()>;
}

pub trait DiskFile: Send + 'static {
    fn size(&self) -> io::Result<u64>;
    /// Reads at an offset, and gives the count: 0 at the end of the file.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Makes its bytes and length durable.
    fn sync(&self) -> io::Result<()>;
}

/// A journal in a directory of the host.
#[derive(Clone, Debug)]
pub struct FsDisk {
    dir: PathBuf,
}

impl FsDisk {
    /// The journal in `dir`, which a writer creates if need be.
    pub fn new(dir: impl AsRef<Path>) -> Self {
        let dir = dir.as_ref().to_owned();
        Self { dir }
    }
}

/// The directories, by device and inode, that this process has locked.
///
/// The lock is a POSIX record lock because that kind alone is not shared with a forked child, even
/// before its `exec`. Such a lock does not exclude its own process, so this set does.
static LOCKED: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());

#[derive(Debug)]
pub struct FsLock {
    file: Option<File>,
    dir: (u64, u64),
}

impl Drop for FsLock {
    fn drop(&mut self) {
        // Closing drops every lock of this process on the file, so it must precede the next one.
        self.file = None;
        LOCKED.lock().remove(&self.dir);
    }
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).mode(0o600);
    options
}

impl Disk for FsDisk {
    type File = File;
    type Lock = FsLock;

    fn lock(&self) -> io::Result<Option<FsLock>> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.path(Area::Archive))?;
        File::open(self.dir.join(".."))?.sync_all()?;

        let metadata = fs::metadata(&self.dir)?;
        let dir = (metadata.dev(), metadata.ino());
        let mut locked = LOCKED.lock();
        if locked.contains(&dir) {
            return Ok(None);
        }
        let path = self.dir.join("lock");
        let file = private_file().write(true).create(true).open(path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => {}
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        }
        locked.insert(dir);
        let file = Some(file);
        Ok(Some(FsLock { file, dir }))
    }

    fn path(&self, area: Area) -> PathBuf {
        match area {
            Area::Live => self.dir.clone(),
            Area::Archive => self.dir.join("archive"),
        }
    }

    fn list(&self, area: Area) -> io::Result<Vec<String>> {
        fs::read_dir(self.path(area))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn open(&self, area: Area, name: &str, access: Access) -> io::Result<File> {
        private_file()
            .write(access != Access::Read)
            .create_new(access == Access::Create)
            .open(self.path(area).join(name))
    }

    fn rename(&self, from: (Area, &str), to: (Area, &str)) -> io::Result<()> {
        fs::rename(self.path(from.0).join(from.1), self.path(to.0).join(to.1))
    }

    fn remove(&self, area: Area, name: &str) -> io::Result<()> {
        fs::remove_file(self.path(area).join(name))
    }

    fn sync_dir(&self, area: Area) -> io::Result<()> {
        File::open(self.path(area))?.sync_all()
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
