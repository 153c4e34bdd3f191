//! Three reducers that move and fork sandboxes among themselves. A seed decides what clients ask,
//! which steps fail, when nodes crash, and which messages are lost, late or repeated.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::{testing::*, *};

const NAMES: [&str; 3] = ["a", "b", "c"];
const ACTIONS: u8 = 28;

#[derive(Clone)]
enum Message {
    Arrive { from: usize, to: usize, op: OpId, release: Release, departure: Box<Departure> },
    Confirm { to: usize, sandbox: SandboxId, op: OpId },
}

struct Cluster {
    nodes: Vec<World>,
    /// Every message ever sent. Any may be delivered at any time, again and again.
    network: Vec<Message>,
    /// How far each node's journal has been read into the fields below.
    read: [usize; 3],
    /// The sandboxes that have begun and not ended, and the highest epoch that each has had.
    alive: BTreeMap<SandboxId, u64>,
    arrivals: usize,
}

fn choose<T: Clone>(from: impl IntoIterator<Item = T>, pick: usize) -> Option<T> {
    let all: Vec<_> = from.into_iter().collect();
    all.get(pick % all.len().max(1)).cloned()
}

impl Cluster {
    fn new() -> Self {
        let nodes: Vec<_> = (0..3).map(World::numbered).collect();
        let read = std::array::from_fn(|n| nodes[n].journal.len());
        Self { nodes, network: Vec::new(), read, alive: BTreeMap::new(), arrivals: 0 }
    }

    fn act(&mut self, n: usize, action: u8, pick: usize) {
        let node = &mut self.nodes[n];
        let sandbox = choose(node.state.sandboxes().map(|it| it.id), pick).unwrap_or(0.into());
        let (op, other) = (node.id(), NAMES[(n + 1 + pick / 7 % 2) % 3]);
        let open = choose(node.state.moves().map(|it| (it.sandbox, it.op)), pick);
        let command = match (action, open) {
            (0, _) if self.alive.len() < 4 => node.create_command(None).1,
            (1, _) if self.alive.len() < 4 => node.spread_command(sandbox, &[other, other], None).2,
            (2, _) => Command::Pause { sandbox, op, cause: PauseCause::Requested },
            (3, _) => Command::Connect { sandbox, op, ttl: TTL },
            (4, _) if pick.is_multiple_of(2) => Command::Kill { sandbox, op },
            (4, _) => Command::Save { sandbox, op },
            (5, _) => return node.fail(sandbox),
            (6, _) => return node.tick(node.now + Seconds(100)),
            // A crash keeps the journal alone, and the clock may have been set back.
            (7, _) => return (node.state, node.now) = (node.replayed(pick), Timestamp(node.now.0 / 2)),
            (8, Some((sandbox, op))) => Command::Abandon { sandbox, op, failure: failure() },
            (9, Some((sandbox, _))) => Command::Overdue { sandbox },
            (10..=12, _) => Command::Move { sandbox, op, to: self::node(other) },
            (13..=18, Some((sandbox, _))) => return self.drive(n, sandbox),
            (19..=21, _) => return self.deliver(choose(self.network.iter().rev().take(3).cloned(), pick)),
            (22..=23, _) => return self.deliver(choose(self.network.iter().cloned(), pick)),
            _ => return node.settle(),
        };
        let _ = node.submit(command);
    }

    /// Takes the next step of a move, knowing nothing but the state.
    fn drive(&mut self, n: usize, sandbox: SandboxId) {
        let node = &mut self.nodes[n];
        let Some(Move { op, to, departure, .. }) = node.state.move_of(sandbox).cloned() else { return };
        if let Some(departure) = departure {
            let release = node.state.release_of(sandbox, NAMES[n]).unwrap();
            let to = NAMES.iter().position(|name| *name == to.node).unwrap();
            self.network.push(Message::Arrive { from: n, to, op, release, departure });
        } else if node.submit(Command::Release { sandbox, op }).is_err() {
            let _ = node.submit(Command::Hold { sandbox, op });
        }
    }

