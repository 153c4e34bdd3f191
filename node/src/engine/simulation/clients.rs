//! Simulated clients, which remember what they were told and hold the node to it.

use std::collections::{BTreeMap, BTreeSet};

use aenv_statemachine::{
    Actor, Child, Command, Idempotency, OnTimeout, Outcome, PauseCause, SandboxId, Seconds, SnapshotId,
    Source, Spec, State,
};
use fastrand::Rng;

use super::host::Host;
use crate::engine::{EngineError, Reply, Request};

/// Above this many sandboxes or snapshots, clients mostly delete.
const CROWD: usize = 5;

pub(super) type Ticket = u32;

#[derive(Default)]
pub(super) struct Clients {
    tickets: Ticket,
    unanswered: BTreeMap<Ticket, Command>,
    /// Keyed requests that can be sent again, as after a lost answer.
    repeatable: Vec<Command>,
    first_answers: BTreeMap<String, Outcome>,
    /// The attempt, of all that were sent with a key, that took effect.
    effective: BTreeMap<String, Ticket>,
    /// For each ID that an attempt would bring into being, its key and the attempt.
    proposed: BTreeMap<String, (String, Ticket)>,
    promised: BTreeSet<SandboxId>,
    /// Sandboxes that may end: a kill was sent, expiry kills them, or their VM was destroyed.
    excused: BTreeSet<SandboxId>,
    killed: BTreeSet<SandboxId>,
    snapshots: BTreeSet<SnapshotId>,
    deleting: BTreeSet<SnapshotId>,
}

fn key_of(command: &Command) -> Option<&str> {
    let (Command::Create { key, .. } | Command::Snapshot { key, .. } | Command::Fork { key, .. }) = command
    else {
        return None;
    };
    key.as_ref().map(|key| key.key.as_str())
}

impl Clients {
    pub(super) fn ask(&mut self, random: &mut Rng, state: &State, host: &mut Host) -> Request<Ticket> {
        self.tickets += 1;
        let mut command = self.choose(random, state);
        let key = key_of(&command).map(String::from);
        // Like a node's API, each attempt draws new IDs.
        let mut new_id = || {
            let id = random.u128(..);
            self.proposed.extend(key.clone().map(|key| (format!("{id:032x}"), (key, self.tickets))));
            id
        };
        match &mut command {
            Command::Create { sandbox, op, .. } => (*sandbox, *op) = (new_id().into(), new_id().into()),
            Command::Snapshot { op, .. } => *op = new_id().into(),
            Command::Fork { op, children, .. } => {
                (*op, *children) = (new_id().into(), vec![new_id().into(), new_id().into()])
            }
            Command::Kill { sandbox, .. } => self.excuse([*sandbox]),
            Command::Rewind { sandbox, .. } => host.allow_rewind(*sandbox),
            Command::DeleteSnapshots { snapshots } => self.deleting.extend(snapshots.iter()),
            _ => {}
        }
        self.repeatable.extend(key.map(|_| command.clone()));
        self.unanswered.insert(self.tickets, command.clone());
        Request { command, actor: Actor::Node, caller: Some(self.tickets) }
    }

    fn choose(&self, random: &mut Rng, state: &State) -> Command {
        let sandboxes: Vec<_> = state.sandboxes().map(|sandbox| sandbox.id).collect();
        let snapshots: Vec<_> = state.snapshots().collect();
        let sandbox = random.choice(&sandboxes).copied().unwrap_or(0.into());
        let snapshot = random.choice(&snapshots);
        let (op, ttl) = (random.u128(..).into(), Seconds(random.u32(1..120)));
        let key = random.bool().then(|| Idempotency { key: self.tickets.to_string(), fingerprint: [0; 32] });
        match (random.u8(..16), snapshot) {
            (0..5, _) if sandboxes.len() > CROWD => Command::Kill { sandbox, op },
            (0..2, _) => {
                let source =
                    snapshot.map_or(Source::Image(Host::blank_image()), |it| Source::Snapshot(it.id));
                let mut spec = Spec::default();
                spec.on_timeout = if random.u8(..4) == 0 { OnTimeout::Kill } else { OnTimeout::Pause };
                Command::Create { sandbox, op, source, spec, ttl, key }
            }
            (2, _) => Command::Fork { sandbox, op, children: Vec::new(), ttl, allow_paused: true, key },
            (3..5, _) if !self.repeatable.is_empty() => {
                random.choice(self.repeatable.iter().rev().take(3)).unwrap().clone()
            }
            (5..7, Some(it)) if snapshots.len() > CROWD => {
                Command::DeleteSnapshots { snapshots: vec![it.id] }
            }
            (5..7, _) => Command::Snapshot { sandbox, op, name: None, key },
            (7, Some(it)) if random.bool() => Command::Rewind { sandbox: it.source, op, snapshot: it.id },
            (8, _) => Command::SetTimeout { sandbox, ttl },
            (9..12, _) => Command::Pause { sandbox, op, cause: PauseCause::Requested },
            _ => Command::Connect { sandbox, op, ttl },
        }
    }

    pub(super) fn answer(&mut self, ticket: Ticket, reply: Reply) {
        let command = self.unanswered.remove(&ticket).expect("a request was answered twice");
        let first = key_of(&command).and_then(|key| self.first_answers.get(key));
        let outcome = match reply {
            Ok(outcome) => outcome,
            Err(EngineError::Refused(_)) => return assert_eq!(first, None, "a repeated request was refused"),
            Err(_) => return,
        };
        assert!(first.is_none_or(|first| *first == outcome), "a repeated request got another answer");
        self.first_answers.extend(key_of(&command).map(|key| (key.into(), outcome.clone())));
        match (command, outcome) {
            (_, Outcome::Started(sandbox)) => self.promised.extend([sandbox.id]),
            (_, Outcome::Snapshot(id, _)) => self.snapshots.extend([id]),
            (_, Outcome::Forked(children)) => {
                self.promised.extend(children.iter().filter_map(|child| match child {
                    Child::Started(child) => Some(child.id),
                    _ => None,
                }))
            }
            (Command::Kill { sandbox, .. }, _) => self.killed.extend([sandbox]),
            _ => {}
        }
    }

    pub(super) fn excuse(&mut self, sandboxes: impl IntoIterator<Item = SandboxId>) {
        self.excused.extend(sandboxes);
    }

    pub(super) fn check(&mut self, state: &State) {
        self.excuse(state.sandboxes().filter(|it| it.spec.on_timeout == OnTimeout::Kill).map(|it| it.id));
        self.promised.retain(|id| !self.excused.contains(id));
        self.snapshots.retain(|id| !self.deleting.contains(id));
        assert!(self.promised.iter().all(|id| state.sandbox(*id).is_some()), "a sandbox is lost");
        assert!(self.snapshots.iter().all(|id| state.snapshot(*id).is_some()), "a snapshot is lost");
        assert!(state.sandboxes().all(|it| !self.killed.contains(&it.id)), "a killed sandbox is back");
        let existing = state
            .sandboxes()
            .map(|it| it.id.to_string())
            .chain(state.snapshots().map(|it| it.id.to_string()));
        for (key, attempt) in existing.filter_map(|id| self.proposed.remove(&id)) {
            assert_eq!(
                *self.effective.entry(key).or_insert(attempt),
                attempt,
                "a keyed request happened twice"
            );
        }
    }

    pub(super) fn disconnect(&mut self) {
        self.unanswered.clear();
    }

    pub(super) fn assert_all_answered(&self) {
        assert!(self.unanswered.is_empty(), "a request was never answered");
    }
}
