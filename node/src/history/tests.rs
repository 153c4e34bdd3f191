use std::fs;

use aenv_journal::{FsDisk, Journal, Options, Retention, Space};
use aenv_statemachine::{Actor, Owner, Record, SandboxEvent, Timestamp};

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
            let event = SandboxEvent::TimeoutSet {
                sandbox: u128::from(lsn % sandboxes).into(),
                deadline: Timestamp(lsn),
            };
            Record { at: Timestamp(lsn), actor: Actor::Node, owner: Owner::Client, event: event.into() }
                .encode()
        });
        self.journal.append(&records.collect::<Vec<_>>(), Space::Ordinary).unwrap();
    }

    fn restart(&mut self) {
        self.history.close();
        self.history = History::new(&self.home);
    }

    fn files(&self) -> Vec<String> {
        let all = fs::read_dir(self.home.history()).into_iter().flatten();
        all.map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
    }

    fn events(&self, sandbox: u64, direction: Direction) -> impl Iterator<Item = Result<u64, HistoryError>> {
        let events = self.history.of(u128::from(sandbox).into(), self.journal.last(), direction);
        events.map(|event| event.map(|(_, record)| record.envelope.at.0))
    }

    #[track_caller]
    fn assert_whole(&self) {
        let first = Reader::open(self.home.journal()).unwrap().first().unwrap();
        for sandbox in 0..=SANDBOXES {
            for direction in [Direction::Forward, Direction::Backward] {
                let expected = (first.0..=self.journal.last().0).filter(|lsn| lsn % SANDBOXES == sandbox);
                let found = self.events(sandbox, direction).map(Result::unwrap);
                assert_eq!(Vec::from_iter(found), Vec::from_iter(direction.order(expected)));
            }
        }
    }
}

#[test]
fn history_is_whole_across_spans_pages_and_restarts() {
    let (mut rig, mut random) = (Rig::new(Retention::Everything), fastrand::Rng::with_seed(6));
    while rig.journal.last().0 < 10 * SPAN {
        rig.append(random.u64(1..SPAN), SANDBOXES);
        if random.u8(..4) == 0 {
            rig.restart();
        }
        rig.assert_whole();
        assert_eq!(rig.files(), ["v4-1"]);
    }
}

#[test]
fn the_first_event_from_either_end_is_found_without_reading_the_rest() {
    let mut rig = Rig::new(Retention::Everything);
    (0..60).for_each(|_| rig.append(PAGE as u64, 1));
    assert_eq!(rig.events(0, Direction::Forward).count(), 60 * PAGE);
    let files = fs::read_dir(rig.home.journal()).unwrap().map(|it| it.unwrap().path());
    let mut segments = Vec::from_iter(files.filter(|it| it.extension().is_some_and(|it| it == "segment")));
    segments.sort();
    segments[1..segments.len() - 1].iter().for_each(|path| fs::write(path, "unreadable").unwrap());

    assert_eq!(rig.events(0, Direction::Forward).next().unwrap().unwrap(), 1);
    assert_eq!(rig.events(0, Direction::Backward).next().unwrap().unwrap(), rig.journal.last().0);
    let last = rig.events(0, Direction::Forward).last().unwrap();
    assert!(matches!(last, Err(HistoryError::Journal(_))), "damage is an error, not a shorter history");
}

#[test]
fn events_past_the_durable_position_are_left_out() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(2 * SPAN, SANDBOXES);
    rig.assert_whole();
    let found = rig.history.of(3.into(), Lsn(23), Direction::Backward).map(|it| it.unwrap().0);
    assert_eq!(Vec::from_iter(found), [17, 10, 3].map(Lsn));
}

#[test]
fn sled_is_not_opened_until_a_span_is_full_or_someone_asks() {
    let mut rig = Rig::new(Retention::Everything);
    for (count, indexes) in [(SPAN - 1, 0), (1, 1)] {
        rig.append(count, SANDBOXES);
        rig.history.catch_up(rig.journal.last()).unwrap();
        assert_eq!(rig.files().len(), indexes);
    }
}

#[test]
fn index_shrinks_with_the_journal() {
    let mut rig = Rig::new(Retention::Bytes(0));
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..12 {
        rig.append(SPAN, SANDBOXES);
        rig.journal.checkpointer().write(b"").unwrap();
        rig.assert_whole();
        assert_eq!(rig.files().len(), 1);
        seen.extend(rig.files());
    }
    assert!(seen.len() >= 3, "{seen:?}");
}

#[test]
fn damaged_index_is_made_again() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(3 * SPAN, SANDBOXES);
    rig.assert_whole();
    rig.restart();
    let conf = rig.home.history().join("v4-1/conf");
    fs::write(&conf, "garbage".repeat(9)).unwrap();
    rig.assert_whole();
    assert!(!fs::read(conf).unwrap().starts_with(b"garbage"));
}

#[test]
fn history_is_whole_where_sled_cannot_write() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(3 * SPAN, SANDBOXES);
    fs::write(rig.home.history().with_file_name("file"), "").unwrap();
    rig.history.dir = rig.home.history().with_file_name("file/history");
    assert!(rig.history.catch_up(rig.journal.last()).is_err());
    rig.assert_whole();
}

#[test]
fn index_of_another_journal_is_made_again() {
    for count in [5, 3 * SPAN + 5] {
        let (mut rig, mut other) = (Rig::new(Retention::Everything), Rig::new(Retention::Everything));
        rig.append(count, SANDBOXES);
        other.append(count, 2);
        assert!(other.events(0, Direction::Forward).all(|it| it.is_ok()));
        other.history.close();
        let _ = fs::remove_dir(rig.home.history());
        fs::rename(other.home.history(), rig.home.history()).unwrap();
        rig.assert_whole();
    }
}

#[test]
fn index_of_an_earlier_version_is_replaced_and_its_files_are_removed() {
    let mut rig = Rig::new(Retention::Everything);
    rig.append(SPAN + 6, SANDBOXES);
    sled::open(rig.home.history().join("after-20")).unwrap().insert("head/3", "a head").unwrap();
    fs::write(rig.home.history().join("v3-1-20-mark-0"), [0; 48]).unwrap();
    rig.assert_whole();
    assert_eq!(rig.files(), ["v4-1"]);
}
