//! A packed file: a captured layer without the pages that other layers, its *bases*, already have.
//!
//! It stands where the layer would, and reads as the same file, byte for byte. Each 4 KiB page of
//! that file is the XOR of a page that is stored here, compressed, and a page of a base. Either may
//! be absent, so a page can be zeros, new, a copy, or a difference from its last version.
//!
//! A base is a file in the same directory, and a reference names a page of what that file reads as.
//! So it holds whether the base is plain, packed or a pointer. Keeping the bases is up to the caller.
//! Every page is checked as it is read, so a base that is missing or is another file gives an error.

mod format;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod reader;
#[cfg(test)]
mod tests;
mod uncached;
mod writer;

use std::{fs::File, io, path::Path};

pub use self::{
    format::unpacked_size,
    reader::{Packed, Remotes},
    writer::{Bases, Packer, read_packed},
};

const PAGE: usize = 4096;
type Page = [u8; PAGE];
static ZEROS: Page = [0; PAGE];

/// The most bases that the read of one page passes through.
const DEEPEST: u8 = 4;
/// How many stored pages are compressed together.
const FRAME_PAGES: usize = 16;
/// A larger file stays plain. This bounds the memory that an index takes, to write or to read.
const LARGEST: u64 = 16 << 30;
/// Registers and devices, which are all that is read whole, take far less.
const LARGEST_WHOLE: u64 = 16 << 20;

/// Like [`std::fs::read`], for a small file that may be packed on no bases, such as a VMM's state.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    match unpacked_size(&file)? {
        None => io::Read::read_to_end(&mut file, &mut bytes).map(|_| bytes),
        Some(size) => {
            let packed = Packed::open(path, file, Remotes::none())?;
            if size > LARGEST_WHOLE || !packed.bases().is_empty() {
                return Err(damaged(path, "it is too large, or has bases"));
            }
            io::Read::read_to_end(&mut packed.reader(), &mut bytes).map(|_| bytes)
        }
    }
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the packed file {} is damaged: {problem}", path.display()),
    )
}

fn xor(page: &mut Page, other: &Page) {
    for (word, other) in page.as_chunks_mut::<16>().0.iter_mut().zip(other.as_chunks::<16>().0) {
        *word = (u128::from_ne_bytes(*word) ^ u128::from_ne_bytes(*other)).to_ne_bytes();
    }
}
