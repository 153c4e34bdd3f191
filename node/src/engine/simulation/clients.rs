//! Simulated clients, which remember what they were told and hold the nodes to it.

use std::collections::{BTreeMap, BTreeSet};

use aenv_statemachine::{
    Actor, BuildCommand, BuildEvent, Child, Command, Egress, Event, HostCommand, Idempotency, Identity,
    Machine, MoveCommand, OnTimeout, OpId, Order, Outcome, Owner, PauseCause, Record, SandboxCommand,
    SandboxEvent, SandboxId, Seconds, SnapshotCommand, SnapshotId, SnapshotName, Source, Spec, State,
    Timestamp,
};

use super::{World, builds, host::Host, moves::address, node::Node, process::Site, repository};
use crate::engine::{EngineError, Reply};

/// Above this many sandboxes or snapshots on a node, clients mostly delete.
const CROWD: usize = 4;
const FRONT_PATIENCE: Seconds = Seconds(120);
const TEMPLATES: [&str; 2] = ["a", "inspect-b"];

#[derive(Default)]
pub(super) struct Clients {
    keys: u32,
    /// Keyed requests that can be sent again to their nodes, as after a lost answer.
    repeatable: Vec<(usize, SandboxCommand)>,
    /// Requests that have had no answer, and that a front would send again as they are, with about their time.
    unanswered: BTreeMap<OpId, (usize, Timestamp, SandboxCommand)>,
    /// The time of the latest record.
    latest: Timestamp,
    begun: BTreeSet<OpId>,
    first_answers: BTreeMap<String, Outcome>,
    /// The keys of the requests that have taken effect.
    effective: BTreeSet<String>,
    /// With the highest epoch that each has been seen at.
    promised: BTreeMap<SandboxId, u64>,
    /// Sandboxes that may end: a kill was sent, expiry kills them, or their VM was destroyed.
    excused: BTreeSet<SandboxId>,
    killed: BTreeSet<SandboxId>,
    snapshots: BTreeSet<SnapshotId>,
    deleting: BTreeSet<SnapshotId>,
}

fn key_of(command: &SandboxCommand) -> Option<&str> {
    use SandboxCommand::{Create, Fork, Snapshot};
    let (Create { key, .. } | Snapshot { key, .. } | Fork { key, .. }) = command else { return None };
    key.as_ref().map(|key| key.key.as_str())
}

pub(super) async fn ask(site: Site) {
    if site.one_in(24) {
        repository::adopt(&site).await;
        return;
    }
    let command = site.with(|world| {
        if world.random.u8(..4) == 0 { choose_other(world, site.n) } else { choose(world, site.n).into() }
    });
    let client = || Actor::Client { key: "default".into(), peer: String::new() };
    let reply = site.submit(client(), command.clone()).await;
    match command {
        Command::Sandbox(command) => site.with(|world| world.clients.answered(command, reply)),
        Command::Build(BuildCommand::Request { build, order }) if !site.one_in(8) => {
            let identity =
                site.one_in(2).then(|| Identity { fingerprint: [0; 32], shares: order.name == TEMPLATES[1] });
            builds::start(&site, client(), build, identity).await;
        }
        _ => {}
    }
}

