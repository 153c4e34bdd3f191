//! Where a layer's bytes come from.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::SeekFrom;
use rustix::io::{ReadWriteFlags, preadv2};

use crate::Error;
use crate::zfile::ZFile;

/// How often bytes that fail a check are read again from a source that can forget them.
pub(crate) const REREADS: usize = 3;

/// Whether a read may wait for a disk or a network. If it may not, it fails instead.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Yes,
    No,
}

/// Immutable bytes that can be read at any offset, from any thread.
pub trait Source: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills the whole of `buf`, or fails.
    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;
    /// Fills the whole of `buf` if its bytes are at hand, as in a cache, and returns whether it did.
    fn try_read_into(&self, _buf: &mut [u8], _offset: u64) -> bool {
        false
    }
    /// Says that these bytes failed a check. Returns whether reading them again may give others,
    /// as when they are a copy that can be fetched afresh.
    fn forget(&self, _offset: u64, _len: u64) -> bool {
        false
    }
}

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        // Unlike `metadata`, this also measures a block device.
        Ok(rustix::fs::seek(self, SeekFrom::End(0))?)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buf, offset)
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        let len = buf.len();
        preadv2(self, &mut [IoSliceMut::new(buf)], offset, ReadWriteFlags::NOWAIT) == Ok(len)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let bytes = usize::try_from(offset).ok().and_then(|at| self.get(at..)?.get(..buf.len()));
        buf.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        self.read_into(buf, offset).is_ok()
    }
}

impl<T: Source> Source for Arc<T> {
    fn size(&self) -> io::Result<u64> {
        T::size(self)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        T::read_into(self, buf, offset)
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        T::try_read_into(self, buf, offset)
    }

    fn forget(&self, offset: u64, len: u64) -> bool {
        T::forget(self, offset, len)
    }
}

impl Source for Blob {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_at(buf, offset).map_err(io::Error::other)
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        self.read(buf, offset, Wait::No).is_ok()
    }
}

impl Wait {
    pub fn read(self, source: &dyn Source, buf: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Yes => source.read_into(buf, offset),
            Self::No if source.try_read_into(buf, offset) => Ok(()),
            Self::No => Err(io::ErrorKind::WouldBlock.into()),
        }
    }
}

/// Opens a file or block device for reading. A FIFO is refused instead of waited on.
pub fn open_file(path: &Path) -> Result<File, Error> {
    let open = || {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let kind = file.metadata()?.file_type();
        if kind.is_file() || kind.is_block_device() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    };
    open().map_err(Error::open(path))
}

/// A window on a source, with a name for error messages.
#[derive(Clone)]
pub(crate) struct Blob {
    pub(crate) path: PathBuf,
    pub(crate) len: u64,
    source: Arc<dyn Source>,
    base: u64,
    /// `source` again, if it is compressed.
    zfile: Option<Arc<ZFile>>,
}

impl Blob {
    pub(crate) fn new(path: &Path, source: Arc<dyn Source>) -> Result<Self, Error> {
        let len = source.size().map_err(Error::open(path))?;
        Ok(Self::sized(path, source, len))
    }

    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        Self::new(path, Arc::new(open_file(path)?))
    }

    /// The whole of a source whose length is known.
    pub(crate) fn sized(path: &Path, source: Arc<dyn Source>, len: u64) -> Self {
        Self { path: path.into(), len, source, base: 0, zfile: None }
    }

    pub(crate) fn decoding(path: &Path, zfile: ZFile, len: u64) -> Self {
        let zfile = Arc::new(zfile);
        Self { zfile: Some(zfile.clone()), ..Self::sized(path, zfile, len) }
    }

    pub(crate) fn is_compressed(&self) -> bool {
        self.zfile.is_some()
    }

    /// Says that these bytes are likely to be read soon.
    pub(crate) fn expect(&self, offset: u64, len: u64) {
        if let Some(zfile) = &self.zfile {
            zfile.expect(self.base + offset..self.base + offset + len);
        }
    }

    pub(crate) fn narrow(self, offset: u64, len: u64) -> Result<Self, Error> {
        self.check(offset, len)?;
        Ok(Self { base: self.base + offset, len, ..self })
    }

    pub(crate) fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        self.read(buf, offset, Wait::Yes)
    }

    pub(crate) fn read(&self, buf: &mut [u8], offset: u64, wait: Wait) -> Result<(), Error> {
        self.check(offset, buf.len() as u64)?;
        let at = self.base + offset;
        // A source that decodes another one reports that one's errors in full.
        wait.read(&*self.source, buf, at)
            .map_err(|cause| cause.downcast::<Error>().unwrap_or_else(Error::read(&self.path, at)))
    }

    pub(crate) fn forget(&self, offset: u64, len: u64) -> bool {
        self.source.forget(self.base + offset, len)
    }

    pub(crate) fn read_array<const N: usize>(&self, offset: u64) -> Result<[u8; N], Error> {
        let mut bytes = [0; N];
        self.read_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// Visits a table of `N`-byte entries with their offsets. It reads piecewise, so a damaged
    /// count costs nothing beyond the first bad entry.
    pub(crate) fn read_table<const N: usize>(
        &self,
        mut offset: u64,
        count: u64,
        mut visit: impl FnMut(&[u8; N], u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        const PIECE: u64 = 256 << 10;
        let len = count.saturating_mul(N as u64);
        self.check(offset, len)?;
        let end = offset + len;
        let mut piece = Vec::new();
        while offset < end {
            piece.resize(crate::extent::in_memory(PIECE.min(end - offset)), 0);
            self.read_at(&mut piece, offset)?;
            for entry in piece.as_chunks().0 {
                visit(entry, offset)?;
                offset += N as u64;
            }
        }
        Ok(())
    }

    pub(crate) fn damaged(&self, offset: u64, problem: impl Into<String>) -> Error {
        Error::damaged(&self.path, self.base.saturating_add(offset), problem)
    }

    fn check(&self, offset: u64, len: u64) -> Result<(), Error> {
        if offset.checked_add(len).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        let end = self.base + self.len;
        Err(self.damaged(offset, format!("{len} bytes are needed but the data ends at {end}")))
    }
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the field is inside the structure"))
}

pub(crate) fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the field is inside the structure"))
}
