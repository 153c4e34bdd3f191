//! An engine on a simulated disk, whose sandboxes' every step succeeds at once, for tests of what surrounds it.

use std::sync::Arc;

use aenv_journal::{Options, sim::SimDisk};
use aenv_statemachine::{
    Command, Disk, Effect, Idempotency, Image, Machine, OpId, Owner, Part, Policy, SandboxCommand,
    SandboxEffect, SandboxId, Seconds, Source, Spec, State, Timestamp, VmmStamp,
};

use super::{Changes, Engine, Origin, Reply, Request, Task};
use crate::secrets::new_id;

pub(crate) const MEMORY_MIB: u32 = 512;
pub(crate) const TTL: Seconds = Seconds(60);

pub(crate) struct Rig {
    pub(crate) engine: Engine<(), SimDisk>,
    pub(crate) changes: Arc<Changes>,
}

pub(crate) fn create(sandbox: SandboxId, key: Option<Idempotency>) -> SandboxCommand {
    let disks = vec![Disk { bytes: 1 << 30, layers: vec![new_id::<OpId>().layer(Part::Disk(0))] }];
    let image = Image { machine: Machine { vcpus: 1, memory_mib: MEMORY_MIB }, disks, memory: None };
    let (source, spec) = (Source::Image(image), Spec::default());
    SandboxCommand::Create { sandbox, op: new_id(), owner: Owner::Client, source, spec, ttl: TTL, key }
}

impl Rig {
    pub(crate) fn new() -> Self {
        let engine =
            Engine::recover(SimDisk::new(0), Options::default(), usize::MAX, Policy::default(), Timestamp(1));
        let mut engine = engine.unwrap();
        Self { changes: engine.keep_changes(16), engine }
    }

    pub(crate) fn state(&self) -> &State {
        self.engine.state()
    }

    pub(crate) fn start(&mut self) -> SandboxId {
        let sandbox = new_id();
        self.ask(create(sandbox, None)).unwrap();
        sandbox
    }

    pub(crate) fn tick(&mut self, now: Timestamp) {
        self.engine.step(now, new_id, Vec::new());
    }

    pub(crate) fn ask(&mut self, command: impl Into<Command>) -> Reply {
        self.ask_all([command]).remove(0)
    }

    /// Has commands decided in one batch. The replies are in no order.
    pub(crate) fn ask_all(&mut self, commands: impl IntoIterator<Item: Into<Command>>) -> Vec<Reply> {
        let request = |command| Request::of_node(Origin::Caller(()), command);
        let (mut requests, mut replies) =
            (Vec::from_iter(commands.into_iter().map(Into::into).map(request)), Vec::new());
        while !requests.is_empty() {
            let output = self.engine.step(Timestamp(1), new_id, requests);
            replies.extend(output.replies.into_iter().map(|((), reply)| reply));
            requests = output.tasks.into_iter().filter_map(success).collect();
        }
        replies
    }
}

pub(super) fn success<C>((task, effect): (Task, Effect)) -> Option<Request<C>> {
    let Effect::Sandbox(effect) = effect else { return None };
    let report = match effect {
        SandboxEffect::Launch(it) => SandboxCommand::Launched { sandbox: it.sandbox, vm: it.vm },
        SandboxEffect::Capture(it) => {
            let vmm = VmmStamp { kind: "simulated".into(), version: "1".into(), cpu: "any".into() };
            SandboxCommand::Captured { sandbox: it.sandbox, op: it.op, vmm }
        }
        SandboxEffect::Release { sandbox, vm, .. } => SandboxCommand::Released { sandbox, vm },
    };
    Some(Request::of_node(Origin::Step(task.lane), report.into()))
}