/// A request about a sandbox. Like a node's API, each attempt draws new IDs.
fn choose(World { random, nodes, clients, guests, .. }: &mut World, n: usize) -> SandboxCommand {
    let state = nodes[n].state();
    let sandboxes = Vec::from_iter(state.sandboxes().map(|it| it.id));
    let snapshot = random.choice(Vec::from_iter(state.snapshots().filter(|it| it.is_template())));
    let sandbox = random.choice(&sandboxes).copied().unwrap_or(0.into());
    clients.unanswered.retain(|_, (_, sent, _)| *sent + FRONT_PATIENCE > clients.latest);
    if random.u8(..6) == 0
        && let Some((.., again)) = clients.unanswered.values().find(|it| it.0 == n)
    {
        return again.clone();
    }
    let (op, ttl, disk_only) = (random.u128(..).into(), Seconds(random.u32(1..120)), random.u8(..4) == 0);
    clients.keys += 1;
    let key = random.bool().then(|| Idempotency { key: clients.keys.to_string(), fingerprint: [0; 32] });
    let repeatable = Vec::from_iter(clients.repeatable.iter().rev().filter(|it| it.0 == n).take(3));
    let mut command = match (random.u8(..24), snapshot) {
        (0..7, _) if sandboxes.len() > CROWD => SandboxCommand::Kill { sandbox, op },
        (0..3, _) => {
            let source = snapshot.map_or(Source::Image(Host::blank_image()), |it| Source::Snapshot(it.id));
            let on_timeout = if random.u8(..4) == 0 { OnTimeout::Kill } else { OnTimeout::Pause };
            let spec = Spec { on_timeout, expires_to_disk: disk_only, ..Spec::default() };
            SandboxCommand::Create { sandbox, op, owner: Owner::Client, source, spec, ttl, key }
        }
        (3..5, _) => {
            let (children, moves) = Default::default();
            SandboxCommand::Fork { sandbox, op, children, moves, ttl, allow_paused: !disk_only, key }
        }
        (5..7, _) if !repeatable.is_empty() => random.choice(repeatable).unwrap().1.clone(),
        (7..11, _) => {
            let name = random.bool().then(|| name(random));
            SandboxCommand::Snapshot { sandbox, op, name, key, disk_only }
        }
        (11, Some(it)) if random.bool() => SandboxCommand::Rewind { sandbox: it.source, op, snapshot: it.id },
        (12, _) => SandboxCommand::SetTimeout { sandbox, ttl },
        (13, _) => SandboxCommand::Refresh { sandbox, ttl },
        (14, _) if random.bool() => {
            SandboxCommand::SetEgress { sandbox, egress: Egress::default(), offline: disk_only }
        }
        (14, _) => SandboxCommand::SetRetention { sandbox, retention: disk_only.then_some(ttl) },
        (15, _) => SandboxCommand::Pause { sandbox, op, cause: PauseCause::Shutdown, disk_only: false },
        (16..19, _) => SandboxCommand::Pause { sandbox, op, cause: PauseCause::Requested, disk_only },
        (19, _) => SandboxCommand::Resume { sandbox, op, ttl, disk_only },
        _ => SandboxCommand::Connect { sandbox, op, ttl, disk_only },
    };
    match &mut command {
        SandboxCommand::Create { sandbox, op, .. } => {
            (*sandbox, *op) = (random.u128(..).into(), random.u128(..).into())
        }
        SandboxCommand::Snapshot { op, .. } => *op = random.u128(..).into(),
        SandboxCommand::Fork { op, children, moves, .. } => {
            (*op, *children) = (random.u128(..).into(), vec![random.u128(..).into(), random.u128(..).into()]);
            let placed = children.iter().map(|child| (*child, random.usize(..nodes.len())));
            *moves = placed.filter(|(_, to)| *to != n).map(|(child, to)| (child, address(to, 0))).collect();
        }
        SandboxCommand::Kill { sandbox, .. } => clients.excuse([*sandbox]),
        SandboxCommand::Rewind { sandbox, .. } => guests.allow_rewind(*sandbox),
        _ => {}
    }
    clients.repeatable.extend(key_of(&command).map(|_| (n, command.clone())));
    clients.unanswered.extend(command.begins().map(|op| (op, (n, clients.latest, command.clone()))));
    command
}

fn name(random: &mut fastrand::Rng) -> SnapshotName {
    SnapshotName { name: TEMPLATES[random.usize(..2)].into(), tag: random.u8(..2).to_string() }
}

/// A request about anything else.
fn choose_other(World { random, nodes, clients, .. }: &mut World, n: usize) -> Command {
    let state = nodes[n].state();
    let snapshots = Vec::from_iter(state.snapshots().filter(|it| it.is_template()).map(|it| it.id));
    let snapshot = random.choice(&snapshots).copied().unwrap_or(0.into());
    let sandbox = random
        .choice(Vec::from_iter(state.sandboxes().map(|it| it.id).chain(state.moves().map(|it| it.sandbox))));
    let (op, to, called) = (random.u128(..).into(), random.usize(..nodes.len()), name(random));
    match (random.u8(..24), sandbox) {
        (0..12, _) if snapshots.len() > CROWD => {
            clients.deleting.insert(snapshot);
            SnapshotCommand::Delete {
                snapshots: vec![snapshot],
                names: Vec::from_iter(random.bool().then_some(called)),
            }
            .into()
        }
        (4..16, Some(sandbox)) if to != n => {
            MoveCommand::Move { sandbox, op, to: address(to, random.u8(..2)) }.into()
        }
        (16, _) => SnapshotCommand::Tag { snapshot, seed: op, names: vec![called] }.into(),
        (17, _) => BuildCommand::DeleteTemplate { template: called.name }.into(),
        (18, _) if random.bool() => {
            BuildCommand::SetPublic { template: called.name, public: random.bool() }.into()
        }
        (18, _) => BuildCommand::Tidy.into(),
        (19..21, _) => HostCommand::SetDraining { draining: random.u8(..6) == 0 }.into(),
        (22, Some(sandbox)) if random.u8(..4) == 0 => HostCommand::Want { sandbox }.into(),
        (21, _) if random.bool() => {
            HostCommand::ObserveDisk { free_mib: random.u64(..200), holders: None }.into()
        }
        (21, _) => HostCommand::Observe { spare_mib: random.u64(..2000), starting: 1 }.into(),
        _ => {
            let order = Order::new(called.name, vec![called.tag], Machine { vcpus: 1, memory_mib: 128 });
            BuildCommand::Request { build: random.u128(..).into(), order }.into()
        }
    }
}

