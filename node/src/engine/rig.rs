//! An engine on a simulated disk, whose every step succeeds at once, for tests of what surrounds it.

use std::sync::Arc;

use aenv_journal::{Options, sim::SimDisk};
use aenv_statemachine::{
    Actor, Command, Disk, Effect, Idempotency, Image, Machine, OpId, Part, SandboxId, Seconds, Source, Spec,
    State, Timestamp, VmmStamp,
};

use super::{Admission, Changes, Engine, Reply, Request};
use crate::secrets::new_id;

pub(crate) const MEMORY_MIB: u32 = 512;
pub(crate) const TTL: Seconds = Seconds(60);

pub(crate) struct Rig {
    pub(crate) engine: Engine<(), SimDisk>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) changes: Arc<Changes>,
}

pub(crate) fn create(sandbox: SandboxId, key: Option<Idempotency>) -> Command {
    let disks = vec![Disk { bytes: 1 << 30, layers: vec![new_id::<OpId>().layer(Part::Disk(0))] }];
    let image = Image { machine: Machine { vcpus: 1, memory_mib: MEMORY_MIB }, disks, memory: None };
    let (source, spec) = (Source::Image(image), Spec::default());
    Command::Create { sandbox, op: new_id(), source, spec, ttl: TTL, key }
}

impl Rig {
    pub(crate) fn new(admission: Admission) -> Self {
        let mut engine = Engine::recover(SimDisk::new(0), Options::default(), usize::MAX).unwrap();
        engine.admit_by(admission);
        Self { admission: engine.admission.clone(), changes: engine.keep_changes(16), engine }
    }

    pub(crate) fn state(&self) -> &State {
        self.engine.state()
    }

    pub(crate) fn start(&mut self) -> SandboxId {
        let sandbox = new_id();
        self.ask(create(sandbox, None)).unwrap();
        sandbox
    }

    pub(crate) fn ask(&mut self, command: Command) -> Reply {
        self.ask_all([command]).remove(0)
    }

    /// Has a client's commands decided in one batch. The replies are in no order.
    pub(crate) fn ask_all(&mut self, commands: impl IntoIterator<Item = Command>) -> Vec<Reply> {
        self.ask_as(&Actor::Client { key: "default".into(), peer: String::new() }, commands)
    }

    pub(crate) fn ask_as(
        &mut self,
        actor: &Actor,
        commands: impl IntoIterator<Item = Command>,
    ) -> Vec<Reply> {
        let request = |command| Request { command, actor: actor.clone(), caller: Some(()) };
        let (mut requests, mut replies) = (Vec::from_iter(commands.into_iter().map(request)), Vec::new());
        while !requests.is_empty() {
            let output = self.engine.step(Timestamp(1), new_id, requests);
            replies.extend(output.replies.into_iter().map(|((), reply)| reply));
            requests = output.effects.into_iter().filter_map(success).map(Request::report).collect();
        }
        replies
    }
}

fn success(effect: Effect) -> Option<Command> {
    Some(match effect {
        Effect::Launch(it) => Command::Launched { sandbox: it.sandbox, vm: it.vm },
        Effect::Capture(it) => {
            let vmm = VmmStamp { kind: "simulated".into(), version: "1".into(), cpu: "any".into() };
            Command::Captured { sandbox: it.sandbox, op: it.op, vmm }
        }
        Effect::Release { sandbox, vm, .. } => Command::Released { sandbox, vm },
        _ => return None,
    })
}
