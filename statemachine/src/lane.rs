//! What the state owes the world, and when. Steps and timers are read off it, never remembered.
//!
//! Work is divided into lanes. Each has at most one step under way, and one timer. So two steps
//! that must not overtake each other share a lane, and all others proceed independently.

use crate::{
    BuildEffect, BuildId, CommitEffect, Decided, LayerId, Live, Millis, MoveEffect, OpId, Refusal,
    SandboxEffect, SandboxId, Stretch, Timestamp, build, commit, host::idle, mobility, sandbox::expire,
};

/// The most files in one [`Effect::Unlink`], which bounds the size of its event.
const UNLINK_BATCH: usize = 1024;

/// Work that is done one step at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// A sandbox's VM, its deadline, and the end of its sleep.
    Sandbox(SandboxId),
    /// Deleting the files that nothing needs.
    Layers,
    /// Merging the layers of long chains.
    Compaction,
    /// Making captured layers small.
    Packing,
    /// Keeping the cache of images within its capacity.
    Eviction,
    /// Commits to the repository, and withdrawals from it.
    Repository,
    /// Keeping this node's pins in the repository, and collecting there.
    Sweep,
    /// One build's steps, and its deadlines.
    Build(BuildId),
    /// Giving builds their turns.
    BuildQueue,
    /// Clearing up after builds.
    BuildRetention,
    /// What is said to the node that a sandbox moves to, and that move's deadlines.
    Move(SandboxId),
    /// What an operation's moves have in the repository.
    Parcel(OpId),
    /// The room that is kept for another node's sandbox.
    Offer(SandboxId),
}

impl Lane {
    /// Looking at these costs less than working out whether they have changed.
    pub(crate) const CHEAP: [Self; 7] = [
        Self::Layers,
        Self::Compaction,
        Self::Packing,
        Self::Eviction,
        Self::Repository,
        Self::Sweep,
        Self::BuildRetention,
    ];
}

/// A step for an executor, which answers it with a command. Each must be safe to perform again.
#[derive(Clone, Debug, derive_more::From)]
#[allow(clippy::large_enum_variant, reason = "the largest is also the most common")]
pub enum Effect {
    Sandbox(SandboxEffect),
    Commit(CommitEffect),
    Build(BuildEffect),
    Move(MoveEffect),
    /// Delete files, some of which may never have been written. Report `Unlinked`.
    #[from(skip)]
    Unlink(Vec<LayerId>),
    /// Merge a run of these layers, by `Compact` and `Unpin`. Report `CompactionEnded`.
    #[from(skip)]
    Compact(SandboxId, Stretch),
    /// Pack an operation's files in this order, each after its `HoldBases`. Report `Packed` or `Postponed`.
    #[from(skip)]
    Pack(OpId, Vec<crate::ToPack>),
    /// Trim the layers that can be fetched again. Report `Evicted`.
    #[from(skip)]
    Evict(Round),
}

/// A lane's next step.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Owed {
    /// It can begin.
    Now(Effect),
    /// Ask again then.
    At(Timestamp),
}

