//! What `fixtures/v4.jsonl` must have. Add a sample for each new event, variant and optional field.

use std::collections::BTreeSet;

use aenv_statemachine::*;

use crate::{RELEASED, V3_FIELDS, decode_all};

/// What no older fixture can show.
fn new_events() -> Vec<Event> {
    let (sandbox, op, ttl) = (1.into(), 2.into(), Seconds(3));
    let create = |owner| {
        let (template, image, spec, key) = (None, None, Box::default(), None);
        SandboxEvent::CreateRequested { sandbox, op, template, image, spec, ttl, key, owner }.into()
    };
    let moves = vec![(4.into(), Destination { node: "b".into(), url: "http://b".into() })];
    let image = Image { machine: Machine { vcpus: 1, memory_mib: 128 }, disks: Vec::new(), memory: None };
    let mut offline = Snapshot::new(7.into(), sandbox, Timestamp(8), image);
    (offline.network.offline, offline.network.ingress.private) = (true, true);
    offline.network.egress.allow.push("example.test".into());
    vec![
        create(Owner::Base(5.into())),
        create(Owner::Build(6.into())),
        create(Owner::Flush),
        SandboxEvent::PauseRequested {
            sandbox,
            op,
            cause: PauseCause::Expired,
            disk_only: true,
            until_restart: false,
        }
        .into(),
        SandboxEvent::PauseRequested {
            sandbox,
            op,
            cause: PauseCause::Shutdown,
            disk_only: false,
            until_restart: true,
        }
        .into(),
        SandboxEvent::ResumeRequested { sandbox, op, ttl, disk_only: true }.into(),
        SandboxEvent::SnapshotRequested { sandbox, op, name: None, key: None, disk_only: true }.into(),
        SandboxEvent::ForkRequested { sandbox, op, children: vec![4.into()], ttl, key: None, moves }.into(),
        BuildEvent::VisibilitySet { template: "app".into(), public: true }.into(),
        HostEvent::DrainingSet { draining: true }.into(),
        SnapshotEvent::SnapshotAdded { snapshot: Box::new(offline) }.into(),
        SandboxEvent::Killed { sandbox, op, reason: EndReason::StorageFailed, detail: None, kept: None }
            .into(),
    ]
}

const IDLE: Option<Idle> = Some(Idle { since: Timestamp(0), until: Some(Timestamp(7)) });

/// A sleep, a wake that fails, and one that succeeds.
fn sleep(sandbox: SandboxId, idle: Option<Idle>) -> [Event; 7] {
    let (op, vmm) = (9.into(), VmmStamp { kind: "qemu".into(), version: "7.2".into(), cpu: "any".into() });
    let failure = Failure { kind: FailureKind::DiskFull, message: "why".into() };
    [
        SandboxEvent::SleepRequested { sandbox, op },
        SandboxEvent::SleepCaptured { sandbox, op, vmm, idle },
        SandboxEvent::Slept { sandbox, op },
        SandboxEvent::WakeRequested { sandbox, op },
        SandboxEvent::WakeFailed { sandbox, op, failure },
        SandboxEvent::WakeRequested { sandbox, op },
        SandboxEvent::Woke { sandbox, op },
    ]
    .map(Event::from)
}

fn incidents(sandbox: SandboxId) -> impl Iterator<Item = Event> {
    use IncidentCause::*;
    [
        GuestOutOfMemory,
        AgentRestarted,
        IoError,
        LayerDamaged,
        DiskFull,
        OriginUnreachable,
        VmmUnresponsive,
        EgressLost,
        MemoryShort,
        ConnectionsLost,
    ]
    .map(|cause| Incident { cause, count: 2, detail: "why".into() })
    .into_iter()
    .map(move |incident| SandboxEvent::Incident { sandbox, incident }.into())
}

/// They leave a build that has had one attempt.
fn attempts() -> [Event; 5] {
    let order = Order::new("tried".into(), vec!["default".into()], Machine { vcpus: 1, memory_mib: 128 });
    let build = 9.into();
    [
        BuildEvent::BuildRequested { build, order: Box::new(order) },
        BuildEvent::BuildStarted { build },
        BuildEvent::BuildAttempted { build },
        BuildEvent::BuildSuspended { build },
        BuildEvent::BuildAttempted { build },
    ]
    .map(Event::from)
}

