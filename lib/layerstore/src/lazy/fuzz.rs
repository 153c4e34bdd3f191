//! What the fuzzer checks of the cache's chunk files.

use std::os::unix::fs::FileExt;

use aenv_oci::Digest;

use super::chunk::{self, BlobKey, Key};
use crate::{Pointer, pointer::Origin};

/// A chunk has one name, so no two files can stand for it.
pub fn chunk_name(name: &str) {
    if let Some(key) = Key::parse(name) {
        assert_eq!(key.to_string(), name);
    }
}

/// After `harm` to its file, each of `reads` (offset, length) fails or gives the bytes of `data`.
pub fn chunk_file(data: &[u8], harm: impl FnOnce(&mut Vec<u8>), reads: &[(usize, usize)]) {
    let pointer = Pointer::new(Digest::of(b""), data.len() as u64, Origin::Repository, None);
    let [key, other] = [0, 1].map(|index| BlobKey::of(&pointer).chunk(index));
    assert_eq!(Key::parse(&key.to_string()), Some(key));
    let file = tempfile::tempfile().unwrap();
    chunk::write(&file, key, data).unwrap();
    assert_eq!(file.metadata().unwrap().len(), chunk::file_len(data.len()));

    let mut written = vec![0; chunk::file_len(data.len()).try_into().unwrap()];
    file.read_exact_at(&mut written, 0).unwrap();
    let mut harmed = written.clone();
    harm(&mut harmed);
    file.set_len(0).and_then(|()| file.write_all_at(&harmed, 0)).unwrap();

    for &(at, len) in reads {
        let at = at % data.len();
        let mut buf = vec![0; 1 + len % (data.len() - at)];
        match chunk::read(&file, key, data.len(), at, &mut buf) {
            Ok(()) => assert!(buf == data[at..][..buf.len()], "damage passed the check at {at}"),
            Err(error) => assert!(harmed != written, "a sound file was refused: {error}"),
        }
        assert!(chunk::read(&file, other, data.len(), at, &mut buf).is_err(), "it passed for another chunk");
    }
}
