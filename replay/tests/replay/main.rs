//! The tools, on journals that the real reducer wrote.

mod audit;
mod history;
mod released;
mod report;

use aenv_journal::{FsDisk, Journal, Lsn, Options, Retention, Space};
use aenv_replay::History;
use aenv_statemachine::*;
use tempfile::TempDir;

/// A name or label that would act, were it not kept as text.
const HOSTILE: &str = "=1+1\n</td></pre><img src=x onerror=\"document.title='run'\">\u{1b}[2J,'&amp;";
const SECRET: &[u8] = b"hunter2";
const TTL: Seconds = Seconds(300);

/// A node whose executors always succeed.
struct Node {
    dir: TempDir,
    journal: Journal<FsDisk>,
    state: Live,
    now: Timestamp,
    ids: u128,
    /// The state after each record, from position 0.
    states: Vec<State>,
}

impl Node {
    fn new(retention: Retention) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let options = Options { segment_bytes: 4096, retention };
        let (journal, _) = Journal::open(FsDisk::new(dir.path()), options).unwrap();
        let now = Timestamp(1_800_000_000_000);
        let state = Live::new(State::default(), Policy::default(), now);
        Self { dir, journal, state, now, ids: 0, states: vec![State::default()] }
    }

    fn history(&self) -> History {
        History::open(self.dir.path()).unwrap()
    }

    fn id<T: From<u128>>(&mut self) -> T {
        self.ids += 1;
        self.ids.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).into()
    }

    fn commit(&mut self, actor: &Actor, command: Command) {
        let (records, _) = self.state.decide(self.now, actor, command).unwrap();
        for record in &records {
            let mut state = self.states.last().unwrap().clone();
            apply(&mut state, record).unwrap();
            self.states.push(state);
        }
        self.journal.append(&Vec::from_iter(records.iter().map(Record::encode)), Space::Ordinary).unwrap();
    }

    /// Runs a client's command to its end. Requests come 3 s apart.
    fn run(&mut self, command: impl Into<Command>) {
        self.now = self.now + Seconds(3);
        self.commit(&Actor::Client { key: HOSTILE.into(), peer: "192.0.2.7:4000".into() }, command.into());
        self.finish_steps();
    }

    /// Each takes 200 ms.
    fn finish_steps(&mut self) {
        loop {
            let Some(effect) = self.state.sandboxes().find_map(Sandbox::owed) else { break };
            let vmm = VmmStamp { kind: "test".into(), version: "1".into(), cpu: "none".into() };
            let report = match effect {
                SandboxEffect::Launch(Launch { sandbox, vm, .. }) => SandboxCommand::Launched { sandbox, vm },
                SandboxEffect::Capture(Capture { sandbox, op, .. }) => {
                    SandboxCommand::Captured { sandbox, op, vmm }
                }
                SandboxEffect::Release { sandbox, vm, .. } => SandboxCommand::Released { sandbox, vm },
            };
            self.now.0 += 200;
            self.commit(&Actor::Node, report.into());
        }
    }

    fn checkpoint(&self) {
        self.journal.checkpointer().write(&self.state.encode()).unwrap();
    }

    fn create(&mut self, from: Option<SnapshotId>) -> SandboxId {
        let (sandbox, op): (_, OpId) = (self.id(), self.id());
        let disks = vec![Disk { bytes: 1 << 30, layers: vec![op.layer(Part::Disk(0))] }];
        let image = Image { machine: Machine { vcpus: 1, memory_mib: 256 }, disks, memory: None };
        let mut spec = Spec::default();
        spec.metadata.insert("deadline".into(), HOSTILE.into());
        spec.env = Some(Sealed(SECRET.into()));
        let source = from.map_or(Source::Image(image), Source::Snapshot);
        self.run(SandboxCommand::Create {
            sandbox,
            op,
            owner: Owner::Client,
            source,
            spec,
            ttl: TTL,
            key: None,
        });
        sandbox
    }

    fn fork(&mut self, sandbox: SandboxId, count: usize) -> Vec<SandboxId> {
        let (op, children): (_, Vec<_>) = (self.id(), (0..count).map(|_| self.id()).collect());
        self.run(SandboxCommand::Fork {
            sandbox,
            op,
            children: children.clone(),
            moves: Vec::new(),
            ttl: TTL,
            allow_paused: false,
            key: None,
        });
        children
    }

    fn snapshot(&mut self, sandbox: SandboxId, name: &str) -> SnapshotId {
        let (op, name) = (self.id(), SnapshotName { name: name.into(), tag: "default".into() });
        self.run(SandboxCommand::Snapshot {
            sandbox,
            op,
            name: Some(name.clone()),
            key: None,
            disk_only: false,
        });
        self.state.snapshot_named(&name).unwrap().id
    }

    fn kill(&mut self, sandbox: SandboxId) {
        let op = self.id();
        self.run(SandboxCommand::Kill { sandbox, op });
    }
}

/// A template, a sandbox from it with three forks (one paused, one crashed, one forked again), and
/// a sandbox from its snapshot.
struct Story {
    node: Node,
    parent: SandboxId,
    forks: Vec<SandboxId>,
    grandchild: SandboxId,
}

impl Story {
    fn new(retention: Retention) -> Self {
        let mut node = Node::new(retention);
        let builder = node.create(None);
        let base = node.snapshot(builder, "base");
        node.kill(builder);
        node.checkpoint();
        let parent = node.create(Some(base));
        let forks = node.fork(parent, 3);
        node.checkpoint();
        let op = node.id();
        node.run(SandboxCommand::Pause {
            sandbox: forks[0],
            op,
            cause: PauseCause::Requested,
            disk_only: false,
        });
        let grandchild = node.fork(forks[2], 1)[0];
        node.checkpoint();
        let (sandbox, op, reason) = (forks[1], node.id(), EndReason::VmCrashed);
        let vm = node.state.sandbox(sandbox).unwrap().vm.unwrap();
        node.run(SandboxCommand::VmLost { sandbox, vm, op, reason, detail: Some(HOSTILE.into()) });
        let snapshot = node.snapshot(parent, HOSTILE);
        node.create(Some(snapshot));
        node.kill(parent);
        Self { node, parent, forks, grandchild }
    }
}

fn records(history: &History) -> Vec<(Lsn, Decoded)> {
    history.records(Lsn(0)).unwrap().map(Result::unwrap).map(|(head, record)| (head.lsn, record)).collect()
}
