//! Random histories of appends, checkpoints, faults and crashes, against a list as the model.

use aenv_journal::{AppendError, Checkpointer, OpenError, sim::SimDisk, verify};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::*;

#[derive(Clone, Debug)]
enum Step {
    Append(Vec<usize>, Space),
    BeginCheckpoint,
    FinishCheckpoint,
    FailSync,
    SetFull(bool),
    CrashAfter(u64),
    /// The process dies and the page cache stays.
    Kill,
    PowerCut,
}

fn step() -> impl Strategy<Value = Step> {
    let sizes =
        prop::collection::vec(prop_oneof![8 => 0..60usize, 2 => 400..2500usize, 1 => 4100..6000usize], 1..4);
    let space = prop_oneof![Just(Space::Ordinary), Just(Space::Reserve)];
    prop_oneof![
        12 => (sizes, space).prop_map(|(sizes, space)| Step::Append(sizes, space)),
        3 => Just(Step::BeginCheckpoint),
        3 => Just(Step::FinishCheckpoint),
        2 => Just(Step::FailSync),
        1 => prop::bool::weighted(0.3).prop_map(Step::SetFull),
        3 => (0..14u64).prop_map(Step::CrashAfter),
        1 => Just(Step::Kill),
        1 => Just(Step::PowerCut),
    ]
}

struct World {
    disk: SimDisk,
    options: Options,
    journal: Option<Journal<SimDisk>>,
    checkpointer: Option<Checkpointer<SimDisk>>,
    /// Acknowledged, or returned by `open`.
    durable: Vec<Vec<u8>>,
    /// Refused batches that a dying disk may have kept from being wiped.
    in_doubt: Vec<Vec<Vec<u8>>>,
    written: u8,
}

impl World {
    fn state(&self, lsn: Lsn) -> Vec<u8> {
        let included = &self.durable[..usize::try_from(lsn.0).unwrap()];
        included.iter().map(|record| record.first().copied().unwrap_or(0)).collect()
    }

    fn restart(&mut self, power_cut: bool) {
        (self.journal, self.checkpointer) = (None, None);
        if power_cut {
            self.disk.crash();
        }
        let (journal, recovered) = loop {
            match Journal::open(self.disk.clone(), self.options) {
                Ok(opened) => break opened,
                Err(OpenError::Io(_)) if self.disk.is_down() => self.disk.crash(),
                Err(OpenError::Io(_)) => {}
                Err(error) => panic!("a crash looked like damage: {error}"),
            }
        };
        let base = recovered.checkpoint.as_ref().map_or(Lsn(0), |(lsn, _)| *lsn);
        if let Some((lsn, state)) = &recovered.checkpoint {
            assert_eq!(*state, self.state(*lsn));
        }
        assert!(recovered.records.iter().map(|(lsn, _)| lsn.0).eq(base.0 + 1..=journal.last().0));
        let records: Vec<_> = recovered.records.into_iter().map(|(_, record)| record).collect();
        let expected = &self.durable[usize::try_from(base.0).unwrap()..];
        let extra = records.strip_prefix(expected).expect("acknowledged records are back").to_vec();
        assert!(extra.is_empty() || self.in_doubt.contains(&extra), "a batch is whole or absent");
        self.durable.extend(extra);
        self.in_doubt.clear();
        self.journal = Some(journal);
    }

