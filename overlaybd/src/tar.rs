//! The tar wrapper that registries keep layers in: one member, perhaps behind a pax header.
//!
//! A general tar reader does not fit: it streams, and here the member is read at random.

use crate::Error;
use crate::blob::Blob;
use crate::extent::in_memory;

const TAR_BLOCK: u64 = 512;
type Header = [u8; 512];

/// The archive's first member, or `blob` itself if it is not an archive.
pub(crate) fn unwrap(blob: Blob) -> Result<Blob, Error> {
    let first: Header = blob.read_array(0)?;
    // A layer's free-text field covers the place of tar's magic, so its own magic comes first.
    if first.starts_with(b"LSMT\0\x01") || &first[257..262] != b"ustar" {
        return Ok(blob);
    }
    let size = member_size(&blob, &first, 0)?;
    if first[156] != b'x' {
        return blob.narrow(TAR_BLOCK, size);
    }
    if size > TAR_BLOCK {
        return Err(blob.damaged(124, "the pax header is longer than one block"));
    }
    let pax: Header = blob.read_array(TAR_BLOCK)?;
    let second: Header = blob.read_array(2 * TAR_BLOCK)?;
    let plain_size = member_size(&blob, &second, 2 * TAR_BLOCK)?;
    let text = String::from_utf8_lossy(&pax[..in_memory(size)]);
    let size = match text.lines().find_map(|line| line.split_once(' ')?.1.strip_prefix("size=")) {
        Some(digits) => {
            digits.parse().map_err(|_| blob.damaged(TAR_BLOCK, "the pax size is not a number"))?
        }
        None => plain_size,
    };
    blob.narrow(3 * TAR_BLOCK, size)
}

fn member_size(blob: &Blob, header: &Header, offset: u64) -> Result<u64, Error> {
    // The checksum counts its own field as spaces.
    let summed = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]);
    if octal(&header[148..156]) != Some(summed.map(|&byte| u64::from(byte)).sum()) {
        return Err(blob.damaged(offset + 148, "a tar header fails its checksum"));
    }
    octal(&header[124..136]).ok_or_else(|| blob.damaged(offset + 124, "a tar size is not octal"))
}

fn octal(field: &[u8]) -> Option<u64> {
    match str::from_utf8(field).ok()?.trim_matches([' ', '\0']) {
        "" => Some(0),
        digits => u64::from_str_radix(digits, 8).ok(),
    }
}
