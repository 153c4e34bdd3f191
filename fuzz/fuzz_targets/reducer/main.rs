//! Any sequence of commands, stale and senseless reports included, keeps the invariants and the
//! layers that VMs read, and replaying its records from any checkpoint gives the same state.

#![no_main]

mod devices;
mod lanes;
mod step;

use std::sync::Arc;

use aenv_statemachine::*;
use devices::Devices;
use step::{Key, Name, Pick, Report, Step};

struct World {
    live: Live,
    /// The state of a node that restarted from its last checkpoint and replayed.
    replica: State,
    now: Timestamp,
    ids: u128,
    sandboxes: Vec<SandboxId>,
    snapshots: Vec<SnapshotId>,
    builds: Vec<BuildId>,
    steps: Vec<(VmId, OpId)>,
    effects: Vec<Effect>,
    devices: Devices,
    departures: Vec<Departure>,
}

fn pick<T: Clone>(from: &[T], pick: Pick) -> Option<T> {
    from.iter().rev().nth(usize::from(pick) % from.len().max(1)).cloned()
}

fn idempotency(key: Key) -> Option<Idempotency> {
    key.map(|(key, request)| Idempotency { key: (key % 4).to_string(), fingerprint: [request.into(); 32] })
}

fn named(name: Name) -> SnapshotName {
    SnapshotName { name: (name % 2).to_string(), tag: (name / 2 % 2).to_string() }
}

fn vmm() -> VmmStamp {
    VmmStamp { kind: format!("fuzz{}", VmmStamp::WITH_MODULES), version: "1".into(), cpu: "none".into() }
}

fn node(name: bool, new_url: bool) -> Destination {
    Destination { node: name.to_string(), url: new_url.to_string() }
}

fn start(state: State, now: Timestamp) -> Live {
    let builds = BuildPolicy { max_concurrent: 1, ..BuildPolicy::default() };
    Live::new(
        state,
        Policy { max_sandboxes: Some(8), shares_repository: true, builds, ..Policy::default() },
        now,
    )
}

const MACHINE: Machine = Machine { vcpus: 1, memory_mib: 256 };

fn image(op: OpId, disks: u8) -> Image {
    let disk = |index| Disk { bytes: 1 << 30, layers: vec![op.layer(Part::Disk(index))] };
    Image { machine: MACHINE, disks: (0..disks).map(disk).collect(), memory: None }
}

impl World {
    /// A fresh ID, far enough from the last for a command to derive more from it.
    fn id<T: From<u128>>(&mut self) -> T {
        self.ids += 1 << 32;
        self.ids.into()
    }

    fn new_sandbox(&mut self) -> SandboxId {
        let id = self.id();
        self.sandboxes.push(id);
        id
    }

