//! The tar wrapper that registries keep layers in: one member, perhaps behind a pax header.
//!
//! A general tar reader does not fit: it streams, and here the member is read at random.

use crate::Error;
use crate::blob::Blob;
use crate::extent::in_memory;

const TAR_BLOCK: u64 = 512;
type Header = [u8; 512];

/// Where the member starts in an archive that [`encode_start`] begins.
pub(crate) const PAYLOAD_AT: u64 = 3 * TAR_BLOCK;

/// What comes before a member of `size` bytes, in the form that both other implementations write.
pub(crate) fn encode_start(size: u64) -> Vec<u8> {
    let field = format!(" size={size}\n");
    // A record's length counts its own digits.
    let len = field.len() + if field.len() < 9 { 1 } else { 2 };
    let mut bytes = encode_header("overlaybd.pax", b'x', len).to_vec();
    bytes.extend_from_slice(format!("{len}{field}").as_bytes());
    bytes.resize(in_memory(2 * TAR_BLOCK), 0);
    bytes.extend_from_slice(&encode_header("overlaybd.commit", b'0', 0));
    bytes
}

/// The length of that archive, whose end is all zeros.
pub(crate) fn archive_len(size: u64) -> u64 {
    PAYLOAD_AT + size.next_multiple_of(TAR_BLOCK) + 2 * TAR_BLOCK
}

fn encode_header(name: &str, kind: u8, size: usize) -> Header {
    fn put(header: &mut Header, at: usize, text: &str) {
        header[at..at + text.len()].copy_from_slice(text.as_bytes());
    }
    let mut header = [0; 512];
    put(&mut header, 0, name);
    for (at, digits, value) in [(100, 7, 0o644), (108, 7, 0), (116, 7, 0), (124, 11, size), (136, 11, 0)] {
        put(&mut header, at, &format!("{value:0digits$o}"));
    }
    header[156] = kind;
    put(&mut header, 257, "ustar\x0000");
    let sum = checksum(&header);
    put(&mut header, 148, &format!("{sum:06o}\0 "));
    header
}

/// The checksum counts its own field as spaces.
fn checksum(header: &Header) -> u64 {
    header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]).map(|&byte| u64::from(byte)).sum()
}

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
    blob.narrow(PAYLOAD_AT, size)
}

fn member_size(blob: &Blob, header: &Header, offset: u64) -> Result<u64, Error> {
    if octal(&header[148..156]) != Some(checksum(header)) {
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
