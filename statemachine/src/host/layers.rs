//! The upkeep of layers: which chains are compacted, and when the cache of images is trimmed.
//!
//! | Layers of a stretch | Are handed to the executor | Which merges |
//! |---|---|---|
//! | Inherited: up to the last that another sandbox, or its template, has | When they are twice as many as is long | Some, and the same for all that share them |
//! | Its own, above those | When they are long | Some |
//! | Private: the top ones, which nothing else holds | After each capture | All, if most of their bytes are dead |

use std::{collections::BTreeMap, ops::Bound};

use crate::{
    Backoff, Effect, LayerId, Millis, Owed, Owner, Part, Phase, Retry, Sandbox, SandboxId, State, Stretch,
    Timestamp, Volatile, lane::Chore,
};

const EVICTION_SETTLE: Millis = Millis(1000);
const EVICT_EVERY: Millis = Millis(300_000);

type Chain = (SandboxId, Part);

#[derive(Clone, Debug, Default)]
pub(crate) struct Upkeep {
    /// The chains that are long, or have grown since they were looked at.
    chains: BTreeMap<Chain, Due>,
    /// The one that was compacted last. They take turns.
    last: Option<Chain>,
    pub(crate) eviction: Chore,
}

#[derive(Clone, Copy, Debug, Default)]
struct Due {
    is_long: bool,
    /// Each chain waits out its own failures, and holds up no other.
    backoff: Option<Backoff>,
}

impl Upkeep {
    pub(super) fn compaction_ended(&mut self, chain: Chain, has_failed: bool, now: Timestamp) {
        self.last = Some(chain);
        let Some(due) = self.chains.get_mut(&chain) else { return };
        due.backoff = has_failed.then(|| Retry::COSTLY.back_off(due.backoff, now));
        // Others may have come to share its layers, so a long chain gets one more look unless it is measured again.
        if !has_failed && !std::mem::take(&mut due.is_long) {
            self.chains.remove(&chain);
        }
    }
}

impl State {
    /// The longest run that is due by its length, and the longest that is private.
    fn runs(&self, sandbox: &Sandbox, part: Part, long: usize) -> [Option<Vec<LayerId>>; 2] {
        let template = sandbox.template.as_ref().and_then(|it| self.snapshot(it.id));
        let is_inherited = |layer: &LayerId| {
            self.index.checkpoint_uses.get(layer).is_some_and(|uses| *uses > 1)
                || template.is_some_and(|it| it.image.layers().any(|theirs| theirs == *layer))
        };
        let held = sandbox.layers();
        let is_private = |layer: &&LayerId| {
            let as_base = self.index.base_uses.get(layer).copied().unwrap_or(0);
            self.index.references[layer] == as_base + held.iter().filter(|it| it == layer).count()
        };
        let (stretches, mut due, mut private) = (sandbox.stretches(), Vec::new(), Vec::new());
        for Stretch { layers, .. } in stretches.iter().filter(|it| it.part == part) {
            // The last inherited layer is never merged, so that it goes on marking the place.
            let (inherited, own) = match layers.iter().rposition(is_inherited) {
                Some(last) => (&layers[..last], &layers[last + 1..]),
                None => (&[][..], &layers[..]),
            };
            due.extend((inherited.len() / 2 >= long).then_some(inherited));
            due.extend((own.len() >= long).then_some(own));
            let count = own.iter().rev().take_while(is_private).count();
            private.extend((count >= 2).then(|| &own[own.len() - count..]));
        }
        [due, private].map(|runs| runs.into_iter().max_by_key(|it| it.len()).map(Vec::from))
    }
}

impl Volatile {
    /// Looks at a sandbox that may have gained or lost layers.
    pub(crate) fn measure_chains(&mut self, state: &State, id: SandboxId) {
        let Some(long) = self.policy.long_stretch else { return };
        let chains = &mut self.upkeep.chains;
        let before =
            BTreeMap::from_iter(chains.extract_if((id, Part::Disk(0))..=(id, Part::Memory), |_, _| true));
        // A flush must keep the chains that it gave out.
        let lasting = state
            .sandbox(id)
            .filter(|it| !matches!(it.phase, Phase::Killing { .. }) && it.owner != Owner::Flush);
        let Some(sandbox) = lasting else { return };
        let is_growing = sandbox.phase.capture().is_some();
        if before.is_empty()
            && !is_growing
            && sandbox.checkpoint.layers().count() + sandbox.loose.len() <= long
        {
            return;
        }
        for part in (0..=u8::MAX).take(sandbox.checkpoint.disks.len()).map(Part::Disk).chain([Part::Memory]) {
            let ([due, private], before) = (state.runs(sandbox, part, long), before.get(&(id, part)));
            if due.is_some() || is_growing || (before.is_some() && private.is_some()) {
                chains.insert(
                    (id, part),
                    Due { is_long: due.is_some(), backoff: before.and_then(|it| it.backoff) },
                );
            }
        }
    }

    pub(crate) fn owed_compaction(&self, state: &State, now: Timestamp) -> Option<Owed> {
        let (Upkeep { chains, last, .. }, long) = (&self.upkeep, self.policy.long_stretch?);
        let later = chains.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let mut ready = later.chain(chains).filter(|(_, it)| it.backoff.is_none_or(|it| it.is_over(now)));
        let next = ready.find_map(|(&(id, part), Due { is_long, .. })| {
            let sandbox = state.sandbox(id).filter(|it| *is_long || it.phase.capture().is_none())?;
            // Others may have come to share its layers since it was measured.
            let [due, private] = state.runs(sandbox, part, long);
            Some(Effect::Compact(id, Stretch { part, layers: due.or(private)? }))
        });
        let waits = chains.values().filter_map(|it| it.backoff).filter(|it| !it.is_over(now));
        next.map(Owed::Now).or_else(|| waits.map(|it| it.until).min().map(Owed::At))
    }

    pub(crate) fn owed_eviction(&self, now: Timestamp) -> Owed {
        self.upkeep.eviction.owed(EVICTION_SETTLE, EVICT_EVERY, now, Effect::Evict)
    }
}