    fn command(&mut self, step: Step) -> Option<Command> {
        use SandboxCommand::{
            Compact, Connect, Create, Fork, Kill, Pause, Refresh, Resume, Rewind, SetEgress, SetRetention,
            SetTimeout, Unpin,
        };
        let op: OpId = self.id();
        let (sandbox, snapshot) = (|n| pick(&self.sandboxes, n), |n| pick(&self.snapshots, n));
        let build = |n| pick(&self.builds, n);
        Some(match step {
            Step::Create { from, kill_on_timeout, owner, expires_to_disk, two_disks, ttl, key } => {
                let image = image(op, 1 + u8::from(two_disks));
                let source = from.and_then(snapshot).map_or(Source::Image(image), Source::Snapshot);
                let on_timeout = if kill_on_timeout { OnTimeout::Kill } else { OnTimeout::Pause };
                let spec = Spec { on_timeout, expires_to_disk, ..Spec::default() };
                let owner = owner.map_or(Owner::Client, |it| {
                    it.and_then(build).map_or(Owner::Base(1.into()), Owner::Build)
                });
                Create {
                    sandbox: self.new_sandbox(),
                    op,
                    owner,
                    source,
                    spec,
                    ttl: Seconds(ttl),
                    key: idempotency(key),
                }
                .into()
            }
            Step::Pause(n, disk_only) => {
                Pause { sandbox: sandbox(n)?, op, cause: PauseCause::Requested, disk_only }.into()
            }
            Step::Connect(n, ttl, disk_only) => {
                Connect { sandbox: sandbox(n)?, op, ttl: Seconds(ttl), disk_only }.into()
            }
            Step::Resume(n, ttl, disk_only) => {
                Resume { sandbox: sandbox(n)?, op, ttl: Seconds(ttl), disk_only }.into()
            }
            Step::Refresh(n, ttl) => Refresh { sandbox: sandbox(n)?, ttl: Seconds(ttl) }.into(),
            Step::SetTimeout(n, ttl) => SetTimeout { sandbox: sandbox(n)?, ttl: Seconds(ttl) }.into(),
            Step::Snapshot { of, name, disk_only, key } => SandboxCommand::Snapshot {
                sandbox: sandbox(of)?,
                op,
                name: name.map(named),
                key: idempotency(key),
                disk_only,
            }
            .into(),
            Step::Fork { of, count, allow_paused, away, key } => {
                let (sandbox, key) = (sandbox(of)?, idempotency(key));
                let children = Vec::from_iter((0..count % 4).map(|_| self.new_sandbox()));
                let moves = children
                    .iter()
                    .take(usize::from(away % 4))
                    .map(|child| (*child, node(away > 127, false)))
                    .collect();
                Fork { sandbox, op, children, moves, ttl: Seconds(60), allow_paused, key }.into()
            }
            Step::Rewind(n, to) => Rewind { sandbox: sandbox(n)?, op, snapshot: snapshot(to)? }.into(),
            Step::Kill(n) => Kill { sandbox: sandbox(n)?, op }.into(),
            Step::DeleteSnapshots(a, b) => SnapshotCommand::Delete {
                snapshots: vec![snapshot(a)?, snapshot(b)?],
                names: Vec::from_iter((b > 127).then(|| named(b))),
            }
            .into(),
            Step::Report { sandbox: n, stale, report } => self.report(sandbox(n)?, stale, report, op)?.into(),
            Step::SetEgress(n, offline) => SetEgress {
                sandbox: sandbox(n)?,
                egress: Egress { allow: vec![n.to_string()], ..Egress::default() },
                offline,
            }
            .into(),
            Step::SetRetention(n, seconds) => {
                SetRetention { sandbox: sandbox(n)?, retention: seconds.map(|it| Seconds(it.into())) }.into()
            }
            Step::Compact { deepen, of, stretch, skip, len } => {
                let sandbox = sandbox(of)?;
                deepen.inspect(|disk_only| self.deepen(sandbox, *disk_only));
                let mut stretches = self.live.sandbox(sandbox)?.stretches();
                stretches.retain(|it| !it.layers.is_empty());
                let Stretch { part, layers } = pick(&stretches, stretch)?;
                let run = layers.iter().skip(usize::from(skip) % layers.len()).take(usize::from(len % 8));
                Compact { sandbox, run: run.copied().collect(), merged: op.layer(part), shared: false }.into()
            }
            Step::Share { to, merge } => {
                let (merged, run) = pick(&self.devices.merges, merge)?;
                Compact { sandbox: sandbox(to)?, run, merged, shared: true }.into()
            }
            Step::Unpin { sandbox: n, stale, second_disk } => {
                let sandbox = sandbox(n)?;
                let vm = stale.map_or(self.live.sandbox(sandbox)?.vm, |n| Some(pick(&self.steps, n)?.0))?;
                Unpin { sandbox, vm, disk: second_disk.into() }.into()
            }
            Step::Tag(n, first, second) => {
                let names = [first].into_iter().chain(second).map(named).collect();
                SnapshotCommand::Tag { snapshot: snapshot(n)?, seed: op, names }.into()
            }
            Step::Adopt { id, layer, name, memory } => {
                let mut image = image(op, 1);
                let seen = layer.and_then(snapshot).and_then(|id| self.live.snapshot(id));
                image.disks[0].layers.extend(seen.and_then(|it| it.image.layers().next()));
                let (layers, vm_state) =
                    (vec![op.modules_layer(), op.layer(Part::Memory)], op.layer(Part::VmState));
                image.memory = memory.then(|| Memory { layers, vm_state, vmm: vmm() });
                let id = id.and_then(snapshot).unwrap_or_else(|| self.id());
                let snapshot =
                    Snapshot { name: name.map(named), ..Snapshot::new(id, self.id(), self.now, image) };
                CommitCommand::Adopt { snapshot: Box::new(snapshot), repository: true.to_string() }.into()
            }
            Step::RequestBuild(first, second) => {
                let tags = [first].into_iter().chain(second).map(|name| named(name).tag).collect();
                let build = self.id();
                self.builds.push(build);
                BuildCommand::Request { build, order: Order::new(named(first).name, tags, MACHINE) }.into()
            }
            Step::StartBuild(n, shares) => {
                let identity = shares.map(|shares| Identity { fingerprint: [0; 32], shares });
                BuildCommand::Start { build: build(n)?, job: Arc::new(()), identity }.into()
            }
            Step::SetPublic(name, public) => {
                BuildCommand::SetPublic { template: named(name).name, public }.into()
            }
            Step::DeleteTemplate(name) => BuildCommand::DeleteTemplate { template: named(name).name }.into(),
            Step::SetDraining(draining) => HostCommand::SetDraining { draining }.into(),
            Step::Stop => HostCommand::Stop.into(),
            Step::Move { sandbox: n, to, new_url } => {
                MoveCommand::Move { sandbox: sandbox(n)?, op, to: node(to, new_url) }.into()
            }
            Step::Return { departure, share } => self.come_back(departure, share)?.into(),
            Step::Tick | Step::Perform { .. } | Step::Repeat(..) | Step::Wait(_) | Step::Restart => {
                self.let_happen(step);
                return None;
            }
        })
    }

