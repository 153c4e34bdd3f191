//! Dispatch from commands and events to the file that holds each transition's rule.

use crate::{
    Afterwards, BuildStatus, Command, Decision, Event, OpId, Outcome, Part, PauseCause, Phase, Publication,
    Record, Refusal, Sandbox, SandboxId, State, Timestamp, VmId, build,
    mobility::{arrive, leave, spread},
    publish,
    sandbox::{
        capture, compact, create, disk_only, expire, fork, kill, network, pause, resume, rewind, save,
        snapshot,
    },
};

/// An operation that an event finished.
pub(crate) type Finished = Option<(OpId, Outcome)>;

/// Decides what a command means at time `now`. Changes nothing.
pub fn decide(state: &State, now: Timestamp, command: Command) -> Result<Decision, Refusal> {
    if let Command::Create { key: Some(key), .. }
    | Command::Snapshot { key: Some(key), .. }
    | Command::SnapshotDisk { key: Some(key), .. }
    | Command::Fork { key: Some(key), .. }
    | Command::Spread { key: Some(key), .. } = &command
        && let Some(repeat) = state.repeat(key)
    {
        return repeat;
    }
    dispatch(state, now, command).map(|decision| leave::fail_ended(state, decision))
}

fn dispatch(state: &State, now: Timestamp, command: Command) -> Result<Decision, Refusal> {
    match command {
        Command::Create { sandbox, op, source, spec, ttl, key } => {
            create::decide(state, sandbox, op, source, spec, ttl, key)
        }
        Command::Pause { sandbox, op, cause } => pause::decide(state, sandbox, op, cause),
        Command::Connect { sandbox, op, ttl } => resume::decide_connect(state, now, sandbox, op, ttl),
        Command::Resume { sandbox, op, ttl } => resume::decide(state, sandbox, op, ttl),
        Command::SetTimeout { sandbox, ttl } => expire::decide_timeout(state, sandbox, now + ttl),
        Command::Snapshot { sandbox, op, name, key } => snapshot::decide(state, sandbox, op, name, key),
        Command::Fork { sandbox, op, children, ttl, allow_paused, key } => {
            fork::decide(state, sandbox, op, children, ttl, allow_paused, key)
        }
        Command::Rewind { sandbox, op, snapshot } => rewind::decide(state, sandbox, op, snapshot),
        Command::Kill { sandbox, op } => kill::decide(state, sandbox, op),
        Command::DeleteSnapshots { snapshots } => crate::snapshot::decide_delete(state, snapshots),
        Command::Tick { seed, action } => Ok(expire::decide_tick(state, now, seed, action)),
        Command::Launched { sandbox, vm } => report(launched(state, now, sandbox, vm)),
        Command::LaunchFailed { sandbox, vm, failure } => {
            report(match state.running_in(sandbox, vm)?.phase {
                Phase::Creating { op, .. } => Some(create::failed(sandbox, op, failure)),
                Phase::Resuming { op, .. } => Some(Event::ResumeFailed { sandbox, op, failure }),
                _ => None,
            })
        }
        Command::Captured { sandbox, op, vmm } => report(capture::succeeded(state, sandbox, op, vmm)),
        Command::CaptureFailed { sandbox, op, failure, sealed } => {
            report(capture::failed(state, sandbox, op, failure, &sealed))
        }
        Command::Released { sandbox, vm } => report(released(state, sandbox, vm)),
        Command::VmLost { sandbox, vm, op, reason, detail } => {
            kill::decide_lost(state, sandbox, vm, op, reason, detail)
        }
        Command::Unlinked { mut layers } => {
            layers.retain(|layer| state.stored.garbage.contains(layer));
            report((!layers.is_empty()).then_some(Event::LayersUnlinked { layers }))
        }
        Command::PauseDisk { sandbox, op } => {
            Ok(disk_only::waive(pause::decide(state, sandbox, op, PauseCause::Requested)?, sandbox))
        }
        Command::SnapshotDisk { sandbox, op, name, key } => {
            Ok(disk_only::waive(snapshot::decide(state, sandbox, op, name, key)?, sandbox))
        }
        Command::Boot { sandbox, op, ttl } => {
            Ok(disk_only::waive(resume::decide_connect(state, now, sandbox, op, ttl)?, sandbox))
        }
        Command::SetEgress { sandbox, egress, offline } => network::decide(state, sandbox, egress, offline),
        Command::SetRetention { sandbox, retention } => expire::decide_retention(state, sandbox, retention),
        Command::Compact { sandbox, run, merged, shared } => {
            compact::decide(state, sandbox, run, merged, shared)
        }
        Command::Unpin { sandbox, vm, disk } => compact::decide_unpin(state, sandbox, vm, disk),
        Command::Tag { snapshot, seed, names } => {
            crate::snapshot::decide_tag(state, now, snapshot, seed, names)
        }
        Command::BeginCommit { snapshot } => publish::decide_begin(state, snapshot),
        Command::Committed { snapshot, repository } => {
            report(publish::committed(state, snapshot, repository))
        }
        Command::Withdrawn { snapshot } => report(publish::withdrawn(state, snapshot)),
        Command::Adopt { snapshot, repository } => publish::decide_adopt(state, snapshot, repository),
        Command::RequestBuild { build, order } => build::decide_request(state, build, order),
        Command::StartBuild { build } => build::decide_start(state, build),
        Command::FinishBuild { build, seed, product } => {
            build::decide_finish(state, now, build, seed, product)
        }
        Command::FailBuild { build, step, message } => build::decide_fail(state, build, step, message),
        Command::ForgetBuilds { builds } => Ok(build::decide_forget(state, builds)),
        Command::Save { sandbox, op } => save::decide(state, sandbox, op),
        Command::Move { sandbox, op, to } => leave::decide(state, sandbox, op, to),
        Command::Spread { sandbox, op, children, moves, ttl, allow_paused, key } => {
            spread::decide(fork::decide(state, sandbox, op, children, ttl, allow_paused, key)?, moves)
        }
        Command::Hold { sandbox, op } => leave::decide_hold(state, sandbox, op),
        Command::Release { sandbox, op } => leave::decide_release(state, now, sandbox, op),
        Command::Abandon { sandbox, op, failure } => leave::decide_abandon(state, sandbox, op, failure),
        Command::Confirmed { sandbox, op, failure } => {
            report(leave::decide_confirm(state, sandbox, op, failure))
        }
        Command::Overdue { sandbox } => report(spread::decide_overdue(state, sandbox)),
        Command::Cleared { op } => report(leave::decide_clear(state, op)),
        Command::Arrive { op, arrival, shared } => arrive::decide(state, op, arrival, &shared),
    }
}

