//! The node's own state: its settings, whether it is draining or stopping, its memory, and the upkeep of its layers.

mod admission;
pub(crate) mod idle;
mod layers;
pub(crate) mod occupancy;
mod turns;

use std::{collections::BTreeMap, sync::Arc};

pub use admission::NoRoom;
pub(crate) use admission::Readings;
pub use idle::Lull;
pub(crate) use layers::Upkeep;
pub use turns::LARGE_MIB;
pub(crate) use turns::Turns;
pub use turns::{Room, Usage};

use crate::{
    BuildPolicy, Decided, Decision, Finished, Lane, LayerId, Live, OpId, Part, Round, SandboxId, Seconds,
    State, Timestamp, Volatile,
};

/// The settings that rules go by. They last for one run of the node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// The most sandboxes that are not paused.
    pub max_sandboxes: Option<u32>,
    /// The most memory that those have together.
    pub max_memory_mib: Option<u32>,
    /// How much of the disk is kept for captures and for the node's own records.
    pub reserved_disk_mib: u64,
    /// How long a guest is idle before it sleeps, if it ever does for that.
    pub idle_sleep: Option<Seconds>,
    /// How many layers make a stretch one that is compacted.
    pub long_stretch: Option<usize>,
    /// Whether other nodes may be using the repository.
    pub shares_repository: bool,
    pub builds: BuildPolicy,
}

/// A request or report about the node as a whole.
#[derive(Clone, Debug, strum::IntoStaticStr, strum::VariantNames)]
pub enum HostCommand {
    /// Have the node start nothing new for clients, or do so again.
    SetDraining { draining: bool },
    /// The host has this much memory left for guests, of which `starting` are on their way.
    Observe { spare_mib: u64, starting: u64 },
    /// Have guests sleep or wake, so that those which are awake fit. New IDs derive from `seed`.
    Rebalance { room: Room, guests: BTreeMap<SandboxId, Usage>, seed: OpId },
    /// Have a guest sleep, if that is worth while.
    Idle { lull: Lull, op: OpId },
    /// A request or a packet waits for a sandbox that may be asleep.
    Want { sandbox: SandboxId },
    /// The home's disk has this much left. `holders` says, for a person, what takes the rest.
    ObserveDisk { free_mib: u64, holders: Option<Arc<str>> },
    /// The node is about to stop: give up builds and moves, and begin nothing but sandboxes' steps.
    Stop,
    /// These files are deleted.
    Unlinked { layers: Vec<LayerId> },
    /// An [`Effect::Compact`](crate::Effect::Compact) is over.
    CompactionEnded { sandbox: SandboxId, part: Part, has_failed: bool },
    /// The cache of images has grown, which leaves no event.
    Pulled,
    /// An [`Effect::Evict`](crate::Effect::Evict) is over.
    Evicted { round: Round },
}

#[derive(serde::Serialize, strum::IntoStaticStr, strum::VariantNames, Clone, Debug, PartialEq, Eq)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HostEvent {
    LayersUnlinked { layers: Vec<LayerId> },
    DrainingSet { draining: bool },
}

impl HostCommand {
    pub(crate) fn decide(self, state: &State, volatile: &mut Volatile, now: Timestamp) -> Decided {
        match self {
            Self::SetDraining { draining } => {
                return Ok(Decision::done(
                    (draining != state.is_draining()).then_some(HostEvent::DrainingSet { draining }),
                ));
            }
            Self::Unlinked { mut layers } => {
                layers.retain(|layer| state.stored.garbage.contains(layer));
                return Decision::report(
                    (!layers.is_empty()).then_some(HostEvent::LayersUnlinked { layers }),
                );
            }
            Self::Observe { spare_mib, starting } => {
                volatile.host.observe(spare_mib, starting);
                volatile.touched.extend(volatile.turns.wanted().map(Lane::Sandbox));
            }
            Self::Rebalance { room, guests, seed } => {
                return Ok(Decision::done(
                    turns::Look { state, now, room, guests: &guests, seed }.decide(volatile),
                ));
            }
            Self::Idle { lull, op } => return idle::decide_sleep(state, volatile, now, lull, op),
            Self::Want { sandbox } => volatile.want(state, sandbox),
            Self::ObserveDisk { free_mib, holders } => {
                (volatile.host.free_disk_mib, volatile.host.disk_holders) = (Some(free_mib), holders)
            }
            Self::CompactionEnded { sandbox, part, has_failed } => {
                volatile.upkeep.compaction_ended((sandbox, part), has_failed, now)
            }
            Self::Pulled => volatile.upkeep.eviction.poke(now),
            Self::Evicted { round } => volatile.upkeep.eviction.end(round, now),
            Self::Stop => {
                volatile.is_stopping = true;
                volatile.builds.stop();
            }
        }
        Ok(Decision::noted())
    }
}

impl HostEvent {
    pub(crate) fn is_possible(&self, state: &State) -> bool {
        match self {
            Self::LayersUnlinked { layers } => layers.iter().all(|it| state.stored.garbage.contains(it)),
            Self::DrainingSet { .. } => true,
        }
    }

    pub(crate) fn apply(&self, state: &mut State, _: Timestamp) -> Finished {
        match self {
            Self::LayersUnlinked { layers } => {
                layers.iter().for_each(|it| _ = state.stored.garbage.remove(it))
            }
            Self::DrainingSet { draining } => state.stored.draining = *draining,
        }
        None
    }
}

impl Live {
    /// Whether a [`HostCommand::Rebalance`] has something to do even on a host with plenty of memory.
    pub fn has_sleepers(&self) -> bool {
        self.volatile.turns.is_overcommitted || self.volatile.turns.has_sleepers(&self.state)
    }
}

impl State {
    /// Whether the node is to start nothing new for clients.
    pub fn is_draining(&self) -> bool {
        self.stored.draining
    }

    /// The files that nothing needs any more.
    pub fn garbage(&self) -> impl Iterator<Item = LayerId> {
        self.stored.garbage.iter().copied()
    }
}