impl Live {
    /// Every lane that may have a step or a timer.
    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        let sandboxes = self.sandboxes().map(|it| Lane::Sandbox(it.id));
        let builds = self.unfinished_builds().map(|it| Lane::Build(it.id));
        let moves = self.moves().map(|it| Lane::Move(it.sandbox)).chain(self.parcels().map(Lane::Parcel));
        let offers = self.volatile.moves.offers.keys().copied().map(Lane::Offer);
        sandboxes.chain(builds).chain(moves).chain(offers).chain(Lane::CHEAP).chain([Lane::BuildQueue])
    }

    /// The step that a lane is waiting for.
    pub fn owed(&self, lane: Lane, now: Timestamp) -> Option<Owed> {
        let (state, volatile) = (&self.state, &self.volatile);
        let effect = match lane {
            Lane::Sandbox(id) => state.sandbox(id)?.owed()?.into(),
            Lane::Layers => {
                let layers = Vec::from_iter(state.garbage().take(UNLINK_BATCH));
                (!layers.is_empty()).then_some(Effect::Unlink(layers))?
            }
            _ if volatile.is_stopping => return None,
            Lane::Compaction => return volatile.owed_compaction(state, now),
            Lane::Packing => return crate::packing::owed(state, volatile, now),
            Lane::Eviction => return Some(volatile.owed_eviction(now)),
            Lane::Repository => commit::owed(state, volatile)?.into(),
            Lane::Sweep => return commit::owed_sweep(volatile, now),
            Lane::BuildRetention => return Some(build::owed_tidying(state, volatile, now)),
            Lane::Build(id) => build::owed(state, volatile, id)?.into(),
            Lane::Move(id) => mobility::owed(state, volatile, id)?.into(),
            Lane::Parcel(op) => mobility::owed_parcel(state, volatile, op)?.into(),
            Lane::BuildQueue | Lane::Offer(_) => return None,
        };
        Some(Owed::Now(effect))
    }

    /// Whether the step under way in a lane may go on. One that touches a VM is never cut short.
    pub fn wants(&self, lane: Lane) -> bool {
        match lane {
            Lane::Sandbox(_) | Lane::Layers => true,
            _ if self.volatile.is_stopping => false,
            Lane::Build(id) => self.volatile.builds.may_go_on(id),
            Lane::Move(id) => self.move_of(id).is_some(),
            _ => true,
        }
    }

    /// When a lane is owed a [`Command::Timer`](crate::Command::Timer). It may be in the past.
    pub fn due(&self, lane: Lane, now: Timestamp) -> Option<Timestamp> {
        let (state, volatile) = (&self.state, &self.volatile);
        match lane {
            Lane::Sandbox(id) => {
                let sandbox = state.sandbox(id)?;
                [expire::due, idle::wake_due].into_iter().filter_map(|due| due(volatile, sandbox, now)).min()
            }
            Lane::Repository => commit::due(state, volatile, now),
            Lane::Build(id) => build::due(state, volatile, id),
            Lane::BuildQueue => build::next_in_queue(state, volatile).map(|_| Timestamp::AT_ONCE),
            Lane::Move(id) => mobility::due(state, volatile, id),
            Lane::Offer(id) => Some(volatile.moves.offers.get(&id)?.until),
            Lane::Layers
            | Lane::Compaction
            | Lane::Packing
            | Lane::Eviction
            | Lane::Sweep
            | Lane::BuildRetention
            | Lane::Parcel(_) => None,
        }
    }

    pub(crate) fn decide_timer(&mut self, now: Timestamp, lane: Lane, seed: OpId) -> Decided {
        self.due(lane, now).filter(|due| *due <= now).ok_or(Refusal::Stale)?;
        let (state, volatile) = (&self.state, &mut self.volatile);
        let wakes = |id| {
            state.sandbox(id).and_then(|it| idle::wake_due(volatile, it, now)).is_some_and(|at| at <= now)
        };
        match lane {
            Lane::Sandbox(id) if wakes(id) => idle::decide_wake(state, volatile, id, seed),
            Lane::Sandbox(id) => expire::decide(state, volatile, id, seed),
            Lane::Repository => Ok(commit::begin_round(state, volatile, now)),
            Lane::Build(id) => build::decide_timer(state, volatile, id),
            Lane::BuildQueue => build::decide_queue(state, volatile, now, seed),
            Lane::Move(id) => mobility::decide_timer(state, volatile, id, seed),
            Lane::Offer(id) => Ok(mobility::lapse(volatile, id)),
            _ => Err(Refusal::Stale),
        }
    }
}

/// Work that looks at everything, and so is done in rounds: soon after a change, and now and then.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Chore {
    changes: u64,
    /// The time of the first change that no round has seen.
    changed_at: Timestamp,
    /// The last round, and its end.
    last: Option<(Round, Timestamp)>,
}

/// One round of a chore. Its executor reports it back.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    changes: u64,
    began: Timestamp,
}

impl Chore {
    /// A round is followed by a rest this many times as long, up to the limit.
    const REST: u64 = 10;
    const LONGEST_REST: Millis = Millis(5000);

    pub(crate) fn poke(&mut self, now: Timestamp) {
        if self.last.is_some_and(|(round, _)| round.changes == self.changes) {
            self.changed_at = now;
        }
        self.changes += 1;
    }

    /// When the next round is due. Changes within `settle` share one. A clock that was set back brings one on.
    pub(crate) fn due(&self, settle: Millis, now: Timestamp) -> Option<Timestamp> {
        let Some((round, ended)) = self.last.filter(|(_, ended)| self.changed_at.max(*ended) <= now) else {
            return Some(Timestamp::AT_ONCE);
        };
        let rest = Millis(ended.0.saturating_sub(round.began.0).saturating_mul(Self::REST))
            .clamp(settle, Self::LONGEST_REST);
        (round.changes != self.changes).then(|| (ended + rest).max(self.changed_at + settle))
    }

    /// The next round of a chore that also has one every `period`.
    pub(crate) fn owed(
        &self,
        settle: Millis,
        period: Millis,
        now: Timestamp,
        step: impl FnOnce(Round) -> Effect,
    ) -> Owed {
        let regular = self.last.map(|(_, ended)| ended + period);
        match self.due(settle, now).into_iter().chain(regular).min().filter(|due| now < *due) {
            Some(due) => Owed::At(due),
            None => Owed::Now(step(self.begin(now))),
        }
    }

    pub(crate) fn has_run(&self) -> bool {
        self.last.is_some()
    }

    pub(crate) fn begin(&self, began: Timestamp) -> Round {
        Round { changes: self.changes, began }
    }

    pub(crate) fn end(&mut self, round: Round, now: Timestamp) {
        self.last = Some((round, now));
    }
}
