//! The order of the work on the repository. It has one lane, so a withdrawal never overtakes its
//! snapshot's commit. The work goes in rounds, so none of it starves:
//!
//! 1. The commits that were owed when the round began, up to a batch, and the named ones first.
//!    Those that have failed come last, and take turns.
//! 2. The withdrawals that were owed then. A name that has moved has its new holder by now.
//!
//! Sweeps have a lane of their own, because a collection takes longer as the repository grows.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Backoff, CommitEvent, Decision, Event, HostEvent, Millis, Owed, Retry, Round, SandboxEvent, Snapshot,
    SnapshotId, State, Timestamp, Volatile, lane::Chore,
};

/// Nobody waits for the node's own repository, so a snapshot's first uses have the disk to themselves.
const SETTLE: Millis = Millis(200);
/// A sweep rewrites the node's pins, and some buckets take one write a second to a key.
const SETTLE_SHARED: Millis = Millis(1000);
/// How often other nodes' deletions are looked for.
const SWEEP_SHARED_EVERY: Millis = Millis(30_000);
const SWEEP_EVERY: Millis = Millis(300_000);
/// How long a snapshot whose commit failed is passed over, so that it holds up no other.
const SKIP_TRANSIENT: Millis = Millis(2000);
const SKIP_PERMANENT: Millis = Millis(600_000);
const COMMITS: usize = 32;
const WITHDRAWALS: usize = 1024;

/// A step for the repository's executor.
#[derive(Clone, Debug)]
pub enum CommitEffect {
    /// Clear up after the last node, and learn the repository's ID. Report `Connected`.
    Connect,
    /// Write a snapshot. Report `Committed` or `CommitFailed`.
    Commit(Box<Snapshot>),
    /// Take snapshots out. Report `Withdrawn`.
    Withdraw(Vec<SnapshotId>),
    /// Bring this node's pins up to date and, if it has let go of anything, delete what nobody needs.
    /// With `surveys`, look first at what other nodes have deleted. Report `Swept`.
    Sweep { round: Round, surveys: bool },
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    pub(super) repository: Option<String>,
    /// What is left of the round.
    commits: Vec<SnapshotId>,
    withdrawals: Vec<SnapshotId>,
    round: Option<Round>,
    /// Whether the round left work for the next.
    is_behind: bool,
    has_failed: bool,
    /// Whether a client has come to wait since the round began. It does not wait out others' failures.
    is_awaited: bool,
    backoff: Option<Backoff>,
    /// The snapshots whose commit has failed, and until when each is passed over.
    skipped: BTreeMap<SnapshotId, Timestamp>,
    chore: Chore,
    pub(super) sweeps: Chore,
}

impl Progress {
    /// Returns when the next round begins.
    fn fail(&mut self, now: Timestamp) -> Timestamp {
        self.has_failed = true;
        self.backoff.insert(Retry::STEP.back_off(self.backoff, now)).until
    }

    pub(super) fn committed(&mut self, snapshot: SnapshotId, now: Timestamp) {
        self.extend_round(now);
        self.commits.retain(|it| *it != snapshot);
        self.skipped.remove(&snapshot);
        self.backoff = None;
    }

    pub(super) fn commit_failed(&mut self, snapshot: SnapshotId, is_permanent: bool, now: Timestamp) {
        let until = if is_permanent { now + SKIP_PERMANENT } else { self.fail(now) + SKIP_TRANSIENT };
        self.skipped.insert(snapshot, until);
        // The next one would most likely fail too.
        self.commits.retain(|it| is_permanent && *it != snapshot);
    }

    pub(super) fn withdrawn(&mut self, count: usize, now: Timestamp) {
        self.extend_round(now);
        if count < std::mem::take(&mut self.withdrawals).len() {
            self.fail(now);
        }
    }

    /// The rest after a round is reckoned from its last step.
    fn extend_round(&mut self, now: Timestamp) {
        if let Some(round) = self.round {
            self.chore.end(round, now);
        }
    }

    /// Whether [`owed`] has a step, without making it.
    fn is_in_round(&self, state: &State) -> bool {
        let commits = self.commits.iter().any(|id| state.snapshot(*id).is_some());
        self.repository.is_none() || commits || !self.withdrawals.is_empty()
    }

