//! The decision table for a damaged log, and repair.

use aenv_journal::{Damage, OpenError, ReadError, RepairError, plan_repair, repair, verify};
use tempfile::{TempDir, tempdir};

use crate::*;

/// A journal in a directory of its own, since a repair makes a sibling.
fn journal_with(write: impl FnOnce(&mut Journal<FsDisk>)) -> (TempDir, PathBuf) {
    let home = tempdir().unwrap();
    let dir = home.path().join("journal");
    write(&mut open(&dir).0);
    (home, dir)
}

/// Opens a journal that must be refused, unchanged, for the damage that `verify` also finds.
fn refusal(dir: &Path) -> Damage {
    let before = contents(dir);
    let Err(OpenError::Damaged(damage)) = Journal::open(FsDisk::new(dir), small()) else {
        panic!("the damage went unnoticed");
    };
    assert!(contents(dir) == before);
    assert!(!verify(&Reader::open(dir).unwrap()).unwrap().damage.is_empty());
    damage
}

#[test]
fn last_batch_torn_in_any_way_is_cut() {
    let tears: [fn(&mut Vec<u8>); 6] = [
        |bytes| bytes[3 * SECTOR..4 * SECTOR].fill(0),
        |bytes| bytes[4 * SECTOR..5 * SECTOR].fill(0),
        |bytes| bytes[6 * SECTOR - 1] = 0,
        |bytes| bytes.truncate(3 * SECTOR + 40),
        |bytes| bytes.truncate(5 * SECTOR),
        |bytes| bytes[4 * SECTOR..5 * SECTOR].fill(0xa5),
    ];
    for tear in tears {
        let (_home, dir) = journal_with(|journal| {
            fill(journal, 2);
            journal.append(&[[1; 600], [2; 600]], Space::Ordinary).unwrap();
        });
        edit(&segment(&dir, 1), tear);
        let verified = verify(&Reader::open(&dir).unwrap()).unwrap();
        assert!(verified.torn && verified.damage.is_empty());

        let (mut journal, recovered) = open(&dir);
        assert_eq!((recovered.records, recovered.torn), (numbered(1..=2), true));
        fill(&mut journal, 1);
        drop(journal);
        let (_, recovered) = open(&dir);
        assert_eq!((recovered.records, recovered.torn), (numbered(1..=3), false));
    }
}

#[test]
fn flipped_bit_in_any_byte_even_of_the_last_batch_is_damage_at_its_offset() {
    let (_home, dir) = journal_with(|journal| fill(journal, 2));
    let path = segment(&dir, 1);
    edit(&path, |bytes| bytes.truncate(4 * SECTOR));
    let file = fs::File::options().write(true).open(&path).unwrap();
    let put = |at: usize, byte| std::os::unix::fs::FileExt::write_all_at(&file, &[byte], at as u64).unwrap();
    for (at, &byte) in fs::read(&path).unwrap()[..3 * SECTOR].iter().enumerate() {
        put(at, byte ^ 1 << (at % 8));
        let damage = verify(&Reader::open(&dir).unwrap()).unwrap().damage;
        assert_eq!((&damage[0].file, damage[0].offset), (&path, (at / SECTOR * SECTOR) as u64));
        if at % 97 == 0 {
            assert_eq!(refusal(&dir), damage[0]);
        }
        put(at, byte);
    }
}

#[test]
fn zeroed_overwritten_or_swapped_batches_before_the_last_are_damage() {
    let harms: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[2 * SECTOR..4 * SECTOR].fill(0),
        |bytes| bytes[2 * SECTOR..5 * SECTOR].fill(0xa5),
        |bytes| bytes[2 * SECTOR..4 * SECTOR].rotate_left(SECTOR),
    ];
    for harm in harms {
        let (_home, dir) = journal_with(|journal| fill(journal, 4));
        edit(&segment(&dir, 1), harm);
        assert_eq!(refusal(&dir).offset, 2 * SECTOR as u64);
    }
}

#[test]
fn damage_that_a_checkpoint_covers_is_found_in_the_live_segment() {
    let harms: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes[2 * SECTOR + 100] ^= 1,
        |bytes| bytes[3 * SECTOR + 100] ^= 1,
        |bytes| bytes[3 * SECTOR..4 * SECTOR].fill(0),
        |bytes| bytes[2 * SECTOR..4 * SECTOR].rotate_left(SECTOR),
    ];
    for harm in harms {
        let (_home, dir) = journal_with(|journal| {
            fill(journal, 1);
            journal.append(&[[1; 600]], Space::Ordinary).unwrap();
            fill(journal, 2);
            checkpoint(journal);
        });
        edit(&segment(&dir, 1), harm);
        assert_eq!(refusal(&dir).offset, 2 * SECTOR as u64);
    }
}

