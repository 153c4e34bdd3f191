//! Appending: the lock, a full disk, failed syncs, limits and the stored format.

use std::process::{Command, Stdio};

use aenv_journal::{AppendError, OpenError, sim::SimDisk};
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
