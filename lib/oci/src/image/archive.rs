//! The files of an image's archive, read in place. Nothing is ever unpacked under their names.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use tar::EntryType;

use super::{
    PullError,
    error::Cause,
    resolve::{Blob, LARGEST_BLOB},
    stream::{Compression, Hashing},
};
use crate::Digest;

/// The tar crate holds a long name in memory, however long. This also bounds the count of files.
const MOST_HEADER_BYTES: u64 = 64 << 20;
const MOST_LINKS: usize = 8;

/// A run of bytes in a file.
pub struct Member {
    file: Arc<File>,
    offset: u64,
    pub(super) left: u64,
}

impl Member {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { left: file.metadata()?.len(), file: Arc::new(file), offset: 0 })
    }

    pub(super) fn compression(&self) -> io::Result<Compression> {
        let mut start = Vec::new();
        Self { file: self.file.clone(), ..*self }.take(8).read_to_end(&mut start)?;
        Compression::of(&start).map_err(io::Error::other)
    }
}

impl Read for Member {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let most = buf.len().min(self.left.try_into().unwrap_or(usize::MAX));
        let len = self.file.read_at(&mut buf[..most], self.offset)?;
        self.offset += len as u64;
        self.left -= len as u64;
        Ok(len)
    }
}

enum Node {
    File { offset: u64, len: u64 },
    Link(String),
}

/// An OCI layout or a tar file, whose files are read where they are.
pub struct Archive {
    pub(super) path: PathBuf,
    /// Absent if `path` is a directory.
    tar: Option<(Arc<File>, HashMap<String, Node>)>,
}

impl Archive {
    /// A compressed archive is decompressed to a nameless file in `scratch`.
    pub(super) fn open(path: &Path, scratch: &Path) -> Result<Self, PullError> {
        if path.is_dir() {
            return Ok(Self { path: path.into(), tar: None });
        }
        let invalid = |error: io::Error| PullError::invalid(path.display(), error);
        let whole = open_regular(path).map_err(|error| Cause::OpenArchive { path: path.into(), error })?;
        let file = match whole.compression().map_err(invalid)? {
            Compression::None => whole.file,
            compression => {
                let mut input = Hashing::new(compression.decode(whole).map_err(invalid)?, |_| ());
                let copied = tempfile::tempfile_in(scratch).and_then(|file| {
                    let mut output = BufWriter::with_capacity(1 << 20, &file);
                    io::copy(&mut (&mut input).take(LARGEST_BLOB), &mut output)?;
                    output.flush()?;
                    drop(output);
                    Ok(file)
                });
                if let Some(failure) = input.failure {
                    return Err(PullError::invalid(path.display(), format!("it is damaged: {failure}")));
                }
                Arc::new(copied.map_err(PullError::disk("write in", scratch))?)
            }
        };
        let nodes = list(&file).map_err(|error| {
            let error: String = error.to_string().chars().filter(|c| !c.is_control()).collect();
            PullError::invalid(path.display(), format!("it is not a whole tar archive: {error}"))
        })?;
        Ok(Self { path: path.into(), tar: Some((file, nodes)) })
    }

    pub(super) fn blob_name(digest: Digest) -> String {
        format!("blobs/sha256/{}", digest.hex())
    }

    /// Opens a layer's blob, which its reader has to check.
    pub fn blob(&self, blob: &Blob) -> Result<Member, PullError> {
        self.member(&blob.member.clone().unwrap_or_else(|| Self::blob_name(blob.digest)))
    }

    pub(super) fn member(&self, name: &str) -> Result<Member, PullError> {
        let missing = || PullError::invalid(self.path.display(), format!("it lacks the file {name:?}"));
        self.find(name)?.ok_or_else(missing)
    }

    pub(super) fn find(&self, name: &str) -> Result<Option<Member>, PullError> {
        let Some(mut name) = normalize(name) else { return Ok(None) };
        let Some((file, nodes)) = &self.tar else {
            let path = self.path.join(name);
            return match open_regular(&path) {
                Ok(member) => Ok(Some(member)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(Cause::OpenArchive { path, error }.into()),
            };
        };
        for _ in 0..=MOST_LINKS {
            match nodes.get(&name) {
                Some(&Node::File { offset, len }) => {
                    return Ok(Some(Member { file: file.clone(), offset, left: len }));
                }
                Some(Node::Link(target)) => name.clone_from(target),
                None => break,
            }
        }
        Ok(None)
    }

    pub(super) fn read(&self, name: &str, limit: usize) -> Result<Bytes, PullError> {
        let invalid =
            |problem: String| PullError::invalid(self.path.display(), format!("{name:?} {problem}"));
        let (mut member, mut bytes) = (self.member(name)?, Vec::new());
        if member.left > limit as u64 {
            return Err(invalid(format!("is larger than {} MiB", limit >> 20)));
        }
        member.read_to_end(&mut bytes).map_err(|error| invalid(format!("cannot be read: {error}")))?;
        Ok(bytes.into())
    }

    pub(super) fn small_blob(&self, digest: Digest, limit: usize) -> Result<Bytes, PullError> {
        let bytes = self.read(&Self::blob_name(digest), limit)?;
        if Digest::of(&bytes) != digest {
            return Err(PullError::invalid(self.path.display(), format!("its blob {digest} is damaged")));
        }
        Ok(bytes)
    }
}

/// Opening a FIFO would wait for ever.
fn open_regular(path: &Path) -> io::Result<Member> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Member::whole(File::open(path)?)
}

/// `name` without `.` and `..`, unless it leaves the archive.
fn normalize(name: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in name.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            part => parts.push(part),
        }
    }
    Some(parts.join("/"))
}

fn list(mut file: &File) -> io::Result<HashMap<String, Node>> {
    let end = file.metadata()?.len();
    file.rewind()?;
    let mut archive = tar::Archive::new(Headers { file, left: MOST_HEADER_BYTES });
    let mut nodes = HashMap::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let Some(name) = normalize(&String::from_utf8_lossy(&entry.path_bytes())) else { continue };
        let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
        let node = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous => {
                let (offset, len) = (entry.raw_file_position(), entry.size());
                if offset.saturating_add(len) > end {
                    return Err(io::Error::other(format!("it ends in the middle of {name:?}")));
                }
                Some(Node::File { offset, len })
            }
            EntryType::Symlink if !target.starts_with('/') => {
                normalize(&format!("{name}/../{target}")).map(Node::Link)
            }
            EntryType::Symlink | EntryType::Link => normalize(&target).map(Node::Link),
            _ => None,
        };
        nodes.extend(node.map(|node| (name, node)));
    }
    Ok(nodes)
}

/// Bounds what is read while listing, which seeks past the files' contents.
struct Headers<'a> {
    file: &'a File,
    left: u64,
}

impl Read for Headers<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(buf)?;
        let left = self.left.checked_sub(len as u64);
        self.left = left.ok_or_else(|| io::Error::other("its headers take more than 64 MiB"))?;
        Ok(len)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
