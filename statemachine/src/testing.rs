//! A state with a template in it, and executors that do as a test says.

use crate::*;

pub(crate) const TTL: Seconds = Seconds(300);

pub(crate) fn stamp() -> VmmStamp {
    VmmStamp { kind: "test".into(), version: "1".into(), cpu: "none".into() }
}

pub(crate) fn failure() -> Failure {
    Failure { kind: FailureKind::DiskFull, message: "no space".into() }
}

pub(crate) fn name(name: &str) -> SnapshotName {
    SnapshotName { name: name.into(), tag: "default".into() }
}

pub(crate) fn node(name: &str) -> Destination {
    Destination { node: name.into(), url: format!("http://{name}") }
}

pub(crate) struct World {
    pub(crate) state: State,
    pub(crate) now: Timestamp,
    pub(crate) base: SnapshotId,
    /// What the next sandbox is created with.
    pub(crate) spec: Spec,
    pub(crate) journal: Vec<Record>,
    pub(crate) outcomes: Vec<Outcome>,
    ids: u128,
}

impl World {
    pub(crate) fn new() -> Self {
        Self::numbered(0)
    }

    /// One of several nodes, which have no ID in common.
    pub(crate) fn numbered(n: u128) -> Self {
        let mut world = Self {
            state: State::default(),
            now: Timestamp(1_000_000),
            base: 0.into(),
            spec: Spec::default(),
            journal: Vec::new(),
            outcomes: Vec::new(),
            ids: n << 64,
        };
        let (sandbox, op): (SandboxId, OpId) = (world.id(), world.id());
        let disks = vec![Disk { bytes: 1 << 30, layers: vec![op.layer(Part::Disk(0))] }];
        let source =
            Source::Image(Image { machine: Machine { vcpus: 1, memory_mib: 256 }, disks, memory: None });
        let spec = Spec { recipe: Some("recipe".into()), ..Spec::default() };
        world.finish(Command::Create { sandbox, op, source, spec, ttl: TTL, key: None });
        world.base = world.snapshot(sandbox, Some(name("base")));
        world.kill(sandbox);
        world
    }

    /// A fresh ID, far enough from the last for a tick to derive more from it.
    pub(crate) fn id<T: From<u128>>(&mut self) -> T {
        self.ids += 1 << 16;
        self.ids.into()
    }

    pub(crate) fn sandbox(&self, id: SandboxId) -> &Sandbox {
        self.state.sandbox(id).unwrap()
    }

    pub(crate) fn submit(&mut self, command: Command) -> Result<Answer, Refusal> {
        let Decision { events, answer } = decide(&self.state, self.now, command)?;
        for event in events {
            let actor = match event {
                Event::CreateRequested { .. } => {
                    Actor::Client { key: "default".into(), peer: "192.0.2.1:1".into() }
                }
                _ => Actor::Node,
            };
            let record = Record { at: self.now, actor, event };
            self.outcomes.extend(apply(&mut self.state, &record).map(|(_, outcome)| outcome));
            self.journal.push(record);
        }
        self.state.check_invariants().unwrap();
        Ok(answer)
    }

    pub(crate) fn finish(&mut self, command: Command) -> Outcome {
        let answer = self.submit(command).unwrap();
        self.settle();
        match answer {
            Answer::Now(outcome) => outcome,
            Answer::When(_) => self.outcomes.last().unwrap().clone(),
        }
    }

    pub(crate) fn succeed(&mut self, sandbox: SandboxId) {
        let report = match self.state.owed(sandbox) {
            Some(Effect::Launch(Launch { vm, .. })) => Command::Launched { sandbox, vm },
            Some(Effect::Capture(Capture { op, .. })) => Command::Captured { sandbox, op, vmm: stamp() },
            Some(Effect::Release { vm, .. }) => Command::Released { sandbox, vm },
            _ => return,
        };
        self.submit(report).unwrap();
    }

    pub(crate) fn fail(&mut self, sandbox: SandboxId) {
        let report = match self.state.owed(sandbox) {
            Some(Effect::Launch(Launch { vm, .. })) => {
                Command::LaunchFailed { sandbox, vm, failure: failure() }
            }
            Some(Effect::Capture(Capture { op, .. })) => Command::CaptureFailed {
                sandbox,
                op,
                failure: failure(),
                sealed: vec![op.layer(Part::Disk(0))],
            },
            _ => return,
        };
        self.submit(report).unwrap();
    }

    /// Performs every owed step, successfully.
    pub(crate) fn settle(&mut self) {
        loop {
            let owing =
                self.state.sandboxes().map(|sandbox| sandbox.id).find(|id| self.state.owed(*id).is_some());
            let Some(sandbox) = owing else { break };
            self.succeed(sandbox);
        }
        while let Some(Effect::Unlink(layers)) = self.state.owed_unlink() {
            self.submit(Command::Unlinked { layers }).unwrap();
        }
    }

    pub(crate) fn tick(&mut self, now: Timestamp) {
        self.now = now;
        for action in [OnTimeout::Kill, OnTimeout::Pause] {
            let seed = self.id();
            self.submit(Command::Tick { seed, action }).unwrap();
        }
    }

    pub(crate) fn create_command(&mut self, key: Option<Idempotency>) -> (SandboxId, Command) {
        let (sandbox, op) = (self.id(), self.id());
        let (source, spec) = (Source::Snapshot(self.base), self.spec.clone());
        (sandbox, Command::Create { sandbox, op, source, spec, ttl: TTL, key })
    }

