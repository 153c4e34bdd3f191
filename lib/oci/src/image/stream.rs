//! Readers that decompress, and that hash what passes through them.

use std::io::{self, BufReader, Read};

use sha2::{Digest as _, Sha256};

use crate::Digest;

const BUFFER: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Goes by the first bytes, since media types are often wrong.
    pub(super) fn of(start: &[u8]) -> Result<Self, &'static str> {
        match start {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Err("it is compressed with xz: use gzip or zstd"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
                Err("it is compressed with bzip2: use gzip or zstd")
            }
            _ => Ok(Self::None),
        }
    }

    pub(super) fn decode<'a>(self, input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        let input = BufReader::with_capacity(BUFFER, input);
        Ok(match self {
            Self::None => Box::new(input),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
        })
    }
}

/// Hashes what is read, and keeps the first failure, which its reader may report as anything.
pub struct Hashing<R, F> {
    input: R,
    hasher: Sha256,
    count: u64,
    progress: F,
    pub(super) failure: Option<String>,
}

impl<R: Read, F: FnMut(u64)> Hashing<R, F> {
    /// `progress` is told how many bytes have passed.
    pub fn new(input: R, progress: F) -> Self {
        Self { input, hasher: Sha256::new(), count: 0, progress, failure: None }
    }

    /// The digest of the whole input, of which no more than `rest` bytes may be unread.
    pub fn finish(mut self, rest: u64) -> io::Result<Digest> {
        if io::copy(&mut (&mut self).take(rest.saturating_add(1)), &mut io::sink())? > rest {
            return Err(io::Error::other(format!("more than {rest} bytes follow its end")));
        }
        Ok(self.hasher.into())
    }
}

impl<R: Read, F: FnMut(u64)> Read for Hashing<R, F> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buf).inspect_err(|error| {
            self.failure.get_or_insert_with(|| error.to_string());
        })?;
        self.hasher.update(&buf[..len]);
        self.count += len as u64;
        (self.progress)(self.count);
        Ok(len)
    }
}
