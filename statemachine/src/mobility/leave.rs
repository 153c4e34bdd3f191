//! The source's side of a move: intend, hold, then release or give up.

use super::{Afterwards, Departure, Destination, MoveEvent, Passport, spread};
use crate::{
    Answer, Child, Decided, Decision, Event, Failure, FailureKind, Finished, OpId, Outcome, Owner,
    PauseCause, Phase, Refusal, Sandbox, SandboxEvent, SandboxId, State, Timestamp,
    sandbox::{create, fork},
};

/// A request for the move that is already under way joins it, and may bring a newer URL.
pub(crate) fn decide(state: &State, sandbox: SandboxId, op: OpId, to: Destination) -> Decided {
    let Some(open) = state.move_of(sandbox) else {
        if state.settled(sandbox)?.owner != Owner::Client {
            return Err(Refusal::NoSandbox(sandbox));
        }
        return Ok(Decision::begin(op, [MoveEvent::MoveRequested { sandbox, op, to }]));
    };
    let answer = match (&open.departure, open.to.node == to.node) {
        (Some(_), true) => Answer::Now(Outcome::Done),
        (Some(_), false) => return Err(Refusal::NoSandbox(sandbox)),
        // A child that is not born yet may never have an event to wait for.
        (None, _) if state.sandbox(sandbox).is_none() => return Err(Refusal::NoSandbox(sandbox)),
        (None, true) if !spread::is_child(state, sandbox) => Answer::When(open.op),
        (None, _) => return Err(Refusal::Busy(sandbox)),
    };
    let readdressed =
        (open.to != to).then_some(MoveEvent::MoveReaddressed { sandbox, op: open.op, url: to.url });
    Ok(Decision { answer, ..Decision::done(readdressed) })
}

/// Pauses a sandbox that is to move, unless it is paused, and lets nothing change it.
pub(super) fn hold(state: &State, sandbox: SandboxId, op: OpId) -> Result<Event, Refusal> {
    Ok(match state.settled(sandbox)?.keeping_time()?.phase {
        Phase::Paused => MoveEvent::MoveHeld { sandbox, op }.into(),
        _ => SandboxEvent::PauseRequested {
            sandbox,
            op,
            cause: PauseCause::Move,
            disk_only: false,
            until_restart: false,
        }
        .into(),
    })
}

/// Serials follow the clock where they can, so that a journal that was cut back repeats none.
pub(super) fn release(state: &State, now: Timestamp, sandbox: SandboxId, op: OpId) -> Decided {
    let serial = state.stored.mobility.last_serial.saturating_add(1).max(now.0);
    let epoch = state.epoch(sandbox).saturating_add(1);
    let released = state.move_of(sandbox).map(|it| MoveEvent::MovedOut {
        sandbox,
        op,
        epoch,
        to: it.to.node.clone(),
        serial,
    });
    Decision::report(released.filter(|it| it.is_possible(state)))
}

/// Gives up a move before its release.
pub(super) fn abandon(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    failure: Failure,
) -> Result<Vec<Event>, Refusal> {
    let ending = match intended(state, sandbox, op)?.phase {
        Phase::Pausing { op: pause, .. } if pause == op => return Err(Refusal::Busy(sandbox)),
        Phase::Moving { afterwards: Afterwards::Start(_), .. } => {
            Some(create::failed(sandbox, op, failure.clone()).into())
        }
        _ => None,
    };
    Ok([MoveEvent::MoveFailed { sandbox, op, failure }.into()].into_iter().chain(ending).collect())
}

/// Only a fork's child can fail to start. Any other sandbox that does not run there is paused there.
pub(super) fn confirm(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    failure: Option<Failure>,
) -> Option<MoveEvent> {
    let departure = state.move_of(sandbox).filter(|it| it.op == op)?.departure.as_ref()?;
    let failure = failure.filter(|_| matches!(departure.passport.afterwards, Afterwards::Start(_)));
    Some(MoveEvent::MoveConfirmed { sandbox, op, failure })
}

