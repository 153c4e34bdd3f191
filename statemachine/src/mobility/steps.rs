//! The sequence of a move on its source, and its deadlines. Whatever fails before the release
//! abandons the move; after it, nothing does.
//!
//! | Step | Is over when |
//! |---|---|
//! | `Offer` | The target would take it. One that is held already skips to `Pack` |
//! | `Queued` | Its snapshots are committed, so that it can still be rewound, and it has a turn |
//! | `Ahead` | It has been saved and uploaded, while it goes on |
//! | `Reoffer` | The target still would: that may have taken long, and the pause should not be for nothing |
//! | `Pack` | It is held, and the repository has all of it |
//! | `LastOffer` | The target has read that. The release follows, and is delivered until it is confirmed |
//!
//! None of these is journalled, since each is safe to repeat. The next node begins with `Offer`.

use std::collections::{BTreeMap, BTreeSet};

use super::{leave, offer, spread};
use crate::{
    Afterwards, Decided, Decision, Destination, Event, Failure, FailureKind, Lane, Live, Machine, MoveEvent,
    OpId, Passport, Phase, Refusal, Sandbox, SandboxEvent, SandboxId, Seconds, State, Timestamp, VmmStamp,
    Volatile,
};

/// The longest that a sandbox is held. The SDKs give up on a request that waits for it after a minute.
const LONGEST_HOLD: Seconds = Seconds(45);
/// How long a fork waits for the confirmation of a child that it has released.
const CHILD_PATIENCE: Seconds = Seconds(45);
const COMMIT_PATIENCE: Seconds = Seconds(40);
/// Sandboxes mostly share their large layers, which the later ones then find uploaded.
const AHEAD_AT_ONCE: usize = 2;

/// A step for the moves' executor.
#[derive(Clone, Debug)]
pub enum MoveEffect {
    /// Ask whether a node would take a sandbox. With `packed`, the release comes next. Report `Offered`.
    Offer {
        op: OpId,
        to: Destination,
        passport: Box<Passport>,
        machine: Machine,
        vmm: Option<VmmStamp>,
        packed: bool,
    },
    /// Write a sandbox's checkpoint to the repository, `ahead` of its pause or whole. Report `Packed`.
    Pack { op: OpId, ahead: bool, sandbox: Box<Sandbox> },
    /// Tell a node that a sandbox is released to it. Report `Confirmed`.
    Deliver { op: OpId, to: Destination, passport: Box<Passport>, serial: u64, confirmed_below: u64 },
    /// Tell these nodes that their sandboxes are not coming, and take the parcels out. Report `Cleared`.
    Discard { op: OpId, retract: Vec<(SandboxId, Destination)> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Offer,
    Queued,
    Ahead,
    Reoffer,
    Pack,
    LastOffer,
}

#[derive(Clone, Debug)]
struct Leaving {
    to: Destination,
    step: Step,
    /// When it was queued, held or released, or else when this node started.
    since: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// A move that has failed stays here until its target has been told.
    leaving: BTreeMap<(OpId, SandboxId), Leaving>,
    /// The operations that have a turn to upload ahead.
    ahead: BTreeSet<OpId>,
    /// A fork's children have one parcel, which the first of them to get that far has written.
    packed: BTreeSet<OpId>,
    pub(crate) offers: BTreeMap<SandboxId, offer::Offer>,
}

impl Progress {
    pub(crate) fn of(state: &State, now: Timestamp) -> Self {
        let mut progress = Self::default();
        state.moves().for_each(|it| progress.open(it.sandbox, it.op, &it.to, now));
        progress
    }

    fn open(&mut self, sandbox: SandboxId, op: OpId, to: &Destination, since: Timestamp) {
        self.leaving.insert((op, sandbox), Leaving { to: to.clone(), step: Step::Offer, since });
    }

    fn of_operation(&self, op: OpId) -> impl Iterator<Item = (SandboxId, &Leaving)> {
        self.leaving.range((op, 0.into())..=(op, u128::MAX.into())).map(|((_, id), it)| (*id, it))
    }
}

impl Volatile {
    fn step_to(&mut self, sandbox: SandboxId, op: OpId, step: Step) {
        self.moves.leaving.entry((op, sandbox)).and_modify(|it| it.step = step);
        self.touched.extend([Lane::Move(sandbox), Lane::Parcel(op)]);
    }

    fn touch_queued(&mut self) {
        let queued = self.moves.leaving.iter().filter(|(_, it)| it.step == Step::Queued);
        self.touched.extend(queued.map(|((_, id), _)| Lane::Move(*id)));
    }

