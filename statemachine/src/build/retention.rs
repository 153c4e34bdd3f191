//! How long what builds leave behind is kept.
//!
//! | What | Goes |
//! |---|---|
//! | A step of a build that has ended | When the cache no longer lists it |
//! | A result that has lost its last tag | After `keep`, or when 1000 newer ones have |
//! | A template that was made for a create | With its source, or after `keep` if no sandbox came from it |
//! | The record of an ended build that has no result | After `keep`, or when 1000 newer ones have |

use std::{cmp::Reverse, collections::BTreeSet};

use super::forget;
use crate::{
    BuildEffect, Decision, Event, Millis, Owed, Owner, Round, Seconds, Snapshot, SnapshotEvent, SnapshotId,
    State, Timestamp, Volatile,
};

/// What the name of a template begins with that the node made of an image, because a create named it.
pub const IMAGE_PREFIX: &str = "_image-";
/// The same for one at another size. Its name ends in the ID of its source's build, or of its source.
pub const RESIZED_PREFIX: &str = "_resized-";
const SETTLE: Millis = Millis(200);
const EVERY: Seconds = Seconds(30);
const MOST_ENDED: usize = 1000;
/// Inspect builds for every sample, and starts none by its ID. This is long enough for the builds that
/// share a result to have taken it.
const INSPECTS_RETAINED_FOR: Seconds = Seconds(60);

/// Whether the node made a template because a create needed it.
pub fn is_on_demand(template: &str) -> bool {
    let ends_in_hash = template.rsplit_once('-').is_some_and(|(_, last)| last.parse::<SnapshotId>().is_ok());
    (template.starts_with(IMAGE_PREFIX) || template.starts_with(RESIZED_PREFIX)) && ends_in_hash
}

/// Whether a template is one of Inspect's E2B back end.
pub fn is_inspects(template: &str) -> bool {
    template.starts_with("inspect-")
}

pub(crate) fn owed_tidying(state: &State, volatile: &Volatile, now: Timestamp) -> Owed {
    let steps = state.index.steps.iter().copied().filter(|id| is_spent(state, volatile, *id));
    let period = EVERY.min(volatile.policy.builds.keep).into();
    volatile
        .builds
        .retention
        .owed(SETTLE, period, now, |round| BuildEffect::Tidy { round, steps: steps.collect() }.into())
}

fn is_spent(state: &State, volatile: &Volatile, step: SnapshotId) -> bool {
    state
        .snapshot(step)
        .is_some_and(|it| matches!(it.owner, Owner::Build(build) if !volatile.builds.has(build)))
}

pub(super) fn decide(
    state: &State,
    volatile: &mut Volatile,
    now: Timestamp,
    round: Round,
    unused: Vec<SnapshotId>,
) -> Decision {
    volatile.builds.retention.end(round, now);
    let is_old = |at: Timestamp| at + volatile.policy.builds.keep < now;
    let results = || state.index.results.iter().filter_map(|(_, id)| state.snapshot(*id));
    let is_named =
        |it: &Snapshot, is_so: fn(&str) -> bool| it.name.as_ref().is_some_and(|it| is_so(&it.name));

    let mut on_demand = Vec::from_iter(results().filter(|it| is_named(it, is_on_demand)));
    let mut used = None;
    let mut is_used = |id| {
        let all = || BTreeSet::from_iter(state.sandboxes().filter_map(|it| Some(it.template.as_ref()?.id)));
        used.get_or_insert_with(all).contains(&id)
    };
    on_demand.retain(|it| has_lost_source(state, it) || (is_old(it.created_at) && !is_used(it.id)));
    let retained = beyond(
        results().filter(|it| it.is_retained()),
        |it| it.created_at,
        |it| {
            is_old(it.created_at)
                || (is_named(it, is_inspects) && it.created_at + INSPECTS_RETAINED_FOR < now)
        },
    );
    let fruitless =
        state.builds().filter(|it| it.status.has_ended() && state.results(it.id).next().is_none());
    let fruitless = beyond(fruitless, |it| it.updated_at, |it| is_old(it.updated_at));

    let steps = unused.into_iter().filter(|id| is_spent(state, volatile, *id));
    let snapshots = BTreeSet::from_iter(on_demand.iter().chain(&retained).map(|it| it.id).chain(steps));
    let builds = on_demand.iter().filter_map(|it| state.build(it.build?)).chain(fruitless).map(|it| it.id);
    let deleted =
        snapshots.into_iter().map(|snapshot| Event::from(SnapshotEvent::SnapshotDeleted { snapshot }));
    Decision::done(deleted.chain(forget(Vec::from_iter(BTreeSet::from_iter(builds))).map(Event::from)))
}

/// Those that are past their time or their number.
fn beyond<'a, T>(
    all: impl Iterator<Item = &'a T>,
    age: fn(&T) -> Timestamp,
    is_old: impl Fn(&T) -> bool,
) -> Vec<&'a T> {
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|it| Reverse(age(it)));
    all.into_iter()
        .enumerate()
        .filter(|(newer, it)| *newer >= MOST_ENDED || is_old(it))
        .map(|(_, it)| it)
        .collect()
}

/// Only the node that resized a template is sure to have held its source.
fn has_lost_source(state: &State, resized: &Snapshot) -> bool {
    let source =
        resized.name.as_ref().and_then(|it| it.name.strip_prefix(RESIZED_PREFIX)?.rsplit('-').next());
    let is_gone = |id: &str| {
        id.parse().is_ok_and(|id| state.snapshot(id).is_none())
            && id.parse().is_ok_and(|id| state.results(id).next().is_none())
    };
    resized.build.and_then(|build| state.build(build)).is_some() && source.is_some_and(is_gone)
}
