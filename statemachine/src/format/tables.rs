//! How each type of the model is stored. A field or variant that is missing here fails to compile.
//!
//! `Name { a, b; 0: c, 1: d }` always stores `a` and `b`, in that order. `c` and `d` are optional,
//! and are left out while they have their default. What has been released can only be added to:
//!
//! - A new field is optional, and takes the next tag, up to 31. Its default must never change.
//! - A new variant takes the next tag, and a new event or section a new name.
//! - Any other change to an event or section raises its version, and needs a reader for the old one.

use super::{
    DecodeError, Envelope, Section,
    columns::{self, Columns, Field, Reader, enums, events, newtypes, sections, shape, stored, structs},
};
use crate::{
    mobility::{Mobility, arrive::Taken},
    packing::{Packing, Waiting},
    receipt::Receipt,
    state::Stored,
    *,
};

sections! {
    "sandboxes" 1: sandboxes,
    "snapshots" 1: snapshots,
    "forks" 1: forks,
    "receipts" 1: receipts,
    "garbage" 1: garbage,
    "published" 1: published,
    "builds" 1: builds,
    "mobility" 1: mobility,
    "public" 1: public,
    "draining" 1: draining,
    "answers" 1: answers,
    "packing" 1: packing,
}

events! {
    Sandbox(SandboxEvent) {
        "create_requested" 1: CreateRequested { sandbox, op, template, image, spec, ttl, key; 0: owner },
        "started" 1: Started { sandbox, op, deadline },
        "start_failed" 1: StartFailed { sandbox, op, reason, failure },
        "pause_requested" 1: PauseRequested { sandbox, op, cause; 0: disk_only, 1: until_restart },
        "pause_captured" 1: PauseCaptured { sandbox, op, vmm },
        "paused" 1: Paused { sandbox, op },
        "resume_requested" 1: ResumeRequested { sandbox, op, ttl; 0: disk_only },
        "resumed" 1: Resumed { sandbox, op, deadline },
        "resume_failed" 1: ResumeFailed { sandbox, op, failure },
        "snapshot_requested" 1: SnapshotRequested { sandbox, op, name, key; 0: disk_only },
        "snapshot_taken" 1: SnapshotTaken { sandbox, op, snapshot, name, vmm },
        "fork_requested" 1: ForkRequested { sandbox, op, children, ttl, key; 0: moves },
        "forked" 1: Forked { sandbox, op, children, vmm },
        "capture_failed" 1: CaptureFailed { sandbox, op, failure, sealed },
        "rewind_requested" 1: RewindRequested { sandbox, op, snapshot },
        "rewound" 1: Rewound { sandbox, op },
        "timeout_set" 1: TimeoutSet { sandbox, deadline },
        "kill_requested" 1: KillRequested { sandbox, op, reason, detail },
        "killed" 1: Killed { sandbox, op, reason, detail, kept },
        "egress_set" 1: EgressSet { sandbox, egress, offline },
        "retention_set" 1: RetentionSet { sandbox, retention },
        "compacted" 1: Compacted { sandbox, run, merged },
        "unpinned" 1: Unpinned { sandbox, disk },
        "save_requested" 1: SaveRequested { sandbox, op },
        "saved" 1: Saved { sandbox, op, vmm },
        "incident" 1: Incident { sandbox, incident },
        "sleep_requested" 1: SleepRequested { sandbox, op },
        "sleep_captured" 1: SleepCaptured { sandbox, op, vmm; 0: idle },
        "slept" 1: Slept { sandbox, op },
        "wake_requested" 1: WakeRequested { sandbox, op },
        "woke" 1: Woke { sandbox, op },
        "wake_failed" 1: WakeFailed { sandbox, op, failure },
    }
    Snapshot(SnapshotEvent) {
        "snapshot_added" 1: SnapshotAdded { snapshot },
        "snapshot_deleted" 1: SnapshotDeleted { snapshot },
    }
    Commit(CommitEvent) {
        "commit_requested" 1: CommitRequested { snapshot },
        "snapshot_committed" 1: SnapshotCommitted { snapshot, repository },
        "snapshot_withdrawn" 1: SnapshotWithdrawn { snapshot },
    }
    Build(BuildEvent) {
        "build_requested" 1: BuildRequested { build, order },
        "build_started" 1: BuildStarted { build },
        "build_attempted" 1: BuildAttempted { build },
        "build_suspended" 1: BuildSuspended { build },
        "build_finished" 1: BuildFinished { build },
        "build_failed" 1: BuildFailed { build, step, message },
        "builds_forgotten" 1: BuildsForgotten { builds },
        "visibility_set" 1: VisibilitySet { template, public },
    }
    Move(MoveEvent) {
        "move_requested" 1: MoveRequested { sandbox, op, to },
        "move_held" 1: MoveHeld { sandbox, op },
        "move_failed" 1: MoveFailed { sandbox, op, failure },
        "move_readdressed" 1: MoveReaddressed { sandbox, op, url },
        "moved_out" 1: MovedOut { sandbox, op, epoch, to, serial },
        "move_overdue" 1: MoveOverdue { sandbox, op },
        "move_confirmed" 1: MoveConfirmed { sandbox, op, failure },
        "move_cleared" 1: MoveCleared { op },
        "moved_in" 1: MovedIn { op, arrival },
    }
    Host(HostEvent) {
        "layers_unlinked" 1: LayersUnlinked { layers },
        "draining_set" 1: DrainingSet { draining },
    }
    Pack(PackEvent) {
        "pack_requested" 1: PackRequested { source, op },
        "bases_held" 1: BasesHeld { layer, bases },
        "layers_packed" 1: LayersPacked { op },
    }
}

