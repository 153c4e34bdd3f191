//! From the sealed types of versions 1 to 3 to the model. A field that the model gains has its default
//! in old data if its type's row ends in `+ default`, and is otherwise given its value after the row's `;`.

#![allow(clippy::needless_update, reason = "it is for the fields to come")]

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    mobility::{Mobility, arrive::Taken},
    receipt::Receipt,
    released as old,
    state::Stored,
    *,
};

pub(super) trait Upgrade<T> {
    fn upgrade(self) -> T;
}

macro_rules! upgrades {
    ($($(impl[$($generics:tt)*])? for $old:ty => $new:ty: |$it:pat_param| $value:expr;)*) => {$(
        impl<$($($generics)*)?> Upgrade<$new> for $old {
            fn upgrade(self) -> $new {
                let $it = self;
                $value
            }
        }
    )*};
}

macro_rules! unchanged {
    ($($type:ty),*) => { upgrades!($(for $type => $type: |it| it;)*); };
}

macro_rules! newtypes {
    ($($name:ident),*) => { upgrades!($(for old::$name => $name: |it| $name(it.0);)*); };
}

macro_rules! structs {
    ($it:ident: $($name:ident { $($field:ident),* $(; $($new:ident: $value:expr),*)? } $(+ $rest:ident)?)*) => {
        upgrades!($(for old::$name => $name: |$it| $name {
            $($($new: $value,)*)? $($field: $it.$field.upgrade(),)* $(..$name::$rest())?
        };)*);
    };
}

macro_rules! enums {
    ($($name:ident { $($variant:ident $({ $($field:ident),* })? $(($($item:ident),*))?),* })*) => {
        upgrades!($(for old::$name => $name: |it| match it {$(
            old::$name::$variant $({ $($field),* })? $(($($item),*))? =>
                $name::$variant $({ $($field: $field.upgrade()),* })? $(($($item.upgrade()),*))?,
        )*};)*);
    };
}

macro_rules! events {
    ($($own:ident { $($variant:ident { $($field:ident),* $(; $($new:ident: $value:expr),*)? })* })*) => {
        /// The event that an old one is, unless it is one for [`amend`].
        pub(super) fn event(event: old::Event) -> Option<Event> {
            match event {
                $($(old::Event::$variant { $($field),* } =>
                    Some($own::$variant { $($($new: $value,)*)? $($field: $field.upgrade()),* }.into()),)*)*
                old::Event::MemoryWaived { .. } | old::Event::SpreadRequested { .. } => None,
            }
        }
    };
}

upgrades! {
    impl[A: Upgrade<B>, B] for Option<A> => Option<B>: |it| it.map(A::upgrade);
    impl[A: Upgrade<B>, B] for Box<A> => Box<B>: |it| Box::new(A::upgrade(*it));
    impl[A: Upgrade<B>, B] for Vec<A> => Vec<B>: |it| it.into_iter().map(A::upgrade).collect();
    impl[A: Upgrade<B>, B: Ord] for BTreeSet<A> => BTreeSet<B>: |it| it.into_iter().map(A::upgrade).collect();
    impl[K: Upgrade<L>, L: Ord, A: Upgrade<B>, B] for BTreeMap<K, A> => BTreeMap<L, B>:
        |it| it.into_iter().map(|(key, value)| (key.upgrade(), value.upgrade())).collect();
    for old::Seconds => Millis: |it| Seconds(it.0).into();
}

unchanged!(bool, u8, u16, u32, u64, String, [u8; 32]);
newtypes!(SandboxId, OpId, SnapshotId, VmId, BuildId, Timestamp, Seconds, Sealed);

structs! { it:
    Stored { sandboxes, snapshots, forks, receipts, garbage, published, builds, mobility } + default
    Sandbox { id, phase, template, spec, created_at, deadline, vm, checkpoint, saved, loose, capture_full,
        deferred_ttl, backoff, paused_at, pinned, disk_only; owner: owner(&it.spec.recipe) }
    Spec { metadata, env, on_timeout, secure, offline, context, egress, ingress, auto_resume, expires_to_disk,
        retention } + default
    Snapshot { id, name, source, created_at, image, env, context, build; owner: owner(&it.recipe) }
    Idempotency { key, fingerprint }
    Receipt { request, at, outcome }
    Summary { id, template, machine, secure }
    Failure { kind, message }
    Backoff { wait, until }
    LayerId { op, part }
    Machine { vcpus, memory_mib }
    Disk { bytes, layers }
    VmmStamp { kind, version, cpu }
    Memory { layers, vm_state, vmm }
    Image { machine, disks, memory }
    Context { image, user, workdir, ports, volumes, labels, drives, image_layers } + default
    Drive { id, image, mount_path, sub_path, read_only } + default
    Egress { allow, deny, dns_servers } + default
    Ingress { private, mask_host, https_ports, hide_loopback } + default
    Template { id, name }
    SnapshotName { name, tag }
    Order { name, tags, machine, free_disk_mib }
    Build { id, order, status, created_at, updated_at }
    Mobility { epochs, moves, parcels, last_serial, taken } + default
    Move { sandbox, op, to, departure }
    Destination { node, url }
    Departure { serial, passport, image }
    Passport { sandbox, epoch, template, spec, created_at, deadline, paused_at, afterwards }
    Release { from, serial, confirmed_below }
    Arrival { release, passport, image }
    Taken { all_below, others }
}