impl Clients {
    fn answered(&mut self, command: SandboxCommand, reply: Reply) {
        if !matches!(reply, Err(EngineError::Stopped)) {
            command.begins().map(|op| self.unanswered.remove(&op));
        }
        let outcome = match reply {
            Ok(outcome) => outcome,
            Err(EngineError::Refused(_) | EngineError::Journal(_) | EngineError::Stopped) => return,
        };
        if let Some(key) = key_of(&command) {
            let first = self.first_answers.entry(key.into()).or_insert_with(|| outcome.clone());
            assert_eq!(*first, outcome, "a repeated request got another answer");
        }
        match (command, outcome) {
            (SandboxCommand::Refresh { .. }, outcome) => {
                assert!(matches!(outcome, Outcome::Running(_)), "a pause was undone")
            }
            (_, Outcome::Started(it)) => _ = self.promised.entry(it.id).or_default(),
            (_, Outcome::Snapshot(id, None)) => self.snapshots.extend([id]),
            (_, Outcome::Forked(children)) => {
                for child in children {
                    let Child::Started(it) = child else { continue };
                    self.promised.entry(it.id).or_default();
                }
            }
            (SandboxCommand::Kill { sandbox, .. }, _) => self.killed.extend([sandbox]),
            _ => {}
        }
    }

    pub(super) fn excuse(&mut self, sandboxes: impl IntoIterator<Item = SandboxId>) {
        self.excused.extend(sandboxes);
    }

    /// Looks at a record before `state` has it.
    pub(super) fn follow(&mut self, state: &State, record: &Record) {
        use SandboxEvent::{CreateRequested, ForkRequested, SnapshotRequested};
        self.latest = self.latest.max(record.at);
        if let Event::Sandbox(event) = &record.event
            && let Some(op) = event.begins().filter(|_| record.actor != Actor::Node)
        {
            assert!(self.begun.insert(op), "a call happened twice");
        }
        match &record.event {
            Event::Sandbox(
                CreateRequested { key: Some(it), .. }
                | ForkRequested { key: Some(it), .. }
                | SnapshotRequested { key: Some(it), .. },
            ) => {
                assert!(self.effective.insert(it.key.clone()), "a keyed request happened twice");
            }
            Event::Build(BuildEvent::BuildFinished { build }) => {
                let is_tagged = |name| state.snapshot_named(&name).is_some_and(|it| it.build == Some(*build));
                assert!(
                    state.build(*build).unwrap().order.names().all(is_tagged),
                    "a ready build has no template"
                );
            }
            Event::Sandbox(event) => {
                let is_hidden = state.sandbox(event.sandbox()).is_some_and(|it| !it.owner.is_client());
                assert!(!is_hidden || record.actor == Actor::Node, "a client has reached a hidden sandbox");
            }
            _ => {}
        }
    }

    pub(super) fn check(&mut self, nodes: &[Node]) {
        let all = nodes.iter().filter(|node| node.is_up()).flat_map(|node| node.state().sandboxes());
        self.excuse(
            all.filter(|it| it.spec.on_timeout == OnTimeout::Kill || it.spec.retention.is_some())
                .map(|it| it.id),
        );
        // What a node that is going down has in its journal is known only once it is back.
        if nodes.iter().any(|node| node.disk.is_down() || !node.is_up()) {
            return;
        }
        let (mut owned, mut leaving) = (BTreeSet::new(), BTreeSet::new());
        for state in nodes.iter().map(Node::state) {
            for sandbox in state.sandboxes() {
                assert!(owned.insert(sandbox.id), "a sandbox has two owners");
                assert!(!self.killed.contains(&sandbox.id), "a killed sandbox is back");
                if let Some(epoch) = self.promised.get_mut(&sandbox.id) {
                    assert!(
                        std::mem::replace(epoch, state.epoch(sandbox.id)) <= *epoch,
                        "an old copy of a sandbox is back"
                    );
                }
            }
            leaving.extend(state.moves().filter(|it| it.departure.is_some()).map(|it| it.sandbox));
        }
        self.promised.retain(|id, _| !self.excused.contains(id) || owned.contains(id));
        self.snapshots.retain(|id| !self.deleting.contains(id));
        assert!(
            self.promised.keys().all(|id| owned.contains(id) || leaving.contains(id)),
            "a sandbox is lost"
        );
        assert!(
            self.snapshots.iter().all(|id| nodes.iter().any(|it| it.state().snapshot(*id).is_some())),
            "a snapshot is lost"
        );
    }
}
