//! Every released format opens, and compression changes nothing but the size.

use aenv_journal::{Head, OpenError, repair, verify};
use tempfile::{TempDir, tempdir};

use crate::*;

fn after_checkpoint() -> Vec<Vec<u8>> {
    vec![payload(9), vec![b'x'; 600], Vec::new()]
}

/// About 20 KiB of records that are much alike.
fn crowd() -> Vec<Vec<u8>> {
    (0..100).map(|seed| [noise(seed, 16), vec![b'y'; 180]].concat()).collect()
}

/// What `fixtures/v2` holds. `fixtures/v1` ends one batch earlier.
fn write_fixture(dir: &Path) {
    let (mut journal, _) = open(dir);
    fill(&mut journal, 8);
    checkpoint(&journal);
    journal.append(&after_checkpoint(), Space::Ordinary).unwrap();
    journal.append(&crowd(), Space::Ordinary).unwrap();
}

fn fixture(version: &str) -> TempDir {
    let copy = tempdir().unwrap();
    fs::create_dir(copy.path().join("archive")).unwrap();
    let files = contents(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(version));
    assert_eq!(files.len(), 3);
    files.iter().for_each(|(path, bytes)| fs::write(copy.path().join(path), bytes).unwrap());
    copy
}

fn verified_head(dir: &Path) -> Head {
    let verified = verify(&Reader::open(dir).unwrap()).unwrap();
    assert_eq!((verified.records, verified.damage), (verified.head.lsn.0, vec![]));
    verified.head
}

fn payloads(recovered: Recovered) -> Vec<Vec<u8>> {
    recovered.records.into_iter().map(|(_, payload)| payload).collect()
}

/// A segment's format version, and how many sectors its batches take.
fn shape(dir: &Path, first: u64) -> (u8, usize) {
    let bytes = fs::read(segment(dir, first)).unwrap();
    (bytes[8], bytes.chunks(SECTOR).filter(|sector| sector.starts_with(b"aj")).count())
}

#[test]
fn version_1_fixture_opens_and_goes_on_in_a_new_segment() {
    let old = fixture("v1");
    let head = verified_head(old.path());
    assert_eq!(head.lsn, Lsn(11));
    assert_eq!(head.hash.to_string(), "940f77b58c1ab5e85cbb50d024b4a94d08a5951da78ba6d190fabdffcdb60bf6");
    let (mut journal, recovered) = open(old.path());
    assert_eq!(recovered.checkpoint, Some((Lsn(8), b"state 8".to_vec())));
    assert_eq!(recovered.records, [(Lsn(9), payload(9)), (Lsn(10), vec![b'x'; 600]), (Lsn(11), vec![])]);

    journal.append(&crowd(), Space::Ordinary).unwrap();
    assert_eq!(journal.head(), verified_head(fixture("v2").path()));
    fill(&mut journal, 1);
    journal.append(&crowd(), Space::Ordinary).unwrap();
    assert_eq!([shape(old.path(), 8), shape(old.path(), 12)], [(1, 3), (2, 5 + 1 + 5)]);
    drop(journal);
    let expected = [after_checkpoint(), crowd(), vec![payload(112)], crowd()].concat();
    assert_eq!(payloads(open(old.path()).1), expected);
}

#[test]
fn version_2_fixture_opens_and_is_what_this_release_writes() {
    let (old, new) = (fixture("v2"), tempdir().unwrap());
    write_fixture(new.path());
    let written = contents(new.path());
    for (path, bytes) in contents(old.path()) {
        // The fixture leaves out the zeros ahead of the last batch.
        assert!(written[&path].starts_with(&bytes), "{}", path.display());
    }
    let (mut journal, recovered) = open(old.path());
    assert_eq!(payloads(recovered), [after_checkpoint(), crowd()].concat());
    fill(&mut journal, 1);
}

#[test]
fn large_batch_that_does_not_shrink_is_stored_as_it_is() {
    let (dir, record) = (tempdir().unwrap(), noise(1, 20 * 496 - 80));
    open(dir.path()).0.append(&[&record], Space::Ordinary).unwrap();
    assert_eq!(shape(dir.path(), 1), (2, 20));
    assert_eq!(payloads(open(dir.path()).1), [record]);
}

#[test]
fn batch_that_shrinks_as_far_as_any_can_comes_back() {
    let (dir, record) = (tempdir().unwrap(), vec![0; 4 << 20]);
    open(dir.path()).0.append(&[&record], Space::Ordinary).unwrap();
    assert!(payloads(open(dir.path()).1) == [record]);
}

#[test]
fn forged_compressed_batch_is_damage_and_repair_keeps_what_precedes_it() {
    // In the batch's first sector: the flag, each length too large and too small, and the block.
    for (at, byte) in [(85, 0), (89, 0xff), (87, 1), (93, 0xff), (91, 0), (100, 0xff)] {
        let home = tempdir().unwrap();
        let (dir, start) = (home.path().join("journal"), 4 * SECTOR);
        write_fixture(&dir);
        edit(&segment(&dir, 8), |bytes| {
            let sector = &mut bytes[start..][..SECTOR];
            assert_ne!(std::mem::replace(&mut sector[at], byte), byte);
            let place = [8, start as u64].map(u64::to_le_bytes);
            let crc = crc32c::crc32c(&[place.as_flattened(), &sector[..506]].concat());
            sector[506..510].copy_from_slice(&crc.to_le_bytes());
        });
        let error = Journal::open(FsDisk::new(&dir), small()).unwrap_err();
        assert!(matches!(&error, OpenError::Damaged(it) if it.offset == start as u64), "{error}");
        repair(&dir).unwrap().unwrap();
        assert_eq!(payloads(open(&dir).1), after_checkpoint());
    }
}
