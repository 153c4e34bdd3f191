//! Builds' turns and deadlines.
//!
//! What a client asked of a build has secrets, and is never journalled. The executor keeps it, and gives it to
//! the next node's reducer, where the build takes its turn again. Turns are journalled, so that a build which
//! brings its node down is found out.

use std::collections::{BTreeMap, BTreeSet};

use super::{decide_finish, forget};
use crate::{
    Answer, Build, BuildEvent, BuildId, BuildStatus, Decided, Decision, Event, Lane, Live, OpId, Opaque,
    Order, Product, Refusal, Round, SnapshotEvent, SnapshotId, State, Timestamp, Volatile, lane::Chore,
};

const NO_PLAN: &str = "the node stopped during the build, and its plan was not kept: start it again";
/// After this many crashes in its turn a build runs alone, so that it takes no other with it if it is their cause.
const CRASHES_UNTIL_ALONE: u32 = 3;
const MOST_CRASHES: u32 = 10;

/// A step for the builds' executor.
#[derive(Clone, Debug)]
pub enum BuildEffect {
    /// Do a build's work, by commands on sandboxes that it owns. Report `Finish` or `Fail`.
    Run { build: BuildId, order: Order, job: Opaque },
    /// End the log of a build that was cut short. Report `Fail`, with the step that it was in.
    GiveUp { build: BuildId, job: Opaque, message: String },
    /// Trim the cache of steps, and builds' files. Report `Tidied`, with those of `steps` that the cache lacks.
    Tidy { round: Round, steps: Vec<SnapshotId> },
}

/// What makes two builds identical. Only one of them runs at a time. The second is refused, as at
/// E2B, and Harbor then waits for the first. For a client that cannot do so, the node waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity {
    /// A keyed hash of all that the client asked of the build.
    pub fingerprint: [u8; 32],
    /// Whether it takes the result of an identical build in flight, instead of being refused.
    pub shares: bool,
}

/// What a build that was started is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The result of an identical one.
    Twin,
    /// The end of another.
    Turn,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Queue {
    started: BTreeMap<BuildId, Started>,
    tickets: u64,
    /// Those whose turns a stop has ended, until that is journalled.
    suspended: BTreeSet<BuildId>,
    pub(super) retention: Chore,
}

#[derive(Clone, Debug)]
struct Started {
    ticket: u64,
    job: Opaque,
    identity: Option<Identity>,
    /// An identical build that was in flight first.
    twin: Option<BuildId>,
    runs_alone: bool,
    turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Turn {
    ToCome,
    Until(Timestamp),
    Over,
    /// It has had too many.
    Denied,
}

impl Build {
    /// Whether it has been given up for the crashes in its turn.
    pub fn crashes_nodes(&self) -> bool {
        self.attempts >= MOST_CRASHES && matches!(self.status, BuildStatus::Failed { .. })
    }
}

impl Queue {
    pub(crate) fn has(&self, build: BuildId) -> bool {
        self.started.contains_key(&build)
    }

    pub(crate) fn may_go_on(&self, build: BuildId) -> bool {
        self.started.get(&build).is_some_and(|it| matches!(it.turn, Turn::ToCome | Turn::Until(_)))
    }

    /// Leaves every build to the next node.
    pub(crate) fn stop(&mut self) {
        let running = self.started.iter().filter(|(_, it)| matches!(it.turn, Turn::Until(_)));
        self.suspended.extend(running.map(|(id, _)| *id));
        self.started.clear();
    }

    fn twin(&self, identity: Option<Identity>) -> Option<BuildId> {
        let alike = self.started.iter().filter(|(_, it)| identity.is_some() && it.identity == identity);
        alike.min_by_key(|(_, it)| it.ticket).map(|(id, _)| *id)
    }

