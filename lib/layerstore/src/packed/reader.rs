//! Reading a packed file. A process opens each file once, whether as a layer or as a base of many.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs::File,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc, LazyLock, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use aenv_overlaybd::{Source, Wait};
use parking_lot::Mutex;

use super::{
    DEEPEST, FRAME_PAGES, PAGE, Page, damaged,
    format::{Entry, Index},
    xor,
};
use crate::{
    lazy::{LayerFile, Lazy},
    memo::Memo,
};

const FRAME: usize = FRAME_PAGES * PAGE;

type FileId = (u64, u64);
/// An open file keeps its inode from being used again.
static OPEN: LazyLock<Mutex<HashMap<FileId, Weak<Base>>>> = LazyLock::new(Mutex::default);
/// Decoded frames, by the serial number of their file and their own.
type Frames = Memo<(u64, usize), Arc<Vec<u8>>>;
static FRAMES: LazyLock<Frames> = LazyLock::new(|| Memo::new(16 << 20));

type LazyFor = dyn Fn(&Path) -> io::Result<Lazy> + Send + Sync;

/// Gives what reads a base that has become a pointer. It is asked only then.
#[derive(Clone)]
pub struct Remotes(Arc<LazyFor>);

impl Remotes {
    pub fn new(lazy: impl Fn(&Path) -> io::Result<Lazy> + Send + Sync + 'static) -> Self {
        Self(Arc::new(lazy))
    }

    /// For a reader that fetches nothing.
    pub fn none() -> Self {
        Self::new(|path| Err(io::Error::other(format!("{} only points to a remote layer", path.display()))))
    }
}

impl From<Lazy> for Remotes {
    fn from(lazy: Lazy) -> Self {
        Self::new(move |_| Ok(lazy.clone()))
    }
}

/// A file whose pages can be referred to.
pub(super) enum Base {
    /// What is inside any tar and ZFile.
    Plain(Box<dyn Source>),
    Packed(Contents),
}

pub(super) struct Contents {
    path: PathBuf,
    file: File,
    serial: u64,
    pub(super) index: Index,
    /// Each is opened when a page first needs it.
    bases: Vec<OnceLock<Arc<Base>>>,
    remotes: Remotes,
}

impl Base {
    pub(super) fn open(layer: LayerFile, remotes: &Remotes) -> io::Result<Arc<Self>> {
        let id = layer.file.metadata().map(|it| (it.dev(), it.ino()))?;
        if let Some(open) = OPEN.lock().get(&id).and_then(Weak::upgrade) {
            return Ok(open);
        }
        let LayerFile { path, file, pointer, is_packed } = layer;
        let plain = |source: Result<_, _>| source.map(Self::Plain).map_err(io::Error::other);
        let base = Arc::new(match pointer {
            Some(pointer) => plain(aenv_overlaybd::unwrap(&path, remotes.0(&path)?.remote(pointer, file)))?,
            None if is_packed => Self::Packed(Contents::open(&path, file, remotes.clone())?),
            None => plain(aenv_overlaybd::unwrap(&path, file))?,
        });
        let mut open = OPEN.lock();
        if open.len() == open.capacity() {
            open.retain(|_, it| it.strong_count() > 0);
            // Otherwise a map that stays nearly full would be swept at every call.
            let live = open.len();
            open.reserve(live);
        }
        open.insert(id, Arc::downgrade(&base));
        Ok(base)
    }

    /// Reads a page through at most `depth` further bases.
    pub(super) fn page(&self, number: u32, page: &mut Page, depth: u8, wait: Wait) -> io::Result<()> {
        match self {
            Self::Plain(source) => wait.read(&**source, page, u64::from(number) * PAGE as u64),
            Self::Packed(contents) => contents.page(number, page, depth, wait),
        }
    }

    pub(super) fn entry(&self, number: u32) -> Option<Entry> {
        if let Self::Packed(contents) = self { contents.index.entry(number) } else { None }
    }
}

impl Source for Base {
    fn size(&self) -> io::Result<u64> {
        match self {
            Self::Plain(source) => source.size(),
            Self::Packed(contents) => Ok(contents.index.size),
        }
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Plain(source) => source.read_into(buf, offset),
            Self::Packed(contents) => contents.read(buf, offset, Wait::Yes),
        }
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        match self {
            Self::Plain(source) => source.try_read_into(buf, offset),
            Self::Packed(contents) => contents.read(buf, offset, Wait::No).is_ok(),
        }
    }
}

