//! The bytes of a packed file: a header, zstd frames of stored pages, and the index in one more frame.
//!
//! | In the header, at | Holds, little-endian |
//! |---|---|
//! | 0 | [`MAGIC`] |
//! | 12 | `u32`: the version |
//! | 16 | `u64`: the size of the file that it reads as |
//! | 24 | `u64`: where the index begins. It ends with the file |
//! | 32 | `u32`: how many frames of pages there are |
//! | 36 | `u32`: how long the list of bases is |
//! | 40 | `u32`: CRC-32C of the bytes above, and then of the compressed index |
//!
//! The index is the bases' names, each with a line feed, then where each frame ends, as a `u64`, and
//! then an [`Entry`] for each page. The entries' first bytes come first, then their second bytes, and
//! so on, which compresses much better.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use super::{LARGEST, PAGE, damaged};

const MAGIC: &[u8; 12] = b"aenv-packed\n";
const VERSION: u32 = 1;
pub(super) const HEADER_LEN: usize = 44;
const LONGEST_NAMES: usize = 1 << 20;
const ENTRY_LEN: usize = 15;
pub(super) const LEVEL: i32 = 6;

/// A page of a base: its place in the list of bases, and the page's number there.
pub(super) type Reference = (u16, u32);

/// What one page is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Entry {
    /// CRC-32C of the page itself.
    pub(super) crc: u32,
    /// Which of the stored pages.
    pub(super) stored: Option<u32>,
    pub(super) base: Option<Reference>,
    /// How many bases a read of it passes through.
    pub(super) depth: u8,
}

impl Entry {
    fn encode(self) -> [u8; ENTRY_LEN] {
        let (base, page) = self.base.map_or((0, 0), |(base, page)| (base + 1, page));
        let mut bytes = [self.depth; ENTRY_LEN];
        bytes[..4].copy_from_slice(&self.crc.to_le_bytes());
        bytes[4..8].copy_from_slice(&self.stored.map_or(0, |it| it + 1).to_le_bytes());
        bytes[8..10].copy_from_slice(&base.to_le_bytes());
        bytes[10..14].copy_from_slice(&page.to_le_bytes());
        bytes
    }

    fn decode(bytes: [u8; ENTRY_LEN]) -> Self {
        let base = u16::from_le_bytes(field(&bytes, 8)).checked_sub(1);
        Self {
            crc: u32::from_le_bytes(field(&bytes, 0)),
            stored: u32::from_le_bytes(field(&bytes, 4)).checked_sub(1),
            base: base.map(|base| (base, u32::from_le_bytes(field(&bytes, 10)))),
            depth: bytes[14],
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the field is inside the structure")
}

/// The size of what `file` reads as, if it is packed.
pub fn unpacked_size(file: &File) -> io::Result<Option<u64>> {
    let mut start = [0; 24];
    match file.read_exact_at(&mut start, 0) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        read => read.map(|()| start.starts_with(MAGIC).then(|| u64::from_le_bytes(field(&start, 16)))),
    }
}

pub(super) struct Index {
    pub(super) size: u64,
    pub(super) bases: Vec<String>,
    /// Where each frame begins, and then where the last one ends.
    pub(super) frames: Vec<u64>,
    /// As they are stored. One is checked when it is used, so opening costs nothing for each.
    entries: Vec<u8>,
}

impl Index {
    pub(super) fn new(size: u64, bases: Vec<String>, frames: Vec<u64>, list: &[Entry]) -> Self {
        let mut entries = vec![0; list.len() * ENTRY_LEN];
        for (page, entry) in list.iter().enumerate() {
            for (byte, value) in entry.encode().into_iter().enumerate() {
                entries[byte * list.len() + page] = value;
            }
        }
        Self { size, bases, frames, entries }
    }

    pub(super) fn entry(&self, page: u32) -> Option<Entry> {
        let (page, pages) = (page as usize, self.entries.len() / ENTRY_LEN);
        (page < pages).then(|| Entry::decode(std::array::from_fn(|byte| self.entries[byte * pages + page])))
    }

