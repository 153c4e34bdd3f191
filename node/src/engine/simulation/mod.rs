//! The real engine, reducer and journal, over a simulated disk, clock and host.
//!
//! A seed decides everything: what clients ask, which executor moves next, which step fails, and
//! when the node or the whole host goes down. `host` checks that no guest is corrupted and nothing
//! lacks an owner, and `clients` that no answer is taken back and nothing happens twice.
//!
//! `AENV_SIM_SEED` is the first seed, and `AENV_SIM_CRASHES` how many crashes to get through.

mod clients;
mod host;

use aenv_journal::{Checkpointer, Lsn, Options, Retention, sim::SimDisk};
use aenv_statemachine::{OpId, Phase, State, Timestamp, apply};
use clients::{Clients, Ticket};
use fastrand::Rng;
use host::Host;

use super::{Engine, RecoverError, Request};

const CRASHES_PER_SEED: u64 = 25;
const CHECKPOINT_RECORDS: usize = 20;
const OPTIONS: Options = Options { segment_bytes: 16 << 10, retention: Retention::Bytes(0) };

struct Simulation {
    random: Rng,
    now: Timestamp,
    disk: SimDisk,
    /// Absent only while the node is down.
    engine: Option<Engine<Ticket, SimDisk>>,
    inbox: Vec<Request<Ticket>>,
    checkpoint: Option<(Checkpointer<SimDisk>, State)>,
    /// The state that checkpoints are made of, which sees only the records that steps give out.
    followed: State,
    host: Host,
    clients: Clients,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut simulation = Self {
            random: Rng::with_seed(seed),
            now: Timestamp(1),
            disk: SimDisk::new(seed),
            engine: None,
            inbox: Vec::new(),
            checkpoint: None,
            followed: State::default(),
            host: Host::default(),
            clients: Clients::default(),
        };
        simulation.recover(Lsn(0), &State::default());
        simulation
    }

    fn engine(&self) -> &Engine<Ticket, SimDisk> {
        self.engine.as_ref().unwrap()
    }

    /// Does one thing, or lets one thing go wrong.
    fn act(&mut self) {
        let random = &mut self.random;
        let state = self.engine.as_ref().unwrap().state();
        match random.u32(..100) {
            0..16 => self.inbox.push(self.clients.ask(random, state, &mut self.host)),
            16..62 => self.inbox.extend(self.host.advance(random, true).map(Request::report)),
            62..70 => self.host.run_guests(random),
            70..93 => self.step(),
            93..95 => self.now.0 += random.u64(..20_000),
            95 => self.write_checkpoint(),
            96 => self.disk.set_full(random.u8(..4) == 0),
            97 if random.bool() => self.disk.fail_next_sync(),
            98 if random.u8(..4) == 0 => {
                let lost = self.host.kill_a_vmm(random);
                self.clients.excuse(lost.iter().map(|(sandbox, _)| *sandbox));
                self.inbox.extend(lost.map(|(_, report)| Request::report(report)));
            }
            _ => {}
        }
    }

    fn step(&mut self) {
        let engine = self.engine.as_mut().unwrap();
        let output =
            engine.step(self.now, || OpId::from(self.random.u128(..)), std::mem::take(&mut self.inbox));
        // A node whose disk has gone down under it is dead, and tells nobody anything.
        if self.disk.is_down() {
            return;
        }
        for (ticket, reply) in output.replies {
            self.clients.answer(ticket, reply);
        }
        self.clients.check(engine.state());
        self.host.perform(output.effects, engine.state());
        engine.catalog.read().assert_follows(engine.state());
        output.records.iter().for_each(|record| drop(apply(&mut self.followed, record)));
        self.checkpoint =
            self.checkpoint.take().or(output.checkpoint.map(|due| (due, self.followed.clone())));
    }

    fn write_checkpoint(&mut self) {
        if let Some((checkpointer, state)) = self.checkpoint.take() {
            // It may fail, as it may in a node, and the log must not care.
            drop(checkpointer.write(&state.encode()));
        }
    }

    /// Runs for a while, then goes down: between two steps, or in the middle of one's I/O.
    fn run_until_crash(&mut self) {
        for _ in 0..self.random.u32(..120) {
            self.act();
        }
        if self.random.bool() {
            self.disk.crash_after(self.random.u64(..4));
            for _ in 0..100 {
                if self.disk.is_down() {
                    break;
                }
                self.act();
            }
        }
        let engine = self.engine.take().unwrap();
        let (published, state) = (engine.last(), engine.durable.read().clone());
        assert_eq!(engine.working, state, "a step left decisions that are not durable");
        drop(engine);
        (self.inbox, self.checkpoint) = (Vec::new(), None);
        self.clients.disconnect();
        self.host.lose_node();
        if self.random.u8(..10) == 0 {
            self.clients.excuse(self.host.cut_power());
        }
        self.now.0 += self.random.u64(..10_000);
        self.recover(published, &state);
    }

    /// Starts a node, which may itself crash while it recovers.
    fn recover(&mut self, published: Lsn, state: &State) {
        let engine = loop {
            self.disk.crash();
            if self.random.u8(..8) == 0 {
                self.disk.crash_after(self.random.u64(..4));
            }
            match Engine::recover(self.disk.clone(), OPTIONS, CHECKPOINT_RECORDS) {
                Ok(engine) if !self.disk.is_down() => break engine,
                Ok(_) | Err(RecoverError::Journal(_)) if self.disk.is_down() => {}
                other => panic!("the node does not start: {:?}", other.err()),
            }
        };
        // One batch may have become durable without the node learning of it.
        assert!(engine.last() >= published, "published records are lost");
        assert!(engine.last() > published || engine.state() == state, "replay gives another state");
        engine.state().check_invariants().unwrap();
        self.clients.check(engine.state());
        self.inbox =
            self.host.adopt(&mut self.random, engine.state()).into_iter().map(Request::report).collect();
        self.followed = engine.state().clone();
        self.engine = Some(engine);
    }

    /// With the faults over, everything owed gets done and every client is answered.
    fn settle(&mut self) {
        self.disk.set_full(false);
        for _ in 0..10_000 {
            self.now.0 += 100;
            self.step();
            self.inbox.extend(self.host.advance(&mut self.random, false).map(Request::report));
            if self.inbox.is_empty() && self.engine().is_idle() && self.engine().held.is_empty() {
                break;
            }
        }
        let engine = self.engine();
        assert!(
            engine.is_idle() && engine.parked.is_empty() && engine.waiting.is_empty(),
            "work is left undone"
        );
        assert!(engine.state().sandboxes().all(|it| matches!(it.phase, Phase::Running | Phase::Paused)));
        self.clients.assert_all_answered();
        self.host.assert_holds_exactly(engine.state());
    }

    /// Once every deadline has passed, nothing runs.
    fn expire_all(&mut self) {
        self.now.0 += 1_000_000;
        self.settle();
        assert!(
            self.engine().state().sandboxes().all(|it| it.phase == Phase::Paused),
            "a deadline was not applied"
        );
    }
}

