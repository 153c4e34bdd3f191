//! Up to three real engines, with their schedulers, reducers and journals, over simulated disks,
//! clocks, hosts, executors and a simulated repository and network.
//!
//! A seed decides everything: what clients ask, which process moves next, which step fails, which
//! message is lost or repeated, and when a node or its whole host goes down. Each part checks its own
//! promises, and `apply` that no event is impossible.
//!
//! `AENV_SIM_SEED` is the first seed, and `AENV_SIM_CRASHES` how many crashes to get through.

mod builds;
mod clients;
mod host;
mod moves;
mod node;
mod process;
mod repository;
mod sandboxes;

use std::collections::BTreeSet;

use aenv_statemachine::{
    BuildCommand, BuildEvent, Command, CommitCommand, CommitEvent, HostCommand, HostEvent, Live, Millis,
    MoveCommand, MoveEvent, PackCommand, PackEvent, Phase, SandboxCommand, SandboxEvent, SnapshotCommand,
    SnapshotEvent,
};
use fastrand::Rng;
use node::Node;
use process::{Process, Site};
use strum::VariantNames;

const CRASHES_PER_SEED: u64 = 25;

/// All that processes share.
struct World {
    random: Rng,
    /// Whether things still go wrong.
    faults: bool,
    nodes: Vec<Node>,
    guests: host::Guests,
    repository: repository::Repository,
    network: moves::Network,
    clients: clients::Clients,
    /// Those that have begun since one was last run.
    spawned: Vec<Process>,
    /// The names of the commands that were submitted, and of the events that were journalled.
    seen: BTreeSet<(&'static str, &'static str)>,
}

macro_rules! resources {
    ($($resource:ident: $command:ty, $event:ty;)*) => {
        fn name_of(command: &Command) -> (&'static str, &'static str) {
            match command {
                $(Command::$resource(it) => (stringify!($resource), it.into()),)*
                Command::Timer { .. } => unreachable!("only the scheduler fires timers"),
            }
        }

        fn every_name() -> BTreeSet<(&'static str, &'static str)> {
            let mut names = BTreeSet::new();
            $(names.extend(<$command>::VARIANTS.iter().map(|it| (stringify!($resource), *it)));)*
            $(names.extend(<$event>::VARIANTS.iter().map(|it| ("event", *it)));)*
            names
        }
    };
}

resources! {
    Sandbox: SandboxCommand, SandboxEvent;
    Snapshot: SnapshotCommand, SnapshotEvent;
    Commit: CommitCommand, CommitEvent;
    Build: BuildCommand, BuildEvent;
    Move: MoveCommand, MoveEvent;
    Host: HostCommand, HostEvent;
    Pack: PackCommand, PackEvent;
}

struct Simulation {
    sites: Vec<Site>,
    processes: Vec<Process>,
    random: Rng,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let count = [1, 2, 2, 3][random.usize(..4)];
        let nodes = (0..count).map(|_| Node::new(&mut random, count > 1)).collect();
        let (guests, repository, network, clients, spawned, seen) = Default::default();
        let world = World {
            random: random.fork(),
            faults: true,
            nodes,
            guests,
            repository,
            network,
            clients,
            spawned,
            seen,
        };
        let simulation = Self { sites: Site::all(world), processes: Vec::new(), random };
        simulation.sites.iter().for_each(Site::recover);
        simulation
    }

    fn any_site(&mut self) -> Site {
        self.sites[self.random.usize(..self.sites.len())].clone()
    }

    /// Runs one process up to its next pause.
    fn advance(&mut self) {
        self.sites[0].with(|world| self.processes.append(&mut world.spawned));
        let Some(index) = self.random.choice(0..self.processes.len()) else { return };
        if self.processes[index].advance() {
            self.processes.swap_remove(index);
        }
    }

    /// Does one thing, or lets one thing go wrong.
    fn act(&mut self) {
        let site = self.any_site();
        match self.random.u32(..200) {
            0..16 => site.spawn(clients::ask(site.clone())),
            16..128 => (0..3).for_each(|_| self.advance()),
            128..138 => {
                site.with(|world| world.nodes[site.n].host.run_guests(&mut world.random, &mut world.guests))
            }
            138..184 => self.sites.iter().for_each(Site::step),
            184..188 => site.rebalance(false),
            188 | 189 => site.report(HostCommand::Pulled),
            190 => moves::repeat_a_delivery(&site),
            191..195 => site.node(|node| node.now.0 += self.random.u64(..20_000)),
            _ => site.mishap(),
        }
    }

    /// Runs for a while, and then one node goes down: between two steps, or in the middle of one's I/O.
    fn run_until_crash(&mut self) {
        let (site, longest) = (self.any_site(), if self.random.u8(..8) == 0 { 1000 } else { 100 });
        (0..self.random.u32(..longest)).for_each(|_| self.act());
        match self.random.u8(..8) {
            0 => site.report(HostCommand::Stop),
            1..4 => site.node(|node| node.disk.crash_after(self.random.u64(..4))),
            _ => return self.crash(&site),
        }
        for _ in 0..60 {
            if site.node(|node| node.disk.is_down()) {
                break;
            }
            self.act();
        }
        self.crash(&site);
    }

    fn crash(&mut self, site: &Site) {
        site.with(|world| self.processes.append(&mut world.spawned));
        self.processes.retain(|process| process.site.n != site.n);
        site.recover();
        if let Some(after) = self.random.choice([None, Some(0), Some(0), Some(3000)]).flatten() {
            site.report(PackCommand::Enable { after: Millis(after) });
        }
    }

    /// With the faults over, everything that is owed gets done and every client is answered.
    fn settle(&mut self, after_millis: u64) {
        let site = self.any_site();
        site.with(|world| {
            world.faults = false;
            world.nodes.iter_mut().for_each(|node| node.heal(after_millis));
        });
        // Longer than any wait, but for those that the callers skip.
        let mut quiet_rounds = 0;
        for _ in 0..5000 {
            self.sites.iter().filter(|it| it.state(Live::has_sleepers)).for_each(|it| it.rebalance(true));
            self.sites.iter().for_each(Site::step);
            (0..=2 * self.processes.len()).for_each(|_| self.advance());
            let is_quiet =
                self.processes.is_empty() && self.sites.iter().all(|it| it.node(|node| node.is_quiet()));
            quiet_rounds += u32::from(is_quiet);
            // A move waits for its sandbox's commits, of which some never succeed.
            let is_moving = self.sites.iter().any(|it| it.state(|state| state.moves().next().is_some()));
            if is_quiet && quiet_rounds > 8 && !is_moving {
                return site.with(World::assert_at_rest);
            }
            self.sites.iter().for_each(|it| it.node(|node| node.now.0 += if is_quiet { 6000 } else { 20 }));
        }
        panic!("work is left undone");
    }
}