    fn queue<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Snapshot> {
        state.owed_commits().filter(|it| !self.skipped.contains_key(&it.id))
    }
}

pub(crate) fn owed(state: &State, Volatile { commits: progress, .. }: &Volatile) -> Option<CommitEffect> {
    match progress.commits.iter().find_map(|id| state.snapshot(*id)) {
        _ if progress.repository.is_none() => Some(CommitEffect::Connect),
        Some(snapshot) => Some(CommitEffect::Commit(Box::new(snapshot.clone()))),
        None if !progress.withdrawals.is_empty() => {
            Some(CommitEffect::Withdraw(progress.withdrawals.clone()))
        }
        None => None,
    }
}

pub(crate) fn owed_sweep(volatile: &Volatile, now: Timestamp) -> Option<Owed> {
    let (Progress { repository, sweeps, .. }, is_shared) =
        (&volatile.commits, volatile.policy.shares_repository);
    let (settle, period) =
        if is_shared { (SETTLE_SHARED, SWEEP_SHARED_EVERY) } else { (SETTLE, SWEEP_EVERY) };
    let surveys = is_shared || !sweeps.has_run();
    let sweep = |round| CommitEffect::Sweep { round, surveys }.into();
    repository.is_some().then(|| sweeps.owed(settle, period, now, sweep))
}

/// When the next round begins.
pub(crate) fn due(state: &State, volatile: &Volatile, now: Timestamp) -> Option<Timestamp> {
    let (progress, is_shared) = (&volatile.commits, volatile.policy.shares_repository);
    let has_work = || progress.queue(state).next().is_some() || state.owed_withdrawals().next().is_some();
    match progress.backoff {
        _ if volatile.is_stopping || progress.is_in_round(state) => None,
        Some(backoff) if progress.has_failed && !(progress.is_awaited && has_work()) => {
            Some(backoff.end(now))
        }
        // Clients wait for a shared one.
        _ if (is_shared || progress.is_behind) && has_work() => Some(Timestamp::AT_ONCE),
        _ => progress.chore.due(SETTLE, now).into_iter().chain(progress.skipped.values().copied()).min(),
    }
}

/// A commit's intent is journalled first, so that whatever reaches the repository is taken out again.
pub(crate) fn begin_round(state: &State, volatile: &mut Volatile, now: Timestamp) -> Decision {
    let progress = &mut volatile.commits;
    let has_failed = std::mem::take(&mut progress.has_failed);
    progress.backoff.take_if(|_| !has_failed);
    progress.is_awaited = false;
    progress.skipped.retain(|id, _| state.snapshot(*id).is_some());
    let again = BTreeSet::from_iter(progress.skipped.iter().map(|(id, until)| (*until, *id)));
    let again = again.into_iter().filter(|(until, _)| *until <= now).map(|(_, id)| id);
    progress.commits =
        progress.queue(state).map(|it| it.id).take(COMMITS).chain(again.take(COMMITS)).collect();
    progress.withdrawals = state.owed_withdrawals().take(WITHDRAWALS).collect();
    progress.is_behind = progress.commits.len() >= COMMITS || progress.withdrawals.len() == WITHDRAWALS;
    progress.round = Some(progress.chore.begin(now));
    progress.extend_round(now);
    let new = progress.commits.iter().filter(|id| state.publication(**id).is_none());
    Decision::done(new.map(|&snapshot| CommitEvent::CommitRequested { snapshot }))
}

pub(crate) fn follow(volatile: &mut Volatile, at: Timestamp, event: &Event) {
    use SandboxEvent::{Killed, SnapshotTaken};
    volatile.commits.is_awaited |= match event {
        Event::Snapshot(_) | Event::Sandbox(SnapshotTaken { .. } | Killed { kept: Some(_), .. }) => {
            volatile.policy.shares_repository
        }
        // A file that has gone may have pointed into the repository.
        Event::Commit(_) | Event::Host(HostEvent::LayersUnlinked { .. }) => false,
        _ => return,
    };
    volatile.commits.chore.poke(at);
    volatile.commits.sweeps.poke(at);
}