fn report(event: Option<Event>) -> Result<Decision, Refusal> {
    event.map(|event| Decision::done([event])).ok_or(Refusal::Stale)
}

fn launched(state: &State, now: Timestamp, sandbox: SandboxId, vm: VmId) -> Option<Event> {
    let current = state.running_in(sandbox, vm).ok()?;
    match current.phase {
        Phase::Creating { op, ttl } => Some(Event::Started { sandbox, op, deadline: now + ttl }),
        Phase::Resuming { op, ttl } => {
            Some(Event::Resumed { sandbox, op, deadline: ttl.map_or(current.deadline, |ttl| now + ttl) })
        }
        _ => None,
    }
}

fn released(state: &State, sandbox: SandboxId, vm: VmId) -> Option<Event> {
    let current = state.running_in(sandbox, vm).ok()?;
    match &current.phase {
        &Phase::Pausing { op, captured: true } => Some(Event::Paused { sandbox, op }),
        &Phase::Rewinding { op, .. } => Some(Event::Rewound { sandbox, op }),
        Phase::Killing { op, reason, detail } => Some(kill::ending(current, *op, *reason, detail.clone())),
        _ => None,
    }
}

/// Folds a record into the state, and returns the operation that it finished, if any.
///
/// It cannot fail: an event about something that does not exist changes nothing.
pub fn apply(state: &mut State, record: &Record) -> Option<(OpId, Outcome)> {
    let at = record.at;
    state.expire_receipts(at);
    if let Event::CreateRequested { op, key, .. }
    | Event::SnapshotRequested { op, key, .. }
    | Event::ForkRequested { op, key, .. } = &record.event
    {
        state.open_receipt(*op, key.as_ref(), at);
    }
    let finished = transition(state, at, &record.event);
    if let Some((op, outcome)) = &finished {
        state.close_receipt(*op, outcome);
    }
    finished
}

