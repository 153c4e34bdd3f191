//! The source's side of a move: intend, hold, then release or give up.

use super::{Afterwards, Departure, Destination, Move, Passport, spread};
use crate::{
    Answer, Child, Decision, Event, Failure, FailureKind, OpId, Outcome, PauseCause, Phase, Refusal, Sandbox,
    SandboxId, State, Timestamp,
    reducer::Finished,
    sandbox::{create, fork},
};

/// A request for the move that is already under way joins it, and may bring a newer URL.
pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    to: Destination,
) -> Result<Decision, Refusal> {
    let Some(open) = state.move_of(sandbox) else {
        if state.settled(sandbox)?.spec.recipe.is_some() {
            return Err(Refusal::NoSandbox(sandbox));
        }
        return Ok(Decision::begin(op, [Event::MoveRequested { sandbox, op, to }]));
    };
    let answer = match (&open.departure, open.to.node == to.node) {
        (Some(_), true) => Answer::Now(Outcome::Done),
        (Some(_), false) => return Err(Refusal::NoSandbox(sandbox)),
        (None, true) if !spread::is_child(state, sandbox) => Answer::When(open.op),
        (None, _) => return Err(Refusal::Busy(sandbox)),
    };
    let readdressed = (open.to != to).then_some(Event::MoveReaddressed { sandbox, op: open.op, url: to.url });
    Ok(Decision { events: Vec::from_iter(readdressed), answer })
}

pub(crate) fn decide_hold(state: &State, sandbox: SandboxId, op: OpId) -> Result<Decision, Refusal> {
    if intended(state, sandbox, op)?.phase.op() == Some(op) {
        return Ok(Decision::done([]));
    }
    Ok(Decision::done([match state.settled(sandbox)?.phase {
        Phase::Paused => Event::MoveHeld { sandbox, op },
        _ => Event::PauseRequested { sandbox, op, cause: PauseCause::Move },
    }]))
}

/// Serials follow the clock where they can, so that a journal that was cut back repeats none.
pub(crate) fn decide_release(
    state: &State,
    now: Timestamp,
    sandbox: SandboxId,
    op: OpId,
) -> Result<Decision, Refusal> {
    intended(state, sandbox, op)?;
    let (Phase::Moving { .. }, Some(open)) =
        (&state.stored.sandboxes[&sandbox].phase, state.move_of(sandbox))
    else {
        return Err(Refusal::Stale);
    };
    let serial = state.stored.mobility.last_serial.saturating_add(1).max(now.0);
    let (epoch, to) = (state.epoch(sandbox).saturating_add(1), open.to.node.clone());
    Ok(Decision::done([Event::MovedOut { sandbox, op, epoch, to, serial }]))
}

pub(crate) fn decide_abandon(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    failure: Failure,
) -> Result<Decision, Refusal> {
    let ending = match intended(state, sandbox, op)?.phase {
        Phase::Pausing { op: pause, .. } if pause == op => return Err(Refusal::Busy(sandbox)),
        Phase::Moving { afterwards: Afterwards::Start(_), .. } => {
            Some(create::failed(sandbox, op, failure.clone()))
        }
        _ => None,
    };
    Ok(Decision::done(Vec::from_iter([Event::MoveFailed { sandbox, op, failure }].into_iter().chain(ending))))
}

pub(crate) fn decide_confirm(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    failure: Option<Failure>,
) -> Option<Event> {
    let is_open = state.move_of(sandbox).is_some_and(|it| it.op == op && it.departure.is_some());
    is_open.then_some(Event::MoveConfirmed { sandbox, op, failure })
}

pub(crate) fn decide_clear(state: &State, op: OpId) -> Option<Event> {
    let is_owed = state.stored.mobility.parcels.contains(&op) && state.moves().all(|it| it.op != op);
    is_owed.then_some(Event::MoveCleared { op })
}

/// Fails the moves of the sandboxes that a decision ends, first, so that an ending stays the last event.
pub(crate) fn fail_ended(state: &State, mut decision: Decision) -> Decision {
    let failed = |event: &Event| {
        let &Event::Killed { sandbox, .. } = event else { return None };
        let op = state.move_of(sandbox)?.op;
        let failure = Failure { kind: FailureKind::Ended, message: format!("sandbox {sandbox} has ended") };
        Some(Event::MoveFailed { sandbox, op, failure })
    };
    let failures: Vec<_> = decision.events.iter().filter_map(failed).collect();
    decision.events.splice(..0, failures);
    decision
}

