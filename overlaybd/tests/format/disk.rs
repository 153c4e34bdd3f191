use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use aenv_overlaybd::{Disk, Error, Layer, Stack};
use proptest::collection::vec;
use proptest::prelude::*;
use tempfile::{TempDir, tempdir};

use crate::{image, pattern, seeded};

/// Ends inside a block.
const SIZE: usize = 131 * 512;

struct Rig {
    dir: TempDir,
    disk: Disk,
    layers: Vec<PathBuf>,
}

impl Rig {
    fn new(size: usize) -> Self {
        let dir = tempdir().unwrap();
        let disk = Disk::create(Arc::default(), &dir.path().join("upper"), size as u64).unwrap();
        Self { dir, disk, layers: Vec::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn lowers(&self) -> Stack {
        Stack::open(&self.layers).unwrap()
    }

    /// A disk does nothing when it is dropped, so this is what follows a kill.
    fn reopen(&mut self) {
        self.disk = Disk::reopen(self.lowers().into(), &self.path("upper")).unwrap();
    }

    fn seal(&mut self) {
        self.layers.push(self.path(&format!("layer-{}", self.layers.len())));
        self.disk.seal(self.layers.last().unwrap()).unwrap();
    }

    fn content(&self) -> Vec<u8> {
        let mut bytes = vec![0xee; usize::try_from(self.disk.size()).unwrap()];
        self.disk.read_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn len_of(&self, name: &str) -> u64 {
        self.path(name).metadata().unwrap().len()
    }

    fn append(&self, name: &str, bytes: &[u8]) {
        File::options().append(true).open(self.path(name)).unwrap().write_all(bytes).unwrap();
    }
}

#[derive(Clone, Debug)]
enum Step {
    Write(usize, usize),
    WriteSparse(usize, usize),
    Discard(usize, usize),
    Reopen,
    Seal,
}

fn step() -> impl Strategy<Value = Step> {
    let unit = prop_oneof![Just(1), Just(512), Just(4096)];
    let range = (unit, 0..SIZE, 0..20_000usize).prop_map(|(unit, start, len)| {
        let start = start / unit * unit;
        (start, (len / unit * unit).min(SIZE - start))
    });
    prop_oneof![
        8 => range.clone().prop_map(|(start, len)| Step::Write(start, len)),
        2 => range.clone().prop_map(|(start, len)| Step::WriteSparse(start, len)),
        5 => range.prop_map(|(start, len)| Step::Discard(start, len)),
        2 => Just(Step::Reopen),
        1 => Just(Step::Seal),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_disk_behaves_like_an_array_and_never_outgrows_it(steps in vec(step(), 1..60)) {
        let (mut rig, mut model) = (Rig::new(SIZE), vec![0; SIZE]);
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Write(start, len) => {
                    model[start..start + len].copy_from_slice(&pattern(number, len));
                    rig.disk.write_at(&model[start..start + len], start as u64).unwrap();
                }
                Step::WriteSparse(start, len) => {
                    model[start..start + len].copy_from_slice(&pattern(number, len));
                    model[start + len / 8..start + len * 3 / 4].fill(0);
                    rig.disk.write_sparse(&model[start..start + len], start as u64).unwrap();
                }
                Step::Discard(start, len) => {
                    model[start..start + len].fill(0);
                    rig.disk.discard(start as u64, len as u64).unwrap();
                }
                Step::Reopen => rig.reopen(),
                Step::Seal => {
                    rig.seal();
                    prop_assert!(image(&rig.lowers()) == model);
                }
            }
            prop_assert!(rig.content() == model, "after step {}", number);
            prop_assert!(rig.len_of("upper") <= 4096 + SIZE.next_multiple_of(4096) as u64);
        }
    }
}

#[test]
fn data_and_log_stay_small_while_data_wanders_over_the_disk() {
    let mut rig = Rig::new(1 << 20);
    for round in 0..20_000 {
        rig.disk.discard(round % 256 * 4096, 4096).unwrap();
        rig.disk.write_at(&[1; 4096], (round + 1) % 256 * 4096).unwrap();
    }
    assert_eq!(rig.len_of("upper"), 2 * 4096);
    assert!(rig.len_of("upper.index") < 300 << 10);
    let before = rig.content();
    rig.reopen();
    assert!(rig.content() == before);
}

#[test]
fn unwritten_and_torn_log_records_are_left_out() {
    let mut rig = Rig::new(8192);
    rig.disk.write_at(&[1; 4096], 0).unwrap();
    rig.append("upper.index", &[0; 16]);
    rig.append("upper.index", &[0xff; 9]);
    rig.reopen();
    rig.disk.write_at(&[2; 4096], 4096).unwrap();
    rig.reopen();
    let expected = [[1; 4096], [2; 4096]].concat();
    assert!(rig.content() == expected);
    let unsealed = Layer::open_unsealed(rig.path("upper"), rig.path("upper.index")).unwrap();
    assert!(image(&Stack::default().with_layers(&[unsealed.into()])) == expected);

    rig.append("upper.index", &[0xff; 16]);
    let reopened = Disk::reopen(Arc::default(), &rig.path("upper"));
    assert!(matches!(reopened, Err(Error::Damaged { offset: 4144, .. })), "{reopened:?}");
}

#[test]
fn a_seal_that_died_after_any_of_its_renames_is_recovered() {
    for renames in 0..3 {
        let mut rig = Rig::new(8192);
        rig.disk.write_at(&[1; 4096], 0).unwrap();
        let old_log = fs::read(rig.path("upper.index")).unwrap();
        rig.seal();
        // Undoes the seal's last renames.
        fs::rename(rig.path("upper"), rig.path("upper.next")).unwrap();
        if renames < 2 {
            fs::rename(rig.path("upper.index"), rig.path("upper.next.index")).unwrap();
            fs::write(rig.path("upper.index"), old_log).unwrap();
        }
        if renames < 1 {
            fs::rename(rig.layers.pop().unwrap(), rig.path("upper")).unwrap();
        }
        rig.reopen();
        rig.disk.write_at(&[2; 512], 4096).unwrap();
        rig.seal();
        assert!(image(&rig.lowers()) == [&[1; 4096][..], &[2; 512], &[0; 3584]].concat());
    }
}

#[test]
fn a_failed_seal_changes_nothing() {
    let mut rig = Rig::new(8192);
    rig.disk.write_at(&[1; 4096], 0).unwrap();
    fs::write(rig.path("taken"), "precious").unwrap();
    assert!(matches!(rig.disk.seal(&rig.path("taken")), Err(Error::Publish { .. })));
    assert_eq!(fs::read(rig.path("taken")).unwrap(), b"precious");
    rig.disk.write_at(&[1; 4096], 4096).unwrap();
    rig.seal();
    assert!(image(&rig.lowers()) == [1; 8192]);
    Disk::remove(&rig.path("upper")).unwrap();
    assert_eq!(fs::read_dir(rig.dir.path()).unwrap().count(), 2);
}

#[test]
fn requests_past_the_end_are_refused() {
    let disk = Rig::new(4096).disk;
    assert!(matches!(disk.write_at(&[1; 512], 4096), Err(Error::Range { .. })));
    assert!(matches!(disk.read_at(&mut [0; 2], u64::MAX), Err(Error::Range { .. })));
    assert!(matches!(disk.discard(512, u64::MAX), Err(Error::Range { .. })));
}

#[test]
fn racing_writes_discards_and_seals_never_mix_blocks_up() {
    let mut rig = Rig::new(8 * 4096);
    let mut layers = Vec::new();
    thread::scope(|scope| {
        for stride in [1, 3, 5, 7] {
            let disk = &rig.disk;
            scope.spawn(move || {
                for round in 0..3000u32 {
                    let block = (round * stride).to_le_bytes()[0] % 8;
                    let offset = u64::from(block) * 4096;
                    match round % 3 {
                        0 => disk.discard(offset, 4096).unwrap(),
                        _ => disk.write_at(&[block + 1; 4096], offset).unwrap(),
                    }
                    let mut found = [0; 4096];
                    disk.read_at(&mut found, offset).unwrap();
                    assert!(found == [0; 4096] || found == [block + 1; 4096]);
                }
            });
        }
        for number in 0..20 {
            layers.push(rig.path(&number.to_string()));
            rig.disk.seal(&layers[number]).unwrap();
        }
    });
    let before = rig.content();
    rig.layers = layers;
    rig.reopen();
    assert!(rig.content() == before);
}

#[test]
fn a_long_log_is_replayed_whole_wherever_it_ends() {
    let (mut rig, mut model) = (Rig::new(4 << 20), vec![0; 4 << 20]);
    // Every other sector, so that each takes a record. These counts end around a mapping's edges.
    let mut starts = (0..model.len()).step_by(1024);
    for count in [256, 1, 2047, 1, 1700] {
        for start in starts.by_ref().take(count) {
            model[start..start + 512].copy_from_slice(&pattern(start, 512));
            rig.disk.write_at(&model[start..start + 512], start as u64).unwrap();
        }
        rig.reopen();
        assert!(rig.content() == model);
    }
}

#[test]
fn a_record_whose_stores_were_cut_short_is_left_out() {
    let mut rig = Rig::new(8192);
    rig.disk.write_at(&[1; 4096], 0).unwrap();
    let (filler, place) = ((1u64 << 50) - 1, 8u64);
    rig.append("upper.index", &[filler, 0, filler, place].map(u64::to_le_bytes).concat());
    rig.reopen();
    assert!(rig.content() == [[1; 4096], [0; 4096]].concat());
}

#[test]
fn a_writer_that_paces_itself_keeps_the_backlog_bounded() {
    let mut rig = Rig::new(4 << 20);
    let data = pattern(0, 256 << 10);
    for offset in (0..4 << 20).step_by(data.len()) {
        rig.disk.keep_backlog_below(1 << 20);
        rig.disk.write_at(&data, offset).unwrap();
        assert!((1..=1 << 20).contains(&rig.disk.backlog()));
    }
    rig.seal();
    assert_eq!(rig.disk.backlog(), 0);
}

#[test]
fn room_set_aside_for_long_writes_is_bounded_and_ends_with_the_seal() {
    const WRITTEN: u64 = 9 << 20;
    let taken = |path: PathBuf| path.metadata().unwrap().blocks() * 512;
    for (size, most) in [(64 << 20, WRITTEN + (4 << 20)), (10 << 20, 10 << 20)] {
        let (dir, data) = (tempdir().unwrap(), pattern(0, 256 << 10));
        let disk = Disk::create(Arc::default(), &dir.path().join("upper"), size).unwrap();
        for offset in (0..WRITTEN).step_by(data.len()) {
            disk.write_at(&data, offset).unwrap();
        }
        assert!(taken(dir.path().join("upper")) <= most + (300 << 10));
        disk.seal(&dir.path().join("layer")).unwrap();
        assert!(taken(dir.path().join("layer")) <= WRITTEN + (300 << 10));
    }
}

#[test]
fn long_writes_at_round_offsets_do_not_make_the_file_outgrow_the_disk() {
    const SIZE: usize = 2 << 20;
    let (mut rig, mut model, mut start) = (Rig::new(SIZE), vec![0; SIZE], 0);
    for (step, pages) in [64, 1, 17, 32, 3, 100, 16].into_iter().cycle().take(60).enumerate() {
        let range = start..SIZE.min(start + pages * 4096);
        model[range.clone()].copy_from_slice(&pattern(step, range.len()));
        rig.disk.write_at(&model[range.clone()], start as u64).unwrap();
        if step % 5 == 4 {
            model[start / 2..start].fill(0);
            rig.disk.discard(start as u64 / 2, start as u64 / 2).unwrap();
        }
        if step % 11 == 10 {
            rig.reopen();
        }
        start = range.end % SIZE;
    }
    assert!(rig.content() == model);
    rig.disk.write_at(&model, 0).unwrap();
    assert_eq!(rig.len_of("upper"), 4096 + SIZE as u64);
}

#[test]
fn disk_that_an_earlier_server_failed_to_write_is_never_flushed_or_sealed() {
    let mut rig = Rig::new(SIZE);
    File::create(rig.path("upper.failed")).unwrap();
    rig.reopen();
    assert!(matches!(rig.disk.flush(), Err(Error::Flush { .. })));
    assert!(matches!(rig.disk.seal(&rig.path("layer")), Err(Error::Flush { .. })));
    Disk::remove(&rig.path("upper")).unwrap();
    assert_eq!(fs::read_dir(&rig.dir).unwrap().count(), 0);
}
