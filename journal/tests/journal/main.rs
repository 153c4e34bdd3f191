//! The journal's promises, on the simulated disk and on a real one.

mod crashes;
mod damage;
mod formats;
mod history;
mod writing;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use aenv_journal::{Disk, FsDisk, Journal, Lsn, Options, Reader, Recovered, Retention, Space};

const SECTOR: usize = 512;

/// Segments of about eight batches.
fn small() -> Options {
    Options { segment_bytes: 4096, retention: Retention::Everything }
}

fn payload(lsn: u64) -> Vec<u8> {
    format!("record {lsn}").into_bytes()
}

/// Bytes that start with `seed` and do not compress.
fn noise(seed: u8, len: usize) -> Vec<u8> {
    let next = |state: &u32| Some(crc32c::crc32c(&state.to_le_bytes()));
    std::iter::successors(Some(seed.into()), next).map(|state| state.to_le_bytes()[0]).take(len).collect()
}

/// Appends `count` batches of one sector, each holding the [`payload`] of its position.
fn fill<D: Disk>(journal: &mut Journal<D>, count: u64) {
    for _ in 0..count {
        journal.append(&[payload(journal.last().0 + 1)], Space::Ordinary).unwrap();
    }
}

fn checkpoint<D: Disk>(journal: &Journal<D>) {
    journal.checkpointer().write(format!("state {}", journal.last()).as_bytes()).unwrap();
}

fn open(dir: &Path) -> (Journal<FsDisk>, Recovered) {
    Journal::open(FsDisk::new(dir), small()).unwrap()
}

fn numbered(positions: impl IntoIterator<Item = u64>) -> Vec<(Lsn, Vec<u8>)> {
    positions.into_iter().map(|lsn| (Lsn(lsn), payload(lsn))).collect()
}

fn read_all<D: Disk>(reader: &Reader<D>) -> Vec<(Lsn, Vec<u8>)> {
    reader.entries(Lsn(0)).unwrap().map(Result::unwrap).map(|entry| (entry.lsn, entry.payload)).collect()
}

fn segment(dir: &Path, first: u64) -> PathBuf {
    dir.join(format!("{first:020}.segment"))
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Every file under `dir`, by relative path.
fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries =
        [dir.to_owned(), dir.join("archive")].into_iter().flat_map(|dir| fs::read_dir(dir).unwrap());
    let files = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    files.map(|path| (path.strip_prefix(dir).unwrap().to_owned(), fs::read(&path).unwrap())).collect()
}