impl World {
    fn assert_at_rest(&mut self) {
        for node in &self.nodes {
            let state = node.state();
            assert!(state.sandboxes().all(|it| matches!(it.phase, Phase::Running | Phase::Paused)));
            assert!(state.sandboxes().all(|it| it.owner.is_client()), "a hidden sandbox is left");
            assert_eq!(state.parcels().count(), 0, "a move is left");
            node.host.assert_holds_exactly(state);
        }
        self.clients.check(&self.nodes);
    }

    /// Once every deadline has passed, nothing runs or waits, and nothing is kept for what has ended.
    fn assert_expired(&mut self) {
        for state in self.nodes.iter().map(Node::state) {
            assert!(state.sandboxes().all(|it| it.phase == Phase::Paused), "a deadline was not applied");
            assert_eq!(state.unfinished_builds().count(), 0, "a build has no end");
            assert!(
                state.snapshots().all(|it| it.owner.is_client() && !it.is_retained()),
                "what a build left stays"
            );
            assert_eq!(
                state.has_room(1, 1).err().filter(|_| !state.is_draining()),
                None,
                "room is kept for nobody"
            );
        }
        self.repository.assert_holds_exactly(&self.nodes);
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

fn run<T>(seed: u64, result: impl FnOnce(&mut World) -> T) -> T {
    let _seed = Seed(seed);
    let mut simulation = Simulation::new(seed);
    (0..CRASHES_PER_SEED).for_each(|_| simulation.run_until_crash());
    [0, 10_000_000, 10_000_000].into_iter().for_each(|after| simulation.settle(after));
    simulation.sites[0].with(|world| {
        world.assert_expired();
        result(world)
    })
}

#[test]
fn crashes_and_faults_at_every_step_lose_nothing_and_reach_every_command_and_event() {
    const USUAL: u64 = 2500;
    let setting = |name, default: u64| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (first, crashes) = (setting("AENV_SIM_SEED", 0), setting("AENV_SIM_CRASHES", USUAL));
    let (mut records, mut restores, mut unseen) = (0, 0, every_name());
    for seed in first..first + crashes.div_ceil(CRASHES_PER_SEED) {
        run(seed, |world| {
            records += world.nodes.iter().map(|node| node.engine().last().0).sum::<u64>();
            restores += world.guests.restores;
            unseen.retain(|name| !world.seen.contains(name));
        });
    }
    println!("{crashes} crashes, {records} records, {restores} guests restored and checked");
    assert!(crashes < USUAL || unseen.is_empty(), "these never happened: {unseen:?}");
}

#[test]
fn a_seed_reproduces_its_run() {
    let head = |seed| run(seed, |world| world.nodes[0].engine().journal.head());
    assert_eq!(head(7), head(7));
    assert_ne!(head(7), head(8));
}