/// The sandbox that operation `op` has yet to release.
fn intended(state: &State, sandbox: SandboxId, op: OpId) -> Result<&Sandbox, Refusal> {
    let open = state.move_of(sandbox).filter(|it| it.op == op && it.departure.is_none());
    open.and(state.sandbox(sandbox)).ok_or(Refusal::Stale)
}

pub(crate) fn requested(state: &mut State, sandbox: SandboxId, op: OpId, to: &Destination) {
    let mobility = &mut state.stored.mobility;
    mobility.parcels.insert(op);
    mobility.moves.entry(sandbox).or_insert_with(|| Move { sandbox, op, to: to.clone(), departure: None });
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
        let left = self.deadline.0.saturating_sub(self.paused_at.unwrap_or(now).0);
        self.set_deadline(Timestamp(now.0.saturating_add(left)));
        self.begin_resume(op, None);
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn abandoned_move_lets_the_sandbox_run_on_with_the_time_it_had_left() {
        let mut world = World::new();
        let sandbox = world.create();
        world.now = world.now + Seconds(100);
        let op = world.hold(sandbox, "b");
        world.tick(world.now + Seconds(1000));
        world.finish(Command::Abandon { sandbox, op, failure: failure() });
        let after = world.sandbox(sandbox);
        assert_eq!((&after.phase, after.deadline), (&Phase::Running, world.now + Seconds(200)));
        assert_eq!(world.submit(Command::Release { sandbox, op }).unwrap_err(), Refusal::Stale);
    }

    #[test]
    fn operation_waits_for_a_held_sandbox_and_is_then_told_that_it_is_not_here() {
        let mut world = World::new();
        let sandbox = world.create_paused();
        let op = world.hold(sandbox, "b");
        let connect = Command::Connect { sandbox, op: world.id(), ttl: TTL };
        assert_eq!(world.submit(connect.clone()).unwrap_err(), Refusal::Busy(sandbox));
        world.finish(Command::Release { sandbox, op });
        assert_eq!(world.submit(connect).unwrap_err(), Refusal::NoSandbox(sandbox));
        let abandon = Command::Abandon { sandbox, op, failure: failure() };
        assert_eq!(world.submit(abandon).unwrap_err(), Refusal::Stale);
    }

    #[test]
    fn layers_and_parcel_stay_until_the_confirmation() {
        let mut world = World::new();
        let before = world.state.index.references.clone();
        let sandbox = world.create();
        let op = world.hold(sandbox, "b");
        world.finish(Command::Release { sandbox, op });
        assert!(world.state.needs(op.layer(Part::Memory)));
        assert_eq!(world.submit(Command::Cleared { op }).unwrap_err(), Refusal::Stale);
        world.finish(Command::Confirmed { sandbox, op, failure: None });
        world.finish(Command::Cleared { op });
        assert_eq!((&world.state.index.references, world.state.parcels().count()), (&before, 0));
    }

    #[test]
    fn kill_fails_an_intended_move_and_is_the_last_event() {
        let mut world = World::new();
        let (sandbox, op) = (world.create(), world.id());
        world.submit(Command::Move { sandbox, op, to: node("b") }).unwrap();
        world.kill(sandbox);
        let last = world.journal.iter().rfind(|it| it.event.sandboxes().contains(&sandbox)).unwrap();
        assert_eq!((last.event.kind(), world.state.move_of(sandbox)), ("killed", None));
    }

    #[test]
    fn released_sandbox_can_be_sent_to_another_url_but_not_to_another_node() {
        let mut world = World::new();
        let sandbox = world.create();
        let op = world.hold(sandbox, "b");
        world.finish(Command::Release { sandbox, op });
        let elsewhere = Command::Move { sandbox, op: world.id(), to: node("c") };
        assert_eq!(world.submit(elsewhere).unwrap_err(), Refusal::NoSandbox(sandbox));
        let (op, to) = (world.id(), Destination { url: "http://new".into(), ..node("b") });
        world.finish(Command::Move { sandbox, op, to: to.clone() });
        assert_eq!(*world.state.departure(sandbox).unwrap().0, to);
    }
}
