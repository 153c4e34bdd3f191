//! Reads an uploaded tar archive as a stream of entries. Nothing of it is unpacked on the host.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use tar::EntryType;
use tokio::sync::mpsc;

const MOST_ENTRIES: usize = 500_000;
const LONGEST_PATH: usize = 4096;
/// The paths are held in memory until the step ends.
const MOST_PATH_BYTES: usize = 64 << 20;
/// The `tar` crate reads a long name or an extended header whole, however long it claims to be.
const LARGEST_HEADERS: u64 = 1 << 20;
const PIECE: u64 = 256 << 10;

pub(super) struct Entry {
    pub(super) path: String,
    pub(super) mode: u32,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Directory,
    /// With its contents. If they end early, an error follows the entry.
    File(mpsc::Receiver<Bytes>),
    Symlink(String),
    /// Another name for an earlier entry.
    HardLink(String),
}

/// Reading stops when the receiver is dropped.
pub(super) fn entries(file: File) -> mpsc::Receiver<io::Result<Entry>> {
    let (sender, entries) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        if let Err(error) = read(file, &sender) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    entries
}

/// A reader that fails once it has given as much as it was last allowed.
struct Rationed<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Rationed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.load(Ordering::Relaxed).checked_sub(count as u64);
        self.1.store(
            left.ok_or_else(|| invalid("an entry's headers are larger than 1 MiB"))?,
            Ordering::Relaxed,
        );
        Ok(count)
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

fn text(bytes: &[u8]) -> io::Result<String> {
    let text = str::from_utf8(bytes).ok().filter(|text| text.len() < LONGEST_PATH && !text.contains('\0'));
    text.map(String::from).ok_or_else(|| {
        let start = String::from_utf8_lossy(&bytes[..bytes.len().min(100)]);
        invalid(format!("the name {start:?} is not UTF-8, or is longer than {LONGEST_PATH} bytes"))
    })
}

fn read(file: File, sender: &mpsc::Sender<io::Result<Entry>>) -> io::Result<()> {
    let mut file = BufReader::new(file);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let plain: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let ration = Arc::new(AtomicU64::new(LARGEST_HEADERS));
    let mut archive = tar::Archive::new(Rationed(plain, ration.clone()));
    let mut path_bytes = 0;
    for (index, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let (path, link) = (text(&entry.path_bytes())?, text(&entry.link_name_bytes().unwrap_or_default())?);
        path_bytes += path.len() + link.len();
        if index == MOST_ENTRIES || path_bytes > MOST_PATH_BYTES {
            return Err(invalid(format!("it has more than {MOST_ENTRIES} entries, or 64 MiB of names")));
        }
        let (mode, mut left) = (entry.header().mode()? & 0o7777, entry.size());
        ration.store(left.saturating_add(LARGEST_HEADERS), Ordering::Relaxed);
        let (pieces, contents) = mpsc::channel(2);
        let kind = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous => Kind::File(contents),
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(link),
            EntryType::Link => Kind::HardLink(link),
            EntryType::XGlobalHeader => continue,
            _ => return Err(invalid(format!("{path:?} is not a file, a directory or a link"))),
        };
        if sender.blocking_send(Ok(Entry { path, mode, kind })).is_err() {
            break;
        }
        while left > 0 && !sender.is_closed() {
            let mut piece = Vec::new();
            if entry.by_ref().take(PIECE).read_to_end(&mut piece)? == 0 {
                return Err(invalid("it ends in the middle of a file"));
            }
            left -= piece.len() as u64;
            // Whoever drops the contents has no use for this entry.
            let _ = pieces.blocking_send(piece.into());
        }
        if sender.is_closed() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    async fn first_error(kind: EntryType, size: u64, data: &[u8]) -> String {
        let mut header = tar::Header::new_gnu();
        header.set_path("a").unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(size);
        header.set_cksum();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[header.as_bytes(), data].concat()).and_then(|()| file.rewind()).unwrap();
        let mut entries = entries(file);
        loop {
            if let Err(error) = entries.recv().await.expect("the archive was accepted") {
                return error.to_string();
            }
        }
    }

    #[tokio::test]
    async fn archive_that_is_cut_short_or_holds_a_device_or_an_endless_name_is_refused() {
        assert!(first_error(EntryType::Regular, 1 << 40, b"short").await.contains("middle of a file"));
        assert!(first_error(EntryType::Char, 0, b"").await.contains("not a file"));
        assert!(first_error(EntryType::GNULongName, 1 << 32, &vec![b'a'; 2 << 20]).await.contains("1 MiB"));
    }
}