    fn end_turn(&mut self, op: OpId) {
        if self.moves.ahead.remove(&op) {
            self.touch_queued();
        }
    }
}

pub(crate) fn owed(state: &State, volatile: &Volatile, id: SandboxId) -> Option<MoveEffect> {
    let open = state.move_of(id)?;
    let (op, to) = (open.op, open.to.clone());
    if let Some(departure) = &open.departure {
        let unconfirmed = state.moves().filter(|it| it.to.node == to.node).flat_map(|it| &it.departure);
        let (serial, confirmed_below) = (departure.serial, unconfirmed.map(|it| it.serial).min()?);
        return Some(MoveEffect::Deliver {
            op,
            to,
            passport: Box::new(departure.passport.clone()),
            serial,
            confirmed_below,
        });
    }
    let step = volatile.moves.leaving.get(&(op, id))?.step;
    matches!(step, Step::Offer | Step::Reoffer | Step::LastOffer).then_some(())?;
    let (image, passport) = (&state.sandbox(id)?.checkpoint, Box::new(state.passport(id)?));
    let vmm = image.memory.as_ref().map(|it| it.vmm.clone());
    Some(MoveEffect::Offer { op, to, passport, machine: image.machine, vmm, packed: step == Step::LastOffer })
}

pub(crate) fn owed_parcel(state: &State, volatile: &Volatile, op: OpId) -> Option<MoveEffect> {
    state.stored.mobility.parcels.get(&op)?;
    let leaving = || volatile.moves.of_operation(op);
    if leaving().all(|(id, _)| state.move_of(id).is_none_or(|it| it.op != op)) {
        return Some(MoveEffect::Discard {
            op,
            retract: leaving().map(|(id, it)| (id, it.to.clone())).collect(),
        });
    }
    leaving().find_map(|(id, Leaving { step, .. })| {
        let sandbox = leave::intended(state, id, op).ok()?;
        let ahead = match (step, &sandbox.phase) {
            (Step::Ahead, Phase::Saving { .. }) => return None,
            (Step::Ahead, _) => true,
            (Step::Pack, Phase::Moving { .. }) => false,
            _ => return None,
        };
        Some(MoveEffect::Pack { op, ahead, sandbox: Box::new(sandbox.clone()) })
    })
}

pub(super) fn offered(
    state: &State,
    volatile: &mut Volatile,
    now: Timestamp,
    id: SandboxId,
    op: OpId,
) -> Decided {
    let is_held = leave::intended(state, id, op)?.phase.op() == Some(op);
    let leaving = volatile.moves.leaving.get_mut(&(op, id)).ok_or(Refusal::Stale)?;
    let (step, hold) = match leaving.step {
        Step::Offer if is_held && volatile.moves.packed.contains(&op) => (Step::LastOffer, None),
        Step::Offer if is_held => (Step::Pack, None),
        Step::Offer => {
            leaving.since = now;
            (Step::Queued, None)
        }
        Step::Reoffer => (Step::Pack, Some(leave::hold(state, id, op)?)),
        Step::LastOffer => return leave::release(state, now, id, op),
        Step::Queued | Step::Ahead | Step::Pack => return Err(Refusal::Stale),
    };
    volatile.step_to(id, op, step);
    Ok(Decision::done(hold))
}

pub(super) fn packed(
    state: &State,
    volatile: &mut Volatile,
    op: OpId,
    ahead: bool,
    failure: Option<Failure>,
) -> Decided {
    let (from, to) = if ahead { (Step::Ahead, Step::Reoffer) } else { (Step::Pack, Step::LastOffer) };
    let open = volatile.moves.of_operation(op).filter(|(id, _)| leave::intended(state, *id, op).is_ok());
    let open = Vec::from_iter(open.map(|(id, it)| (id, it.step)));
    if let Some(failure) = failure {
        let abandoned = open.into_iter().map(|(id, _)| leave::abandon(state, id, op, failure.clone()));
        return Ok(Decision::done(abandoned.collect::<Result<Vec<_>, _>>()?.concat()));
    }
    volatile.end_turn(op);
    volatile.moves.packed.extend((!ahead && !open.is_empty()).then_some(op));
    open.into_iter().filter(|(_, step)| *step == from).for_each(|(id, _)| volatile.step_to(id, op, to));
    Ok(Decision::noted())
}

enum Timer {
    Abandon(String),
    Overdue,
    GoAhead,
}

fn timer(state: &State, volatile: &Volatile, id: SandboxId) -> Option<(Timestamp, OpId, Timer)> {
    let (open, is_child) = (state.move_of(id)?, spread::is_child(state, id));
    let Leaving { step, since, .. } = *volatile.moves.leaving.get(&(open.op, id))?;
    let (at, timer) = match state.sandbox(id).filter(|_| open.departure.is_none()).map(|it| &it.phase) {
        None if is_child && open.departure.is_some() && !volatile.is_stopping => {
            (since + CHILD_PATIENCE, Timer::Overdue)
        }
        // Nobody waits for a child that has not started, so it is left to the next node.
        None | Some(Phase::Moving { afterwards: Afterwards::Start(_), .. }) => return None,
        // Its own pause cannot be cut short.
        Some(&Phase::Pausing { op, .. }) if op == open.op => return None,
        _ if volatile.is_stopping => {
            (Timestamp::AT_ONCE, Timer::Abandon("the node that has the sandbox is stopping".into()))
        }
        Some(Phase::Moving { .. }) => {
            let why =
                format!("the sandbox was not in the repository within {}s of its pause", LONGEST_HOLD.0);
            (since + LONGEST_HOLD, Timer::Abandon(why))
        }
        _ if step == Step::Queued && volatile.moves.ahead.len() < AHEAD_AT_ONCE => {
            let is_behind = state.owed_commits().any(|it| it.source == id);
            (if is_behind { since + COMMIT_PATIENCE } else { Timestamp::AT_ONCE }, Timer::GoAhead)
        }
        _ => return None,
    };
    Some((at, open.op, timer))
}

pub(crate) fn due(state: &State, volatile: &Volatile, id: SandboxId) -> Option<Timestamp> {
    timer(state, volatile, id).map(|(at, ..)| at)
}

pub(crate) fn decide_timer(
    state: &State,
    volatile: &mut Volatile,
    sandbox: SandboxId,
    seed: OpId,
) -> Decided {
    match timer(state, volatile, sandbox).ok_or(Refusal::Stale)? {
        (_, op, Timer::Abandon(message)) => {
            leave::abandon(state, sandbox, op, Failure { kind: FailureKind::Unreachable, message })
                .map(Decision::done)
        }
        (_, op, Timer::Overdue) => Ok(Decision::done([MoveEvent::MoveOverdue { sandbox, op }])),
        (_, op, Timer::GoAhead) => {
            let runs = state.settled(sandbox)?.has_guest();
            volatile.moves.ahead.insert(op);
            volatile.step_to(sandbox, op, Step::Ahead);
            volatile.touch_queued();
            Ok(Decision::done(runs.then_some(SandboxEvent::SaveRequested { sandbox, op: seed })))
        }
    }
}

pub(crate) fn follow(state: &State, volatile: &mut Volatile, at: Timestamp, event: &Event) {
    let progress = &mut volatile.moves;
    match *event {
        Event::Move(MoveEvent::MoveRequested { sandbox, op, ref to }) => {
            progress.open(sandbox, op, to, at);
            volatile.step_to(sandbox, op, Step::Offer);
        }
        Event::Sandbox(SandboxEvent::ForkRequested { op, ref moves, .. }) => {
            moves.iter().for_each(|(child, to)| progress.open(*child, op, to, at));
        }
        Event::Sandbox(SandboxEvent::Paused { sandbox, op })
        | Event::Move(MoveEvent::MoveHeld { sandbox, op } | MoveEvent::MovedOut { sandbox, op, .. }) => {
            progress.leaving.entry((op, sandbox)).and_modify(|it| it.since = at);
        }
        Event::Sandbox(SandboxEvent::CaptureFailed { op, .. }) => {
            _ = volatile.touched.insert(Lane::Parcel(op))
        }
        Event::Move(MoveEvent::MoveFailed { op, .. }) => volatile.end_turn(op),
        Event::Move(MoveEvent::MoveConfirmed { sandbox, op, .. }) => {
            _ = progress.leaving.remove(&(op, sandbox))
        }
        Event::Move(MoveEvent::MoveCleared { op }) => {
            progress.leaving.retain(|(it, _), _| *it != op);
            progress.packed.remove(&op);
        }
        Event::Move(MoveEvent::MovedIn { ref arrival, .. }) => {
            drop(offer::lapse(volatile, arrival.passport.sandbox))
        }
        Event::Commit(_) | Event::Snapshot(_) | Event::Sandbox(SandboxEvent::SnapshotTaken { .. }) => {
            volatile.touch_queued()
        }
        _ => {}
    }
    if state.moves().next().is_some() {
        let open = event.sandboxes().filter_map(|id| state.move_of(id));
        volatile.touched.extend(open.flat_map(|it| [Lane::Move(it.sandbox), Lane::Parcel(it.op)]));
    }
}

impl Live {
    /// Whether a sandbox that clients may be waiting for has a move that is neither released nor given up.
    pub fn has_unreleased_moves(&self) -> bool {
        self.moves().any(|it| {
            it.departure.is_none()
                && self.sandbox(it.sandbox).is_some()
                && !spread::is_child(self, it.sandbox)
        })
    }
}
