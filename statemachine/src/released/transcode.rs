//! Version 3 written out in the columns of version 4, with each event and section at its version 1.
//! What the model gains later is optional there, so it needs no mention here.

use std::collections::{BTreeMap, BTreeSet};

use rkyv::Archived;

use super::*;

#[derive(Default)]
pub(crate) struct Columns {
    pub(crate) words: Vec<Archived<u32>>,
    pub(crate) bytes: Vec<u8>,
    pub(crate) text: String,
}

trait Write {
    fn write(&self, to: &mut Columns);
}

macro_rules! writes {
    ($($(impl[$($generics:tt)*])? for $type:ty: |$it:pat_param, $to:ident| $write:expr;)*) => {$(
        impl<$($($generics)*)?> Write for $type {
            fn write(&self, $to: &mut Columns) {
                let $it = self;
                $write;
            }
        }
    )*};
}

/// Those after the `;` are version 4's optional fields, from its tag 0 on. All of them are written.
macro_rules! fields {
    ($to:ident: $($field:expr),* $(; $($optional:expr),*)?) => {{
        let optional: &[&dyn Write] = &[$($($optional),*)?];
        ((1u32 << optional.len()) - 1).write($to);
        $($field.write($to);)*
        optional.iter().for_each(|it| it.write($to));
    }};
}

macro_rules! structs {
    ($($name:ident { $($field:ident),* $(; $($optional:ident),*)? })*) => {
        writes!($(for $name: |it, to| fields!(to: $(it.$field),* $(; $(&it.$optional),*)?);)*);
    };
}

/// A variant's tag is its place in the row.
macro_rules! enums {
    ($($name:ident { $($variant:ident $({ $($field:ident),* })? $(($($item:ident),*))?),* })*) => {
        writes!($(for $name: |it, to| {
            enum Tag { $($variant),* }
            match it {$($name::$variant $({ $($field),* })? $(($($item),*))? => {
                (Tag::$variant as u8).write(to);
                fields!(to: $($($field),*)? $($($item),*)?)
            })*}
        };)*);
    };
}

macro_rules! events {
    ($to:ident: $($variant:ident { $($field:ident),* $(; $optional:expr)? })*) => {
        writes!(for Event: |it, $to| match it {
            $(Event::$variant { $($field),* } => fields!($to: $($field),* $(; $optional)?),)*
        };);
    };
}

fn write_all(length: usize, items: impl IntoIterator<Item: Write>, to: &mut Columns) {
    u32::try_from(length).expect("rkyv holds less than 4 GiB").write(to);
    items.into_iter().for_each(|it| it.write(to));
}

/// A recipe was `flush:`, `build:` and an ID, or the fingerprint of the built-in template.
enum Owner {
    Client,
    Base([u8; 16]),
    Build([u8; 16]),
    Flush,
}

fn owner(recipe: &Option<String>) -> Owner {
    let id =
        |text: &str| u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32).map(u128::to_be_bytes);
    match recipe.as_deref() {
        None => Owner::Client,
        Some("flush:") => Owner::Flush,
        Some(recipe) => match recipe.strip_prefix("build:").and_then(id) {
            Some(build) => Owner::Build(build),
            None => Owner::Base(id(recipe).unwrap_or_default()),
        },
    }
}

writes! {
    for u32: |it, to| to.words.push((*it).into());
    for u8: |it, to| to.bytes.push(*it);
    for bool: |it, to| u8::from(*it).write(to);
    for u16: |it, to| it.to_le_bytes().write(to);
    for u64: |it, to| it.to_le_bytes().write(to);
    for str: |it, to| { write_all(it.len(), None::<u8>, to); to.text.push_str(it) };
    for String: |it, to| it.as_str().write(to);
    impl[const N: usize] for [u8; N]: |it, to| to.bytes.extend_from_slice(it);
    impl[T: Write] for &T: |it, to| T::write(it, to);
    impl[T: Write] for Box<T>: |it, to| T::write(it, to);
    impl[A: Write, B: Write] for (A, B): |(a, b), to| (a.write(to), b.write(to));
    impl[T: Write] for Option<T>: |it, to| { it.is_some().write(to); it.iter().for_each(|it| it.write(to)) };
    impl[T: Write] for Vec<T>: |it, to| write_all(it.len(), it, to);
    impl[T: Write] for BTreeSet<T>: |it, to| write_all(it.len(), it, to);
    impl[K: Write, V: Write] for BTreeMap<K, V>: |it, to| write_all(it.len(), it, to);

    for SandboxId: |it, to| it.0.write(to);
    for OpId: |it, to| it.0.write(to);
    for SnapshotId: |it, to| it.0.write(to);
    for VmId: |it, to| it.0.write(to);
    for BuildId: |it, to| it.0.write(to);
    for Timestamp: |it, to| it.0.write(to);
    for Seconds: |it, to| it.0.write(to);
    for Sealed: |it, to| it.0.write(to);

    for Backoff: |it, to| fields!(to: u64::from(it.wait.0) * 1000, it.until);
    for Sandbox: |it, to| fields!(to:
        it.id, it.phase, it.template, it.spec, it.created_at, it.deadline, it.vm, it.checkpoint, it.saved, it.paused_at;
        &owner(&it.spec.recipe), &it.loose, &it.capture_full, &it.deferred_ttl, &it.backoff, &it.pinned, &it.disk_only);
    for Snapshot: |it, to| fields!(to:
        it.id, it.name, it.source, it.created_at, it.image, it.env, it.context, it.build; &owner(&it.recipe));
}

