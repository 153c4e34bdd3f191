//! Appending: the lock, a full disk, failed syncs, limits and the stored format.

use std::process::{Command, Stdio};

use aenv_journal::{AppendError, OpenError, sim::SimDisk, verify};
use tempfile::tempdir;

use crate::*;

#[test]
fn records_come_back_in_order_across_segments() {
    let dir = tempdir().unwrap();
    let (mut journal, recovered) = open(dir.path());
    assert_eq!((journal.last(), recovered.records.len()), (Lsn(0), 0));
    fill(&mut journal, 20);
    assert_eq!(journal.append(&[payload(21), payload(22)], Space::Ordinary).unwrap(), Lsn(22));
    assert_eq!(journal.append(&[b""; 0], Space::Ordinary).unwrap(), Lsn(22));
    drop(journal);
    assert_eq!(open(dir.path()).1.records, numbered(1..=22));
}

#[test]
fn fresh_journal_takes_under_three_mebibytes() {
    let dir = tempdir().unwrap();
    Journal::open(FsDisk::new(dir.path()), Options::default()).unwrap();
    assert!(contents(dir.path()).values().map(Vec::len).sum::<usize>() < 3 << 20);
}

#[test]
fn lock_refuses_a_second_writer_and_stays_out_of_children() {
    let dir = tempdir().unwrap();
    let (journal, _) = open(dir.path());
    assert!(matches!(Journal::open(FsDisk::new(dir.path()), small()), Err(OpenError::Locked)));

    // The refused attempt did not release it: the kernel still shows it to other processes.
    let inode = std::os::unix::fs::MetadataExt::ino(&fs::metadata(dir.path().join("lock")).unwrap());
    let held = || fs::read_to_string("/proc/locks").unwrap().contains(&format!(":{inode} "));
    assert!(held());

    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    drop(journal);
    assert!(!held());
    open(dir.path());
    child.wait().unwrap();
}

#[test]
fn full_disk_refuses_ordinary_records_and_keeps_the_reserve_across_a_restart() {
    let disk = SimDisk::new(1);
    let (mut journal, _) = Journal::open(disk.clone(), small()).unwrap();
    disk.set_full(true);
    let until_full = |journal: &mut Journal<SimDisk>, space| loop {
        if let Err(error) = journal.append(&[payload(journal.last().0 + 1)], space) {
            assert!(matches!(error, AppendError::Full));
            return journal.last().0;
        }
    };
    let ordinary = until_full(&mut journal, Space::Ordinary);
    disk.crash();
    let (mut journal, _) = Journal::open(disk.clone(), small()).unwrap();
    assert_eq!(until_full(&mut journal, Space::Ordinary), ordinary);
    assert_eq!(until_full(&mut journal, Space::Reserve), ordinary + 64);

    disk.set_full(false);
    fill(&mut journal, 1);
    disk.crash();
    assert_eq!(Journal::open(disk, small()).unwrap().1.records, numbered(1..=ordinary + 65));
}

#[test]
fn batch_whose_sync_failed_never_comes_back() {
    for seed in 0..32 {
        let disk = SimDisk::new(seed);
        let (mut journal, _) = Journal::open(disk.clone(), small()).unwrap();
        fill(&mut journal, 1);
        disk.fail_next_sync();
        assert!(matches!(journal.append(&[[9; 1500]], Space::Ordinary), Err(AppendError::Io(_))));
        fill(&mut journal, seed % 2);
        disk.crash();
        assert_eq!(Journal::open(disk, small()).unwrap().1.records, numbered(1..=1 + seed % 2));
    }
}

#[test]
fn batch_over_the_limit_is_refused_and_the_journal_goes_on() {
    let (mut journal, _) = Journal::open(SimDisk::new(1), small()).unwrap();
    let mebibyte = vec![0; 1 << 20];
    assert!(matches!(journal.append(&[&mebibyte; 256], Space::Ordinary), Err(AppendError::TooLarge(_))));
    assert_eq!(journal.append(&[&mebibyte], Space::Ordinary).unwrap(), Lsn(1));
}

/// What `fixtures/v1` holds.
fn write_fixture(dir: &Path) {
    let (mut journal, _) = open(dir);
    fill(&mut journal, 8);
    checkpoint(&journal);
    journal.append(&[payload(9), vec![b'x'; 600], Vec::new()], Space::Ordinary).unwrap();
}

#[test]
fn version_1_fixture_opens_and_is_what_this_release_writes() {
    let fixture = contents(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1"));
    let (old, new) = (tempdir().unwrap(), tempdir().unwrap());
    fs::create_dir(old.path().join("archive")).unwrap();
    write_fixture(new.path());
    let written = contents(new.path());
    assert_eq!(fixture.len(), 3);
    for (path, bytes) in &fixture {
        fs::write(old.path().join(path), bytes).unwrap();
        // The fixture leaves out the zeros ahead of the last batch.
        assert!(written[path].starts_with(bytes), "{}", path.display());
    }

    let verified = verify(&Reader::open(old.path()).unwrap()).unwrap();
    assert_eq!((verified.records, verified.damage), (11, vec![]));
    assert_eq!(
        verified.head.hash.to_string(),
        "940f77b58c1ab5e85cbb50d024b4a94d08a5951da78ba6d190fabdffcdb60bf6"
    );
    let (mut journal, recovered) = open(old.path());
    assert_eq!(recovered.checkpoint, Some((Lsn(8), b"state 8".to_vec())));
    assert_eq!(recovered.records, [(Lsn(9), payload(9)), (Lsn(10), vec![b'x'; 600]), (Lsn(11), vec![])]);
    fill(&mut journal, 1);
}