newtypes!(SandboxId, OpId, SnapshotId, VmId, BuildId, RecipeId, Timestamp, Seconds, Millis, Sealed);

structs! {
    Envelope { kind, version, at, actor, sandboxes; 0: owner }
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
    Context { image, user, workdir, ports, volumes, labels, drives, image_layers }
    Packing { waiting, bases }
    Waiting { since, image }
    Drive { id, image, mount_path, sub_path, read_only }

    Sandbox {
        id, phase, template, spec, created_at, deadline, vm, checkpoint, saved, paused_at;
        0: owner, 1: loose, 2: capture_full, 3: deferred_ttl, 4: backoff, 5: pinned, 6: disk_only,
        7: incidents, 8: until_restart, 9: asleep, 10: idle, 11: last_sleep
    }
    Spec {
        metadata, env, on_timeout, secure, offline;
        0: context, 1: egress, 2: ingress, 3: auto_resume, 4: expires_to_disk, 5: retention
    }
    Idle { since, until }
    Incident { cause, count, detail }
    Egress { allow, deny, dns_servers }
    Ingress { private, mask_host, https_ports, hide_loopback }
    NetworkPolicy { offline, egress, ingress }
    Template { id, name }
    SnapshotName { name, tag }
    Snapshot { id, name, source, created_at, image, env, context, build; 0: owner, 1: network }
    Order { name, tags, machine, free_disk_mib }
    Build { id, order, status, created_at, updated_at; 0: attempts }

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
    Actor { 0: Node {}, 1: Client { key, peer } }
    Owner { 0: Client {}, 1: Base(recipe), 2: Build(build), 3: Flush {} }
    Outcome {
        0: Done {}, 1: Started(summary), 2: Running(summary), 3: Snapshot(id, name), 4: Forked(children),
        5: Failed(failure), 6: Deleted(snapshots),
    }
    Child { 0: Starting(id), 1: Started(summary), 2: Failed(failure) }
    FailureKind {
        0: DiskFull {}, 1: Incompatible {}, 2: Internal {}, 3: Invalid {}, 4: NoRoom {}, 5: Unreachable {},
        6: Ended {},
    }
    Part { 0: Disk(index), 1: Memory {}, 2: VmState {} }
    Phase {
        0: Creating { op, ttl }, 1: Running {}, 2: Pausing { op, captured }, 3: Paused {},
        4: Resuming { op, ttl }, 5: Snapshotting { op, name }, 6: Forking { op, children, ttl },
        7: Rewinding { op, target }, 8: Killing { op, reason, detail }, 9: Saving { op },
        10: Moving { op, afterwards }, 11: Sleeping { op, captured }, 12: Waking { op },
    }
    OnTimeout { 0: Pause {}, 1: Kill {} }
    PauseCause { 0: Requested {}, 1: Expired {}, 2: Shutdown {}, 3: Move {} }
    EndReason {
        0: Requested {}, 1: Expired {}, 2: GuestStopped {}, 3: StartFailed {}, 4: VmCrashed {},
        5: HostOutOfMemory {}, 6: HostRestarted {}, 7: BlockDaemonLost {}, 8: StorageFailed {},
    }
    IncidentCause {
        0: GuestOutOfMemory {}, 1: AgentRestarted {}, 2: IoError {}, 3: LayerDamaged {}, 4: DiskFull {},
        5: OriginUnreachable {}, 6: VmmUnresponsive {}, 7: EgressLost {}, 8: MemoryShort {},
        9: ConnectionsLost {},
    }
    Publication { 0: Pending {}, 1: Committed(repository) }
    BuildStatus { 0: Waiting {}, 1: Building {}, 2: Ready {}, 3: Failed { step, message } }
    Afterwards { 0: Rest {}, 1: Resume {}, 2: Start(ttl) }
}
