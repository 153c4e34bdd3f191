//! A check of the packed format's reader, for the target in fuzz/.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::FileExt,
};

use super::{
    DEEPEST, PAGE, Packed, Remotes,
    format::{Entry, HEADER_LEN, Index},
};

/// A page's stored page and base, each unless it is 0, and the byte that its checksum is of a page of.
pub type FuzzedPage = (u8, u8, u8, u8);

/// A file with any frames and references gives pages that fit their checksums, or an error. Its bases
/// are a plain file, a missing one, and the first of a row of files like itself that is too deep.
/// `harm` overwrites its bytes anywhere.
pub fn packed_file(frames: &[Vec<u8>], pages: &[FuzzedPage], harm: &[(u16, u8)]) {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    fs::write(path("plain"), [1; 2 * PAGE]).unwrap();
    let (mut start, mut ends) = (vec![0; HEADER_LEN], vec![HEADER_LEN as u64]);
    for frame in frames {
        let plain = frame.iter().map(|byte| [*byte; PAGE / 2]).collect::<Vec<_>>().concat();
        start.extend(zstd::bulk::compress(&plain, 1).unwrap());
        ends.push(start.len() as u64);
    }
    let entry = |&(stored, base, page, byte): &FuzzedPage| Entry {
        crc: crc32c::crc32c(&[byte; PAGE]),
        stored: u32::from(stored).checked_sub(1),
        base: u16::from(base).checked_sub(1).map(|base| (base, page.into())),
        depth: 0,
    };
    let (size, entries) = ((pages.len() * PAGE) as u64, Vec::from_iter(pages.iter().map(entry)));
    let write = |depth: u8| {
        let file = File::create_new(path(&depth.to_string())).unwrap();
        file.write_all_at(&start, 0).unwrap();
        let bases = vec![(depth + 1).to_string(), "plain".into(), "missing".into()];
        Index::new(size, bases, ends.clone(), &entries).write(&file).unwrap();
        file
    };
    (1..=DEEPEST + 1).for_each(|depth| drop(write(depth)));
    let file = write(0);
    harm.iter().for_each(|(at, byte)| file.write_all_at(&[*byte], (*at).into()).unwrap());

    let Ok(packed) = Packed::open(&path("0"), file, Remotes::none()) else { return };
    let mut read = Vec::new();
    if packed.reader().read_to_end(&mut read).is_ok() {
        assert!(read == pages.iter().map(|it| [it.3; PAGE]).collect::<Vec<_>>().concat());
    }
}
