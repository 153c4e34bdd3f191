//! One simulated node: its engine's steps, its mishaps, and its recovery.

use std::{collections::BTreeMap, mem};

use aenv_journal::{Checkpointer, Options, Retention, sim::SimDisk};
use aenv_statemachine::{
    Actor, BuildPolicy, Command, Effect, Event, HostCommand, Idle, Incident, IncidentCause, Lane, Live, Lull,
    Millis, Phase, Policy, Record, Room, SandboxCommand, SandboxEvent, Seconds, State, Timestamp, Usage,
    apply,
};
use fastrand::Rng;

use super::{
    World, builds,
    host::Host,
    moves,
    process::{Mailbox, Site},
    repository, sandboxes,
};
use crate::engine::{Engine, RecoverError, Reply, Request, Task};

const CHECKPOINT_RECORDS: usize = 20;
const OPTIONS: Options = Options { segment_bytes: 16 << 10, retention: Retention::Bytes(0) };

pub(super) struct Node {
    pub(super) now: Timestamp,
    pub(super) disk: SimDisk,
    pub(super) policy: Policy,
    /// Absent only while the node is down.
    engine: Option<Engine<Mailbox<Reply>, SimDisk>>,
    pub(super) inbox: Vec<Request<Mailbox<Reply>>>,
    pub(super) unfinished: Vec<Lane>,
    checkpoint: Option<(Checkpointer<SimDisk>, State)>,
    /// The state that checkpoints are made of, which sees only the records that steps give out.
    followed: State,
    pub(super) host: Host,
    pub(super) builds: builds::Running,
    pub(super) plans: builds::Plans,
}

impl Node {
    pub(super) fn new(random: &mut Rng, shares_repository: bool) -> Self {
        let (timeout, waiting_timeout, keep) = (Seconds(100), Seconds(60), Seconds(200));
        let builds = BuildPolicy { max_concurrent: random.u32(1..3), timeout, waiting_timeout, keep };
        let max_sandboxes = random.bool().then(|| random.u32(2..6));
        let (engine, inbox, unfinished, checkpoint, followed, host) = Default::default();
        Self {
            now: Timestamp(random.u64(1_000_000..2_000_000)),
            disk: SimDisk::new(random.u64(..)),
            policy: Policy {
                reserved_disk_mib: 8,
                max_sandboxes,
                max_memory_mib: random.bool().then(|| 128 * random.u32(2..8)),
                long_stretch: Some(random.usize(2..5)),
                idle_sleep: Some(Seconds(2)),
                shares_repository,
                builds,
            },
            engine,
            inbox,
            unfinished,
            checkpoint,
            followed,
            host,
            builds: Default::default(),
            plans: Default::default(),
        }
    }

    pub(super) fn engine(&self) -> &Engine<Mailbox<Reply>, SimDisk> {
        self.engine.as_ref().unwrap()
    }

    pub(super) fn is_up(&self) -> bool {
        self.engine.is_some()
    }

    pub(super) fn state(&self) -> &Live {
        self.engine().state()
    }

    pub(super) fn heal(&mut self, after_millis: u64) {
        self.disk.set_full(false);
        self.now.0 += after_millis;
        let memory = HostCommand::Observe { spare_mib: 1 << 20, starting: 0 };
        for plenty in [memory, HostCommand::ObserveDisk { free_mib: 1 << 20, holders: None }] {
            self.inbox.push(Request::of_node(crate::engine::Origin::Report, plenty.into()));
        }
    }

    /// Whether nothing is under way, or waits for anything but a deadline.
    pub(super) fn is_quiet(&self) -> bool {
        let (engine, state) = (self.engine(), self.state());
        let is_empty = self.inbox.is_empty() && self.unfinished.is_empty() && engine.held.is_empty();
        let is_owed = |lane| {
            matches!(state.owed(lane, self.now), Some(aenv_statemachine::Owed::Now(_)))
                || state.due(lane, self.now).is_some_and(|at| at <= self.now)
        };
        is_empty
            && !state.sandboxes().any(|it| it.asleep)
            && engine.scheduler.is_idle()
            && engine.parked.is_empty()
            && engine.waiting.is_empty()
            && !state.lanes().any(is_owed)
    }

