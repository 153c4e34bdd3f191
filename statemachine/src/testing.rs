//! A state with a template in it, and executors that do as a test says.

use std::sync::Arc;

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

/// Tests compare what is journalled.
impl PartialEq for Live {
    fn eq(&self, other: &Self) -> bool {
        self.state == other.state
    }
}

pub(crate) struct World {
    pub(crate) state: Live,
    pub(crate) now: Timestamp,
    pub(crate) base: SnapshotId,
    /// What the next sandbox is created with.
    pub(crate) spec: Spec,
    pub(crate) owner: Owner,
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
            state: Live::new(State::default(), Policy::default(), Timestamp(0)),
            now: Timestamp(1_000_000),
            base: 0.into(),
            spec: Spec::default(),
            owner: Owner::Client,
            journal: Vec::new(),
            outcomes: Vec::new(),
            ids: n << 64,
        };
        let (sandbox, op): (SandboxId, OpId) = (world.id(), world.id());
        let disks = vec![Disk { bytes: 1 << 30, layers: vec![op.layer(Part::Disk(0))] }];
        let source =
            Source::Image(Image { machine: Machine { vcpus: 1, memory_mib: 256 }, disks, memory: None });
        let (spec, owner) = (Spec::default(), Owner::Base(1.into()));
        world.finish(SandboxCommand::Create { sandbox, op, source, spec, ttl: TTL, key: None, owner });
        world.base = world.snapshot(sandbox, Some(name("base")));
        world.kill(sandbox);
        world
    }

    /// A fresh ID, far enough from the last for a command to derive more from it.
    pub(crate) fn id<T: From<u128>>(&mut self) -> T {
        self.ids += 1 << 16;
        self.ids.into()
    }

    pub(crate) fn sandbox(&self, id: SandboxId) -> &Sandbox {
        self.state.sandbox(id).unwrap()
    }

    /// The node begins again from its journal, with these settings.
    pub(crate) fn configure(&mut self, policy: Policy) {
        self.state = Live::new(self.state.state.clone(), policy, self.now);
    }

    pub(crate) fn restart(&mut self) {
        self.configure(self.state.volatile.policy);
    }

    pub(crate) fn submit(&mut self, command: impl Into<Command>) -> Result<Answer, Refusal> {
        self.submit_as(&Actor::Node, command.into())
    }

    /// Submits as a client.
    pub(crate) fn ask(&mut self, command: impl Into<Command>) -> Result<Answer, Refusal> {
        self.submit_as(&Actor::Client { key: "default".into(), peer: "192.0.2.1:1".into() }, command.into())
    }

    fn submit_as(&mut self, actor: &Actor, command: Command) -> Result<Answer, Refusal> {
        let mut replayed = self.state.state.clone();
        let (records, answer) = self.state.decide(self.now, actor, command)?;
        self.outcomes
            .extend(records.iter().filter_map(|it| apply(&mut replayed, it).unwrap()).map(|it| it.1));
        self.journal.extend(records);
        self.state.check_invariants().unwrap();
        Ok(answer)
    }

    pub(crate) fn finish(&mut self, command: impl Into<Command>) -> Outcome {
        let answer = self.submit(command).unwrap();
        self.settle();
        match answer {
            Answer::Now(outcome) => outcome,
            Answer::When(_) => self.outcomes.last().unwrap().clone(),
            Answer::Refused(refusal) => panic!("{refusal}"),
        }
    }

    pub(crate) fn owed(&self, lane: Lane) -> Option<Effect> {
        if let Some(Owed::Now(effect)) = self.state.owed(lane, self.now) { Some(effect) } else { None }
    }

    /// What an executor says of a lane's step, if that has or has not gone well.
    pub(crate) fn report(&mut self, lane: Lane, has_failed: bool) -> Option<Command> {
        use SandboxEffect::{Capture, Launch, Release};
        let why = has_failed.then(failure);
        Some(match (self.owed(lane)?, why.clone()) {
            (Effect::Sandbox(Launch(it)), None) => {
                SandboxCommand::Launched { sandbox: it.sandbox, vm: it.vm }.into()
            }
            (Effect::Sandbox(Launch(it)), Some(failure)) => {
                SandboxCommand::LaunchFailed { sandbox: it.sandbox, vm: it.vm, failure }.into()
            }
            (Effect::Sandbox(Capture(it)), None) => {
                SandboxCommand::Captured { sandbox: it.sandbox, op: it.op, vmm: stamp() }.into()
            }
            (Effect::Sandbox(Capture(it)), Some(failure)) => SandboxCommand::CaptureFailed {
                sandbox: it.sandbox,
                op: it.op,
                failure,
                sealed: vec![it.op.layer(Part::Disk(0))],
            }
            .into(),
            (Effect::Sandbox(Release { sandbox, vm, .. }), None) => {
                SandboxCommand::Released { sandbox, vm }.into()
            }
            (Effect::Unlink(layers), None) => HostCommand::Unlinked { layers }.into(),
            (Effect::Commit(CommitEffect::Connect), None) => {
                CommitCommand::Connected { repository: "a".into() }.into()
            }
            (Effect::Commit(CommitEffect::Commit(it)), None) => {
                CommitCommand::Committed { snapshot: it.id }.into()
            }
            (Effect::Commit(CommitEffect::Commit(it)), _) => {
                CommitCommand::CommitFailed { snapshot: it.id, is_permanent: false }.into()
            }
            (Effect::Commit(CommitEffect::Withdraw(all)), _) => {
                CommitCommand::Withdrawn { snapshots: if has_failed { Vec::new() } else { all } }.into()
            }
            (Effect::Commit(CommitEffect::Sweep { round, .. }), None) => {
                CommitCommand::Swept { round }.into()
            }
            (Effect::Build(BuildEffect::Run { build, .. }), None) => self.finish_command(build).into(),
            (Effect::Build(BuildEffect::Run { build, .. }), Some(Failure { message, .. }))
            | (Effect::Build(BuildEffect::GiveUp { build, message, .. }), _) => {
                BuildCommand::Fail { build, step: None, message }.into()
            }
            (Effect::Build(BuildEffect::Tidy { round, steps }), _) => {
                BuildCommand::Tidied { round, unused: steps }.into()
            }
            (Effect::Move(MoveEffect::Offer { op, passport, .. }), _) => {
                MoveCommand::Offered { sandbox: passport.sandbox, op, refusal: why }.into()
            }
            (Effect::Move(MoveEffect::Pack { op, ahead, .. }), _) => {
                MoveCommand::Packed { op, ahead, failure: why }.into()
            }
            (Effect::Move(MoveEffect::Deliver { op, passport, .. }), _) => {
                MoveCommand::Confirmed { sandbox: passport.sandbox, op, failure: why }.into()
            }
            (Effect::Move(MoveEffect::Discard { op, .. }), None) => MoveCommand::Cleared { op }.into(),
            (Effect::Compact(sandbox, it), _) => {
                HostCommand::CompactionEnded { sandbox, part: it.part, has_failed }.into()
            }
            (Effect::Pack(op, _), None) => PackCommand::Packed { op }.into(),
            (Effect::Pack(..), Some(_)) => PackCommand::Postponed.into(),
            (Effect::Evict(round), None) => HostCommand::Evicted { round }.into(),
            (_, Some(_)) => return None,
        })
    }

    /// Returns whether the lane was owed a step.
    pub(crate) fn perform(&mut self, lane: Lane, has_failed: bool) -> bool {
        self.report(lane, has_failed).map(|report| self.submit(report).unwrap()).is_some()
    }

    pub(crate) fn succeed(&mut self, sandbox: SandboxId) {
        self.perform(Lane::Sandbox(sandbox), false);
    }

    pub(crate) fn fail(&mut self, sandbox: SandboxId) {
        self.perform(Lane::Sandbox(sandbox), true);
    }

    /// Performs every step that sandboxes and layers are owed, successfully.
    pub(crate) fn settle(&mut self) {
        while let Some(sandbox) = { self.state.sandboxes().find(|it| it.owed().is_some()).map(|it| it.id) } {
            self.succeed(sandbox);
        }
        while self.perform(Lane::Layers, false) {}
    }

    /// Fires timers and performs steps, one at a time and successfully, until `is_done` or nothing is left.
    pub(crate) fn run_until(&mut self, is_done: impl Fn(&Live) -> bool) {
        while !is_done(&self.state) {
            let lanes = Vec::from_iter(self.state.lanes());
            if !lanes.into_iter().any(|lane| self.fire(lane) || self.perform(lane, false)) {
                return;
            }
        }
    }

    pub(crate) fn run(&mut self) {
        self.run_until(|_| false);
    }

    /// Returns whether the lane's timer was due, and was not put off.
    pub(crate) fn fire(&mut self, lane: Lane) -> bool {
        let seed = self.id();
        self.submit(Command::Timer { lane, seed }).is_ok()
    }

    pub(crate) fn tick(&mut self, now: Timestamp) {
        self.now = now;
        Vec::from_iter(self.state.lanes()).into_iter().for_each(|lane| _ = self.fire(lane));
    }

    /// When the next sandbox expires.
    pub(crate) fn next_due(&self) -> Option<Timestamp> {
        self.state.sandboxes().filter_map(|it| self.state.due(Lane::Sandbox(it.id), self.now)).min()
    }

    pub(crate) fn create_command(&mut self, key: Option<Idempotency>) -> (SandboxId, SandboxCommand) {
        let (sandbox, op) = (self.id(), self.id());
        let (source, spec) = (Source::Snapshot(self.base), self.spec.clone());
        (sandbox, SandboxCommand::Create { sandbox, op, source, spec, ttl: TTL, key, owner: self.owner })
    }

    pub(crate) fn fork_command(
        &mut self,
        sandbox: SandboxId,
        allow_paused: bool,
    ) -> (Vec<SandboxId>, SandboxCommand) {
        let (children, op) = (vec![self.id(), self.id()], self.id());
        (
            children.clone(),
            SandboxCommand::Fork {
                sandbox,
                op,
                children,
                ttl: TTL,
                allow_paused,
                key: None,
                moves: Vec::new(),
            },
        )
    }

    pub(crate) fn lost_command(&mut self, sandbox: SandboxId, reason: EndReason) -> SandboxCommand {
        let vm = self.state.sandbox(sandbox).and_then(|sandbox| sandbox.vm).unwrap_or(0.into());
        SandboxCommand::VmLost { sandbox, vm, op: self.id(), reason, detail: Some("signal 9".into()) }
    }

    /// Merges all but the lowest of the layers that may be merged.
    pub(crate) fn compact_command(
        &mut self,
        sandbox: SandboxId,
        part: Part,
    ) -> (Vec<LayerId>, LayerId, SandboxCommand) {
        let stretches = self.state.sandbox(sandbox).map(Sandbox::stretches).unwrap_or_default();
        let longest = stretches.into_iter().filter(|it| it.part == part).max_by_key(|it| it.layers.len());
        let run: Vec<_> = longest.into_iter().flat_map(|it| it.layers).skip(1).collect();
        let merged = self.id::<OpId>().layer(part);
        (run.clone(), merged, SandboxCommand::Compact { sandbox, run, merged, shared: false })
    }

    pub(crate) fn adopt_command(&mut self, name: SnapshotName) -> (SnapshotId, CommitCommand) {
        let disks = vec![Disk { bytes: 1 << 30, layers: vec![self.id::<OpId>().layer(Part::Disk(0))] }];
        let image = Image { machine: Machine { vcpus: 1, memory_mib: 256 }, disks, memory: None };
        let snapshot = Snapshot { name: Some(name), ..Snapshot::new(self.id(), self.id(), self.now, image) };
        (snapshot.id, CommitCommand::Adopt { snapshot: Box::new(snapshot), repository: "a".into() })
    }

    pub(crate) fn request_build(&mut self, name: &str) -> BuildId {
        let (build, tags) = (self.id(), vec!["default".into(), "v1".into()]);
        let order = Order::new(name.into(), tags, Machine { vcpus: 1, memory_mib: 256 });
        self.submit(BuildCommand::Request { build, order }).unwrap();
        build
    }

    pub(crate) fn start_build(&mut self, name: &str) -> BuildId {
        let build = self.request_build(name);
        self.submit(BuildCommand::Start { build, job: Arc::new(()), identity: None }).unwrap();
        build
    }

    pub(crate) fn finish_command(&mut self, build: BuildId) -> BuildCommand {
        let drives = vec![Drive { id: "data".into(), read_only: true, ..Drive::default() }];
        let context = Context { user: Some("app".into()), drives, ..Context::default() };
        BuildCommand::Finish { build, seed: self.id(), product: Product::new(self.base, context, None) }
    }

    /// A fork with one child here, and one for each of `nodes`, which are returned.
    pub(crate) fn spread_command(
        &mut self,
        sandbox: SandboxId,
        nodes: &[&str],
        key: Option<Idempotency>,
    ) -> (OpId, Vec<SandboxId>, SandboxCommand) {
        let (op, children): (_, Vec<_>) = (self.id(), (0..=nodes.len()).map(|_| self.id()).collect());
        let away = children[1..].to_vec();
        let moves = away.iter().copied().zip(nodes.iter().copied().map(node)).collect();
        (op, away, SandboxCommand::Fork { sandbox, op, children, moves, ttl: TTL, allow_paused: true, key })
    }

    /// Another node's sandbox, on new layers.
    pub(crate) fn arrive_command(&mut self, release: &Release, departure: &Departure) -> MoveCommand {
        let mut image = departure.image.clone();
        let disks = image.disks.iter_mut().flat_map(|disk| &mut disk.layers);
        let memory = image.memory.iter_mut().flat_map(|it| it.layers.iter_mut().chain([&mut it.vm_state]));
        disks.chain(memory).for_each(|layer| layer.op = self.id());
        let arrival = Arrival { release: release.clone(), passport: departure.passport.clone(), image };
        MoveCommand::Arrive { op: self.id(), arrival: Box::new(arrival), shared: Vec::new() }
    }

    /// Takes a move as far as its hold.
    pub(crate) fn hold(&mut self, sandbox: SandboxId, to: &str) -> OpId {
        let op = self.id();
        self.submit(MoveCommand::Move { sandbox, op, to: node(to) }).unwrap();
        self.run_until(|state| matches!(state.sandbox(sandbox).unwrap().phase, Phase::Moving { .. }));
        op
    }

    /// Takes a move as far as its release.
    pub(crate) fn release(&mut self, sandbox: SandboxId) {
        let op = self.state.move_of(sandbox).unwrap().op;
        while self.state.departure(sandbox).is_none() {
            assert!(self.perform(Lane::Move(sandbox), false) || self.perform(Lane::Parcel(op), false));
        }
    }

    pub(crate) fn create(&mut self) -> SandboxId {
        let (sandbox, create) = self.create_command(None);
        self.finish(create);
        sandbox
    }

    pub(crate) fn begin_pause(&mut self, sandbox: SandboxId) -> OpId {
        let op = self.id();
        self.submit(SandboxCommand::Pause { sandbox, op, cause: PauseCause::Requested, disk_only: false })
            .unwrap();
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
        self.finish(SandboxCommand::Snapshot { sandbox, op, name, key: None, disk_only: false });
        op.snapshot()
    }

    pub(crate) fn kill(&mut self, sandbox: SandboxId) {
        let op = self.id();
        assert_eq!(self.finish(SandboxCommand::Kill { sandbox, op }), Outcome::Done);
    }
}

pub(crate) const MARGIN: u64 = 100;
pub(crate) const TOTAL: u64 = 2000;

/// The `n`th look at a host with `free` MiB of room, and busy guests of these sizes.
pub(crate) fn rebalance<const N: usize>(free: u64, n: u128, guests: [(SandboxId, u64); N]) -> HostCommand {
    let guests =
        guests.map(|(id, private_mib)| (id, Usage { private_mib, is_busy: true, is_held: false })).into();
    HostCommand::Rebalance {
        room: Room { free, margin: MARGIN, total: TOTAL },
        guests,
        seed: (n << 64).into(),
    }
}