enums! {
    Actor { Node, Client { key, peer } }
    Outcome { Done, Started(it), Running(it), Snapshot(id, name), Forked(children), Failed(failure) }
    Child { Starting(id), Started(summary), Failed(failure) }
    FailureKind { DiskFull, Incompatible, Internal, Invalid, NoRoom, Unreachable, Ended }
    Part { Disk(index), Memory, VmState }
    Phase { Creating { op, ttl }, Running, Pausing { op, captured }, Paused, Resuming { op, ttl },
        Snapshotting { op, name }, Forking { op, children, ttl }, Rewinding { op, target },
        Killing { op, reason, detail }, Saving { op }, Moving { op, afterwards } }
    OnTimeout { Pause, Kill }
    PauseCause { Requested, Expired, Shutdown, Move }
    EndReason { Requested, Expired, GuestStopped, StartFailed, VmCrashed, HostOutOfMemory, HostRestarted,
        BlockDaemonLost }
    Publication { Pending, Committed(repository) }
    BuildStatus { Waiting, Building, Ready, Failed { step, message } }
    Afterwards { Rest, Resume, Start(ttl) }
}

events! {
    SandboxEvent {
        CreateRequested { sandbox, op, template, image, spec, ttl, key; owner: owner(&spec.recipe) }
        Started { sandbox, op, deadline }
        StartFailed { sandbox, op, reason, failure }
        PauseRequested { sandbox, op, cause; disk_only: false }
        PauseCaptured { sandbox, op, vmm }
        Paused { sandbox, op }
        ResumeRequested { sandbox, op, ttl; disk_only: false }
        Resumed { sandbox, op, deadline }
        ResumeFailed { sandbox, op, failure }
        SnapshotRequested { sandbox, op, name, key; disk_only: false }
        SnapshotTaken { sandbox, op, snapshot, name, vmm }
        ForkRequested { sandbox, op, children, ttl, key; moves: Vec::new() }
        Forked { sandbox, op, children, vmm }
        CaptureFailed { sandbox, op, failure, sealed }
        RewindRequested { sandbox, op, snapshot }
        Rewound { sandbox, op }
        TimeoutSet { sandbox, deadline }
        KillRequested { sandbox, op, reason, detail }
        Killed { sandbox, op, reason, detail, kept }
        EgressSet { sandbox, egress, offline }
        RetentionSet { sandbox, retention }
        Compacted { sandbox, run, merged }
        Unpinned { sandbox, disk }
        SaveRequested { sandbox, op }
        Saved { sandbox, op, vmm }
    }
    SnapshotEvent { SnapshotAdded { snapshot } SnapshotDeleted { snapshot } }
    CommitEvent { CommitRequested { snapshot } SnapshotCommitted { snapshot, repository } SnapshotWithdrawn { snapshot } }
    BuildEvent {
        BuildRequested { build, order } BuildStarted { build } BuildFinished { build }
        BuildFailed { build, step, message } BuildsForgotten { builds }
    }
    MoveEvent {
        MoveRequested { sandbox, op, to } MoveHeld { sandbox, op } MoveFailed { sandbox, op, failure }
        MoveReaddressed { sandbox, op, url } MovedOut { sandbox, op, epoch, to, serial }
        MoveOverdue { sandbox, op } MoveConfirmed { sandbox, op, failure } MoveCleared { op }
        MovedIn { op, arrival }
    }
    HostEvent { LayersUnlinked { layers } }
}

/// Applies an old event that stood for an option of the request before it.
pub(super) fn amend(state: &mut State, event: &old::Event) -> Result<(), Impossible> {
    let requested = |id: old::SandboxId, op: old::OpId| {
        state.sandbox(id.upgrade()).filter(|it| it.phase.op() == Some(op.upgrade())).map(|it| it.id)
    };
    match *event {
        old::Event::MemoryWaived { sandbox, op } if let Some(id) = requested(sandbox, op) => {
            state.amend(id, |it| it.disk_only = true);
        }
        old::Event::SpreadRequested { sandbox, op, ref moves } if requested(sandbox, op).is_some() => {
            moves.iter().for_each(|(child, to)| {
                state.open_move(child.upgrade(), op.upgrade(), &to.clone().upgrade())
            });
        }
        _ => return Err(Impossible(event.kind())),
    }
    Ok(())
}

pub(super) fn envelope(old::Record { at, actor, event }: &old::Record) -> Envelope {
    let recipe = match event {
        old::Event::CreateRequested { spec, .. } => &spec.recipe,
        _ => &None,
    };
    let (at, actor, sandboxes) = (at.upgrade(), actor.clone().upgrade(), event.sandboxes().upgrade());
    Envelope { at, actor, owner: owner(recipe), sandboxes, kind: event.kind().into(), version: 0 }
}

/// A recipe was `flush:`, `build:` and an ID, or the fingerprint of the built-in template.
fn owner(recipe: &Option<String>) -> Owner {
    match recipe.as_deref() {
        None => Owner::Client,
        Some("flush:") => Owner::Flush,
        Some(recipe) => match recipe.strip_prefix("build:").and_then(|id| id.parse().ok()) {
            Some(build) => Owner::Build(build),
            None => Owner::Base(recipe.parse().unwrap_or(0.into())),
        },
    }
}
