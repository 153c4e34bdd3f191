//! The reducer of a node that is running: the state, and what the node knows besides until it ends.

use std::{any::Any, collections::BTreeSet, mem, sync::Arc};

use crate::{
    Actor, Answer, Backoff, Command, Decision, Event, Lane, Millis, Phase, Policy, Record, Refusal,
    SandboxEvent, SandboxId, State, Timestamp, apply, build, commit, host, mobility, sandbox::fork,
};

const REPRIEVE: Millis = Millis(1000);

/// An executor's own value, which the reducer keeps for it and never looks into.
pub type Opaque = Arc<dyn Any + Send + Sync>;

/// What is not journalled: settings, the host's readings, and how far work has got that a crash
/// would only begin again. Rules change it directly. [`apply`] cannot reach it, so no replay
/// depends on it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Volatile {
    pub(crate) policy: Policy,
    pub(crate) host: host::Readings,
    pub(crate) turns: host::Turns,
    pub(crate) upkeep: host::Upkeep,
    pub(crate) packing: crate::packing::Schedule,
    pub(crate) is_stopping: bool,
    /// While this lasts, no deadline of a sandbox is applied.
    pub(crate) reprieve: Option<Backoff>,
    /// The sandboxes that this run has made for itself. Any other that is not a client's is an orphan.
    pub(crate) hidden: BTreeSet<SandboxId>,
    pub(crate) builds: build::Queue,
    pub(crate) commits: commit::Progress,
    pub(crate) moves: mobility::Progress,
    /// The lanes whose step or timer may have changed.
    pub(crate) touched: BTreeSet<Lane>,
}

/// A running node's state. It reads as a [`State`].
#[derive(Clone, Debug, derive_more::Deref)]
pub struct Live {
    #[deref]
    pub(crate) state: State,
    pub(crate) volatile: Volatile,
}

impl Live {
    /// Goes on from a replayed state. Every lane is then touched, so recovery is the normal path.
    pub fn new(state: State, policy: Policy, now: Timestamp) -> Self {
        let (moves, turns) = (mobility::Progress::of(&state, now), host::Turns::of(&state, now));
        let mut live = Self { state, volatile: Volatile { policy, moves, turns, ..Volatile::default() } };
        live.state.sandboxes().for_each(|it| live.volatile.measure_chains(&live.state, it.id));
        live.touch_all();
        live
    }

    /// Gives the calls that have waited for this node a moment in which to renew their sandboxes.
    pub fn reprieve(&mut self, now: Timestamp) {
        self.volatile.reprieve = Some(Backoff { wait: REPRIEVE, until: now + REPRIEVE });
    }

    /// Decides a command at time `now`, and applies its records, which must then be journalled
    /// together before anyone is answered. A refusal journals nothing.
    pub fn decide(
        &mut self,
        now: Timestamp,
        actor: &Actor,
        command: Command,
    ) -> Result<(Vec<Record>, Answer), Refusal> {
        let (state, volatile) = (&self.state, &mut self.volatile);
        let was_stopping = volatile.is_stopping;
        let Decision { mut events, answer } = match command {
            Command::Sandbox(it) => it.decide(state, now, actor),
            Command::Snapshot(it) => it.decide(state, now),
            Command::Commit(it) => it.decide(state, volatile, now),
            Command::Build(it) => it.decide(state, volatile, now, actor),
            Command::Move(it) => it.decide(state, volatile, now),
            Command::Host(it) => it.decide(state, volatile, now),
            Command::Pack(it) => it.decide(state, volatile, now),
            Command::Timer { lane, seed } => self.decide_timer(now, lane, seed),
        }
        .inspect_err(|refusal| {
            if let Refusal::Busy(sandbox) = *refusal
                && self.state.sandbox(sandbox).is_some_and(|it| it.phase == Phase::Running)
            {
                // No operation holds it, so it is its guest that is needed.
                self.volatile.want(&self.state, sandbox);
            }
        })?;
        if actor.is_client() {
            self.admit(&events)?;
        }
        mobility::fail_interrupted(&self.state, &mut events);
        crate::packing::request(&self.state, &self.volatile, &mut events);
        if self.volatile.is_stopping != was_stopping {
            self.touch_all();
        }
        let records = events.into_iter().map(|event| {
            let record = Record { at: now, actor: actor.clone(), owner: self.owner_of(&event), event };
            self.volatile.follow(&self.state, &record);
            let applied = apply(&mut self.state, &record);
            assert!(applied.is_ok(), "a rule decided an impossible event: {record:?}");
            record.event.sandboxes().for_each(|id| self.volatile.measure_chains(&self.state, id));
            record
        });
        Ok((records.collect(), answer))
    }

    /// Brings a copy up to `ahead`. `apply_records` must apply the records that were decided there since.
    pub fn catch_up(&mut self, ahead: &Self, apply_records: impl FnOnce(&mut State)) {
        apply_records(&mut self.state);
        self.volatile.clone_from(&ahead.volatile);
    }

    /// The lanes whose step or timer may have changed since the last call.
    pub fn take_touched(&mut self) -> BTreeSet<Lane> {
        let mut touched = mem::take(&mut self.volatile.touched);
        touched.extend(Lane::CHEAP);
        touched
    }

    fn touch_all(&mut self) {
        let mut all = self.lanes().collect();
        self.volatile.touched.append(&mut all);
    }
}

impl Volatile {
    /// Takes note of a record that is about to be applied to `state`.
    fn follow(&mut self, state: &State, Record { at, owner, event, .. }: &Record) {
        self.touched.extend(event.sandboxes().map(Lane::Sandbox));
        match event {
            Event::Sandbox(SandboxEvent::CreateRequested { sandbox, .. }) if !owner.is_client() => {
                self.hidden.insert(*sandbox);
            }
            Event::Sandbox(
                SandboxEvent::Killed { sandbox, .. } | SandboxEvent::StartFailed { sandbox, .. },
            ) => {
                self.hidden.remove(sandbox);
            }
            _ => {}
        }
        self.touched.extend(fork::siblings_at_stake(state, event).map(Lane::Sandbox));
        self.upkeep.eviction.poke(*at);
        self.turns.follow(state, *at, event);
        build::follow(self, *at, event);
        commit::follow(self, *at, event);
        mobility::follow(state, self, *at, event);
    }
}