impl Contents {
    fn open(path: &Path, file: File, remotes: Remotes) -> io::Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (index, serial) = (Index::read(path, &file)?, SERIAL.fetch_add(1, Ordering::Relaxed));
        let bases = index.bases.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { path: path.into(), file, serial, index, bases, remotes })
    }

    fn read(&self, mut buf: &mut [u8], mut offset: u64, wait: Wait) -> io::Result<()> {
        if offset.checked_add(buf.len() as u64).is_none_or(|end| end > self.index.size) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut page = [0; PAGE];
        while !buf.is_empty() {
            let number = u32::try_from(offset / PAGE as u64).map_err(io::Error::other)?;
            self.page(number, &mut page, DEEPEST, wait)?;
            let wanted = &page[usize::try_from(offset % PAGE as u64).map_err(io::Error::other)?..];
            let (now, rest) = buf.split_at_mut(wanted.len().min(buf.len()));
            now.copy_from_slice(&wanted[..now.len()]);
            (offset, buf) = (offset + now.len() as u64, rest);
        }
        Ok(())
    }

    fn page(&self, number: u32, page: &mut Page, depth: u8, wait: Wait) -> io::Result<()> {
        let damaged = |problem| damaged(&self.path, format_args!("page {number} {problem}"));
        let entry = self.index.entry(number).ok_or_else(|| damaged("is past its end"))?;
        match entry.base {
            Some((base, theirs)) => {
                let depth = depth.checked_sub(1).ok_or_else(|| damaged("goes through too many bases"))?;
                self.base(base.into(), wait)?.page(theirs, page, depth, wait)?;
            }
            None if entry.stored.is_none() => page.fill(0),
            None => {}
        }
        if let Some(stored) = entry.stored {
            let frame = self.frame(stored as usize / FRAME_PAGES, wait)?;
            let stored = frame.as_chunks().0.get(stored as usize % FRAME_PAGES);
            let stored = stored.ok_or_else(|| damaged("is past the end of its frame"))?;
            if entry.base.is_some() { xor(page, stored) } else { *page = *stored }
        }
        if crc32c::crc32c(page) != entry.crc {
            return Err(damaged("fails its checksum, here or in a base"));
        }
        Ok(())
    }

    fn base(&self, place: usize, wait: Wait) -> io::Result<&Base> {
        let slot = self.bases.get(place).ok_or_else(|| damaged(&self.path, "a page has an unknown base"))?;
        if let Some(base) = slot.get() {
            return Ok(base);
        } else if wait == Wait::No {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let file = LayerFile::open(&self.path.with_file_name(&self.index.bases[place]));
        let base = Base::open(file.map_err(io::Error::other)?, &self.remotes)?;
        Ok(slot.get_or_init(|| base))
    }

    fn frame(&self, number: usize, wait: Wait) -> io::Result<Arc<Vec<u8>>> {
        thread_local! {
            static ZSTD: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
        }
        if let Some(frame) = FRAMES.get(&(self.serial, number)) {
            return Ok(frame);
        }
        let damaged = |problem| damaged(&self.path, format_args!("frame {number} {problem}"));
        let Some(&[start, end]) = self.index.frames.get(number..number + 2) else {
            return Err(damaged("is past its end"));
        };
        let len = usize::try_from(end - start).ok().filter(|len| *len <= 2 * FRAME);
        let (mut stored, mut frame) =
            (vec![0; len.ok_or_else(|| damaged("is too long"))?], Vec::with_capacity(FRAME));
        wait.read(&self.file, &mut stored, start)?;
        ZSTD.with_borrow_mut(|it| it.decompress_to_buffer(&stored, &mut frame))
            .map_err(|_| damaged("does not decompress"))?;
        let frame = Arc::new(frame);
        FRAMES.insert((self.serial, number), frame.clone(), FRAME as u64);
        Ok(frame)
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        FRAMES.remove_if(|(serial, _)| *serial == self.serial, FRAME as u64);
    }
}

/// A packed file, which reads as the file that it was made from.
#[derive(Clone)]
pub struct Packed(Arc<Base>);

impl Packed {
    /// `file` is packed, and its bases are beside `path`.
    pub fn open(path: &Path, file: File, remotes: Remotes) -> io::Result<Self> {
        Base::open(LayerFile { path: path.into(), file, pointer: None, is_packed: true }, &remotes).map(Self)
    }

    /// Like [`Packed::open`], but shares nothing with those who have the file open already.
    pub(super) fn open_alone(path: &Path, file: File, remotes: Remotes) -> io::Result<Self> {
        Contents::open(path, file, remotes).map(|it| Self(Arc::new(Base::Packed(it))))
    }

    /// The names of the files that it refers to.
    pub fn bases(&self) -> &[String] {
        if let Base::Packed(contents) = &*self.0 { &contents.index.bases } else { &[] }
    }

    /// Reads it from its start.
    pub fn reader(&self) -> impl Read + use<> {
        Reader(self.clone(), 0)
    }
}

impl Source for Packed {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_into(buf, offset)
    }

    fn try_read_into(&self, buf: &mut [u8], offset: u64) -> bool {
        self.0.try_read_into(buf, offset)
    }
}

struct Reader(Packed, u64);

impl Read for Reader {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = usize::try_from(self.0.size()? - self.1).map_or(buf.len(), |left| left.min(buf.len()));
        self.0.read_into(&mut buf[..len], self.1)?;
        self.1 += len as u64;
        Ok(len)
    }
}