/// A capture that waits to be packed, and then a layer with a base.
fn packing(source: SandboxId, layer: LayerId, base: LayerId) -> [Event; 3] {
    let op = layer.op;
    [
        PackEvent::PackRequested { source, op },
        PackEvent::BasesHeld { layer, bases: vec![base] },
        PackEvent::LayersPacked { op },
    ]
    .map(Event::from)
}

pub(crate) fn records() -> Vec<Record> {
    let mut kinds = BTreeSet::new();
    let first_of_kind = decode_all(RELEASED[2]).filter(|it| kinds.insert(it.envelope.kind.clone()));
    let old = first_of_kind.chain(decode_all(V3_FIELDS)).filter_map(crate::to_record);
    let new = new_events().into_iter().chain(incidents(1.into())).chain(sleep(1.into(), None));
    let [layer, base] = [2, 3].map(|op| OpId::from(op).layer(Part::Memory));
    let new = new.chain(packing(1.into(), layer, base));
    let new = new.chain(attempts()).chain(sleep(1.into(), IDLE).into_iter().nth(1)).map(|event| {
        let owner = State::default().owner_of(&event);
        Record { at: Timestamp(1_800_000_000_000), actor: Actor::Node, owner, event }
    });
    old.chain(new).collect()
}

/// The states on the way through version 3's fixture that have a phase for the first time, and its
/// last, after those of the new events that can follow it.
pub(crate) fn states() -> Vec<State> {
    let (mut state, mut states, mut phases) = (State::default(), Vec::new(), Vec::new());
    for record in decode_all(RELEASED[2]) {
        record.apply(&mut state).unwrap();
        let mut present = state.sandboxes().map(|it| std::mem::discriminant(&it.phase));
        if let Some(new) = present.find(|it| !phases.contains(it)) {
            phases.push(new);
            states.push(state.clone());
        }
    }
    let follow = |state: &mut State, event| {
        apply(state, &Record { at: Timestamp(0), actor: Actor::Node, owner: Owner::Client, event }).unwrap();
    };
    for event in new_events().into_iter().filter(|event| event.sandboxes().next().is_none()) {
        follow(&mut state, event);
    }
    let mut harmed = states[0].clone();
    let sandbox = harmed.sandboxes().next().unwrap().id;
    incidents(sandbox).for_each(|event| follow(&mut harmed, event));
    states.extend([state.clone(), harmed]);
    let runs =
        |state: &State| Some((state.sandboxes().find(|it| it.phase == Phase::Running)?.id, state.clone()));
    let (sandbox, mut sleepy) = states.iter().find_map(runs).unwrap();
    for (index, event) in sleep(sandbox, None).into_iter().enumerate().take(4) {
        follow(&mut sleepy, event);
        states.extend((index % 2 == 1).then(|| sleepy.clone()));
    }
    let saved = |state: &State| {
        let sandbox = state.sandboxes().find(|it| it.checkpoint.memory.is_some())?;
        Some((sandbox.id, Vec::from_iter(sandbox.checkpoint.layers()), state.clone()))
    };
    let (sandbox, layers, mut packed) = states.iter().find_map(saved).unwrap();
    packing(sandbox, layers[1], layers[0]).into_iter().take(2).for_each(|event| follow(&mut packed, event));
    states.push(packed);
    let mut tried = State::default();
    attempts().into_iter().for_each(|event| follow(&mut tried, event));
    states.push(tried);
    // With an answer that is kept, and one that is awaited by a sandbox that a stop is pausing.
    let (sandbox, image) = (1.into(), state.snapshots().next().map(|it| Box::new(it.image.clone())));
    let (op, spec, ttl, owner, cause) =
        (2.into(), Box::default(), Seconds(3), Owner::Client, PauseCause::Shutdown);
    for event in [
        SandboxEvent::CreateRequested { sandbox, op, template: None, image, spec, ttl, key: None, owner },
        SandboxEvent::Started { sandbox, op, deadline: Timestamp(4) },
        SandboxEvent::PauseRequested { sandbox, op: 5.into(), cause, disk_only: false, until_restart: true },
    ] {
        let actor = Actor::Client { key: "default".into(), peer: String::new() };
        apply(&mut state, &Record { at: Timestamp(0), actor, owner, event: event.into() }).unwrap();
    }
    states.push(state);
    let (sandbox, mut idle) = states.iter().find_map(runs).unwrap();
    for (index, event) in sleep(sandbox, IDLE).into_iter().enumerate() {
        follow(&mut idle, event);
        states.extend([2, 6].contains(&index).then(|| idle.clone()));
    }
    states
}