    /// No client's guest starts on a node that is full or draining.
    fn assert_admitted(&self, record: &Record) {
        let count = match &record.event {
            _ if record.actor == Actor::Node => 0,
            Event::Sandbox(SandboxEvent::CreateRequested { .. } | SandboxEvent::ResumeRequested { .. }) => 1,
            Event::Sandbox(SandboxEvent::ForkRequested { children, moves, .. }) => {
                children.len() - moves.len()
            }
            _ => 0,
        };
        let most = [self.policy.max_sandboxes, self.policy.max_memory_mib.map(|mib| mib / 128)];
        let fits = most
            .into_iter()
            .flatten()
            .all(|most| self.followed.occupancy().active + count as u64 <= most.into());
        assert!(count == 0 || (fits && !self.followed.is_draining()), "a guest was let in without room");
    }
}

impl Site {
    pub(super) fn step(&self) {
        for (task, effect) in self.with(|world| world.step(self.n)) {
            let site = self.clone();
            match effect {
                Effect::Sandbox(it) => self.spawn_as(Some(task), async move {
                    sandboxes::perform(site.clone(), it).await.map(|report| site.maybe_idle(report))
                }),
                Effect::Unlink(it) => self.spawn_as(Some(task), sandboxes::unlink(site, it)),
                Effect::Compact(id, it) => self.spawn_as(Some(task), sandboxes::compact(site, id, it)),
                Effect::Pack(op, it) => self.spawn_as(Some(task), sandboxes::pack(site, op, it)),
                Effect::Evict(round) => self.spawn_as(Some(task), async move {
                    (!site.fails(8)).then(|| HostCommand::Evicted { round }.into())
                }),
                Effect::Commit(it) => self.spawn_as(Some(task), repository::perform(site, it)),
                Effect::Build(it) => {
                    let unwanted = task.unwanted.clone();
                    self.spawn_as(Some(task), builds::perform(site, it, unwanted));
                }
                Effect::Move(it) => self.spawn_as(Some(task), moves::perform(site, it)),
            }
        }
    }

    /// Finds that some of the guests which fall asleep are idle.
    fn maybe_idle(&self, report: Command) -> Command {
        self.with(|World { random, nodes, .. }| {
            let node = &nodes[self.n];
            let sleeps =
                |id| node.state().sandbox(id).is_some_and(|it| matches!(it.phase, Phase::Sleeping { .. }));
            match report {
                Command::Sandbox(SandboxCommand::Captured { sandbox, op, vmm })
                    if sleeps(sandbox) && random.bool() =>
                {
                    let idle = Idle { since: node.now, until: Some(node.now + Millis(random.u64(..20_000))) };
                    SandboxCommand::CapturedIdle { sandbox, op, vmm, idle }.into()
                }
                report => report,
            }
        })
    }

    /// Looks at a host that has room for all of its guests, or at random.
    pub(super) fn rebalance(&self, is_plenty: bool) {
        let command = self.with(|World { random, nodes, .. }| {
            let room =
                Room { free: if is_plenty { 1 << 20 } else { random.u64(..1000) }, margin: 100, total: 1000 };
            let mut usage = || Usage {
                private_mib: random.u64(..300),
                is_busy: random.bool(),
                is_held: !is_plenty && random.bool(),
            };
            let guests: BTreeMap<_, _> =
                nodes[self.n].followed.sandboxes().map(|it| (it.id, usage())).collect();
            let (op, until) =
                (random.u128(..).into(), Some(nodes[self.n].now + Millis(random.u64(..20_000))));
            match random.choice(&guests).filter(|_| !is_plenty && random.u8(..3) == 0) {
                Some((&sandbox, &Usage { private_mib, .. })) => {
                    let quiet = Millis(random.u64(..4000));
                    HostCommand::Idle { lull: Lull { sandbox, quiet, until, private_mib, room }, op }
                }
                None => HostCommand::Rebalance { room, guests, seed: op },
            }
        });
        self.report(command);
    }