    fn let_happen(&mut self, step: Step) {
        match step {
            Step::Perform { rounds, failing } => (0..rounds % 8).for_each(|round| {
                self.tick();
                self.perform(failing.filter(|_| round + 1 == rounds % 8));
                self.settle();
            }),
            Step::Repeat(n, has_failed) => {
                pick(&self.effects, n).into_iter().for_each(|it| self.conclude(it, has_failed))
            }
            Step::Wait(millis) => self.now.0 = self.now.0.saturating_add_signed(millis.into()),
            Step::Restart => {
                self.replica = State::decode(&self.live.encode()).unwrap();
                self.live = start(self.replica.clone(), self.now);
            }
            _ => self.tick(),
        }
    }

    fn report(
        &mut self,
        sandbox: SandboxId,
        stale: Option<Pick>,
        report: Report,
        new: OpId,
    ) -> Option<SandboxCommand> {
        let present = self.live.sandbox(sandbox).and_then(|s| Some((s.vm?, s.phase.op().unwrap_or(new))));
        self.steps.extend(present);
        let (vm, op) = stale.map_or(present, |n| pick(&self.steps, n))?;
        let failure = Failure { kind: FailureKind::Internal, message: "failed".into() };
        Some(match report {
            Report::Launched => SandboxCommand::Launched { sandbox, vm },
            Report::LaunchFailed => SandboxCommand::LaunchFailed { sandbox, vm, failure },
            Report::Captured => SandboxCommand::Captured { sandbox, op, vmm: vmm() },
            Report::CaptureFailed { sealed } => {
                let sealed = Vec::from_iter(sealed.then(|| op.layer(Part::Disk(0))));
                SandboxCommand::CaptureFailed { sandbox, op, failure, sealed }
            }
            Report::Released => SandboxCommand::Released { sandbox, vm },
            Report::Lost { platform_fault } => {
                let reason = if platform_fault { EndReason::VmCrashed } else { EndReason::GuestStopped };
                SandboxCommand::VmLost { sandbox, vm, op: new, reason, detail: None }
            }
        })
    }

    fn submit(&mut self, command: impl Into<Command>) {
        use SandboxCommand::{Connect, Fork};
        let command = command.into();
        let is_clients = matches!(
            command,
            Command::Sandbox(Connect { .. } | Fork { .. }) | Command::Move(MoveCommand::Move { .. })
        );
        let actor =
            if is_clients { Actor::Client { key: String::new(), peer: String::new() } } else { Actor::Node };
        let Ok((records, _)) = self.live.decide(self.now, &actor, command.clone()) else { return };
        if let Command::Sandbox(command) = &command {
            self.devices.accept(&self.replica, command);
        }
        for record in records {
            match &record.event {
                Event::Sandbox(
                    SandboxEvent::SnapshotTaken { snapshot, .. }
                    | SandboxEvent::Killed { kept: Some(snapshot), .. },
                ) => {
                    self.snapshots.push(*snapshot);
                }
                Event::Snapshot(SnapshotEvent::SnapshotAdded { snapshot }) => {
                    self.snapshots.push(snapshot.id)
                }
                _ => {}
            }
            Decoded::decode(&record.encode()).unwrap().apply(&mut self.replica).unwrap();
        }
        self.live.check_invariants().unwrap();
        assert_eq!(*self.live, self.replica);
        self.devices.check(&self.live);
    }

    fn deepen(&mut self, sandbox: SandboxId, disk_only: bool) {
        let known = self.snapshots.len();
        for _ in 0..3 {
            self.settle();
            let op = self.id();
            self.submit(SandboxCommand::Snapshot { sandbox, op, name: None, key: None, disk_only });
        }
        self.settle();
        let snapshots = self.snapshots.split_off(known);
        self.submit(SnapshotCommand::Delete { snapshots, names: Vec::new() });
    }

    /// Every step that a sandbox is owed succeeds. Long chains would be rare without this.
    fn settle(&mut self) {
        loop {
            let Some((id, effect)) = self.live.sandboxes().find_map(|it| Some((it.id, it.owed()?))) else {
                return;
            };
            self.submit(match effect {
                SandboxEffect::Launch(Launch { sandbox, vm, .. }) => SandboxCommand::Launched { sandbox, vm },
                SandboxEffect::Capture(Capture { sandbox, op, .. }) => {
                    SandboxCommand::Captured { sandbox, op, vmm: vmm() }
                }
                SandboxEffect::Release { sandbox, vm, .. } => SandboxCommand::Released { sandbox, vm },
            });
            assert_ne!(self.live.sandbox(id).and_then(Sandbox::owed), Some(effect), "its report was refused");
        }
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<(Step, bool)>| {
    let (replica, now, ids, sandboxes, snapshots, builds, past, effects, devices, departures) =
        Default::default();
    let live = start(State::default(), now);
    let mut world = World {
        live,
        replica,
        now,
        ids,
        sandboxes,
        snapshots,
        builds,
        steps: past,
        effects,
        devices,
        departures,
    };
    for (step, settle) in steps.into_iter().take(200) {
        if let Some(command) = world.command(step) {
            world.submit(command);
        }
        if settle {
            world.settle();
        }
    }
});
