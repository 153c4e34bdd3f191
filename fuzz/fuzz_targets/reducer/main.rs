//! Any sequence of commands, stale and senseless reports included, keeps the invariants and the
//! layers that VMs read, and replaying its records from any checkpoint gives the same state.

#![no_main]

mod devices;
mod moves;
mod step;

use aenv_statemachine::*;

use devices::Devices;
use step::{Key, Name, Pick, Report, Step};

#[derive(Default)]
struct World {
    state: State,
    /// The state of a node that restarted from its last checkpoint and replayed.
    replica: State,
    now: Timestamp,
    ids: u128,
    sandboxes: Vec<SandboxId>,
    snapshots: Vec<SnapshotId>,
    builds: Vec<BuildId>,
    steps: Vec<(VmId, OpId)>,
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
    VmmStamp { kind: "fuzz".into(), version: "1".into(), cpu: "none".into() }
}

const MACHINE: Machine = Machine { vcpus: 1, memory_mib: 256 };

fn image(op: OpId, disks: u8) -> Image {
    let disk = |index| Disk { bytes: 1 << 30, layers: vec![op.layer(Part::Disk(index))] };
    Image { machine: MACHINE, disks: (0..disks).map(disk).collect(), memory: None }
}

impl World {
    /// A fresh ID, far enough from the last for a tick to derive more from it.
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
        let op: OpId = self.id();
        let (sandbox, snapshot) = (|n| pick(&self.sandboxes, n), |n| pick(&self.snapshots, n));
        let build = |n| pick(&self.builds, n);
        Some(match step {
            Step::Create { from, kill_on_timeout, built_in, expires_to_disk, two_disks, ttl, key } => {
                let image = image(op, 1 + u8::from(two_disks));
                let source = from.and_then(snapshot).map_or(Source::Image(image), Source::Snapshot);
                let mut spec = Spec::default();
                spec.on_timeout = if kill_on_timeout { OnTimeout::Kill } else { OnTimeout::Pause };
                spec.expires_to_disk = expires_to_disk;
                spec.recipe = built_in.then(|| "recipe".into());
                let (sandbox, ttl, key) = (self.new_sandbox(), Seconds(ttl), idempotency(key));
                Command::Create { sandbox, op, source, spec, ttl, key }
            }
            Step::Pause(n) => Command::Pause { sandbox: sandbox(n)?, op, cause: PauseCause::Requested },
            Step::Connect(n, ttl) => Command::Connect { sandbox: sandbox(n)?, op, ttl: Seconds(ttl) },
            Step::Resume(n, ttl) => Command::Resume { sandbox: sandbox(n)?, op, ttl: Seconds(ttl) },
            Step::SetTimeout(n, ttl) => Command::SetTimeout { sandbox: sandbox(n)?, ttl: Seconds(ttl) },
            Step::Snapshot { of, name, disk_only, key } => {
                let (sandbox, name, key) = (sandbox(of)?, name.map(named), idempotency(key));
                match disk_only {
                    true => Command::SnapshotDisk { sandbox, op, name, key },
                    false => Command::Snapshot { sandbox, op, name, key },
                }
            }
            Step::Fork { of, count, allow_paused, key } => {
                let (sandbox, key) = (sandbox(of)?, idempotency(key));
                let children = (0..count % 4).map(|_| self.new_sandbox()).collect();
                Command::Fork { sandbox, op, children, ttl: Seconds(60), allow_paused, key }
            }
            Step::Rewind(n, to) => Command::Rewind { sandbox: sandbox(n)?, op, snapshot: snapshot(to)? },
            Step::Kill(n) => Command::Kill { sandbox: sandbox(n)?, op },
            Step::DeleteSnapshots(a, b) => {
                Command::DeleteSnapshots { snapshots: vec![snapshot(a)?, snapshot(b)?] }
            }
            Step::Tick { kill } => {
                Command::Tick { seed: op, action: if kill { OnTimeout::Kill } else { OnTimeout::Pause } }
            }
            Step::Report { sandbox: n, stale, report } => self.report(sandbox(n)?, stale, report, op)?,
            Step::PauseDisk(n) => Command::PauseDisk { sandbox: sandbox(n)?, op },
            Step::Boot(n, ttl) => Command::Boot { sandbox: sandbox(n)?, op, ttl: Seconds(ttl) },
            Step::SetEgress(n, offline) => {
                let mut egress = Egress::default();
                egress.allow.push(n.to_string());
                Command::SetEgress { sandbox: sandbox(n)?, egress, offline }
            }
            Step::SetRetention(n, seconds) => Command::SetRetention {
                sandbox: sandbox(n)?,
                retention: seconds.map(|it| Seconds(it.into())),
            },
            Step::Compact { of, stretch, skip, len } => {
                let sandbox = sandbox(of)?;
                let mut stretches = self.state.sandbox(sandbox)?.stretches();
                stretches.retain(|it| !it.layers.is_empty());
                let Stretch { part, layers, .. } = pick(&stretches, stretch)?;
                let run = layers.iter().skip(usize::from(skip) % layers.len()).take(usize::from(len % 8));
                Command::Compact {
                    sandbox,
                    run: run.copied().collect(),
                    merged: op.layer(part),
                    shared: false,
                }
            }
            Step::Share { to, merge } => {
                let (merged, run) = pick(&self.devices.merges, merge)?;
                Command::Compact { sandbox: sandbox(to)?, run, merged, shared: true }
            }
            Step::Unpin { sandbox: n, stale, second_disk } => {
                let sandbox = sandbox(n)?;
                let vm = stale.map_or(self.state.sandbox(sandbox)?.vm, |n| Some(pick(&self.steps, n)?.0))?;
                Command::Unpin { sandbox, vm, disk: second_disk.into() }
            }
            Step::Tag(n, first, second) => {
                let names = [first].into_iter().chain(second).map(named).collect();
                Command::Tag { snapshot: snapshot(n)?, seed: op, names }
            }
            Step::BeginCommit(n) => Command::BeginCommit { snapshot: snapshot(n)? },
            Step::Committed(n, to) => {
                Command::Committed { snapshot: snapshot(n)?, repository: to.to_string() }
            }
            Step::Withdrawn(n) => Command::Withdrawn { snapshot: snapshot(n)? },
            Step::Adopt { id, layer, name, memory } => {
                let mut image = image(op, 1);
                let seen = layer.and_then(snapshot).and_then(|id| self.state.snapshot(id));
                image.disks[0].layers.extend(seen.and_then(|it| it.image.layers().next()));
                let (layers, vm_state) = (vec![op.layer(Part::Memory)], op.layer(Part::VmState));
                image.memory = memory.then(|| Memory { layers, vm_state, vmm: vmm() });
                let id = id.and_then(snapshot).unwrap_or_else(|| self.id());
                let mut snapshot = Box::new(Snapshot::new(id, self.id(), self.now, image));
                snapshot.name = name.map(named);
                Command::Adopt { snapshot, repository: true.to_string() }
            }
            Step::RequestBuild(first, second) => {
                let tags = [first].into_iter().chain(second).map(|name| named(name).tag).collect();
                let build = self.id();
                self.builds.push(build);
                Command::RequestBuild { build, order: Order::new(named(first).name, tags, MACHINE) }
            }
            Step::StartBuild(n) => Command::StartBuild { build: build(n)? },
            Step::FinishBuild(n, guest) => {
                let product = Product::new(snapshot(guest)?, Context::default(), None);
                Command::FinishBuild { build: build(n)?, seed: op, product }
            }
            Step::FailBuild(n) => {
                Command::FailBuild { build: build(n)?, step: None, message: "failed".into() }
            }
            Step::ForgetBuilds(a, b) => Command::ForgetBuilds { builds: vec![build(a)?, build(b)?] },
            Step::Deepen(n, disk_only) => {
                self.deepen(sandbox(n)?, disk_only);
                return None;
            }
            Step::Move(n, step) => self.move_command(n, step, op)?,
            Step::Unlink => match self.state.owed_unlink()? {
                Effect::Unlink(layers) => Command::Unlinked { layers },
                other => panic!("{other:?} is not an unlink"),
            },
            Step::Wait(millis) => {
                self.now.0 = self.now.0.saturating_add_signed(millis.into());
                return None;
            }
            Step::Checkpoint => {
                self.replica = State::decode(&self.state.encode()).unwrap();
                return None;
            }
        })
    }

    fn report(
        &mut self,
        sandbox: SandboxId,
        stale: Option<Pick>,
        report: Report,
        new: OpId,
    ) -> Option<Command> {
        let present = self.state.sandbox(sandbox).and_then(|s| Some((s.vm?, s.phase.op().unwrap_or(new))));
        self.steps.extend(present);
        let (vm, op) = stale.map_or(present, |n| pick(&self.steps, n))?;
        let failure = Failure { kind: FailureKind::Internal, message: "failed".into() };
        Some(match report {
            Report::Launched => Command::Launched { sandbox, vm },
            Report::LaunchFailed => Command::LaunchFailed { sandbox, vm, failure },
            Report::Captured => Command::Captured { sandbox, op, vmm: vmm() },
            Report::CaptureFailed { sealed } => {
                let sealed = Vec::from_iter(sealed.then(|| op.layer(Part::Disk(0))));
                Command::CaptureFailed { sandbox, op, failure, sealed }
            }
            Report::Released => Command::Released { sandbox, vm },
            Report::Lost { platform_fault } => {
                let reason = if platform_fault { EndReason::VmCrashed } else { EndReason::GuestStopped };
                Command::VmLost { sandbox, vm, op: new, reason, detail: None }
            }
        })
    }

    fn submit(&mut self, command: Command) {
        let Ok(decision) = decide(&self.state, self.now, command.clone()) else { return };
        self.devices.accept(&self.state, &command);
        for event in decision.events {
            match event {
                Event::SnapshotTaken { snapshot, .. } | Event::Killed { kept: Some(snapshot), .. } => {
                    self.snapshots.push(snapshot);
                }
                Event::SnapshotAdded { ref snapshot } => self.snapshots.push(snapshot.id),
                _ => {}
            }
            let record = Record { at: self.now, actor: Actor::Node, event };
            let stored = Record::decode(&record.encode()).unwrap();
            assert_eq!(apply(&mut self.state, &record), apply(&mut self.replica, &stored));
        }
        if let Command::Release { sandbox, .. } = command {
            self.departures.push(self.state.departure(sandbox).unwrap().1.clone());
        }
        self.state.check_invariants().unwrap();
        assert_eq!(self.state, self.replica);
        self.devices.check(&self.state);
    }

    fn deepen(&mut self, sandbox: SandboxId, disk_only: bool) {
        let known = self.snapshots.len();
        for _ in 0..3 {
            self.settle();
            let op = self.id();
            self.submit(match disk_only {
                true => Command::SnapshotDisk { sandbox, op, name: None, key: None },
                false => Command::Snapshot { sandbox, op, name: None, key: None },
            });
        }
        self.settle();
        let snapshots = self.snapshots.split_off(known);
        self.submit(Command::DeleteSnapshots { snapshots });
    }

    /// Every step that is owed succeeds. Long chains would be rare without this.
    fn settle(&mut self) {
        loop {
            let Some(effect) = self.state.sandboxes().find_map(|it| self.state.owed(it.id)) else { return };
            let command = match effect {
                Effect::Launch(Launch { sandbox, vm, .. }) => Command::Launched { sandbox, vm },
                Effect::Capture(Capture { sandbox, op, .. }) => Command::Captured { sandbox, op, vmm: vmm() },
                Effect::Release { sandbox, vm } => Command::Released { sandbox, vm },
                Effect::Unlink(_) => unreachable!("no sandbox owes an unlink"),
            };
            assert!(decide(&self.state, self.now, command.clone()).is_ok(), "{command:?} was owed");
            self.submit(command);
        }
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<(Step, bool)>| {
    let mut world = World::default();
    for (step, settle) in steps.into_iter().take(200) {
        if let Some(command) = world.command(step) {
            world.submit(command);
        }
        if settle {
            world.settle();
        }
    }
});
