//! Any sequence of commands, stale and senseless reports included, keeps the invariants, and
//! replaying its records from any checkpoint gives the same state.

#![no_main]

use aenv_statemachine::*;
use arbitrary::Arbitrary;

/// An index into the things of one kind that have ever existed, from the newest back.
type Pick = u8;
/// A key, and which request it is used for.
type Key = Option<(u8, bool)>;

#[derive(Arbitrary, Debug)]
enum Step {
    Create {
        from: Option<Pick>,
        kill_on_timeout: bool,
        built_in: bool,
        ttl: u32,
        key: Key,
    },
    Pause(Pick),
    Connect(Pick, u32),
    Resume(Pick, u32),
    SetTimeout(Pick, u32),
    Snapshot {
        of: Pick,
        name: Option<bool>,
        key: Key,
    },
    Fork {
        of: Pick,
        count: u8,
        allow_paused: bool,
        key: Key,
    },
    Rewind(Pick, Pick),
    Kill(Pick),
    DeleteSnapshots(Pick, Pick),
    /// Milliseconds, either way: clocks step back.
    Wait(i32),
    Tick {
        kill: bool,
    },
    /// An executor's report, about the sandbox's present VM and operation or about others.
    Report {
        sandbox: Pick,
        stale: Option<Pick>,
        report: Report,
    },
    Unlink,
    Checkpoint,
}

#[derive(Arbitrary, Debug)]
enum Report {
    Launched,
    LaunchFailed,
    Captured,
    CaptureFailed { sealed: bool },
    Released,
    Lost { platform_fault: bool },
}

#[derive(Default)]
struct World {
    state: State,
    /// The state of a node that restarted from its last checkpoint and replayed.
    replica: State,
    now: Timestamp,
    ids: u128,
    sandboxes: Vec<SandboxId>,
    snapshots: Vec<SnapshotId>,
    steps: Vec<(VmId, OpId)>,
}

fn pick<T: Copy>(from: &[T], pick: Pick) -> Option<T> {
    from.iter().rev().nth(usize::from(pick) % from.len().max(1)).copied()
}

fn idempotency(key: Key) -> Option<Idempotency> {
    key.map(|(key, request)| Idempotency { key: (key % 4).to_string(), fingerprint: [request.into(); 32] })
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
        Some(match step {
            Step::Create { from, kill_on_timeout, built_in, ttl, key } => {
                let disks = vec![Disk { bytes: 1 << 30, layers: vec![op.layer(Part::Disk(0))] }];
                let image = Image { machine: Machine { vcpus: 1, memory_mib: 256 }, disks, memory: None };
                let source = from.and_then(snapshot).map_or(Source::Image(image), Source::Snapshot);
                let mut spec = Spec::default();
                spec.on_timeout = if kill_on_timeout { OnTimeout::Kill } else { OnTimeout::Pause };
                spec.recipe = built_in.then(|| "recipe".into());
                let (sandbox, ttl, key) = (self.new_sandbox(), Seconds(ttl), idempotency(key));
                Command::Create { sandbox, op, source, spec, ttl, key }
            }
            Step::Pause(n) => Command::Pause { sandbox: sandbox(n)?, op, cause: PauseCause::Requested },
            Step::Connect(n, ttl) => Command::Connect { sandbox: sandbox(n)?, op, ttl: Seconds(ttl) },
            Step::Resume(n, ttl) => Command::Resume { sandbox: sandbox(n)?, op, ttl: Seconds(ttl) },
            Step::SetTimeout(n, ttl) => Command::SetTimeout { sandbox: sandbox(n)?, ttl: Seconds(ttl) },
            Step::Snapshot { of, name, key } => {
                let name = name.map(|name| SnapshotName { name: name.to_string(), tag: "default".into() });
                Command::Snapshot { sandbox: sandbox(of)?, op, name, key: idempotency(key) }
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
            Report::Captured => {
                let vmm = VmmStamp { kind: "fuzz".into(), version: "1".into(), cpu: "none".into() };
                Command::Captured { sandbox, op, vmm }
            }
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
        let Ok(decision) = decide(&self.state, self.now, command) else { return };
        for event in decision.events {
            if let Event::SnapshotTaken { snapshot, .. } | Event::Killed { kept: Some(snapshot), .. } = event
            {
                self.snapshots.push(snapshot);
            }
            let record = Record { at: self.now, actor: Actor::Node, event };
            let stored = Record::decode(&record.encode()).unwrap();
            assert_eq!(apply(&mut self.state, &record), apply(&mut self.replica, &stored));
        }
        self.state.check_invariants().unwrap();
        assert_eq!(self.state, self.replica);
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let mut world = World::default();
    for step in steps.into_iter().take(200) {
        if let Some(command) = world.command(step) {
            world.submit(command);
        }
    }
});