fn transition(state: &mut State, at: Timestamp, event: &Event) -> Finished {
    match *event {
        Event::CreateRequested { sandbox, op, ref template, ref image, ref spec, ttl, .. } => {
            let origin = create::Origin { template: template.clone(), image: image.as_deref().cloned() };
            create::requested(state, at, sandbox, op, origin, spec, ttl)
        }
        Event::Started { sandbox, op, deadline } => create::started(state, at, sandbox, op, deadline),
        Event::StartFailed { sandbox, op, ref failure, .. } => {
            create::start_failed(state, at, sandbox, op, failure)
        }
        Event::PauseRequested { sandbox, op, .. } => {
            state.enter(sandbox, Phase::Pausing { op, captured: false })
        }
        Event::PauseCaptured { sandbox, op, ref vmm } => pause::captured(state, sandbox, op, vmm),
        Event::Paused { sandbox, op } => pause::paused(state, at, sandbox, op),
        Event::ResumeRequested { sandbox, op, ttl } => resume::requested(state, sandbox, op, ttl),
        Event::Resumed { sandbox, op, deadline } => resume::resumed(state, sandbox, op, deadline),
        Event::ResumeFailed { sandbox, op, ref failure } => resume::failed(state, at, sandbox, op, failure),
        Event::SnapshotRequested { sandbox, op, ref name, .. } => {
            state.enter(sandbox, Phase::Snapshotting { op, name: name.clone() })
        }
        Event::SnapshotTaken { sandbox, op, snapshot, ref name, ref vmm } => {
            snapshot::taken(state, at, sandbox, op, snapshot, name.clone(), vmm)
        }
        Event::ForkRequested { sandbox, op, ref children, ttl, .. } => {
            state.enter(sandbox, Phase::Forking { op, children: children.clone(), ttl })
        }
        Event::Forked { sandbox, op, ref vmm, .. } => fork::forked(state, at, sandbox, op, vmm.as_ref()),
        Event::CaptureFailed { sandbox, op, ref failure, ref sealed } => {
            capture::undo(state, at, sandbox, op, failure, sealed)
        }
        Event::RewindRequested { sandbox, op, snapshot } => rewind::requested(state, sandbox, op, snapshot),
        Event::Rewound { sandbox, op } => rewind::rewound(state, sandbox, op),
        Event::KillRequested { sandbox, op, reason, ref detail } => {
            state.enter(sandbox, Phase::Killing { op, reason, detail: detail.clone() })
        }
        Event::Killed { sandbox, op, kept, .. } => kill::killed(state, at, sandbox, op, kept),
        Event::MemoryWaived { sandbox, .. } => amend(state, sandbox, |it| it.disk_only = true),
        Event::TimeoutSet { sandbox, deadline } => amend(state, sandbox, |it| it.set_deadline(deadline)),
        Event::EgressSet { sandbox, ref egress, offline } => {
            amend(state, sandbox, |it| (it.spec.egress, it.spec.offline) = ((**egress).clone(), offline))
        }
        Event::RetentionSet { sandbox, retention } => {
            amend(state, sandbox, |it| it.set_retention(retention, at))
        }
        Event::Compacted { sandbox, ref run, merged } => amend(state, sandbox, |it| it.compact(run, merged)),
        Event::Unpinned { sandbox, disk } => {
            amend(state, sandbox, |it| it.pinned.retain(|layer| layer.part != Part::Disk(disk)))
        }
        Event::SnapshotAdded { ref snapshot } => unfinished(|| state.insert_snapshot((**snapshot).clone())),
        Event::SnapshotDeleted { snapshot } => unfinished(|| state.remove_snapshot(snapshot)),
        Event::LayersUnlinked { ref layers } => {
            unfinished(|| layers.iter().for_each(|layer| _ = state.stored.garbage.remove(layer)))
        }
        Event::CommitRequested { snapshot } => {
            unfinished(|| state.stored.published.insert(snapshot, Publication::Pending))
        }
        Event::SnapshotCommitted { snapshot, ref repository } => {
            unfinished(|| state.stored.published.insert(snapshot, Publication::Committed(repository.clone())))
        }
        Event::SnapshotWithdrawn { snapshot } => unfinished(|| state.stored.published.remove(&snapshot)),
        Event::BuildRequested { build, ref order } => unfinished(|| state.open_build(build, order, at)),
        Event::BuildStarted { build } => unfinished(|| state.move_build(build, BuildStatus::Building, at)),
        Event::BuildFinished { build } => unfinished(|| state.move_build(build, BuildStatus::Ready, at)),
        Event::BuildFailed { build, ref step, ref message } => {
            let failed = BuildStatus::Failed { step: step.clone(), message: message.clone() };
            unfinished(|| state.move_build(build, failed, at))
        }
        Event::BuildsForgotten { ref builds } => {
            unfinished(|| state.stored.builds.retain(|id, _| !builds.contains(id)))
        }
        Event::SaveRequested { sandbox, op } => state.enter(sandbox, Phase::Saving { op }),
        Event::Saved { sandbox, op, ref vmm } => save::saved(state, sandbox, op, vmm),
        Event::MoveRequested { sandbox, op, ref to } => {
            unfinished(|| leave::requested(state, sandbox, op, to))
        }
        Event::SpreadRequested { op, ref moves, .. } => {
            unfinished(|| moves.iter().for_each(|(child, to)| leave::requested(state, *child, op, to)))
        }
        Event::MoveHeld { sandbox, op } => {
            state.enter(sandbox, Phase::Moving { op, afterwards: Afterwards::Rest })
        }
        Event::MoveFailed { sandbox, op, ref failure } => leave::failed(state, at, sandbox, op, failure),
        Event::MoveReaddressed { sandbox, ref url, .. } => {
            unfinished(|| state.stored.mobility.moves.get_mut(&sandbox).map(|it| it.to.url.clone_from(url)))
        }
        Event::MovedOut { sandbox, op, serial, .. } => leave::moved_out(state, sandbox, op, serial),
        Event::MoveOverdue { sandbox, op } => spread::overdue(state, at, sandbox, op),
        Event::MoveConfirmed { sandbox, op, ref failure } => {
            leave::confirmed(state, at, sandbox, op, failure.as_ref())
        }
        Event::MoveCleared { op } => unfinished(|| state.stored.mobility.parcels.remove(&op)),
        Event::MovedIn { op, ref arrival } => arrive::moved_in(state, at, op, arrival),
    }
}

/// A change to one sandbox that finishes no operation.
fn amend(state: &mut State, id: SandboxId, change: impl FnOnce(&mut Sandbox)) -> Finished {
    unfinished(|| state.update(id, change))
}

/// A change that finishes no operation.
fn unfinished<T>(change: impl FnOnce() -> T) -> Finished {
    change();
    None
}
