//! Packing: some time after a capture or a merge, its layers' files give way to smaller ones.
//!
//! A packed layer refers to pages of other layers, its *bases*. Three rules keep that safe and bounded:
//!
//! - It holds its bases from before its file is swapped until it is itself released.
//! - A layer that is a base takes no bases. So references have no cycle, and grow no deeper.
//! - A layer's bases, and theirs, were all in the image that it was captured in. So what compaction
//!   has merged away is held only by the layers of that time, and not by all that follow.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Backoff, Decided, Decision, Effect, Event, Finished, Image, LayerId, Memory, Millis, OpId, Owed, Owner,
    Refusal, Retry, Sandbox, SandboxEffect, SandboxEvent, SandboxId, State, Timestamp, Volatile,
};

/// A report about packing.
#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
pub enum PackCommand {
    /// For this run of the node, layers are packed once they are this old.
    Enable { after: Millis },
    /// A layer's packed file is ready to take its place, and needs these bases.
    HoldBases { layer: LayerId, bases: Vec<LayerId> },
    /// Each of an operation's layers is packed, or stays as it is for good.
    Packed { op: OpId },
    /// No layer can be packed now.
    Postponed,
}

#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PackEvent {
    /// The layers that `op` has just added to the sandbox `source` are to be packed.
    PackRequested {
        source: SandboxId,
        op: OpId,
    },
    BasesHeld {
        layer: LayerId,
        bases: Vec<LayerId>,
    },
    LayersPacked {
        op: OpId,
    },
}

#[derive(serde::Serialize, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Packing {
    pub(crate) waiting: BTreeMap<OpId, Waiting>,
    pub(crate) bases: BTreeMap<LayerId, BTreeSet<LayerId>>,
}

#[derive(serde::Serialize, Clone, Debug, PartialEq, Eq)]
pub(crate) struct Waiting {
    pub(crate) since: Timestamp,
    /// What its layers were added to. It holds none of them.
    pub(crate) image: Image,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Schedule {
    after: Option<Millis>,
    backoff: Option<Backoff>,
}

/// A file to pack, and the layers that it may refer to, lowest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToPack {
    pub layer: LayerId,
    /// Those beneath it in its chain.
    pub below: Vec<LayerId>,
    /// For memory, the disks, of which the guest keeps copies.
    pub others: Vec<LayerId>,
}

impl PackCommand {
    pub(crate) fn decide(self, state: &State, volatile: &mut Volatile, now: Timestamp) -> Decided {
        let schedule = &mut volatile.packing;
        let event = match self {
            Self::Enable { after } => {
                schedule.after = Some(after);
                return Ok(Decision::noted());
            }
            Self::Postponed => {
                schedule.backoff = Some(Retry::COSTLY.back_off(schedule.backoff, now));
                return Ok(Decision::noted());
            }
            Self::HoldBases { layer, bases } => PackEvent::BasesHeld { layer, bases },
            Self::Packed { op } => {
                schedule.backoff = None;
                PackEvent::LayersPacked { op }
            }
        };
        event.is_possible(state).then(|| Decision::done([event])).ok_or(Refusal::Stale)
    }
}

impl PackEvent {
    pub(crate) fn is_possible(&self, state: &State) -> bool {
        let waiting = &state.stored.packing.waiting;
        match self {
            Self::PackRequested { source, op } => {
                state.sandbox(*source).is_some() && !waiting.contains_key(op)
            }
            Self::BasesHeld { layer, bases } => {
                let is_there = |base: &LayerId| base != layer && state.needs(*base);
                state.needs(*layer) && !state.is_base(*layer) && bases.iter().all(is_there)
            }
            Self::LayersPacked { op } => waiting.contains_key(op),
        }
    }

    pub(crate) fn apply(&self, state: &mut State, at: Timestamp) -> Finished {
        match *self {
            Self::PackRequested { source, op } => {
                let sandbox = state.sandbox(source)?;
                let is_loose = sandbox.loose.iter().any(|layer| layer.op == op);
                let image = if is_loose { sandbox.disks_alone() } else { sandbox.checkpoint.clone() };
                state.stored.packing.waiting.insert(op, Waiting { since: at, image });
                state.index.unpacked.insert((at, op));
            }
            // A step that is repeated may find other bases, and either file may be the one in place.
            Self::BasesHeld { layer, ref bases } => {
                let held = state.stored.packing.bases.entry(layer).or_default();
                let new = Vec::from_iter(bases.iter().copied().filter(|base| held.insert(*base)));
                state.index.add_bases(new);
            }
            Self::LayersPacked { op } => state.stop_waiting(op),
        }
        None
    }
}