    /// Completes a file that has its frames.
    pub(super) fn write(&self, file: &File) -> io::Result<()> {
        let mut plain = String::from_iter(self.bases.iter().flat_map(|name| [name, "\n"])).into_bytes();
        let counts = [self.frames.len() - 1, plain.len()].map(u32::try_from);
        let [Ok(frames), Ok(names)] = counts else { return Err(io::ErrorKind::FileTooLarge.into()) };
        plain.extend(self.frames[1..].iter().flat_map(|end| end.to_le_bytes()));
        plain.extend_from_slice(&self.entries);
        let at = *self.frames.last().expect("the first frame has a place");
        let compressed = zstd::bulk::compress(&plain, LEVEL)?;
        let mut header = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        header.extend([self.size, at].into_iter().flat_map(u64::to_le_bytes));
        header.extend([frames, names].into_iter().flat_map(u32::to_le_bytes));
        header.extend(crc32c::crc32c_append(crc32c::crc32c(&header), &compressed).to_le_bytes());
        file.write_all_at(&compressed, at).and_then(|()| file.write_all_at(&header, 0))
    }

    pub(super) fn read(path: &Path, file: &File) -> io::Result<Self> {
        let (mut header, len) = ([0; HEADER_LEN], file.metadata()?.len());
        if len < HEADER_LEN as u64 {
            return Err(damaged(path, "it is cut short"));
        }
        file.read_exact_at(&mut header, 0)?;
        let word = |at| u32::from_le_bytes(field(&header, at));
        if word(12) > VERSION {
            let newer = format!("{} is a packed file of version {}: upgrade aenv", path.display(), word(12));
            return Err(io::Error::other(newer));
        }
        let [size, at] = [16, 24].map(|at| u64::from_le_bytes(field(&header, at)));
        let pages =
            u32::try_from(size.div_ceil(PAGE as u64)).map_err(|_| damaged(path, "its size is absurd"))?;
        let (names, frames) = (word(36) as usize, word(32) as usize);
        let expected = names + frames * 8 + pages as usize * ENTRY_LEN;
        if size > LARGEST || frames > pages as usize || names > LONGEST_NAMES {
            return Err(damaged(path, "its index is too large"));
        }
        let stored = len.checked_sub(at).and_then(|it| usize::try_from(it).ok());
        let stored = stored.filter(|it| *it <= zstd::zstd_safe::compress_bound(expected));
        let mut compressed = vec![0; stored.ok_or_else(|| damaged(path, "its index is not at its end"))?];
        file.read_exact_at(&mut compressed, at)?;
        if crc32c::crc32c_append(crc32c::crc32c(&header[..40]), &compressed) != word(40) {
            return Err(damaged(path, "its index fails its checksum"));
        }
        let mut plain = Vec::new();
        let decoded =
            zstd::Decoder::with_buffer(&compressed[..])?.take(expected as u64 + 1).read_to_end(&mut plain);
        if decoded.ok() != Some(expected) {
            return Err(damaged(path, "its index does not decompress to its size"));
        }

        let entries = plain.split_off(names + frames * 8);
        let ends = plain[names..].as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let frames = Vec::from_iter([HEADER_LEN as u64].into_iter().chain(ends));
        if !frames.is_sorted() || frames.last() != Some(&at) {
            return Err(damaged(path, "its frames are out of order"));
        }
        let bases = Vec::from_iter(String::from_utf8_lossy(&plain[..names]).lines().map(String::from));
        if !bases.iter().all(|name| is_base_name(name)) {
            return Err(damaged(path, "it names a base outside its directory"));
        }
        Ok(Self { size, bases, frames, entries })
    }
}

pub(super) fn is_base_name(name: &str) -> bool {
    name.starts_with(|it: char| it.is_ascii_alphanumeric())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '.')
}
