//! The order of the work on the repository. It has one lane, so a withdrawal never overtakes its
//! snapshot's commit.
//!
//! | First | Because |
//! |---|---|
//! | Commits of named snapshots | A name that moves is then never without a holder |
//! | Withdrawals, and the sweep | They may free the room that commits need. While commits fail, they go first |
//! | The other commits, oldest first | |

use std::collections::BTreeSet;

use crate::{
    Backoff, CommitEvent, Decision, Event, HostEvent, Millis, Owed, Retry, Round, Snapshot, SnapshotId,
    State, Timestamp, lane::Chore, live::Volatile,
};

/// Nobody waits for the node's own repository, so a snapshot's first uses have the disk to themselves.
const SETTLE: Millis = Millis(200);
/// How often other nodes' deletions, and what their pins have let go of, are looked for.
const SURVEY_EVERY: Millis = Millis(30_000);
const RETRY_UNFIT: Millis = Millis(600_000);
/// How many commits begin with one write to the journal, and how many withdrawals make one step.
const BATCH: usize = 32;

/// A step for the repository's executor.
#[derive(Clone, Debug)]
pub enum CommitEffect {
    /// Clear up after the last node, and learn the repository's ID. Report `Connected`.
    Connect,
    /// Write a snapshot. Report `Committed` or `CommitFailed`.
    Commit(Box<Snapshot>),
    /// Take snapshots out, each with its own `Withdrawn`, and then sweep. Report `Freed`.
    Free { withdraw: Vec<SnapshotId>, sweep: Option<Sweep> },
}

/// Bringing this node's pins up to date, and deleting what nobody needs.
#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    round: Round,
    /// Whether to look first at what other nodes have deleted, and to trust nothing to be as it was.
    pub surveys: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    pub(super) repository: Option<String>,
    commits: Option<Backoff>,
    /// Those that the repository will not take, which are passed over until then.
    unfit: Option<(BTreeSet<SnapshotId>, Timestamp)>,
    freeing: Option<Backoff>,
    sweeps: Chore,
    surveyed_at: Option<Timestamp>,
}

impl Progress {
    pub(super) fn committed(&mut self) {
        self.commits = None;
    }

    /// A snapshot that was deleted meanwhile has only lost its files.
    pub(super) fn commit_failed(&mut self, snapshot: Option<SnapshotId>, is_permanent: bool, now: Timestamp) {
        self.sweeps.poke(now);
        self.commits = (snapshot.is_some() && !is_permanent).then(|| Retry::STEP.back_off(self.commits, now));
        if let Some(snapshot) = snapshot.filter(|_| is_permanent) {
            self.unfit.get_or_insert((BTreeSet::new(), now + RETRY_UNFIT)).0.insert(snapshot);
        }
    }

    pub(super) fn freed(&mut self, sweep: Option<Sweep>, has_failed: bool, now: Timestamp) {
        self.freeing = has_failed.then(|| Retry::STEP.back_off(self.freeing, now));
        if let Some(Sweep { round, surveys }) = sweep.filter(|_| !has_failed) {
            self.sweeps.end(round, now);
            self.surveyed_at = surveys.then_some(now).or(self.surveyed_at);
        }
    }

    /// Whether a snapshot is still worth waiting for.
    pub(crate) fn is_fit(&self, snapshot: SnapshotId) -> bool {
        self.unfit.as_ref().is_none_or(|(unfit, _)| !unfit.contains(&snapshot))
    }
}

/// The commits to come, each with the earliest time for it.
fn queue<'a>(state: &'a State, volatile: &'a Volatile) -> impl Iterator<Item = (Timestamp, &'a Snapshot)> {
    let Volatile { policy, commits: progress, .. } = volatile;
    let rested = progress.commits.map_or(Timestamp::AT_ONCE, |it| it.until);
    let earliest = move |it: &Snapshot| {
        if policy.shares_repository { rested } else { rested.max(it.created_at + SETTLE) }
    };
    state.owed_commits().filter(|it| progress.is_fit(it.id)).map(move |it| (earliest(it), it))
}

pub(crate) fn owed(state: &State, volatile: &Volatile, now: Timestamp) -> Option<Owed> {
    let (progress, is_shared) = (&volatile.commits, volatile.policy.shares_repository);
    if progress.repository.is_none() {
        return Some(Owed::Now(CommitEffect::Connect.into()));
    }
    let next = queue(state, volatile).next();
    let survey_at =
        progress.surveyed_at.map_or(Some(Timestamp::AT_ONCE), |at| is_shared.then(|| at + SURVEY_EVERY));
    let sweep_at = progress.sweeps.due(SETTLE, now).into_iter().chain(survey_at).min();
    let must_wait = next.is_some_and(|(_, it)| it.name.is_some()) && progress.commits.is_none();
    let free_at =
        state.owed_withdrawals().next().map(|_| Timestamp::AT_ONCE).or(sweep_at).filter(|_| !must_wait);
    let free_at = free_at.map(|at| progress.freeing.map_or(at, |it| it.until.max(at)));
    let has_come = |at: Option<Timestamp>| at.is_some_and(|at| at <= now);
    if has_come(free_at) {
        let sweep = has_come(sweep_at)
            .then(|| Sweep { round: progress.sweeps.begin(now), surveys: has_come(survey_at) });
        let withdraw = state.owed_withdrawals().take(BATCH).collect();
        return Some(Owed::Now(CommitEffect::Free { withdraw, sweep }.into()));
    }
    // Its intent is journalled first, so that whatever reaches the repository is taken out again.
    match next.filter(|(_, it)| state.publication(it.id).is_some()) {
        Some((at, snapshot)) if at <= now => {
            Some(Owed::Now(CommitEffect::Commit(Box::new(snapshot.clone())).into()))
        }
        later => later.map(|(at, _)| at).into_iter().chain(free_at).min().map(Owed::At),
    }
}

pub(crate) fn due(state: &State, volatile: &Volatile) -> Option<Timestamp> {
    volatile.commits.repository.as_ref().filter(|_| !volatile.is_stopping)?;
    let begin = queue(state, volatile).next().filter(|(_, it)| state.publication(it.id).is_none());
    begin.map(|(at, _)| at).into_iter().chain(volatile.commits.unfit.as_ref().map(|(_, until)| *until)).min()
}

pub(crate) fn decide_timer(state: &State, volatile: &mut Volatile, now: Timestamp) -> Decision {
    volatile.commits.unfit.take_if(|(_, until)| *until <= now);
    let new = queue(state, volatile)
        .take(BATCH)
        .filter(|(at, it)| *at <= now && state.publication(it.id).is_none());
    Decision::done(new.map(|(_, it)| CommitEvent::CommitRequested { snapshot: it.id }))
}

pub(crate) fn follow(volatile: &mut Volatile, at: Timestamp, event: &Event) {
    use CommitEvent::{SnapshotCommitted, SnapshotWithdrawn};
    // A file that has gone may have pointed into the repository.
    if let Event::Commit(SnapshotCommitted { .. } | SnapshotWithdrawn { .. })
    | Event::Host(HostEvent::LayersUnlinked { .. }) = event
    {
        volatile.commits.sweeps.poke(at);
    }
}
