//! Reads a tar stream as Go's `archive/tar` does, which is what writes and reads most images.
//!
//! The `tar` crate does not serve here: it reads extension headers without a bound, splits PAX
//! records at the newlines that binary attributes contain, and knows no PAX sparse files.

mod header;
mod pax;
mod sparse;

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::Range;

use self::header::{Header, RECORD, until_nul};
use self::pax::Pax;
use super::error::{ConvertError, Result, refused, within};
use super::ext4::{Attributes, Kind, Time};
use super::limits;

/// What an entry creates.
pub(super) enum Content {
    /// The archive holds the bytes of `regions`, in order. The rest of the file is zeros.
    File {
        size: u64,
        regions: Vec<Range<u64>>,
    },
    Directory,
    HardLink(Vec<u8>),
    Symlink(Vec<u8>),
    /// A device or a FIFO, with its major and minor numbers.
    Node(Kind, u64, u64),
}

pub(super) struct Entry {
    pub(super) path: Vec<u8>,
    pub(super) content: Content,
    pub(super) attributes: Attributes,
}

/// What the headers before an entry say about it.
#[derive(Default)]
struct Extensions {
    pax: Pax,
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
}

pub(super) struct Archive<R> {
    reader: BufReader<R>,
    position: u64,
    /// Where the current entry's data ends.
    data_end: u64,
    headers: u64,
}

impl<R: Read> Archive<R> {
    pub(super) fn new(reader: R) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, reader), position: 0, data_end: 0, headers: 0 }
    }

    /// Skips what is left of the current entry, and reads the headers of the next.
    pub(super) fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        let mut extended = false;
        while let Some(header) = self.next_header()? {
            match header.flag() {
                b'x' => extensions.pax = Pax::parse(&self.read_extension(&header)?)?,
                b'L' => extensions.path = Some(until_nul(&self.read_extension(&header)?).to_vec()),
                b'K' => extensions.link = Some(until_nul(&self.read_extension(&header)?).to_vec()),
                b'g' => Pax::parse(&self.read_extension(&header)?)?.check_global()?,
                _ => {
                    let Extensions { pax, path, link } = extensions;
                    let path = (pax.get("GNU.sparse.name").map(<[u8]>::to_vec))
                        .or(path.filter(|path| !path.is_empty()))
                        .or_else(|| pax.get("path").map(<[u8]>::to_vec))
                        .unwrap_or_else(|| header.path());
                    let entry = self.describe(&header, &pax, &path, link);
                    return entry.map(Some).map_err(|error| error.at(&path));
                }
            }
            extended |= header.flag() != b'g';
            self.count_header()?;
        }
        if extended {
            return Err(self.cut_short());
        }
        // Reading on lets the caller's decompressor and hasher see the end of their input.
        if self.skip(limits::TRAILER + 1)? > limits::TRAILER {
            return Err(refused(format!("more than {} bytes follow its end marker", limits::TRAILER)));
        }
        Ok(None)
    }

    /// Fills `buf` from the current entry's data.
    pub(super) fn read_data(&mut self, buf: &mut [u8]) -> Result<()> {
        if self.position + buf.len() as u64 > self.data_end {
            return Err(refused("its sparse map is longer than its data"));
        }
        if self.fill(buf)? < buf.len() { Err(self.cut_short()) } else { Ok(()) }
    }

    fn describe(&mut self, header: &Header, pax: &Pax, path: &[u8], link: Option<Vec<u8>>) -> Result<Entry> {
        self.count_header()?;
        let link = || {
            (link.filter(|link| !link.is_empty()))
                .or_else(|| pax.get("linkpath").map(<[u8]>::to_vec))
                .unwrap_or_else(|| header.link())
        };
        let number = |key, field| pax.number(key)?.map_or_else(|| header.unsigned(field), Ok);
        let (major, minor) = (|| header.unsigned(header::MAJOR), || header.unsigned(header::MINOR));
        // Only files have data, whatever size the others state.
        let content = match header.flag() {
            0 if path.ends_with(b"/") => Content::Directory,
            0 | b'0' | b'7' | b'S' => self.describe_file(header, pax, number("size", header::SIZE)?)?,
            b'1' => Content::HardLink(link()),
            b'2' => Content::Symlink(link()),
            b'3' => Content::Node(Kind::Char, major()?, minor()?),
            b'4' => Content::Node(Kind::Block, major()?, minor()?),
            b'5' => Content::Directory,
            b'6' => Content::Node(Kind::Fifo, 0, 0),
            flag => return Err(refused(format!("its type '{}' is not supported", flag.escape_ascii()))),
        };
        let modified = match pax.time("mtime")? {
            Some(time) => time,
            None => Time { seconds: header.signed(header::MTIME)?, nanoseconds: 0 },
        };
        let attributes = Attributes {
            permissions: header.unsigned(header::MODE)? & 0o7777,
            owner: number("uid", header::UID)?,
            group: number("gid", header::GID)?,
            modified,
            accessed: pax.time("atime")?.unwrap_or(modified),
            extended: pax.extended_attributes().collect::<BTreeMap<_, _>>(),
        };
        Ok(Entry { path: path.to_vec(), content, attributes })
    }

    /// Returns `None` at the end marker, and where the stream ends without one.
    fn next_header(&mut self) -> Result<Option<Header>> {
        let unread = self.data_end.saturating_sub(self.position);
        if self.skip(unread)? < unread {
            return Err(self.cut_short());
        }
        // Some tools end the stream right after the last file's data, without its padding.
        self.skip(self.position.next_multiple_of(RECORD as u64) - self.position)?;
        let start = self.position;
        let Some(record) = self.next_record()? else {
            return Ok(None);
        };
        if record == [0; RECORD] && self.next_record()?.is_none_or(|next| next == [0; RECORD]) {
            return Ok(None);
        }
        let header = Header::parse(record);
        header.map(Some).ok_or_else(|| refused(format!("there is no valid tar header at offset {start}")))
    }

    fn next_record(&mut self) -> Result<Option<[u8; RECORD]>> {
        let mut record = [0; RECORD];
        match self.fill(&mut record)? {
            0 => Ok(None),
            RECORD => Ok(Some(record)),
            _ => Err(self.cut_short()),
        }
    }

    fn read_extension(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = within("an extended header", header.unsigned(header::SIZE)?, limits::HEADER)?;
        self.data_end = self.position + size;
        let mut bytes = vec![0; usize::try_from(size).expect("it is within the limit")];
        self.read_data(&mut bytes)?;
        Ok(bytes)
    }

    fn count_header(&mut self) -> Result<()> {
        self.headers += 1;
        // An entry may come with a PAX header, a long name and a long link.
        if self.headers > 4 * limits::ENTRIES {
            return Err(refused(format!("the archive has more than {} headers", 4 * limits::ENTRIES)));
        }
        Ok(())
    }

    fn fill(&mut self, buf: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buf.len() {
            match self.reader.read(&mut buf[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(ConvertError::Read(cause)),
            }
        }
        self.position += filled as u64;
        Ok(filled)
    }

    fn skip(&mut self, len: u64) -> Result<u64> {
        if len == 0 {
            return Ok(0);
        }
        let skipped = io::copy(&mut (&mut self.reader).take(len), &mut io::sink());
        skipped.inspect(|skipped| self.position += skipped).map_err(ConvertError::Read)
    }

    fn cut_short(&self) -> ConvertError {
        refused(format!("the archive is cut short at offset {}", self.position))
    }
}
