//! Files as a tar archive. The same files, with the same times, give the same bytes.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tar::{Builder, EntryType, Header};

use crate::{Error, Selection};

/// The PAX record on a directory that is only on the way to what `--parents` copies.
pub const IMPLIED: &str = "AENV.implied";
/// Linux has no larger attribute, or list of them.
const LARGEST_ATTRIBUTE: usize = 64 << 10;

/// Whose the files in an archive are.
#[derive(Clone, Copy, PartialEq)]
pub enum Owners {
    /// Root's, as a context's are.
    Root,
    /// Their own owners', with their extended attributes, as a stage's are.
    Kept,
}

/// Writes an archive, a file at a time.
pub(crate) struct Packer<W: Write> {
    archive: Builder<W>,
    owners: Owners,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl Selection {
    /// Writes the archive, and gives `out` back.
    pub fn pack<W: Write>(&self, out: W, owners: Owners) -> Result<W, Error> {
        let mut packer = Packer::new(out, owners);
        for (to, from) in &self.entries {
            let file = from.symlink_metadata().map_err(Error::file("pack", from))?;
            packer.append(to, from, &file, self.implied.contains(to)).map_err(Error::file("pack", from))?;
        }
        packer.finish().map_err(Error::file("pack", Path::new(&self.source)))
    }
}

impl<W: Write> Packer<W> {
    pub(crate) fn new(out: W, owners: Owners) -> Self {
        let buffer = vec![0; 2 * LARGEST_ATTRIBUTE];
        Self { archive: Builder::new(out), owners, linked: HashMap::new(), buffer }
    }

    /// Ends the archive, and gives `out` back.
    pub(crate) fn finish(self) -> io::Result<W> {
        self.archive.into_inner()
    }

    pub(crate) fn archive(&mut self) -> &mut Builder<W> {
        &mut self.archive
    }

    /// Adds what is at `from`, which `file` describes, under the name `to`. Tar has no sockets.
    pub(crate) fn append(
        &mut self,
        to: &Path,
        from: &Path,
        file: &Metadata,
        is_implied: bool,
    ) -> io::Result<()> {
        let (kind, mut header) = (file.file_type(), header(file, self.owners));
        if kind.is_socket() {
            return Ok(());
        }
        if kind.is_file() && file.nlink() > 1 {
            match self.linked.entry((file.dev(), file.ino())) {
                Entry::Occupied(first) => {
                    header.set_entry_type(EntryType::Link);
                    return self.archive.append_link(&mut header, to, first.get());
                }
                Entry::Vacant(first) => drop(first.insert(to.into())),
            }
        }
        let mut records =
            if self.owners == Owners::Kept { attributes(from, &mut self.buffer)? } else { Vec::new() };
        records.extend(is_implied.then(|| (IMPLIED.into(), b"1".into())));
        self.archive.append_pax_extensions(records.iter().map(|(name, value)| (&**name, &**value)))?;
        if kind.is_file() {
            return self.append_contents(header, to, from, file.len());
        }
        if kind.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            let original = from.read_link()?;
            // The crate would tidy a short one, and so drop a `./` or a doubled slash.
            return match header.set_link_name_literal(original.as_os_str().as_encoded_bytes()) {
                Ok(()) => self.archive.append_data(&mut header, to, io::empty()),
                Err(_) => self.archive.append_link(&mut header, to, original),
            };
        }
        header.set_entry_type(match kind {
            kind if kind.is_dir() => EntryType::Directory,
            kind if kind.is_fifo() => EntryType::Fifo,
            kind if kind.is_char_device() => EntryType::Char,
            _ => EntryType::Block,
        });
        #[allow(clippy::useless_conversion, reason = "the type is narrower on macOS")]
        let device = file.rdev().try_into().unwrap_or_default();
        header.set_device_major(rustix::fs::major(device))?;
        header.set_device_minor(rustix::fs::minor(device))?;
        self.archive.append_data(&mut header, to, io::empty())
    }

    /// A small file is read before its header is written, since those in `/proc` and `/sys` misstate their size.
    fn append_contents(&mut self, mut header: Header, to: &Path, from: &Path, stated: u64) -> io::Result<()> {
        // It may have become a link or a pipe since it was looked at.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
        let mut file = File::from(rustix::fs::open(from, flags, Mode::empty())?);
        header.set_entry_type(EntryType::Regular);
        let mut read = 0;
        while read < self.buffer.len() {
            let count = file.read(&mut self.buffer[read..])?;
            read += count;
            if count == 0 || (read as u64 == stated && read < self.buffer.len()) {
                header.set_size(read as u64);
                return self.archive.append_data(&mut header, to, &self.buffer[..read]);
            }
        }
        let changed = || io::Error::other("its size changed as it was read");
        let mut rest = file.take(stated.checked_sub(read as u64).ok_or_else(changed)?);
        header.set_size(stated);
        // Zeros make up for what is missing, so that a reader finds the next header.
        let contents = self.buffer.as_slice().chain(&mut rest).chain(io::repeat(0)).take(stated);
        self.archive.append_data(&mut header, to, contents)?;
        (rest.limit() == 0).then_some(()).ok_or_else(changed)
    }
}

fn header(file: &Metadata, owners: Owners) -> Header {
    let (uid, gid) = if owners == Owners::Kept { (file.uid(), file.gid()) } else { (0, 0) };
    let mut header = Header::new_gnu();
    header.set_mode(file.mode() & 0o7777);
    header.set_mtime(file.mtime().try_into().unwrap_or(0));
    header.set_uid(uid.into());
    header.set_gid(gid.into());
    header.set_size(0);
    header
}

fn attributes(from: &Path, buffer: &mut [u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    let (names, value) = buffer.split_at_mut(LARGEST_ATTRIBUTE);
    let length = rustix::fs::llistxattr(from, &mut *names)?;
    let mut records = Vec::new();
    for name in String::from_utf8_lossy(&names[..length]).split_terminator('\0') {
        let length = rustix::fs::lgetxattr(from, name, &mut *value)?;
        records.push((format!("SCHILY.xattr.{name}"), value[..length].to_vec()));
    }
    Ok(records)
}