/// Follows each event that gives a client's sandbox new layers, all durable, with a request to pack them.
/// A build has only its last capture packed, which has memory. Its steps are read too often to be worth it.
pub(crate) fn request(state: &State, volatile: &Volatile, events: &mut Vec<Event>) {
    use SandboxEvent::*;
    let request = |event: &Event| {
        let Event::Sandbox(event) = event else { return None };
        let ends_build = |it: &Sandbox| {
            matches!((it.owner, event), (Owner::Build(_), SnapshotTaken { .. }))
                && matches!(it.owed(), Some(SandboxEffect::Capture(capture)) if !capture.disk_only)
        };
        let sandbox = state.sandbox(event.sandbox()).filter(|it| it.owner.is_client() || ends_build(it))?;
        let op = match event {
            PauseCaptured { .. }
            | SnapshotTaken { .. }
            | Forked { .. }
            | Saved { .. }
            | SleepCaptured { .. } => sandbox.phase.capture()?,
            Compacted { run, merged, .. }
                if !state.needs(*merged) && !sandbox.loose.contains(run.first()?) =>
            {
                merged.op
            }
            _ => return None,
        };
        let event = PackEvent::PackRequested { source: sandbox.id, op };
        event.is_possible(state).then_some(event)
    };
    if volatile.packing.after.is_some()
        && let Some((place, request)) = events.iter().enumerate().find_map(|(n, it)| Some((n, request(it)?)))
    {
        events.insert(place + 1, request.into());
    }
}

/// The oldest go first, so that a layer has its last form before others refer to it.
pub(crate) fn owed(state: &State, volatile: &Volatile, now: Timestamp) -> Option<Owed> {
    let (Schedule { after, backoff }, &(since, op)) = (volatile.packing, state.index.unpacked.first()?);
    let old_enough = Backoff { wait: after?, until: since + after? };
    Some(match backoff.iter().chain([&old_enough]).map(|it| it.end(now)).max() {
        Some(due) if now < due => Owed::At(due),
        _ => Owed::Now(Effect::Pack(op, state.to_pack(op))),
    })
}

impl State {
    /// The layers that this one may refer to, if it is packed.
    pub fn bases_of(&self, layer: LayerId) -> impl Iterator<Item = LayerId> {
        self.stored.packing.bases.get(&layer).into_iter().flatten().copied()
    }

    /// How many captures and merges have layers that wait to be packed.
    pub fn unpacked(&self) -> usize {
        self.stored.packing.waiting.len()
    }

    fn is_base(&self, layer: LayerId) -> bool {
        self.index.base_uses.contains_key(&layer)
    }

    fn to_pack(&self, op: OpId) -> Vec<ToPack> {
        let image = &self.stored.packing.waiting[&op].image;
        let shared = image.memory.as_ref().map_or(&[][..], Memory::shared);
        let (mut usable, mut list) = (BTreeSet::new(), Vec::new());
        let mut chain = |layers: &[LayerId], others: &[LayerId]| {
            let mut below = Vec::new();
            for &layer in layers.iter().filter(|it| self.needs(**it)) {
                if layer.op == op && !self.is_base(layer) && !shared.contains(&layer) {
                    list.push(ToPack { layer, below: below.clone(), others: others.into() });
                }
                if self.bases_of(layer).all(|base| usable.contains(&base)) {
                    usable.insert(layer);
                    below.push(layer);
                }
            }
            below
        };
        let disks = Vec::from_iter(image.disks.iter().flat_map(|disk| chain(&disk.layers, &[])));
        if let Some(memory) = &image.memory {
            chain(memory.pages(), &disks);
            chain(&[memory.vm_state], &[]);
        }
        list
    }

    fn stop_waiting(&mut self, op: OpId) {
        if let Some(Waiting { since, .. }) = self.stored.packing.waiting.remove(&op) {
            self.index.unpacked.remove(&(since, op));
        }
    }

    /// For a layer that has become garbage. Returns its bases, which it no longer holds.
    pub(crate) fn forget_packing(&mut self, layer: LayerId) -> BTreeSet<LayerId> {
        let is_wanted =
            |it: &Waiting| it.image.layers().any(|other| other.op == layer.op && self.needs(other));
        if self.stored.packing.waiting.get(&layer.op).is_some_and(|it| !is_wanted(it)) {
            self.stop_waiting(layer.op);
        }
        self.stored.packing.bases.remove(&layer).unwrap_or_default()
    }
}