    pub(super) fn mishap(&self) {
        let lost = self.with(|World { random, nodes, clients, .. }| {
            let node = &mut nodes[self.n];
            match random.u8(..32) {
                // It may fail, as it may in a node, and the log must not care.
                0..12 => drop(
                    node.checkpoint.take().map(|(checkpointer, state)| checkpointer.write(&state.encode())),
                ),
                12..24 => node.disk.set_full(random.u8(..8) == 0),
                24..28 => node.disk.fail_next_sync(),
                28 => node.now.0 -= random.u64(..10_000),
                29 | 30 => return node.host.kill_a_vmm(random).inspect(|it| clients.excuse([it.sandbox()])),
                _ => {
                    let running = node.followed.sandboxes().filter_map(|it| Some((it.id, it.vm?)));
                    let (sandbox, vm) = random.choice(Vec::from_iter(running))?;
                    let cause = if random.bool() { IncidentCause::IoError } else { IncidentCause::DiskFull };
                    let incident = Incident { cause, count: random.u64(..4), detail: String::new() };
                    return Some(SandboxCommand::Incident { sandbox, vm, incident });
                }
            }
            None
        });
        lost.into_iter().for_each(|report| self.report(report));
    }

    /// Ends the node, if it runs, and starts another, which may itself crash while it recovers.
    pub(super) fn recover(&self) {
        let lost = self.with(|World { random, nodes, clients, .. }| {
            let node = &mut nodes[self.n];
            let published = node.engine.take().map(|engine| {
                assert_eq!(
                    *engine.working,
                    **engine.durable.read(),
                    "a step left decisions that are not durable"
                );
                (engine.last(), (*engine.working).clone())
            });
            (node.inbox, node.unfinished, node.checkpoint, node.builds) = Default::default();
            if random.u8(..10) == 0 {
                clients.excuse(node.host.cut_power());
            }
            node.now.0 += random.u64(..10_000);
            let engine = loop {
                node.disk.crash();
                if random.u8(..8) == 0 {
                    node.disk.crash_after(random.u64(..4));
                }
                match Engine::recover(node.disk.clone(), OPTIONS, CHECKPOINT_RECORDS, node.policy, node.now) {
                    Ok(engine) if !node.disk.is_down() => break engine,
                    Ok(_) | Err(RecoverError::Journal(_)) if node.disk.is_down() => {}
                    other => panic!("the node does not start: {:?}", other.err()),
                }
            };
            if let Some((last, state)) = published {
                // One batch may have become durable without the node learning of it.
                assert!(engine.last() >= last, "published records are lost");
                assert!(engine.last() > last || **engine.state() == state, "replay gives another state");
            }
            engine.state().check_invariants().unwrap();
            node.followed = (**engine.state()).clone();
            node.engine = Some(engine);
            let lost = node.host.adopt(random, &node.followed);
            clients.check(nodes);
            lost
        });
        lost.into_iter().for_each(|report| self.report(report));
        builds::resume(self);
        // As in a node, this step knows of every VM that is lost before a timer can fire.
        self.step();
    }
}

impl World {
    fn step(&mut self, n: usize) -> Vec<(Task, Effect)> {
        let node = &mut self.nodes[n];
        let Some(engine) = node.engine.as_mut().filter(|_| !node.disk.is_down()) else { return Vec::new() };
        mem::take(&mut node.unfinished).into_iter().for_each(|lane| engine.unfinished(lane, node.now));
        let output = engine.step(node.now, || self.random.u128(..).into(), mem::take(&mut node.inbox));
        // A node whose disk has gone down under it is dead, and tells nobody anything.
        if node.disk.is_down() {
            return Vec::new();
        }
        if engine.lull.is_none() {
            engine.scheduler.assert_follows(engine.state(), node.now);
        }
        for (mailbox, reply) in output.replies {
            mailbox.replace(Some(reply));
        }
        for record in &output.records {
            node.assert_admitted(record);
            builds::assert_carried_on(&node.plans, &record.event);
            self.clients.follow(&node.followed, record);
            apply(&mut node.followed, record).unwrap();
            self.seen.insert(("event", record.event.kind()));
        }
        node.checkpoint =
            node.checkpoint.take().or(output.checkpoint.map(|due| (due, node.followed.clone())));
        if !output.records.is_empty() {
            node.engine().catalog.read().assert_follows(&node.followed);
            node.host.let_traffic_in(&node.followed);
            self.clients.check(&self.nodes);
        }
        output.tasks
    }
}
