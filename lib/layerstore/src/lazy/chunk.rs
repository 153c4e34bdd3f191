//! One cached chunk: its name, and its file.
//!
//! The file `BLOB-INDEX` holds the chunk, and then a little-endian CRC-32C for each 4 KiB page of
//! it, so that a read checks only the pages that it needs. Each CRC also covers the name and the
//! page's number. A file that is torn, damaged or under another's name therefore fails its check,
//! and needs neither a sync nor a temporary name.

use std::{fs::File, io, os::unix::fs::FileExt};

use sha2::{Digest as _, Sha256};

use crate::{Pointer, pointer::Origin};

pub(super) const PAGE: usize = 4096;
const CRC_LEN: usize = 4;

/// Names a blob in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct BlobKey([u8; 16]);

impl BlobKey {
    /// A chunk cannot be checked against its blob's digest, so it is only as good as its origin.
    /// Blobs with one digest share chunks within a registry, and never between two: one registry
    /// cannot put its bytes into another's images.
    pub(super) fn of(pointer: &Pointer) -> Self {
        let host = match &pointer.origin {
            Origin::Registry(repository) => repository.split('/').next().unwrap_or_default(),
            Origin::Repository => "/",
        };
        let name = format!("{} {} {} {host}", pointer.digest, pointer.size, pointer.chunks.is_some());
        Self(*Sha256::digest(name).first_chunk().expect("SHA-256 is longer"))
    }

    pub(super) fn chunk(self, index: u64) -> Key {
        Key { blob: self, index }
    }
}

/// Names a chunk in the cache. It displays as the name of its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
#[display("{:032x}-{index}", u128::from_be_bytes(blob.0))]
pub(super) struct Key {
    pub(super) blob: BlobKey,
    pub(super) index: u64,
}

impl Key {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (blob, index) = name.split_once('-')?;
        let key = BlobKey(u128::from_str_radix(blob, 16).ok()?.to_be_bytes()).chunk(index.parse().ok()?);
        (key.to_string() == name).then_some(key)
    }

    fn crc(&self, number: usize, page: &[u8]) -> [u8; CRC_LEN] {
        let mut place = [0; 32];
        place[..16].copy_from_slice(&self.blob.0);
        place[16..24].copy_from_slice(&self.index.to_le_bytes());
        place[24..].copy_from_slice(&(number as u64).to_le_bytes());
        crc32c::crc32c_append(crc32c::crc32c(&place), page).to_le_bytes()
    }
}

/// The length of the file for a chunk of `len` bytes.
pub(super) fn file_len(len: usize) -> u64 {
    (len + len.div_ceil(PAGE) * CRC_LEN) as u64
}

pub(super) fn write(file: &File, key: Key, chunk: &[u8]) -> io::Result<()> {
    let crcs: Vec<u8> = chunk.chunks(PAGE).enumerate().flat_map(|(number, it)| key.crc(number, it)).collect();
    file.write_all_at(&[chunk, &crcs].concat(), 0)
}

/// Fills `buf` from offset `at` of a chunk of `len` bytes.
pub(super) fn read(file: &File, key: Key, len: usize, at: usize, buf: &mut [u8]) -> io::Result<()> {
    let (start, end) = (at - at % PAGE, (at + buf.len()).next_multiple_of(PAGE).min(len));
    if end - start != buf.len() {
        let mut pages = vec![0; end - start];
        read(file, key, len, start, &mut pages)?;
        buf.copy_from_slice(&pages[at - start..][..buf.len()]);
        return Ok(());
    }
    let mut crcs = vec![[0; CRC_LEN]; buf.len().div_ceil(PAGE)];
    file.read_exact_at(buf, at as u64)?;
    file.read_exact_at(crcs.as_flattened_mut(), (len + at / PAGE * CRC_LEN) as u64)?;
    match buf.chunks(PAGE).zip(at / PAGE..).map(|(page, number)| key.crc(number, page)).eq(crcs) {
        true => Ok(()),
        false => Err(io::Error::new(io::ErrorKind::InvalidData, "a page fails its checksum")),
    }
}
