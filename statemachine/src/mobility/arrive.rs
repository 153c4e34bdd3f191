//! The target's side of a move: take each release once, however late or often it is delivered.
//!
//! The sandbox cannot be the memory of that, since it may have ended or moved on. Serials are, and
//! each release says below which serial the source needs no answer, so the memory stays small.

use std::collections::BTreeSet;

use super::{Afterwards, Passport, Release, leave};
use crate::{
    Decided, Decision, Image, LayerId, MoveEvent, OpId, Phase, Refusal, Seconds, State, Timestamp, Volatile,
    sandbox::create,
};

/// A child must not expire while its fork waits for its siblings. The source takes this back.
const FORK_GRACE: Seconds = Seconds(120);

/// A sandbox as it comes in.
#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// What its last owner did.
    #[serde(flatten)]
    pub release: Release,
    /// What goes with it, with its environment sealed by this node.
    #[serde(flatten)]
    pub passport: Passport,
    pub image: Image,
}

/// The releases of one node that have been taken.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Taken {
    pub(crate) all_below: u64,
    pub(crate) others: BTreeSet<u64>,
}

/// Of the image's layers, those in `shared` are ones that this node holds. The rest are new.
pub(crate) fn decide(
    state: &State,
    volatile: &Volatile,
    op: OpId,
    mut arrival: Box<Arrival>,
    shared: &[LayerId],
) -> Decided {
    if state.has_taken(&arrival.release) {
        return Ok(Decision::noted());
    }
    if volatile.is_stopping {
        return Err(Refusal::Stopping);
    }
    let sandbox = arrival.passport.sandbox;
    let is_usable =
        |layer| if shared.contains(&layer) { state.needs(layer) } else { !state.knows_layer(layer) };
    let is_known =
        |it: &super::Move| it.departure.as_ref().is_none_or(|it| it.passport.epoch >= arrival.passport.epoch);
    if state.sandbox(sandbox).is_some()
        || state.move_of(sandbox).is_some_and(is_known)
        || !arrival.image.layers().all(is_usable)
    {
        return Err(Refusal::BadIds);
    }
    if let Afterwards::Start(Seconds(ttl)) = &mut arrival.passport.afterwards {
        *ttl = ttl.saturating_add(FORK_GRACE.0);
    }
    // A sandbox that comes back has evidently got to where it was sent.
    let confirmed = state.move_of(sandbox).and_then(|it| leave::confirm(state, sandbox, it.op, None));
    Ok(Decision::done([MoveEvent::MovedIn { op, arrival }].into_iter().chain(confirmed)))
}

pub(crate) fn moved_in(state: &mut State, at: Timestamp, op: OpId, arrival: &Arrival) {
    let Arrival { release, passport, image } = arrival;
    let taken = state.stored.mobility.taken.entry(release.from.clone()).or_default();
    taken.all_below = taken.all_below.max(release.confirmed_below);
    taken.others.insert(release.serial);
    taken.others = taken.others.split_off(&taken.all_below);

    let Passport { sandbox: id, template, spec, .. } = passport.clone();
    let mut sandbox = create::without_vm(id, passport.created_at, template, spec, image.clone());
    (sandbox.deadline, sandbox.paused_at, sandbox.saved) = (passport.deadline, passport.paused_at, true);
    match passport.afterwards {
        Afterwards::Rest => _ = sandbox.paused_at.get_or_insert(at),
        Afterwards::Resume => sandbox.run_on(at, op),
        Afterwards::Start(ttl) => {
            (sandbox.phase, sandbox.vm) = (Phase::Creating { op, ttl }, Some(op.vm()));
            sandbox.deadline = at + ttl;
        }
    }
    state.insert_sandbox(sandbox);
    state.stored.mobility.epochs.insert(id, passport.epoch);
}

impl State {
    /// Whether this node has journalled the arrival that a release names.
    pub fn has_taken(&self, release: &Release) -> bool {
        let taken = self.stored.mobility.taken.get(&release.from);
        taken.is_some_and(|it| release.serial < it.all_below || it.others.contains(&release.serial))
    }
}
