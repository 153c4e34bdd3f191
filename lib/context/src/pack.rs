//! A selection as a tar archive. The same files, with the same times, give the same bytes.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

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

impl Selection {
    /// Writes the archive, and gives `out` back.
    pub fn pack<W: Write>(&self, out: W, owners: Owners) -> Result<W, Error> {
        let (mut archive, mut linked) = (Builder::new(out), HashMap::new());
        let mut buffer = vec![0; 2 * LARGEST_ATTRIBUTE];
        for (to, from) in &self.entries {
            let mut append = || {
                let file = from.symlink_metadata()?;
                if file.file_type().is_socket() {
                    return Ok(());
                }
                let mut header = header(&file, owners);
                if file.is_file() && file.nlink() > 1 {
                    match linked.entry((file.dev(), file.ino())) {
                        Entry::Occupied(first) => {
                            header.set_entry_type(EntryType::Link);
                            return archive.append_link(&mut header, to, first.get());
                        }
                        Entry::Vacant(first) => drop(first.insert(to)),
                    }
                }
                let mut records =
                    if owners == Owners::Kept { attributes(from, &mut buffer)? } else { Vec::new() };
                records.extend(self.implied.contains(to).then(|| (IMPLIED.into(), b"1".into())));
                archive.append_pax_extensions(records.iter().map(|(name, value)| (&**name, &**value)))?;
                append_file(&mut archive, header, to, from, &file)
            };
            append().map_err(Error::file("pack", from))?;
        }
        archive.into_inner().map_err(Error::file("pack", Path::new(&self.source)))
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

fn append_file(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    to: &Path,
    from: &Path,
    file: &Metadata,
) -> io::Result<()> {
    let kind = file.file_type();
    if kind.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        let original = from.read_link()?;
        // The crate would tidy a short one, and so drop a `./` or a doubled slash.
        return match header.set_link_name_literal(original.as_os_str().as_encoded_bytes()) {
            Ok(()) => archive.append_data(&mut header, to, io::empty()),
            Err(_) => archive.append_link(&mut header, to, original),
        };
    }
    if kind.is_file() {
        header.set_entry_type(EntryType::Regular);
        header.set_size(file.len());
        let mut contents = File::open(from)?.take(file.len());
        archive.append_data(&mut header, to, &mut contents)?;
        let shrank = || io::Error::other("it shrank as it was read");
        return (contents.limit() == 0).then_some(()).ok_or_else(shrank);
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
    archive.append_data(&mut header, to, io::empty())
}
