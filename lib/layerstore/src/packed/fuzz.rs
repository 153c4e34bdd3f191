//! A check of the packed format's reader, for the target in fuzz/.

use std::{fs, io::Read, os::unix::fs::FileExt};

use super::{
    PAGE, Packed, Remotes,
    format::{Entry, HEADER_LEN, Index},
};

/// A page's stored page and base, each unless it is 0, and the byte that its checksum is of a page of.
pub type FuzzedPage = (u8, u8, u8, u8);

/// A file with any frames and references gives pages that fit their checksums, or an error. It is
/// its own first base, and its second is plain. `harm` then overwrites bytes anywhere.
pub fn packed_file(frames: &[Vec<u8>], pages: &[FuzzedPage], harm: &[(u16, u8)]) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a");
    fs::write(directory.path().join("b"), [1; 2 * PAGE]).unwrap();
    let file = fs::File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    let mut ends = vec![HEADER_LEN as u64];
    for frame in frames {
        let plain = frame.iter().map(|byte| [*byte; PAGE / 2]).collect::<Vec<_>>().concat();
        let (compressed, at) = (zstd::bulk::compress(&plain, 1).unwrap(), ends[ends.len() - 1]);
        file.write_all_at(&compressed, at).unwrap();
        ends.push(at + compressed.len() as u64);
    }
    let entry = |&(stored, base, page, byte): &FuzzedPage| Entry {
        crc: crc32c::crc32c(&[byte; PAGE]),
        stored: u32::from(stored).checked_sub(1),
        base: u16::from(base).checked_sub(1).map(|base| (base, page.into())),
        depth: 0,
    };
    let (size, entries) = ((pages.len() * PAGE) as u64, Vec::from_iter(pages.iter().map(entry)));
    Index::new(size, ["a", "b", "c"].map(String::from).into(), ends, &entries).write(&file).unwrap();
    harm.iter().for_each(|(at, byte)| file.write_all_at(&[*byte], (*at).into()).unwrap());

    let Ok(packed) = Packed::open_alone(&path, file, Remotes::none()) else { return };
    let mut read = Vec::new();
    if packed.reader().read_to_end(&mut read).is_ok() {
        assert!(read == pages.iter().map(|it| [it.3; PAGE]).collect::<Vec<_>>().concat());
    }
}
