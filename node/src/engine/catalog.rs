//! Finding sandboxes without looking at them all.
//!
//! A reader that holds the state holds up the next commit, and every reader behind that. So a list
//! starts from the fewest sandboxes that can match.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    hash::{BuildHasher, RandomState},
    ops::RangeBounds,
};

use aenv_statemachine::{Phase, Sandbox, SandboxId, SnapshotId, State, Timestamp};

/// A sandbox's place in a list.
pub(crate) type Age = (Timestamp, SandboxId);

/// Something that a list can ask of a sandbox.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Facet<'a> {
    Label(&'a str, &'a str),
    Template(SnapshotId),
    TemplateName(&'a str),
    /// Paused, or in an operation, during which a client may see either state.
    Paused,
    /// Running, or in an operation.
    Running,
}

/// Which of [`Facet::Paused`] and [`Facet::Running`] a sandbox has.
fn states(sandbox: &Sandbox) -> &'static [Facet<'static>] {
    match sandbox.phase {
        Phase::Paused => &[Facet::Paused],
        Phase::Running => &[Facet::Running],
        _ => &[Facet::Paused, Facet::Running],
    }
}

fn facets(sandbox: &Sandbox) -> impl Iterator<Item = Facet<'_>> {
    let labels = sandbox.spec.metadata.iter().map(|(key, value)| Facet::Label(key, value));
    let name = sandbox.template.iter().flat_map(|it| &it.name).map(|it| Facet::TemplateName(&it.name));
    let template = sandbox.template.iter().map(|it| Facet::Template(it.id));
    labels.chain(name).chain(template).chain(states(sandbox).iter().copied())
}

/// Where a sandbox is in the catalog.
struct Filed {
    age: Age,
    states: &'static [Facet<'static>],
    hashes: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Catalog {
    hasher: RandomState,
    /// By a facet's hash. A collision only adds candidates.
    having: HashMap<u64, BTreeSet<Age>>,
    filed: HashMap<SandboxId, Filed>,
}

impl Catalog {
    pub(super) fn of(state: &State) -> Self {
        let mut catalog = Self::default();
        state.sandboxes().for_each(|sandbox| catalog.update(state, sandbox.id));
        catalog
    }

    /// Files a sandbox as `state` has it, or forgets it.
    pub(super) fn update(&mut self, state: &State, id: SandboxId) {
        let sandbox = state.sandbox(id);
        // Its other facets last as long as it does.
        if self.filed.get(&id).map(|filed| filed.states) == sandbox.map(states) {
            return;
        }
        if let Some(Filed { age, hashes, .. }) = self.filed.remove(&id) {
            hashes.into_iter().for_each(|hash| self.unfile(hash, age));
        }
        if let Some(sandbox) = sandbox {
            let hashes: Vec<_> = facets(sandbox).map(|facet| self.hasher.hash_one(facet)).collect();
            let age = (sandbox.created_at, id);
            hashes.iter().for_each(|hash| _ = self.having.entry(*hash).or_default().insert(age));
            self.filed.insert(id, Filed { age, states: states(sandbox), hashes });
        }
    }

    fn unfile(&mut self, hash: u64, age: Age) {
        if let Entry::Occupied(mut ages) = self.having.entry(hash) {
            ages.get_mut().remove(&age);
            if ages.get().is_empty() {
                ages.remove();
            }
        }
    }

    /// Oldest first, every sandbox in `range` that has all the facets, among others that may not.
    pub(super) fn candidates<'a>(
        &'a self,
        state: &'a State,
        facets: &[Facet],
        range: impl RangeBounds<Age> + 'a,
    ) -> Box<dyn DoubleEndedIterator<Item = &'a Sandbox> + 'a> {
        let sets = facets.iter().map(|facet| self.having.get(&self.hasher.hash_one(facet)));
        match sets.min_by_key(|ages| ages.map(BTreeSet::len)) {
            None => Box::new(state.sandboxes_by_age(range)),
            Some(None) => Box::new(std::iter::empty()),
            Some(Some(ages)) => Box::new(ages.range(range).filter_map(|(_, id)| state.sandbox(*id))),
        }
    }

    /// It must find each sandbox by each of its facets, and hold nothing else.
    #[cfg(test)]
    pub(super) fn assert_follows(&self, state: &State) {
        let mut expected = HashMap::<_, BTreeSet<_>>::new();
        for sandbox in state.sandboxes() {
            let all: Vec<_> = facets(sandbox).collect();
            assert!(
                self.candidates(state, &all, ..).any(|it| it.id == sandbox.id),
                "a list misses a sandbox"
            );
            for facet in all {
                expected
                    .entry(self.hasher.hash_one(facet))
                    .or_default()
                    .insert((sandbox.created_at, sandbox.id));
            }
        }
        assert_eq!(self.having, expected);
        assert_eq!(self.filed.len(), state.sandboxes().count());
    }
}

#[cfg(test)]
mod tests {
    use aenv_statemachine::{PauseCause, SandboxCommand};

    use super::*;
    use crate::{
        engine::rig::{Rig, TTL, create},
        secrets::new_id,
    };

    fn labelled(rig: &mut Rig, number: u128) -> SandboxId {
        let mut command = create(number.into(), None);
        let SandboxCommand::Create { spec, .. } = &mut command else { unreachable!() };
        spec.metadata = [("run".into(), "a".into()), ("number".into(), number.to_string())].into();
        rig.ask(command).unwrap();
        number.into()
    }

    fn candidates(rig: &Rig, facets: &[Facet]) -> Vec<SandboxId> {
        rig.engine.catalog.read().candidates(rig.state(), facets, ..).map(|it| it.id).collect()
    }

    #[test]
    fn list_looks_only_at_those_with_its_rarest_facet() {
        let mut rig = Rig::new();
        let ids: Vec<_> = (0..5).map(|number| labelled(&mut rig, number)).collect();
        rig.ask(SandboxCommand::Pause {
            sandbox: ids[1],
            op: new_id(),
            cause: PauseCause::Requested,
            disk_only: false,
        })
        .unwrap();
        let run = Facet::Label("run", "a");
        assert_eq!(candidates(&rig, &[run]), ids);
        assert_eq!(candidates(&rig, &[run, Facet::Label("number", "3")]), [ids[3]]);
        assert_eq!(candidates(&rig, &[run, Facet::Paused]), [ids[1]]);
        assert_eq!(candidates(&rig, &[run, Facet::Label("run", "b")]), []);
    }

    #[test]
    fn cycles_leave_nothing_in_the_engine() {
        let mut rig = Rig::new();
        for number in 0..50 {
            let sandbox = labelled(&mut rig, number);
            // In one batch, so that each waits for the one before.
            let replies = rig.ask_all([
                SandboxCommand::Pause {
                    sandbox,
                    op: new_id(),
                    cause: PauseCause::Requested,
                    disk_only: false,
                },
                SandboxCommand::Resume { sandbox, op: new_id(), ttl: TTL, disk_only: false },
                SandboxCommand::Kill { sandbox, op: new_id() },
            ]);
            assert_eq!(replies.iter().flatten().count(), 3);
        }
        let engine = &rig.engine;
        engine.catalog.read().assert_follows(&State::default());
        assert!(engine.waiting.is_empty() && engine.parked.is_empty());
    }
}