/// Names the seed when an assertion fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("reproduce with AENV_SIM_SEED={} AENV_SIM_CRASHES=1", self.0);
        }
    }
}

fn run(seed: u64) -> Simulation {
    let _seed = Seed(seed);
    let mut simulation = Simulation::new(seed);
    for _ in 0..CRASHES_PER_SEED {
        simulation.run_until_crash();
    }
    simulation.settle();
    simulation.expire_all();
    simulation
}

#[test]
fn crashes_and_faults_at_every_step_lose_nothing() {
    let setting = |name, default: u64| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (first, seeds) =
        (setting("AENV_SIM_SEED", 0), setting("AENV_SIM_CRASHES", 5000).div_ceil(CRASHES_PER_SEED));
    let (mut records, mut restores) = (0, 0);
    for seed in first..first + seeds {
        let simulation = run(seed);
        records += simulation.engine().last().0;
        restores += simulation.host.restores;
    }
    println!(
        "{} crashes, {records} records, {restores} guests restored and checked",
        seeds * CRASHES_PER_SEED
    );
    assert!(restores >= seeds, "the runs did too little to show anything");
}

#[test]
fn a_seed_reproduces_its_run() {
    assert_eq!(run(7).engine().journal.head(), run(7).engine().journal.head());
    assert_ne!(run(7).engine().journal.head(), run(8).engine().journal.head());
}
