//! The upkeep of layers: which chains are compacted, and when the cache of images is trimmed.

use std::{collections::BTreeSet, ops::Bound};

use crate::{
    Backoff, Effect, Millis, Owed, Owner, Phase, Retry, Sandbox, SandboxId, State, Stretch, Timestamp,
    lane::Chore, live::Volatile,
};

const EVICTION_SETTLE: Millis = Millis(1000);
const EVICT_EVERY: Millis = Millis(300_000);

#[derive(Clone, Debug, Default)]
pub(crate) struct Upkeep {
    /// The sandboxes that have a long stretch.
    long: BTreeSet<SandboxId>,
    /// The one that was compacted last. They take turns, so that one which fails holds up no other.
    last: Option<SandboxId>,
    backoff: Option<Backoff>,
    pub(crate) eviction: Chore,
}

impl Upkeep {
    pub(super) fn compaction_ended(&mut self, sandbox: SandboxId, has_failed: bool, now: Timestamp) {
        (self.last, self.backoff) =
            (Some(sandbox), has_failed.then(|| Retry::COSTLY.back_off(self.backoff, now)));
    }
}

impl Volatile {
    /// Looks at a sandbox that may have gained or lost layers.
    pub(crate) fn measure_chains(&mut self, state: &State, id: SandboxId) {
        match state.sandbox(id).and_then(|it| self.long_stretch(it)) {
            Some(_) => self.upkeep.long.insert(id),
            None => self.upkeep.long.remove(&id),
        };
    }

    /// A flush must keep the chains that it gave out.
    fn long_stretch(&self, sandbox: &Sandbox) -> Option<Stretch> {
        let long = self.policy.long_stretch?;
        let lasts = !matches!(sandbox.phase, Phase::Killing { .. }) && sandbox.owner != Owner::Flush;
        (lasts && sandbox.checkpoint.layers().count() + sandbox.loose.len() > long).then_some(())?;
        sandbox.stretches().into_iter().find(|it| it.layers.len() >= long)
    }

    pub(crate) fn owed_compaction(&self, state: &State, now: Timestamp) -> Option<Owed> {
        let Upkeep { long, last, backoff, .. } = &self.upkeep;
        let later = long.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let sandbox = *later.chain(long).next()?;
        Some(match backoff.filter(|it| now < it.end(now)) {
            Some(it) => Owed::At(it.until),
            None => Owed::Now(Effect::Compact(sandbox, self.long_stretch(state.sandbox(sandbox)?)?)),
        })
    }

    pub(crate) fn owed_eviction(&self, now: Timestamp) -> Owed {
        self.upkeep.eviction.owed(EVICTION_SETTLE, EVICT_EVERY, now, Effect::Evict)
    }
}
