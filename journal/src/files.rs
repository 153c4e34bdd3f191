//! The journal's files by kind and position, with errors that say which file failed.

use std::io;
use std::path::PathBuf;

use aenv_fs::unless_missing;

use crate::{Access, Area, Damage, Disk, DiskFile, IoError, Lsn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Records. Named for its first.
    Segment,
    /// A state. Named for the last record in it.
    Checkpoint,
}

impl Kind {
    fn suffix(self) -> &'static str {
        match self {
            Self::Segment => ".segment",
            Self::Checkpoint => ".checkpoint",
        }
    }

    pub(crate) fn name(self, lsn: Lsn) -> String {
        format!("{lsn:020}{}", self.suffix())
    }

    fn parse(self, name: &str) -> Option<Lsn> {
        let digits = name.strip_suffix(self.suffix())?;
        let canonical = digits.len() == 20 && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse().ok().filter(|_| canonical).map(Lsn)
    }

    /// Where a file of this kind is written before it gets its name.
    pub(crate) fn draft(self) -> &'static str {
        match self {
            Self::Segment => "segment.tmp",
            Self::Checkpoint => "checkpoint.tmp",
        }
    }
}

/// An open file that knows its path.
pub(crate) struct Handle<F> {
    file: F,
    pub(crate) area: Area,
    pub(crate) path: PathBuf,
}

impl<F: DiskFile> Handle<F> {
    fn step<T>(&self, step: &'static str, result: io::Result<T>) -> Result<T, IoError> {
        result.map_err(|cause| IoError::new(step, &self.path, cause))
    }

    pub(crate) fn size(&self) -> Result<u64, IoError> {
        self.step("measure", self.file.size())
    }

    /// Reads `len` bytes, or fewer where the file ends first.
    pub(crate) fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, IoError> {
        let mut bytes = vec![0; len];
        let mut filled = 0;
        while filled < len {
            match self.file.read(offset + filled as u64, &mut bytes[filled..]) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => filled += self.step("read", result)?,
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), IoError> {
        self.step("write", self.file.write(offset, bytes))
    }

    /// Writes real zeros: a hole or `fallocate` would cost a metadata commit on first use.
    pub(crate) fn zero(&self, mut from: u64, to: u64) -> Result<(), IoError> {
        // Small writes keep the page cache from using large folios, which a later one-sector
        // write would dirty, and sync, whole.
        static ZEROS: [u8; 16 << 10] = [0; _];
        while from < to {
            let len = usize::try_from(to - from).map_or(ZEROS.len(), |n| n.min(ZEROS.len()));
            self.write(from, &ZEROS[..len])?;
            from += len as u64;
        }
        Ok(())
    }

    pub(crate) fn truncate(&self, size: u64) -> Result<(), IoError> {
        self.step("truncate", self.file.truncate(size))
    }

    pub(crate) fn sync(&self) -> Result<(), IoError> {
        self.step("sync", self.file.sync())
    }

    pub(crate) fn damage(&self, offset: u64, reason: &'static str) -> Damage {
        let file = self.path.clone();
        Damage { file, offset, reason }
    }
}

/// A [`Disk`] seen as segments and checkpoints.
#[derive(Clone)]
pub(crate) struct Files<D>(pub(crate) D);

impl<D: Disk> Files<D> {
    fn error(&self, step: &'static str, area: Area, name: &str, cause: io::Error) -> IoError {
        IoError::new(step, self.0.path(area).join(name), cause)
    }

    pub(crate) fn lock(&self) -> Result<Option<D::Lock>, IoError> {
        let error = |cause| self.error("lock", Area::Live, "lock", cause);
        self.0.lock().map_err(error)
    }

    /// The files of one kind in one area, in order.
    pub(crate) fn list(&self, area: Area, kind: Kind) -> Result<Vec<Lsn>, IoError> {
        let error = |cause| IoError::new("list", self.0.path(area), cause);
        let names = unless_missing(self.0.list(area)).map_err(error)?;
        let mut found: Vec<Lsn> = names.iter().filter_map(|name| kind.parse(name)).collect();
        found.sort_unstable();
        Ok(found)
    }

    /// The files of one kind in both areas, in order. Files move only from live to archive, so
    /// looking in that order misses none that moves meanwhile.
    pub(crate) fn list_all(&self, kind: Kind) -> Result<Vec<Lsn>, IoError> {
        let mut found = self.list(Area::Live, kind)?;
        found.extend(self.list(Area::Archive, kind)?);
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    pub(crate) fn open(&self, area: Area, name: &str, access: Access) -> Result<Handle<D::File>, IoError> {
        let path = self.0.path(area).join(name);
        match self.0.open(area, name, access) {
            Ok(file) => Ok(Handle { file, area, path }),
            Err(cause) => Err(IoError::new("open", path, cause)),
        }
    }

    /// Opens a file to read, in whichever area has it.
    pub(crate) fn find(&self, kind: Kind, lsn: Lsn) -> Result<Option<Handle<D::File>>, IoError> {
        for area in [Area::Live, Area::Archive] {
            match self.open(area, &kind.name(lsn), Access::Read) {
                Err(error) if error.is_not_found() => {}
                result => return result.map(Some),
            }
        }
        Ok(None)
    }

    /// Creates a live file, whole or not at all. Its name is durable after the next `sync_dir`.
    pub(crate) fn publish(
        &self,
        kind: Kind,
        lsn: Lsn,
        fill: impl FnOnce(&Handle<D::File>) -> Result<(), IoError>,
    ) -> Result<Handle<D::File>, IoError> {
        let (draft, name) = (kind.draft(), kind.name(lsn));
        self.remove(Area::Live, draft)?;
        let mut file = self.open(Area::Live, draft, Access::Create)?;
        let written =
            fill(&file).and_then(|()| file.sync()).and_then(|()| self.rename(draft, Area::Live, &name));
        if let Err(error) = written {
            // Gives the space back. If that fails too, the next attempt removes the draft.
            let _ = self.remove(Area::Live, draft);
            return Err(error);
        }
        file.path.set_file_name(name);
        Ok(file)
    }

    /// Renames a live file.
    pub(crate) fn rename(&self, from: &str, area: Area, to: &str) -> Result<(), IoError> {
        let error = |cause| self.error("rename", Area::Live, from, cause);
        self.0.rename((Area::Live, from), (area, to)).map_err(error)
    }

    /// Removes a file if it is there.
    pub(crate) fn remove(&self, area: Area, name: &str) -> Result<(), IoError> {
        unless_missing(self.0.remove(area, name)).map_err(|cause| self.error("remove", area, name, cause))
    }

    pub(crate) fn sync_dir(&self, area: Area) -> Result<(), IoError> {
        let error = |cause| IoError::new("sync", self.0.path(area), cause);
        self.0.sync_dir(area).map_err(error)
    }
}
