//! The state, and the indexes derived from it.
//!
//! Every change to a sandbox or snapshot goes through this file, which counts the references to
//! each layer. A layer whose last reference goes becomes garbage, and is owed an unlink.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    ops::RangeBounds,
};

use crate::{
    Build, BuildId, Child, LayerId, Occupancy, OpId, Owner, Publication, Sandbox, SandboxId, Snapshot,
    SnapshotId, SnapshotName, Timestamp, answers::Answered, commit, is_default, mobility::Mobility,
    packing::Packing, receipt::Receipt,
};

/// Everything a node knows: the fold of its journal.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    #[serde(flatten)]
    pub(crate) stored: Stored,
    #[serde(skip)]
    pub(crate) index: Index,
}

/// What a checkpoint holds.
#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stored {
    pub(crate) sandboxes: BTreeMap<SandboxId, Sandbox>,
    pub(crate) snapshots: BTreeMap<SnapshotId, Snapshot>,
    /// Forks whose children are still starting.
    pub(crate) forks: BTreeMap<OpId, Vec<Child>>,
    pub(crate) receipts: BTreeMap<OpId, Receipt>,
    pub(crate) garbage: BTreeSet<LayerId>,
    pub(crate) published: BTreeMap<SnapshotId, Publication>,
    pub(crate) builds: BTreeMap<BuildId, Build>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) mobility: Mobility,
    /// The names of the templates that are marked as public.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) public: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) draining: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) packing: Packing,
    #[serde(skip)]
    pub(crate) answers: BTreeMap<OpId, Answered>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Index {
    pub(crate) references: BTreeMap<LayerId, usize>,
    /// How many of those are sandboxes' checkpoints.
    pub(crate) checkpoint_uses: BTreeMap<LayerId, usize>,
    /// How many are packed layers'.
    pub(crate) base_uses: BTreeMap<LayerId, usize>,
    pub(crate) unpacked: BTreeSet<(Timestamp, OpId)>,
    ages: BTreeSet<(Timestamp, SandboxId)>,
    names: BTreeMap<SnapshotName, SnapshotId>,
    pub(crate) occupancy: Occupancy,
    pub(crate) keys: BTreeMap<String, OpId>,
    pub(crate) receipt_ages: BTreeSet<(Timestamp, OpId)>,
    pub(crate) answer_ages: BTreeSet<(Timestamp, OpId)>,
    pub(crate) uncommitted: BTreeSet<commit::Place>,
    pub(crate) withdrawals: BTreeSet<SnapshotId>,
    pub(crate) unfinished: BTreeSet<BuildId>,
    pub(crate) results: BTreeSet<(BuildId, SnapshotId)>,
    /// The snapshots that builds own.
    pub(crate) steps: BTreeSet<SnapshotId>,
}

impl Index {
    pub(crate) fn add_receipt(&mut self, op: OpId, receipt: &Receipt) {
        self.keys.insert(receipt.request.key.clone(), op);
        self.receipt_ages.insert((receipt.at, op));
    }

    fn add_sandbox(&mut self, sandbox: &Sandbox) {
        self.retain(sandbox.layers());
        count_up(&mut self.checkpoint_uses, sandbox.checkpoint.layers());
        self.ages.insert((sandbox.created_at, sandbox.id));
        self.occupancy.add(sandbox);
    }

    fn add_snapshot(&mut self, snapshot: &Snapshot, publication: Option<&Publication>) {
        self.retain(snapshot.image.layers());
        self.names.extend(snapshot.name.clone().map(|name| (name, snapshot.id)));
        self.results.extend(snapshot.build.map(|build| (build, snapshot.id)));
        self.steps.extend(matches!(snapshot.owner, Owner::Build(_)).then_some(snapshot.id));
        self.withdrawals.remove(&snapshot.id);
        self.set_publication(snapshot, publication);
    }

    pub(crate) fn retain(&mut self, layers: impl IntoIterator<Item = LayerId>) {
        count_up(&mut self.references, layers);
    }

    pub(crate) fn add_bases(&mut self, bases: Vec<LayerId>) {
        self.retain(bases.iter().copied());
        count_up(&mut self.base_uses, bases);
    }
}

fn count_up(counts: &mut BTreeMap<LayerId, usize>, layers: impl IntoIterator<Item = LayerId>) {
    for layer in layers {
        *counts.entry(layer).or_default() += 1;
    }
}

/// Returns whether that was the layer's last count.
fn count_down(counts: &mut BTreeMap<LayerId, usize>, layer: LayerId) -> bool {
    let Entry::Occupied(mut count) = counts.entry(layer) else { return false };
    *count.get_mut() -= 1;
    (*count.get() == 0).then(|| count.remove()).is_some()
}

impl From<Stored> for State {
    fn from(stored: Stored) -> Self {
        let mut index = Index::default();
        stored.sandboxes.values().for_each(|sandbox| index.add_sandbox(sandbox));
        index.withdrawals.extend(stored.published.keys().filter(|id| !stored.snapshots.contains_key(id)));
        stored.snapshots.values().for_each(|it| index.add_snapshot(it, stored.published.get(&it.id)));
        index.unfinished.extend(stored.builds.values().filter(|it| !it.status.has_ended()).map(|it| it.id));
        stored.receipts.iter().for_each(|(op, receipt)| index.add_receipt(*op, receipt));
        index.answer_ages.extend(stored.answers.iter().filter_map(|(op, it)| Some((it.as_ref()?.0, *op))));
        index.retain(stored.mobility.layers());
        index.add_bases(stored.packing.bases.values().flatten().copied().collect());
        index.unpacked.extend(stored.packing.waiting.iter().map(|(op, it)| (it.since, *op)));
        Self { stored, index }
    }
}