#[test]
fn shortened_or_missing_segment_before_the_last_is_damage() {
    for length in [7 * SECTOR, 7 * SECTOR + 100] {
        let (_home, dir) = journal_with(|journal| fill(journal, 20));
        edit(&segment(&dir, 1), |bytes| bytes.truncate(length));
        let damage = refusal(&dir);
        assert_eq!((damage.file, damage.offset), (segment(&dir, 1), 7 * SECTOR as u64));
    }
    let (_home, dir) = journal_with(|journal| fill(journal, 20));
    fs::remove_file(segment(&dir, 8)).unwrap();
    assert_eq!(refusal(&dir).file, segment(&dir, 1));
    fs::remove_file(segment(&dir, 1)).unwrap();
    assert!(matches!(Journal::open(FsDisk::new(&dir), small()), Err(OpenError::Missing(Lsn(1)))));
    assert!(matches!(repair(&dir), Err(RepairError::NothingToKeep)));
}

#[test]
fn segment_of_another_journal_breaks_the_chain() {
    let (_home, dir) = journal_with(|journal| fill(journal, 10));
    let (_other_home, other) = journal_with(|journal| {
        journal.append(&[b"different"], Space::Ordinary).unwrap();
        fill(journal, 9);
    });
    fs::copy(segment(&other, 8), segment(&dir, 8)).unwrap();
    assert_eq!(refusal(&dir).file, segment(&dir, 8));
}

#[test]
fn log_that_ends_before_its_checkpoint_is_damage_and_repair_keeps_the_checkpoint() {
    let (_home, dir) = journal_with(|journal| {
        fill(journal, 3);
        checkpoint(journal);
    });
    edit(&segment(&dir, 1), |bytes| bytes.truncate(3 * SECTOR));
    refusal(&dir);
    repair(&dir).unwrap().unwrap();
    let (journal, recovered) = open(&dir);
    assert_eq!((journal.last(), recovered.checkpoint.unwrap().1), (Lsn(3), b"state 3".to_vec()));
}

#[test]
fn newer_format_is_refused_and_left_alone() {
    for name in ["00000000000000000001.segment", "00000000000000000002.checkpoint"] {
        let (_home, dir) = journal_with(|journal| {
            fill(journal, 2);
            checkpoint(journal);
        });
        edit(&dir.join(name), |bytes| {
            bytes[8] = 3;
            let crc = crc32c::crc32c(&bytes[..12]);
            bytes[12..16].copy_from_slice(&crc.to_le_bytes());
        });
        let before = contents(&dir);
        let error = Journal::open(FsDisk::new(&dir), small()).unwrap_err();
        assert!(matches!(error, OpenError::Read(ReadError::NewerVersion { version: 3, .. })));
        assert!(matches!(repair(&dir), Err(RepairError::Read(ReadError::NewerVersion { .. }))));
        assert!(contents(&dir) == before);
    }
}

#[test]
fn damaged_checkpoint_falls_back_to_an_older_one_and_then_to_the_archived_log() {
    let (_home, dir) = journal_with(|journal| {
        for _ in 0..2 {
            fill(journal, 10);
            checkpoint(journal);
        }
    });
    edit(&dir.join("00000000000000000020.checkpoint"), |bytes| bytes[SECTOR] ^= 1);
    let (_, recovered) = open(&dir);
    assert_eq!((recovered.checkpoint.unwrap().0, recovered.skipped.len()), (Lsn(10), 1));
    assert_eq!(recovered.records, numbered(11..=20));

    edit(&dir.join("00000000000000000010.checkpoint"), Vec::clear);
    let (_, recovered) = open(&dir);
    assert_eq!((recovered.checkpoint, recovered.records), (None, numbered(1..=20)));
}

#[test]
fn repair_cuts_at_the_damage_and_keeps_every_original_byte() {
    let (_home, dir) = journal_with(|journal| fill(journal, 20));
    assert_eq!(repair(&dir).unwrap(), None);
    edit(&segment(&dir, 8), |bytes| bytes[3 * SECTOR + 90] ^= 1);
    let before = contents(&dir);
    let plan = plan_repair(&Reader::open(&dir).unwrap()).unwrap().unwrap();
    assert_eq!((plan.base, plan.head.lsn, plan.last_seen), (Lsn(0), Lsn(9), Lsn(20)));

    let made = repair(&dir).unwrap().unwrap();
    assert!(contents(&made.original.unwrap()) == before);
    assert_eq!(verify(&Reader::open(&dir).unwrap()).unwrap().damage, []);
    let (mut journal, recovered) = open(&dir);
    assert_eq!((journal.head(), recovered.records), (plan.head, numbered(1..=9)));
    fill(&mut journal, 1);
    assert!(matches!(repair(&dir), Err(RepairError::Locked)));
}

#[test]
fn repair_of_damage_before_a_checkpoint_loses_no_later_record() {
    let mut head = None;
    let (_home, dir) = journal_with(|journal| {
        fill(journal, 11);
        checkpoint(journal);
        fill(journal, 9);
        head = Some(journal.head());
    });
    edit(&segment(&dir, 8), |bytes| bytes[..3 * SECTOR].fill(0));
    refusal(&dir);
    assert_eq!(repair(&dir).unwrap().unwrap().base, Lsn(11));
    assert_eq!(verify(&Reader::open(&dir).unwrap()).unwrap().damage, []);
    let (journal, recovered) = open(&dir);
    assert_eq!((Some(journal.head()), recovered.records), (head, numbered(12..=20)));
}
