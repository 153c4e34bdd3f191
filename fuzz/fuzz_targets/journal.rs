//! A journal is written, its files are harmed, and then it is read, verified and reopened.
//!
//! Random bytes would never pass a checksum, so the input describes the journal and the harm. A
//! harm may recompute the checksums that it broke, which lets it reach the parsers behind them.

#![no_main]

use aenv_journal::{
    Access, Area, Disk, DiskFile, Journal, Lsn, Options, Reader, Retention, Space, plan_repair, sim::SimDisk,
    verify,
};
use arbitrary::Arbitrary;
use crc32c::{crc32c, crc32c_append};

const SECTOR: usize = 512;

#[derive(Arbitrary, Debug)]
struct Input {
    retention: Option<u16>,
    harms: Vec<(u8, Harm)>,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Append { size: u16, count: u8 },
    Checkpoint,
}

#[derive(Arbitrary, Debug)]
enum Harm {
    Overwrite { sector: u8, at: u16, bytes: Vec<u8>, forge: bool },
    Fill { sector: u8, count: u8, byte: u8 },
    Copy { from: u8, to: u8, forge: bool },
    Truncate(u16),
    Rename(u64),
    Remove,
}

type Files = Vec<(Area, String, Vec<u8>)>;

fn files(disk: &SimDisk) -> Files {
    let mut files = Vec::new();
    for area in [Area::Live, Area::Archive] {
        for name in disk.list(area).unwrap() {
            let file = disk.open(area, &name, Access::Read).unwrap();
            let mut bytes = vec![0; file.size().unwrap() as usize];
            file.read(0, &mut bytes).unwrap();
            files.push((area, name, bytes));
        }
    }
    files
}

/// Gives the sector at `offset` the checksums of docs/journal.md.
fn forge(name: &str, bytes: &mut [u8], offset: usize) {
    let Some(sector) = bytes.get_mut(offset..offset + SECTOR) else { return };
    let mut seal = |seed, end: usize| {
        let crc = crc32c_append(seed, &sector[..end]);
        sector[end..end + 4].copy_from_slice(&crc.to_le_bytes());
    };
    if offset == 0 {
        seal(0, 12);
        seal(0, 508);
    } else {
        let place = [name[..20].parse::<u64>().unwrap().to_le_bytes(), (offset as u64).to_le_bytes()];
        seal(crc32c(place.as_flattened()), 506);
    }
}

fn harm(disk: &SimDisk, pick: u8, harm: &Harm) {
    let mut all = files(disk);
    if all.is_empty() {
        return;
    }
    let (area, mut name, mut bytes) = all.swap_remove(usize::from(pick) % all.len());
    disk.remove(area, &name).unwrap();
    let start = |sector: u8| usize::from(sector % 16) * SECTOR;
    let mut put = |at: usize, new: &[u8]| {
        bytes.resize(bytes.len().max(at + new.len()), 0);
        bytes[at..at + new.len()].copy_from_slice(new);
    };
    let mut forged = None;
    match *harm {
        Harm::Overwrite { sector, at, bytes: ref new, forge } => {
            put(start(sector) + usize::from(at) % SECTOR, new);
            forged = forge.then_some(start(sector));
        }
        Harm::Fill { sector, count, byte } => put(start(sector), &vec![byte; start(count)]),
        Harm::Copy { from, to, forge } => {
            if start(from).max(start(to)) + SECTOR <= bytes.len() {
                bytes.copy_within(start(from)..start(from) + SECTOR, start(to));
                forged = forge.then_some(start(to));
            }
        }
        Harm::Truncate(length) => bytes.truncate(length.into()),
        Harm::Rename(lsn) => name.replace_range(..20, &format!("{lsn:020}")),
        Harm::Remove => return,
    }
    if let Some(offset) = forged {
        forge(&name, &mut bytes, offset);
    }
    if let Ok(file) = disk.open(area, &name, Access::Create) {
        file.write(0, &bytes).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let disk = SimDisk::new(0);
    let retention = input.retention.map_or(Retention::Everything, |bytes| Retention::Bytes(bytes.into()));
    let options = Options { segment_bytes: 3000, retention };
    let (mut journal, _) = Journal::open(disk.clone(), options).unwrap();
    let mut written: Vec<Vec<u8>> = Vec::new();
    for (n, step) in (0u8..32).zip(&input.steps) {
        match *step {
            Step::Append { size, count } => {
                let batch = vec![vec![n; usize::from(size % 2000)]; usize::from(count % 4)];
                journal.append(&batch, Space::Ordinary).unwrap();
                written.extend(batch);
            }
            Step::Checkpoint => journal.checkpointer().write(&journal.last().0.to_le_bytes()).unwrap(),
        }
    }
    drop(journal);
    input.harms.iter().take(8).for_each(|(pick, how)| harm(&disk, *pick, how));

    // No harm here forges SHA-256, so whatever is read back must be what was written there.
    let check = |lsn: Lsn, payload: &[u8]| assert_eq!(written[lsn.0 as usize - 1], payload);
    let mut sound = false;
    if let Ok(reader) = Reader::new(disk.clone()) {
        for entry in reader.entries(Lsn(0)).into_iter().flatten().flatten() {
            check(entry.lsn, &entry.payload);
        }
        sound = verify(&reader).is_ok_and(|verified| verified.damage.is_empty());
        assert_eq!(matches!(plan_repair(&reader), Ok(None)), sound);
    }
    assert!(sound || !input.harms.is_empty());

    let before = files(&disk);
    match Journal::open(disk.clone(), options) {
        Ok((mut journal, recovered)) => {
            recovered.records.iter().for_each(|(lsn, payload)| check(*lsn, payload));
            let last = journal.append(&[b"after recovery"], Space::Ordinary).unwrap();
            drop(journal);
            assert_eq!(Journal::open(disk, options).unwrap().0.last(), last);
        }
        Err(error) => {
            assert!(!sound, "verify passed a journal that does not open: {error}");
            assert!(files(&disk) == before, "a refusal changed the files");
        }
    }
});