    fn take(&mut self, step: Step) {
        let journal = self.journal.as_mut().unwrap();
        match step {
            Step::Append(sizes, space) => {
                self.written = self.written.wrapping_add(1);
                // A large batch is compressed, and still takes several sectors.
                let record = |&size: &usize| noise(self.written, size.div_ceil(2)).repeat(2)[..size].to_vec();
                let batch: Vec<_> = sizes.iter().map(record).collect();
                match journal.append(&batch, space) {
                    Ok(last) => {
                        self.durable.extend(batch);
                        self.in_doubt.clear();
                        assert_eq!(last.0, self.durable.len() as u64);
                    }
                    Err(AppendError::Io(_)) if self.disk.is_down() => self.in_doubt.push(batch),
                    Err(_) => {}
                }
            }
            Step::BeginCheckpoint => self.checkpointer = Some(journal.checkpointer()),
            Step::FinishCheckpoint => {
                if let Some(checkpointer) = self.checkpointer.take() {
                    let state = self.state(checkpointer.lsn());
                    // Whether or not it succeeds, the next restart checks what it left.
                    let _ = checkpointer.write(&state);
                }
            }
            Step::FailSync => self.disk.fail_next_sync(),
            Step::SetFull(full) => self.disk.set_full(full),
            Step::CrashAfter(operations) => self.disk.crash_after(operations),
            Step::Kill => self.restart(false),
            Step::PowerCut => self.restart(true),
        }
        if self.disk.is_down() {
            self.disk.crash();
            // Recovery can be interrupted too.
            if self.written.is_multiple_of(3) {
                self.disk.crash_after(u64::from(self.written % 7));
            }
            self.restart(false);
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_fault_loses_an_acknowledged_record_or_looks_like_damage(
        seed: u64,
        limit in prop::option::of(0..20_000u64),
        steps in prop::collection::vec(step(), 0..120),
    ) {
        let retention = limit.map_or(Retention::Everything, Retention::Bytes);
        let mut world = World {
            disk: SimDisk::new(seed),
            options: Options { segment_bytes: 3000, retention },
            journal: None,
            checkpointer: None,
            durable: Vec::new(),
            in_doubt: Vec::new(),
            written: 0,
        };
        world.disk.crash_after(seed % 12);
        world.restart(false);
        for step in steps {
            world.take(step);
        }
        world.restart(true);

        let reader = Reader::new(world.disk.clone()).unwrap();
        let verified = verify(&reader).unwrap();
        prop_assert_eq!(verified.damage, []);
        prop_assert_eq!(verified.head, world.journal.unwrap().head());
        let kept: Vec<_> = read_all(&reader).into_iter().map(|(_, record)| record).collect();
        prop_assert!(world.durable.ends_with(&kept));
        prop_assert!(limit.is_some() || kept.len() == world.durable.len());
    }
}

#[test]
fn simulated_crashes_keep_lose_and_tear_an_unsynced_batch() {
    let outcomes: std::collections::BTreeSet<_> = (0..64)
        .map(|seed| {
            let disk = SimDisk::new(seed);
            let (mut journal, _) = Journal::open(disk.clone(), small()).unwrap();
            disk.crash_after(1);
            journal.append(&[[7; 2000], [8; 2000]], Space::Ordinary).unwrap_err();
            disk.crash();
            let (_, recovered) = Journal::open(disk, small()).unwrap();
            (recovered.records.len(), recovered.torn)
        })
        .collect();
    assert_eq!(Vec::from_iter(outcomes), [(0, false), (0, true), (2, false)]);
}

#[test]
fn what_open_returns_is_durable_even_if_only_the_page_cache_had_it() {
    use aenv_journal::{Access, Area, DiskFile};
    let name = format!("{:020}.segment", 1);
    let donor = SimDisk::new(0);
    fill(&mut Journal::open(donor.clone(), small()).unwrap().0, 1);
    let mut batch = [0; SECTOR];
    donor.open(Area::Live, &name, Access::Read).unwrap().read(SECTOR as u64, &mut batch).unwrap();

    for seed in 0..32 {
        // A writer died between a failed sync and the wipe.
        let disk = SimDisk::new(seed);
        Journal::open(disk.clone(), small()).unwrap();
        let file = disk.open(Area::Live, &name, Access::Write).unwrap();
        file.write(SECTOR as u64, &batch).unwrap();
        disk.fail_next_sync();
        file.sync().unwrap_err();

        assert_eq!(Journal::open(disk.clone(), small()).unwrap().1.records, numbered([1]));
        disk.crash();
        assert_eq!(Journal::open(disk, small()).unwrap().1.records, numbered([1]));
    }
}