    fn deliver(&mut self, message: Option<Message>) {
        match message {
            Some(Message::Arrive { from, to, op, release, departure }) => {
                let arrive = self.nodes[to].arrive_command(&release, &departure);
                self.nodes[to].submit(arrive).expect("nothing refuses a released sandbox");
                self.network.push(Message::Confirm { to: from, sandbox: departure.passport.sandbox, op });
            }
            Some(Message::Confirm { to, sandbox, op }) => {
                let _ = self.nodes[to].submit(Command::Confirmed { sandbox, op, failure: None });
            }
            None => {}
        }
    }

    fn check(&mut self) {
        for (node, read) in self.nodes.iter().zip(&mut self.read) {
            for record in &node.journal[std::mem::replace(read, node.journal.len())..] {
                match &record.event {
                    Event::CreateRequested { sandbox, .. } => self.alive.extend([(*sandbox, 0)]),
                    Event::Forked { children, .. } => self.alive.extend(children.iter().map(|it| (*it, 0))),
                    Event::Killed { sandbox, .. } | Event::StartFailed { sandbox, .. } => {
                        self.alive.remove(sandbox).expect("a sandbox ends once");
                    }
                    Event::MovedIn { arrival, .. } => {
                        let epoch = self.alive.get_mut(&arrival.passport.sandbox).expect("it has not ended");
                        *epoch += 1;
                        self.arrivals += 1;
                        assert_eq!(arrival.passport.epoch, *epoch, "each epoch has one owner");
                    }
                    _ => {}
                }
            }
        }
        let mut found = BTreeSet::new();
        for state in self.nodes.iter().map(|node| &node.state) {
            for id in state.sandboxes().map(|it| it.id) {
                assert!(found.insert(id), "{id} has two owners");
                assert_eq!(self.alive.get(&id), Some(&state.epoch(id)));
            }
            for passport in state.moves().flat_map(|it| &it.departure).map(|it| &it.passport) {
                if self.alive.get(&passport.sandbox) == Some(&(passport.epoch - 1)) {
                    assert!(found.insert(passport.sandbox), "{} is owned and on its way", passport.sandbox);
                }
            }
        }
        assert!(found.iter().eq(self.alive.keys()), "a sandbox is lost");
    }

    /// With nothing failing any more, every move ends within a few rounds.
    fn heal(&mut self) {
        for n in (0..3).cycle().take(12) {
            self.nodes[n].settle();
            for sandbox in self.nodes[n].state.moves().map(|it| it.sandbox).collect::<Vec<_>>() {
                let mut next = self.network.len();
                self.drive(n, sandbox);
                while let Some(message) = self.network.get(next).cloned() {
                    self.deliver(Some(message));
                    self.check();
                    next += 1;
                }
            }
            self.check();
        }
    }
}

fn run(steps: Vec<(usize, u8, usize)>) -> Cluster {
    let mut cluster = Cluster::new();
    for (node, action, pick) in steps {
        cluster.act(node, action, pick);
        cluster.check();
    }
    cluster.heal();
    for message in cluster.network.clone() {
        cluster.deliver(Some(message));
        cluster.check();
    }
    cluster
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn sandbox_never_has_two_owners_and_ends_up_with_one(
        steps in prop::collection::vec((0..3usize, 0..ACTIONS, 0..1000usize), 600)
    ) {
        let mut cluster = run(steps);
        prop_assume!(cluster.arrivals > 0);
        let owned: usize = cluster.nodes.iter().map(|node| node.state.sandboxes().count()).sum();
        prop_assert_eq!(owned, cluster.alive.len());
        for (n, node) in (0..).zip(&mut cluster.nodes) {
            node.settle();
            prop_assert!(node.state.moves().next().is_none() && node.state.stored.forks.is_empty());
            node.state.sandboxes().map(|it| it.id).collect::<Vec<_>>().into_iter().for_each(|id| node.kill(id));
            prop_assert_eq!(&node.state.index.references, &World::numbered(n).state.index.references);
            prop_assert!(node.state.stored.mobility.epochs.is_empty());
        }
    }
}
