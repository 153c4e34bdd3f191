use aenv_journal::{FsDisk, Journal, Options, Retention, Space};
use aenv_statemachine::{Actor, Event, Timestamp};

use super::*;

const SANDBOXES: u64 = 7;

struct Rig {
    _dir: tempfile::TempDir,
    home: Home,
    journal: Journal<FsDisk>,
    history: History,
}

impl Rig {
    fn new(retention: Retention) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (home, options) = (Home::create(dir.path()).unwrap(), Options { segment_bytes: 4096, retention });
        let (journal, _) = Journal::open(FsDisk::new(home.journal()), options).unwrap();
        Self { history: History::new(&home), _dir: dir, home, journal }
    }

    /// Appends a batch in which `sandboxes` have events in turn, by position.
    fn append(&mut self, count: u64, sandboxes: u64) {
        let next = self.journal.last().next().0;
        let records = (next..next + count).map(|lsn| {
            let event =
                Event::TimeoutSet { sandbox: u128::from(lsn % sandboxes).into(), deadline: Timestamp(lsn) };
            Record { at: Timestamp(lsn), actor: Actor::Node, event }.encode()
        });
        self.journal.append(&records.collect::<Vec<_>>(), Space::Ordinary).unwrap();
    }

    fn restart(&mut self) {
        self.history = History::new(&self.home);
    }

    fn files(&self, start: &str) -> Vec<PathBuf> {
        let all = fs::read_dir(self.home.history()).unwrap().map(Result::unwrap);
        let mut files: Vec<_> =
            all.filter(|it| it.file_name().to_str().unwrap().starts_with(start)).collect();
        files.sort_by_key(fs::DirEntry::file_name);
        files.iter().map(fs::DirEntry::path).collect()
    }

    #[track_caller]
    fn assert_whole(&self) {
        let (first, last) =
            (Reader::open(self.home.journal()).unwrap().first().unwrap(), self.journal.last());
        for sandbox in 0..=SANDBOXES {
            let found = self.history.of(u128::from(sandbox).into(), last).unwrap();
            let expected = (first.0..=last.0).filter(|lsn| lsn % SANDBOXES == sandbox);
            assert_eq!(Vec::from_iter(found.iter().map(|(_, it)| it.at.0)), Vec::from_iter(expected));
        }
    }
}

#[test]
fn history_is_whole_across_runs_merges_and_restarts() {
    let (mut rig, mut random) = (Rig::new(Retention::Everything), fastrand::Rng::with_seed(6));
    while rig.journal.last().0 < 15 * RUN {
        rig.append(random.u64(1..RUN), SANDBOXES);
        if random.u8(..4) == 0 {
            rig.restart();
        }
        rig.assert_whole();
        let runs = rig.journal.last().0 / RUN;
        assert_eq!((rig.files("v3").len(), rig.files("after").len()), (runs.count_ones() as usize, 1));
    }
}

#[test]
fn sled_is_not_opened_until_someone_asks() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(2 * RUN + 5, SANDBOXES);
    rig.history.catch_up(rig.journal.last()).unwrap();
    assert_eq!((rig.files("v3").len(), rig.files("").len()), (1, 1));
}

#[test]
fn runs_go_with_the_records_that_they_index() {
    let mut rig = Rig::new(Retention::Bytes(0));
    let mut dropped = 0;
    for _ in 0..3 {
        (0..7).for_each(|_| rig.append(RUN, SANDBOXES));
        rig.assert_whole();
        let before = rig.files("v3");
        rig.journal.checkpointer().write(b"").unwrap();
        rig.assert_whole();
        let kept = rig.files("v3");
        dropped += before.len() - kept.len();
        rig.restart();
        rig.assert_whole();
        assert_eq!(rig.files("v3"), kept);
    }
    assert!(dropped > 0);
}

#[test]
fn a_run_that_is_missing_or_damaged_is_made_again() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(7 * RUN + 3, SANDBOXES);
    rig.assert_whole();
    let runs = rig.files("v3");
    for run in &runs {
        fs::remove_file(run).unwrap();
        rig.assert_whole();
        let mut bytes = fs::read(run).unwrap();
        bytes[23] ^= 1;
        fs::write(run, bytes).unwrap();
        rig.restart();
        rig.assert_whole();
        assert_eq!(rig.files("v3"), runs);
    }
}

#[test]
fn damage_is_not_merged_into_a_run_that_looks_whole() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(RUN, SANDBOXES);
    rig.assert_whole();
    fs::write(&rig.files("v3")[0], [0; 48]).unwrap();
    rig.append(RUN, SANDBOXES);
    rig.assert_whole();
}

#[test]
fn history_is_whole_where_sled_cannot_write() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(RUN + 9, SANDBOXES);
    rig.history.catch_up(rig.journal.last()).unwrap();
    let nowhere = |index: &mut Index| index.find(Path::new("/dev/null"), 3.into(), rig.journal.last());
    assert_eq!(rig.history.with_index(nowhere).unwrap(), [3, 10, 17, 24].map(Lsn));
}

#[test]
fn sled_is_replaced_even_if_the_journal_never_keeps_a_whole_run() {
    let mut rig = Rig::new(Retention::Bytes(0));
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..12 {
        rig.append(RUN / 2, SANDBOXES);
        rig.journal.checkpointer().write(b"").unwrap();
        rig.assert_whole();
        seen.extend(rig.files("after"));
    }
    assert!(seen.len() >= 4, "{seen:?}");
}

#[test]
fn parts_of_a_merge_that_was_cut_short_are_not_counted_twice() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(RUN, SANDBOXES);
    rig.assert_whole();
    let part = rig.files("v3").remove(0);
    let bytes = fs::read(&part).unwrap();
    rig.append(RUN, SANDBOXES);
    rig.assert_whole();
    fs::write(&part, bytes).unwrap();
    rig.restart();
    rig.assert_whole();
    assert!(!part.exists());
}

#[test]
fn index_of_another_journal_is_made_again() {
    for count in [5, 3 * RUN + 5] {
        let (mut rig, mut other) = (Rig::new(Retention::Everything), Rig::new(Retention::Everything));
        rig.append(count, SANDBOXES);
        other.append(count, 2);
        other.history.of(0.into(), other.journal.last()).unwrap();
        other.history.close();
        let _ = fs::remove_dir(rig.home.history());
        fs::rename(other.home.history(), rig.home.history()).unwrap();
        rig.assert_whole();
    }
}

#[test]
fn index_of_an_earlier_version_is_replaced() {
    for head in ["head/1", "head/2"] {
        let mut rig = Rig::new(Retention::Everything);
        rig.append(6, SANDBOXES);
        let last = Reader::open(rig.home.journal()).unwrap().pick([Lsn(6)]).unwrap().remove(0);
        let old = sled::open(rig.home.history()).unwrap();
        old.insert(head, [last.hash.0.as_slice(), &6_u64.to_be_bytes()].concat()).unwrap();
        drop(old);
        rig.assert_whole();
        assert_eq!(rig.files(""), rig.files("after"));
    }
}