    fn push(&mut self, build: BuildId, job: Opaque, identity: Option<Identity>, crashes: u32) {
        self.tickets += 1;
        let (ticket, twin, runs_alone) = (self.tickets, self.twin(identity), crashes >= CRASHES_UNTIL_ALONE);
        // An identical build would only bring the node down as often again.
        let is_denied =
            crashes >= MOST_CRASHES || twin.is_some_and(|it| self.started[&it].turn == Turn::Denied);
        let turn = if is_denied { Turn::Denied } else { Turn::ToCome };
        self.started.insert(build, Started { ticket, job, identity, twin, runs_alone, turn });
    }
}

pub(super) fn decide_start(
    state: &State,
    volatile: &mut Volatile,
    build: BuildId,
    job: Opaque,
    identity: Option<Identity>,
) -> Decided {
    state.build_in(build, &BuildStatus::Waiting)?;
    if volatile.is_stopping {
        return Err(Refusal::Stopping);
    }
    if let Some(twin) = volatile.builds.twin(identity.filter(|it| !it.shares)) {
        // It would otherwise be shown as the template's latest build, until it timed out.
        return Ok(Decision {
            answer: Answer::Refused(Refusal::IdenticalBuild(twin)),
            ..Decision::done(forget(vec![build]))
        });
    }
    volatile.builds.push(build, job, identity, 0);
    Ok(Decision::done([BuildEvent::BuildStarted { build }]))
}

/// It makes no event, so a journal that fails cannot let the build's timer go first.
pub(super) fn decide_resume(
    state: &State,
    volatile: &mut Volatile,
    build: BuildId,
    job: Opaque,
    identity: Option<Identity>,
) -> Decided {
    let crashes = state.build_in(build, &BuildStatus::Building)?.attempts;
    if volatile.is_stopping || volatile.builds.has(build) {
        return Err(Refusal::Stale);
    }
    volatile.builds.push(build, job, identity, crashes);
    volatile.touched.extend([Lane::Build(build), Lane::BuildQueue]);
    Ok(Decision::noted())
}

/// The oldest build that can go on, with its twin's result if it need not run.
pub(crate) fn next_in_queue(state: &State, volatile: &Volatile) -> Option<(BuildId, Option<Product>)> {
    let queue = &volatile.builds;
    let taken = Vec::from_iter(queue.started.values().filter(|it| it.turn != Turn::ToCome));
    let waiting = queue
        .started
        .iter()
        .filter(|(_, it)| it.turn == Turn::ToCome && !it.twin.is_some_and(|it| queue.has(it)));
    let (_, first) = waiting.clone().min_by_key(|(_, it)| it.ticket)?;
    let is_alone = first.runs_alone || taken.iter().any(|it| it.runs_alone);
    let has_turn = taken.len() < if is_alone { 1 } else { volatile.policy.builds.max_concurrent as usize };
    let ready = waiting.map(|(id, it)| (it.ticket, *id, it.twin.and_then(|twin| state.results(twin).next())));
    let (_, build, result) =
        ready.filter(|(_, _, result)| has_turn || result.is_some()).min_by_key(|it| it.0)?;
    Some((build, result.map(Product::of)))
}

pub(crate) fn decide_queue(state: &State, volatile: &mut Volatile, now: Timestamp, seed: OpId) -> Decided {
    match next_in_queue(state, volatile).ok_or(Refusal::Stale)? {
        (build, Some(product)) => decide_finish(state, now, build, seed, product),
        (build, None) => {
            set_turn(volatile, build, Turn::Until(now + volatile.policy.builds.timeout));
            Ok(Decision::done([BuildEvent::BuildAttempted { build }]))
        }
    }
}

fn set_turn(volatile: &mut Volatile, build: BuildId, turn: Turn) {
    volatile.builds.started.entry(build).and_modify(|it| it.turn = turn);
    volatile.touched.insert(Lane::Build(build));
}

pub(crate) fn owed(state: &State, volatile: &Volatile, build: BuildId) -> Option<BuildEffect> {
    let Started { job, turn, .. } = volatile.builds.started.get(&build)?.clone();
    match turn {
        Turn::ToCome => None,
        Turn::Until(_) => Some(BuildEffect::Run { build, order: state.build(build)?.order.clone(), job }),
        Turn::Over => {
            let message = format!(
                "the build took longer than {} s ([build] timeout_secs)",
                volatile.policy.builds.timeout.0
            );
            Some(BuildEffect::GiveUp { build, job, message })
        }
        Turn::Denied => {
            let message = format!(
                "the node went down {MOST_CRASHES} times while this build ran, so the build may be the cause: \
                 see the node's log"
            );
            Some(BuildEffect::GiveUp { build, job, message })
        }
    }
}

pub(crate) fn due(state: &State, volatile: &Volatile, id: BuildId) -> Option<Timestamp> {
    let build = state.build(id)?;
    match (&build.status, volatile.builds.started.get(&id).map(|it| it.turn)) {
        (BuildStatus::Waiting, _) => Some(build.created_at + volatile.policy.builds.waiting_timeout),
        (BuildStatus::Building, None) if !volatile.is_stopping || volatile.builds.suspended.contains(&id) => {
            Some(Timestamp::AT_ONCE)
        }
        (_, Some(Turn::Until(deadline))) => Some(deadline),
        _ => None,
    }
}

pub(crate) fn decide_timer(state: &State, volatile: &mut Volatile, build: BuildId) -> Decided {
    let message = match state.build_in(build, &BuildStatus::Waiting) {
        Ok(_) => {
            let patience = volatile.policy.builds.waiting_timeout.0;
            format!("the build was not started within {patience} s ([build] waiting_timeout_secs)")
        }
        Err(_) if volatile.builds.has(build) => {
            set_turn(volatile, build, Turn::Over);
            return Ok(Decision::noted());
        }
        Err(_) if volatile.builds.suspended.remove(&build) => {
            return Ok(Decision::done([BuildEvent::BuildSuspended { build }]));
        }
        Err(_) => NO_PLAN.into(),
    };
    Ok(Decision::done([BuildEvent::BuildFailed { build, step: None, message }]))
}

pub(crate) fn follow(volatile: &mut Volatile, at: Timestamp, event: &Event) {
    use BuildEvent::{
        BuildAttempted, BuildFailed, BuildFinished, BuildRequested, BuildStarted, BuildsForgotten,
    };
    let (builds, have_ended) = match event {
        Event::Build(BuildRequested { build, .. } | BuildStarted { build } | BuildAttempted { build }) => {
            (std::slice::from_ref(build), false)
        }
        Event::Build(BuildFinished { build } | BuildFailed { build, .. }) => {
            (std::slice::from_ref(build), true)
        }
        Event::Build(BuildsForgotten { builds }) => (&builds[..], true),
        Event::Snapshot(SnapshotEvent::SnapshotDeleted { .. } | SnapshotEvent::SnapshotAdded { .. }) => {
            (&[][..], true)
        }
        _ => return,
    };
    volatile.touched.extend(builds.iter().copied().map(Lane::Build).chain([Lane::BuildQueue]));
    if have_ended {
        builds.iter().for_each(|build| drop(volatile.builds.started.remove(build)));
        volatile.touched.extend(volatile.hidden.iter().copied().map(Lane::Sandbox));
        volatile.builds.retention.poke(at);
    }
}

impl Live {
    /// What keeps a build that was started from running.
    pub fn build_waits_for(&self, build: BuildId) -> Option<Wait> {
        let queue = &self.volatile.builds;
        let own = queue.started.get(&build).filter(|it| it.turn == Turn::ToCome)?;
        let ahead = queue.started.values().filter(|it| it.ticket < own.ticket && it.twin.is_none()).count();
        own.twin
            .map(|_| Wait::Twin)
            .or((ahead >= self.volatile.policy.builds.max_concurrent as usize).then_some(Wait::Turn))
    }
}
