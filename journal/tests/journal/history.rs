//! Checkpoints, the archive, retention, and reading beside the writer.

use std::{sync::mpsc, thread};

use aenv_journal::{Access, Area, DiskFile, ReadError, sim::SimDisk, verify};
use tempfile::tempdir;

use crate::*;

#[test]
fn start_up_needs_nothing_from_the_archive_and_readers_see_all_of_it() {
    let dir = tempdir().unwrap();
    let (mut journal, _) = open(dir.path());
    for _ in 0..10 {
        fill(&mut journal, 10);
        checkpoint(&journal);
    }
    fill(&mut journal, 2);
    drop(journal);
    let reader = Reader::open(dir.path()).unwrap();
    assert_eq!(read_all(&reader), numbered(1..=102));
    assert_eq!(reader.entries(Lsn(40)).unwrap().next().unwrap().unwrap().payload, payload(40));
    assert_eq!(reader.checkpoint(Lsn(10)).unwrap().unwrap().state, b"state 10");
    // The lock, the archive, one segment and two checkpoints.
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 5);

    for entry in fs::read_dir(dir.path().join("archive")).unwrap() {
        fs::write(entry.unwrap().path(), "unreadable").unwrap();
    }
    let (_, recovered) = open(dir.path());
    assert_eq!(recovered.checkpoint, Some((Lsn(100), b"state 100".to_vec())));
    assert_eq!(recovered.records, numbered(101..=102));
}

#[test]
fn retention_bounds_the_archive_and_keeps_a_checkpoint_to_replay_from() {
    for limit in [0, 15_000] {
        let dir = tempdir().unwrap();
        let options = Options { retention: Retention::Bytes(limit), ..small() };
        let (mut journal, _) = Journal::open(FsDisk::new(dir.path()), options).unwrap();
        for _ in 0..20 {
            fill(&mut journal, 5);
            checkpoint(&journal);
        }
        let archive = contents(dir.path()).into_iter().filter(|(path, _)| path.starts_with("archive"));
        let bytes: u64 = archive.map(|(_, bytes)| bytes.len() as u64).sum();
        assert!((limit / 2..=limit).contains(&bytes), "{bytes}");

        let reader = Reader::open(dir.path()).unwrap();
        let first = reader.first().unwrap().0;
        assert_eq!(read_all(&reader), numbered(first..=100));
        assert!((first - 1..first + 7).contains(&reader.checkpoints().unwrap()[0].0));
        assert!(matches!(reader.entries(Lsn(1)), Err(ReadError::Missing(Lsn(1)))));
        assert_eq!(verify(&reader).unwrap().damage, []);
    }
}

#[test]
fn follower_sees_each_record_once_while_segments_are_archived_under_it() {
    const RECORDS: u64 = 300;
    let dir = tempdir().unwrap();
    let (mut journal, _) = open(dir.path());
    let reader = Reader::open(dir.path()).unwrap();
    let mut entries = reader.entries(Lsn(1)).unwrap();
    assert!(entries.next().is_none());

    let (send, receive) = mpsc::channel::<aenv_journal::Checkpointer<FsDisk>>();
    thread::scope(|scope| {
        scope.spawn(move || receive.into_iter().for_each(|c| c.write(b"state").unwrap()));
        let writer = scope.spawn(move || {
            for _ in 0..RECORDS / 10 {
                fill(&mut journal, 10);
                send.send(journal.checkpointer()).unwrap();
            }
        });
        let mut seen = Vec::new();
        let mut finished = false;
        while !finished {
            finished = writer.is_finished();
            seen.extend(entries.by_ref().map(Result::unwrap).map(|entry| (entry.lsn, entry.payload)));
            assert_eq!(verify(&reader).unwrap().damage, []);
        }
        assert_eq!(seen, numbered(1..=RECORDS));
    });
}

#[test]
fn follower_is_told_when_a_batch_it_saw_is_wiped() {
    let disk = SimDisk::new(1);
    fill(&mut Journal::open(disk.clone(), small()).unwrap().0, 2);
    let mut entries = Reader::new(disk.clone()).unwrap().entries(Lsn(1)).unwrap();
    assert_eq!(entries.by_ref().count(), 2);
    let file = disk.open(Area::Live, "00000000000000000001.segment", Access::Write).unwrap();
    file.write(2 * SECTOR as u64, &[0; SECTOR]).unwrap();
    assert!(matches!(entries.next(), Some(Err(ReadError::Withdrawn(Lsn(2))))));
}

#[test]
fn reading_where_there_is_no_journal_is_an_error_and_creates_nothing() {
    let dir = tempdir().unwrap();
    assert!(matches!(Reader::open(dir.path().join("journal")), Err(ReadError::NoJournal(_))));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn seeking_and_picking_give_what_reading_from_the_start_does() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options { segment_bytes: 16 << 10, ..Options::default() };
    let (mut journal, _) = Journal::open(FsDisk::new(dir.path()), options).unwrap();
    for batch in 0..40_u8 {
        let records = vec![vec![batch; usize::from(batch % 7) * 150]; usize::from(batch % 5) + 1];
        journal.append(&records, Space::Ordinary).unwrap();
    }
    checkpoint(&journal);
    let reader = Reader::open(dir.path()).unwrap();
    let all: Vec<_> = reader.entries(Lsn(0)).unwrap().map(Result::unwrap).collect();
    for (index, entry) in all.iter().enumerate() {
        let next: Vec<_> = reader.seek(entry.lsn).unwrap().take(3).map(Result::unwrap).collect();
        assert_eq!(next, all[index..all.len().min(index + 3)]);
        let some: Vec<_> = all.iter().step_by(index + 1).cloned().collect();
        assert_eq!(reader.pick(some.iter().map(|it| it.lsn)).unwrap(), some);
    }
    let after = journal.last().next();
    assert!(matches!(reader.pick([after]), Err(ReadError::Missing(lsn)) if lsn == after));
    let mut follower = reader.seek(after).unwrap();
    assert!(follower.next().is_none());
    fill(&mut journal, 1);
    assert_eq!(follower.next().unwrap().unwrap().lsn, after);
}
