//! The types of version 1 that differ from those of version 3, and their conversion.

use std::collections::{BTreeMap, BTreeSet};

use rkyv::{Archive, Deserialize};

use super::*;

/// Declares a struct, and its conversion to version 3's, whose other fields are given after `=>`.
macro_rules! frozen {
    ($name:ident { $($field:ident: $type:ty),* $(,)? } => $later:path { $($new:ident),* }) => {
        #[derive(Archive, Deserialize)]
        pub(super) struct $name { $($field: $type),* }

        impl From<$name> for $later {
            fn from(old: $name) -> Self {
                Self { $($field: old.$field.into(),)* $($new: Default::default()),* }
            }
        }
    };
}

macro_rules! frozen_events {
    ($($kind:ident { $($field:ident: $type:ty),* })*) => {
        #[derive(Archive, Deserialize)]
        pub(super) enum Event { $($kind { $($field: $type),* }),* }

        impl From<Event> for super::Event {
            fn from(old: Event) -> Self {
                match old { $(Event::$kind { $($field),* } => Self::$kind { $($field: $field.into()),* }),* }
            }
        }
    };
}

frozen!(Record { at: Timestamp, actor: Actor, event: Event } => super::Record {});

frozen_events! {
    CreateRequested {
        sandbox: SandboxId, op: OpId, template: Option<Template>, image: Option<Box<Image>>,
        spec: Box<Spec>, ttl: Seconds, key: Option<Idempotency>
    }
    Started { sandbox: SandboxId, op: OpId, deadline: Timestamp }
    StartFailed { sandbox: SandboxId, op: OpId, reason: EndReason, failure: Failure }
    PauseRequested { sandbox: SandboxId, op: OpId, cause: PauseCause }
    PauseCaptured { sandbox: SandboxId, op: OpId, vmm: VmmStamp }
    Paused { sandbox: SandboxId, op: OpId }
    ResumeRequested { sandbox: SandboxId, op: OpId, ttl: Seconds }
    Resumed { sandbox: SandboxId, op: OpId, deadline: Timestamp }
    ResumeFailed { sandbox: SandboxId, op: OpId, failure: Failure }
    SnapshotRequested { sandbox: SandboxId, op: OpId, name: Option<SnapshotName>, key: Option<Idempotency> }
    SnapshotTaken {
        sandbox: SandboxId, op: OpId, snapshot: SnapshotId, name: Option<SnapshotName>, vmm: VmmStamp
    }
    ForkRequested {
        sandbox: SandboxId, op: OpId, children: Vec<SandboxId>, ttl: Seconds, key: Option<Idempotency>
    }
    Forked { sandbox: SandboxId, op: OpId, children: Vec<SandboxId>, vmm: Option<VmmStamp> }
    CaptureFailed { sandbox: SandboxId, op: OpId, failure: Failure, sealed: Vec<LayerId> }
    RewindRequested { sandbox: SandboxId, op: OpId, snapshot: SnapshotId }
    Rewound { sandbox: SandboxId, op: OpId }
    TimeoutSet { sandbox: SandboxId, deadline: Timestamp }
    KillRequested { sandbox: SandboxId, op: OpId, reason: EndReason, detail: Option<String> }
    Killed { sandbox: SandboxId, op: OpId, reason: EndReason, detail: Option<String>, kept: Option<SnapshotId> }
    SnapshotDeleted { snapshot: SnapshotId }
    LayersUnlinked { layers: Vec<LayerId> }
}

frozen!(Spec {
    metadata: BTreeMap<String, String>, env: Option<Sealed>, on_timeout: OnTimeout, secure: bool,
    offline: bool, recipe: Option<String>,
} => super::Spec { context, egress, ingress, auto_resume, expires_to_disk, retention });

impl From<Box<Spec>> for Box<super::Spec> {
    fn from(old: Box<Spec>) -> Self {
        Self::new((*old).into())
    }
}

frozen!(Sandbox {
    id: SandboxId, phase: Phase, template: Option<Template>, spec: Spec, created_at: Timestamp,
    deadline: Timestamp, vm: Option<VmId>, checkpoint: Image, saved: bool, loose: Vec<LayerId>,
    capture_full: bool, deferred_ttl: Option<Seconds>, backoff: Option<Backoff>,
} => super::Sandbox { paused_at, pinned, disk_only });

frozen!(Snapshot {
    id: SnapshotId, name: Option<SnapshotName>, source: SandboxId, created_at: Timestamp, image: Image,
    env: Option<Sealed>, recipe: Option<String>,
} => super::Snapshot { context, build });

#[derive(Archive, Deserialize)]
pub(super) struct Stored {
    sandboxes: BTreeMap<SandboxId, Sandbox>,
    snapshots: BTreeMap<SnapshotId, Snapshot>,
    forks: BTreeMap<OpId, Vec<Child>>,
    receipts: BTreeMap<OpId, Receipt>,
    garbage: BTreeSet<LayerId>,
}

impl From<Stored> for super::Stored {
    fn from(old: Stored) -> Self {
        Self {
            sandboxes: old.sandboxes.into_iter().map(|(id, old)| (id, old.into())).collect(),
            snapshots: old.snapshots.into_iter().map(|(id, old)| (id, old.into())).collect(),
            forks: old.forks,
            receipts: old.receipts,
            garbage: old.garbage,
            published: BTreeMap::new(),
            builds: BTreeMap::new(),
            mobility: Mobility::default(),
        }
    }
}