structs! {
    Idempotency { key, fingerprint }
    Receipt { request, at, outcome }
    Summary { id, template, machine, secure }
    Failure { kind, message }
    LayerId { op, part }
    Machine { vcpus, memory_mib }
    Disk { bytes, layers }
    VmmStamp { kind, version, cpu }
    Memory { layers, vm_state, vmm }
    Image { machine, disks, memory }
    Context { image, user, workdir, ports, volumes, labels, drives, image_layers }
    Drive { id, image, mount_path, sub_path, read_only }
    Spec { metadata, env, on_timeout, secure, offline; context, egress, ingress, auto_resume, expires_to_disk, retention }
    Egress { allow, deny, dns_servers }
    Ingress { private, mask_host, https_ports, hide_loopback }
    Template { id, name }
    SnapshotName { name, tag }
    Order { name, tags, machine, free_disk_mib }
    Build { id, order, status, created_at, updated_at }
    Mobility { epochs, moves, parcels, last_serial, taken }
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
    Owner { Client, Base(recipe), Build(build), Flush }
    Outcome { Done, Started(summary), Running(summary), Snapshot(id, name), Forked(children), Failed(failure) }
    Child { Starting(id), Started(summary), Failed(failure) }
    FailureKind { DiskFull, Incompatible, Internal, Invalid, NoRoom, Unreachable, Ended }
    Part { Disk(index), Memory, VmState }
    Phase {
        Creating { op, ttl }, Running, Pausing { op, captured }, Paused, Resuming { op, ttl }, Snapshotting { op, name },
        Forking { op, children, ttl }, Rewinding { op, target }, Killing { op, reason, detail }, Saving { op },
        Moving { op, afterwards }
    }
    OnTimeout { Pause, Kill }
    PauseCause { Requested, Expired, Shutdown, Move }
    EndReason {
        Requested, Expired, GuestStopped, StartFailed, VmCrashed, HostOutOfMemory, HostRestarted, BlockDaemonLost
    }
    Publication { Pending, Committed(repository) }
    BuildStatus { Waiting, Building, Ready, Failed { step, message } }
    Afterwards { Rest, Resume, Start(ttl) }
}

events! { columns:
    CreateRequested { sandbox, op, template, image, spec, ttl, key; &owner(&spec.recipe) }
    Started { sandbox, op, deadline }
    StartFailed { sandbox, op, reason, failure }
    PauseRequested { sandbox, op, cause }
    PauseCaptured { sandbox, op, vmm }
    Paused { sandbox, op }
    ResumeRequested { sandbox, op, ttl }
    Resumed { sandbox, op, deadline }
    ResumeFailed { sandbox, op, failure }
    SnapshotRequested { sandbox, op, name, key }
    SnapshotTaken { sandbox, op, snapshot, name, vmm }
    ForkRequested { sandbox, op, children, ttl, key }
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
    SnapshotAdded { snapshot }
    SnapshotDeleted { snapshot }
    CommitRequested { snapshot }
    SnapshotCommitted { snapshot, repository }
    SnapshotWithdrawn { snapshot }
    BuildRequested { build, order }
    BuildStarted { build }
    BuildFinished { build }
    BuildFailed { build, step, message }
    BuildsForgotten { builds }
    MoveRequested { sandbox, op, to }
    MoveHeld { sandbox, op }
    MoveFailed { sandbox, op, failure }
    MoveReaddressed { sandbox, op, url }
    MovedOut { sandbox, op, epoch, to, serial }
    MoveOverdue { sandbox, op }
    MoveConfirmed { sandbox, op, failure }
    MoveCleared { op }
    MovedIn { op, arrival }
    LayersUnlinked { layers }
    MemoryWaived { sandbox, op }
    SpreadRequested { sandbox, op, moves }
}

impl Record {
    /// Its envelope, and then its event's fields.
    pub(crate) fn transcode(&self) -> Columns {
        let (Self { at, actor, event }, mut columns) = (self, Columns::default());
        let recipe = if let Event::CreateRequested { spec, .. } = event { &spec.recipe } else { &None };
        let to = &mut columns;
        fields!(to: event.kind(), 1u16, at, actor, event.sandboxes(); &owner(recipe));
        event.write(to);
        columns
    }
}

impl Stored {
    /// Its sections, by name.
    pub(crate) fn transcode(&self) -> Vec<(&'static str, Columns)> {
        macro_rules! sections {
            ($($name:ident),*) => { vec![$((stringify!($name), &self.$name as &dyn Write)),*] };
        }
        let written = |(name, section): (_, &dyn Write)| {
            let mut columns = Columns::default();
            section.write(&mut columns);
            (name, columns)
        };
        sections!(sandboxes, snapshots, forks, receipts, garbage, published, builds, mobility)
            .into_iter()
            .map(written)
            .collect()
    }
}
