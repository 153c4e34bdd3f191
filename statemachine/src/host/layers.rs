//! The upkeep of layers: which chains are compacted, and when the cache of images is trimmed.

use std::{collections::BTreeMap, ops::Bound};

use crate::{
    Backoff, Effect, Millis, Owed, Owner, Part, Phase, Retry, SandboxId, State, Stretch, Timestamp, Volatile,
    lane::Chore,
};

const EVICTION_SETTLE: Millis = Millis(1000);
const EVICT_EVERY: Millis = Millis(300_000);

/// Each turn of a sandbox that sleeps may save all of its memory anew, so few such layers are kept.
const LONG_FOR_SLEEPERS: usize = 4;

type Chain = (SandboxId, Part);

#[derive(Clone, Debug, Default)]
pub(crate) struct Upkeep {
    /// The chains that have a long stretch. Each waits out its own failures, and holds up no other.
    long: BTreeMap<Chain, Option<Backoff>>,
    /// The one that was compacted last. They take turns.
    last: Option<Chain>,
    pub(crate) eviction: Chore,
}

impl Upkeep {
    pub(super) fn compaction_ended(&mut self, chain: Chain, has_failed: bool, now: Timestamp) {
        self.last = Some(chain);
        self.long.entry(chain).and_modify(|it| *it = has_failed.then(|| Retry::COSTLY.back_off(*it, now)));
    }
}

impl Volatile {
    /// Looks at a sandbox that may have gained or lost layers.
    pub(crate) fn measure_chains(&mut self, state: &State, id: SandboxId) {
        let parts = Vec::from_iter(self.long_stretches(state, id).map(|it| it.part));
        let chains = (id, Part::Disk(0))..=(id, Part::Memory);
        self.upkeep.long.extract_if(chains, |(_, part), _| !parts.contains(part)).for_each(drop);
        parts.into_iter().for_each(|part| _ = self.upkeep.long.entry((id, part)).or_default());
    }

    /// A flush must keep the chains that it gave out.
    fn long_stretches(&self, state: &State, id: SandboxId) -> impl Iterator<Item = Stretch> {
        let long = self.policy.long_stretch.unwrap_or(usize::MAX);
        let long_memory = if self.turns.has(id) { long.min(LONG_FOR_SLEEPERS) } else { long };
        let lasting = state
            .sandbox(id)
            .filter(|it| !matches!(it.phase, Phase::Killing { .. }) && it.owner != Owner::Flush);
        let deep = lasting.filter(|it| it.checkpoint.layers().count() + it.loose.len() > long_memory);
        deep.into_iter()
            .flat_map(|it| it.stretches())
            .filter(move |it| it.layers.len() >= if it.part == Part::Memory { long_memory } else { long })
    }

    pub(crate) fn owed_compaction(&self, state: &State, now: Timestamp) -> Option<Owed> {
        let Upkeep { long, last, .. } = &self.upkeep;
        let later = long.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let Some((&(id, part), _)) =
            later.chain(long).find(|(_, wait)| wait.is_none_or(|it| it.is_over(now)))
        else {
            return long.values().flatten().map(|it| it.until).min().map(Owed::At);
        };
        let longest =
            self.long_stretches(state, id).filter(|it| it.part == part).max_by_key(|it| it.layers.len());
        Some(Owed::Now(Effect::Compact(id, longest?)))
    }

    pub(crate) fn owed_eviction(&self, now: Timestamp) -> Owed {
        self.upkeep.eviction.owed(EVICTION_SETTLE, EVICT_EVERY, now, Effect::Evict)
    }
}