impl State {
    /// A sandbox that has not ended.
    pub fn sandbox(&self, id: SandboxId) -> Option<&Sandbox> {
        self.stored.sandboxes.get(&id)
    }

    /// Every sandbox that has not ended, by ID.
    pub fn sandboxes(&self) -> impl Iterator<Item = &Sandbox> {
        self.stored.sandboxes.values()
    }

    /// The sandboxes whose creation time and ID lie in `range`, oldest first.
    pub fn sandboxes_by_age(
        &self,
        range: impl RangeBounds<(Timestamp, SandboxId)>,
    ) -> impl DoubleEndedIterator<Item = &Sandbox> {
        self.index.ages.range(range).filter_map(|(_, id)| self.sandbox(*id))
    }

    pub fn snapshot(&self, id: SnapshotId) -> Option<&Snapshot> {
        self.stored.snapshots.get(&id)
    }

    pub fn snapshot_named(&self, name: &SnapshotName) -> Option<&Snapshot> {
        self.snapshot(*self.index.names.get(name)?)
    }

    /// The snapshots that have this name, whatever their tags.
    pub fn snapshots_named(&self, name: &str) -> impl Iterator<Item = &Snapshot> {
        let from = self.index.names.range(SnapshotName { name: name.into(), tag: String::new() }..);
        from.take_while(move |(it, _)| it.name == name).filter_map(|(_, id)| self.snapshot(*id))
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.stored.snapshots.values()
    }

    /// Whether a snapshot, a sandbox, an unfinished operation or a packed layer needs this file.
    pub fn needs(&self, layer: LayerId) -> bool {
        self.index.references.contains_key(&layer)
    }

    /// Whether this file is needed, or owed an unlink.
    pub fn knows_layer(&self, layer: LayerId) -> bool {
        self.needs(layer) || self.stored.garbage.contains(&layer)
    }

    pub(crate) fn insert_sandbox(&mut self, sandbox: Sandbox) {
        if let Entry::Vacant(slot) = self.stored.sandboxes.entry(sandbox.id) {
            self.index.add_sandbox(slot.insert(sandbox));
        }
    }

    pub(crate) fn update<T>(&mut self, id: SandboxId, change: impl FnOnce(&mut Sandbox) -> T) -> Option<T> {
        let sandbox = self.stored.sandboxes.get_mut(&id)?;
        let (before, saved_before) = (sandbox.layers(), Vec::from_iter(sandbox.checkpoint.layers()));
        self.index.occupancy.remove(sandbox);
        let result = change(sandbox);
        self.index.occupancy.add(sandbox);
        if !sandbox.checkpoint.layers().eq(saved_before.iter().copied()) {
            count_up(&mut self.index.checkpoint_uses, sandbox.checkpoint.layers());
            saved_before.into_iter().for_each(|it| _ = count_down(&mut self.index.checkpoint_uses, it));
        }
        let after = sandbox.layers();
        if after != before {
            self.index.retain(after);
            self.release(before);
        }
        Some(result)
    }

    pub(crate) fn remove_sandbox(&mut self, id: SandboxId) -> Option<Sandbox> {
        let sandbox = self.stored.sandboxes.remove(&id)?;
        self.stored.mobility.epochs.remove(&id);
        self.index.ages.remove(&(sandbox.created_at, id));
        self.index.occupancy.remove(&sandbox);
        sandbox.checkpoint.layers().for_each(|it| _ = count_down(&mut self.index.checkpoint_uses, it));
        self.release(sandbox.layers());
        Some(sandbox)
    }

    /// Adds a snapshot, in place of any other of its name.
    pub(crate) fn insert_snapshot(&mut self, snapshot: Snapshot) {
        // The layers that it shares with the one it replaces must not become garbage in between.
        let held: Vec<_> = snapshot.image.layers().collect();
        self.index.retain(held.iter().copied());
        let namesake = snapshot.name.as_ref().and_then(|name| self.index.names.get(name).copied());
        for replaced in namesake.into_iter().chain([snapshot.id]) {
            self.remove_snapshot(replaced);
        }
        self.index.add_snapshot(&snapshot, self.stored.published.get(&snapshot.id));
        self.stored.snapshots.insert(snapshot.id, snapshot);
        self.release(held);
    }

    pub(crate) fn remove_snapshot(&mut self, id: SnapshotId) {
        let Some(snapshot) = self.stored.snapshots.remove(&id) else { return };
        if let Some(name) = &snapshot.name {
            self.index.names.remove(name);
        }
        if let Some(build) = snapshot.build {
            self.index.results.remove(&(build, id));
        }
        self.index.steps.remove(&id);
        self.index.uncommitted.remove(&commit::place(&snapshot));
        self.index.withdrawals.extend(self.publication(id).map(|_| id));
        self.release(snapshot.image.layers());
    }

    pub(crate) fn release(&mut self, layers: impl IntoIterator<Item = LayerId>) {
        let mut layers = Vec::from_iter(layers);
        while let Some(layer) = layers.pop() {
            if count_down(&mut self.index.references, layer) {
                self.stored.garbage.insert(layer);
                for base in self.forget_packing(layer) {
                    count_down(&mut self.index.base_uses, base);
                    layers.push(base);
                }
            }
        }
    }
}