/// Fails the move of a sandbox that `events` end, or that could not be saved for it. That goes first,
/// so that an ending stays the last event.
pub(crate) fn fail_interrupted(state: &State, events: &mut Vec<Event>) {
    let failed = events.iter().find_map(|event| {
        let Event::Sandbox(event) = event else { return None };
        let (sandbox, op) = state.move_of(event.sandbox()).map(|it| (it.sandbox, it.op))?;
        let failure = match (event, &intended(state, sandbox, op).ok()?.phase) {
            (SandboxEvent::Killed { .. }, _) => {
                Failure { kind: FailureKind::Ended, message: format!("sandbox {sandbox} has ended") }
            }
            (SandboxEvent::CaptureFailed { failure, .. }, Phase::Saving { .. }) => failure.clone(),
            _ => return None,
        };
        Some(MoveEvent::MoveFailed { sandbox, op, failure }.into())
    });
    events.splice(..0, failed);
}

/// The sandbox that operation `op` has yet to release.
pub(super) fn intended(state: &State, sandbox: SandboxId, op: OpId) -> Result<&Sandbox, Refusal> {
    let open = state.move_of(sandbox).filter(|it| it.op == op && it.departure.is_none());
    open.and(state.sandbox(sandbox)).ok_or(Refusal::Stale)
}

/// Follows a pause. Returns whether it was a move's, whose operation goes on.
pub(crate) fn hold_paused(state: &mut State, at: Timestamp, id: SandboxId, op: OpId) -> bool {
    let is_for_move = intended(state, id, op).is_ok();
    if is_for_move {
        state.update(id, |sandbox| {
            if let Some(ttl) = sandbox.deferred_ttl {
                sandbox.set_deadline(at + ttl);
            }
            sandbox.phase = Phase::Moving { op, afterwards: Afterwards::Resume };
        });
    }
    is_for_move
}

/// A move, or a fork over several nodes, is over when its capture has failed.
pub(crate) fn capture_failed(state: &mut State, op: OpId) {
    state.stored.mobility.moves.retain(|_, it| it.op != op || it.departure.is_some());
}

pub(crate) fn failed(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    failure: &Failure,
) -> Finished {
    let phase = intended(state, id, op).ok()?.phase.clone();
    state.stored.mobility.moves.remove(&id);
    state.update(id, |sandbox| match phase {
        Phase::Moving { afterwards: Afterwards::Rest, .. } => sandbox.phase = Phase::Paused,
        Phase::Moving { afterwards: Afterwards::Resume, .. } => sandbox.run_on(at, op),
        _ => {}
    });
    // A child's `StartFailed` follows, and settles its slot.
    (!state.stored.forks.contains_key(&op)).then(|| (op, Outcome::Failed(failure.clone())))
}

pub(crate) fn moved_out(state: &mut State, id: SandboxId, op: OpId, serial: u64) -> Finished {
    let image = intended(state, id, op).ok()?.checkpoint.clone();
    let passport = state.passport(id)?;
    state.index.retain(image.layers());
    state.remove_sandbox(id);
    let mobility = &mut state.stored.mobility;
    mobility.last_serial = mobility.last_serial.max(serial);
    mobility.moves.get_mut(&id)?.departure = Some(Box::new(Departure { serial, passport, image }));
    (!state.stored.forks.contains_key(&op)).then_some((op, Outcome::Done))
}

pub(crate) fn confirmed(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    failure: Option<&Failure>,
) -> Finished {
    state.departure(id)?;
    let departure = state.stored.mobility.moves.remove(&id)?.departure?;
    state.release(departure.image.layers());
    let slot = failure.cloned().map_or_else(|| Child::Started(departure.summary()), Child::Failed);
    fork::child_settled(state, at, op, id, slot)
}

impl State {
    /// What would go with a sandbox that is here, if it were released as it is now.
    pub fn passport(&self, id: SandboxId) -> Option<Passport> {
        let sandbox = self.sandbox(id)?;
        Some(Passport {
            sandbox: id,
            epoch: self.epoch(id).saturating_add(1),
            template: sandbox.template.clone(),
            spec: sandbox.spec.clone(),
            created_at: sandbox.created_at,
            deadline: sandbox.deadline,
            paused_at: sandbox.paused_at,
            afterwards: match sandbox.phase {
                Phase::Moving { afterwards, .. } => afterwards,
                Phase::Paused => Afterwards::Rest,
                _ => Afterwards::Resume,
            },
        })
    }
}

impl Sandbox {
    /// Whether it is paused, and no move under way will have it run again.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Paused | Phase::Moving { afterwards: Afterwards::Rest, .. })
    }

    /// Resumes it with the time that it had left. That is a difference of two times from one node,
    /// so nodes' clocks need not agree.
    pub(super) fn run_on(&mut self, now: Timestamp, op: OpId) {
        self.set_deadline(now + self.time_left(now));
        self.begin_resume(op, None);
    }
}