    pub(crate) fn fork_command(
        &mut self,
        sandbox: SandboxId,
        allow_paused: bool,
    ) -> (Vec<SandboxId>, Command) {
        let (children, op) = (vec![self.id(), self.id()], self.id());
        (children.clone(), Command::Fork { sandbox, op, children, ttl: TTL, allow_paused, key: None })
    }

    pub(crate) fn lost_command(&mut self, sandbox: SandboxId, reason: EndReason) -> Command {
        let vm = self.state.sandbox(sandbox).and_then(|sandbox| sandbox.vm).unwrap_or(0.into());
        Command::VmLost { sandbox, vm, op: self.id(), reason, detail: Some("signal 9".into()) }
    }

    /// Merges all but the lowest of the layers that may be merged.
    pub(crate) fn compact_command(
        &mut self,
        sandbox: SandboxId,
        part: Part,
    ) -> (Vec<LayerId>, LayerId, Command) {
        let stretches = self.state.sandbox(sandbox).map(Sandbox::stretches).unwrap_or_default();
        let longest = stretches.into_iter().filter(|it| it.part == part).max_by_key(|it| it.layers.len());
        let run: Vec<_> = longest.into_iter().flat_map(|it| it.layers).skip(1).collect();
        let merged = self.id::<OpId>().layer(part);
        (run.clone(), merged, Command::Compact { sandbox, run, merged, shared: false })
    }

    pub(crate) fn adopt_command(&mut self, name: SnapshotName) -> (SnapshotId, Command) {
        let disks = vec![Disk { bytes: 1 << 30, layers: vec![self.id::<OpId>().layer(Part::Disk(0))] }];
        let image = Image { machine: Machine { vcpus: 1, memory_mib: 256 }, disks, memory: None };
        let snapshot = Snapshot { name: Some(name), ..Snapshot::new(self.id(), self.id(), self.now, image) };
        (snapshot.id, Command::Adopt { snapshot: Box::new(snapshot), repository: "a".into() })
    }

    pub(crate) fn start_build(&mut self, name: &str) -> BuildId {
        let (build, tags) = (self.id(), vec!["default".into(), "v1".into()]);
        let order = Order::new(name.into(), tags, Machine { vcpus: 1, memory_mib: 256 });
        self.submit(Command::RequestBuild { build, order }).unwrap();
        self.submit(Command::StartBuild { build }).unwrap();
        build
    }

    pub(crate) fn finish_command(&mut self, build: BuildId) -> Command {
        let drives = vec![Drive { id: "data".into(), read_only: true, ..Drive::default() }];
        let context = Context { user: Some("app".into()), drives, ..Context::default() };
        Command::FinishBuild { build, seed: self.id(), product: Product::new(self.base, context, None) }
    }

    /// A fork with one child here, and one for each of `nodes`, which are returned.
    pub(crate) fn spread_command(
        &mut self,
        sandbox: SandboxId,
        nodes: &[&str],
        key: Option<Idempotency>,
    ) -> (OpId, Vec<SandboxId>, Command) {
        let (op, children): (_, Vec<_>) = (self.id(), (0..=nodes.len()).map(|_| self.id()).collect());
        let away = children[1..].to_vec();
        let moves = away.iter().copied().zip(nodes.iter().copied().map(node)).collect();
        (op, away, Command::Spread { sandbox, op, children, moves, ttl: TTL, allow_paused: true, key })
    }

    /// Another node's sandbox, on new layers.
    pub(crate) fn arrive_command(&mut self, release: &Release, departure: &Departure) -> Command {
        let mut image = departure.image.clone();
        let disks = image.disks.iter_mut().flat_map(|disk| &mut disk.layers);
        let memory = image.memory.iter_mut().flat_map(|it| it.layers.iter_mut().chain([&mut it.vm_state]));
        disks.chain(memory).for_each(|layer| layer.op = self.id());
        let arrival = Arrival { release: release.clone(), passport: departure.passport.clone(), image };
        Command::Arrive { op: self.id(), arrival: Box::new(arrival), shared: Vec::new() }
    }

    /// Takes a move as far as it can go and still be given up.
    pub(crate) fn hold(&mut self, sandbox: SandboxId, to: &str) -> OpId {
        let op = self.id();
        self.submit(Command::Move { sandbox, op, to: node(to) }).unwrap();
        self.finish(Command::Hold { sandbox, op });
        op
    }

    /// The state after a restart, from a checkpoint at the `pick`th record.
    pub(crate) fn replayed(&self, pick: usize) -> State {
        let mut state = State::default();
        for (n, record) in self.journal.iter().enumerate() {
            apply(&mut state, record);
            if n == pick % self.journal.len() {
                state = State::decode(&state.encode()).unwrap();
            }
        }
        state
    }

    pub(crate) fn create(&mut self) -> SandboxId {
        let (sandbox, create) = self.create_command(None);
        self.finish(create);
        sandbox
    }

    pub(crate) fn begin_pause(&mut self, sandbox: SandboxId) -> OpId {
        let op = self.id();
        self.submit(Command::Pause { sandbox, op, cause: PauseCause::Requested }).unwrap();
        op
    }

    pub(crate) fn create_paused(&mut self) -> SandboxId {
        let sandbox = self.create();
        self.begin_pause(sandbox);
        self.settle();
        sandbox
    }

    pub(crate) fn snapshot(&mut self, sandbox: SandboxId, name: Option<SnapshotName>) -> SnapshotId {
        let op = self.id();
        self.finish(Command::Snapshot { sandbox, op, name, key: None });
        op.snapshot()
    }

    pub(crate) fn kill(&mut self, sandbox: SandboxId) {
        let op = self.id();
        assert_eq!(self.finish(Command::Kill { sandbox, op }), Outcome::Done);
    }
}
