//! Deadlines: a running sandbox's, a paused one's retention, and the end of an orphan.

use super::{kill, pause, restart};
use crate::{
    Decided, Decision, EndReason, Millis, OnTimeout, OpId, Owner, PauseCause, Phase, Retry, Sandbox,
    SandboxEvent, SandboxId, Seconds, State, Timestamp, Volatile,
};

pub(crate) fn decide_timeout(state: &State, sandbox: SandboxId, deadline: Timestamp) -> Decided {
    state.staying(sandbox)?;
    Ok(Decision::done([SandboxEvent::TimeoutSet { sandbox, deadline }]))
}

pub(crate) fn decide_retention(state: &State, sandbox: SandboxId, retention: Option<Seconds>) -> Decided {
    state.settled(sandbox)?;
    Ok(Decision::done([SandboxEvent::RetentionSet { sandbox, retention }]))
}

/// Whether the work that a hidden sandbox was made for is over. None outlasts the node that began it.
fn is_orphan(volatile: &Volatile, sandbox: &Sandbox) -> bool {
    match sandbox.owner {
        Owner::Client => false,
        Owner::Build(build) => !volatile.builds.has(build) || !volatile.hidden.contains(&sandbox.id),
        Owner::Base(_) | Owner::Flush => !volatile.hidden.contains(&sandbox.id),
    }
}

/// An operation under way finishes first.
pub(crate) fn due(volatile: &Volatile, sandbox: &Sandbox, now: Timestamp) -> Option<Timestamp> {
    let deadline = match sandbox.phase {
        Phase::Running | Phase::Paused if is_orphan(volatile, sandbox) => return Some(Timestamp::AT_ONCE),
        Phase::Paused if sandbox.until_restart => {
            return (!volatile.is_stopping).then_some(Timestamp::AT_ONCE);
        }
        Phase::Running if sandbox.deferred_ttl.is_none() => {
            sandbox.backoff.map_or(sandbox.deadline, |it| it.until)
        }
        _ => sandbox.kept_until()?,
    };
    Some(volatile.reprieve.map_or(deadline, |it| it.end(now).max(deadline)))
}

pub(crate) fn decide(state: &State, volatile: &Volatile, id: SandboxId, op: OpId) -> Decided {
    let sandbox = state.settled(id)?;
    match (&sandbox.phase, sandbox.spec.on_timeout) {
        _ if is_orphan(volatile, sandbox) => kill::decide(state, id, op, EndReason::Requested),
        (Phase::Paused, _) if sandbox.until_restart => restart::decide(state, volatile, sandbox, op),
        (Phase::Running, OnTimeout::Pause) => {
            pause::decide(state, id, op, PauseCause::Expired, sandbox.spec.expires_to_disk)
        }
        _ => kill::decide(state, id, op, EndReason::Expired),
    }
}

impl Sandbox {
    /// When a paused sandbox's retention runs out.
    pub fn kept_until(&self) -> Option<Timestamp> {
        Some(self.paused_at.filter(|_| self.phase == Phase::Paused)? + self.spec.retention?)
    }

    /// When it was paused, or else at `now`.
    pub(crate) fn time_left(&self, now: Timestamp) -> Millis {
        Millis(self.deadline.0.saturating_sub(self.paused_at.unwrap_or(now).0))
    }

    pub(crate) fn set_retention(&mut self, retention: Option<Seconds>, now: Timestamp) {
        self.spec.retention = retention;
        // Counting from the pause could delete it the moment that its client asks to keep it.
        if self.phase == Phase::Paused {
            self.paused_at = Some(now);
        }
    }

    pub(crate) fn set_deadline(&mut self, deadline: Timestamp) {
        self.deadline = deadline;
        self.deferred_ttl = None;
        self.backoff = None;
    }

    pub(crate) fn back_off(&mut self, now: Timestamp) {
        if self.deadline <= now && self.spec.on_timeout == OnTimeout::Pause {
            self.backoff = Some(Retry::COSTLY.back_off(self.backoff, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn retention_counts_from_the_pause_or_from_its_own_change() {
        let mut world = World::new();
        world.spec.retention = Some(Seconds(1000));
        let (sandbox, paused_at) = (world.create_paused(), world.now);
        assert_eq!(world.sandbox(sandbox).kept_until(), Some(paused_at + Seconds(1000)));
        world.tick(paused_at + Seconds(900));
        world.finish(SandboxCommand::SetRetention { sandbox, retention: Some(Seconds(100)) });
        world.tick(paused_at + Seconds(999));
        assert!(world.state.sandbox(sandbox).is_some());
        world.tick(paused_at + Seconds(1000));
        assert!(matches!(
            world.journal.last().unwrap().event,
            Event::Sandbox(SandboxEvent::Killed { reason: EndReason::Expired, .. })
        ));
    }

    #[test]
    fn expiry_pauses_or_kills_at_the_deadline_and_not_before() {
        let mut world = World::new();
        let pausing = world.create();
        world.spec.on_timeout = OnTimeout::Kill;
        let killing = world.create();
        let deadline = world.now + TTL;
        world.tick(Timestamp(deadline.0 - 1));
        assert_eq!(world.next_due(), Some(deadline));
        world.tick(deadline);
        world.settle();
        assert_eq!(world.sandbox(pausing).phase, Phase::Paused);
        assert!(world.state.sandbox(killing).is_none());
        assert_eq!(world.next_due(), None);
    }

    #[test]
    fn hidden_sandbox_is_no_clients_and_ends_with_its_owner_or_its_node() {
        let mut world = World::new();
        let (own, build) = (world.create(), world.start_build("app"));
        let hidden = [Owner::Build(build), Owner::Flush, Owner::Base(2.into())].map(|owner| {
            world.owner = owner;
            world.create()
        });
        let kill = SandboxCommand::Kill { sandbox: hidden[1], op: world.id() };
        assert_eq!(world.ask(kill).unwrap_err(), Refusal::NoSandbox(hidden[1]));
        let left = |world: &mut World| {
            world.tick(world.now);
            world.settle();
            Vec::from_iter(world.state.sandboxes().map(|it| it.id))
        };
        assert_eq!(left(&mut world).len(), 4);
        world.finish(BuildCommand::Fail { build, step: None, message: String::new() });
        assert_eq!(left(&mut world), [own, hidden[1], hidden[2]]);
        world.restart();
        assert_eq!(left(&mut world), [own]);
    }

    #[test]
    fn failing_expiry_is_retried_ever_more_slowly() {
        let mut world = World::new();
        let sandbox = world.create();
        for wait in [1, 2, 4, 8, 16, 32, 64, 64] {
            world.tick(world.next_due().unwrap());
            world.fail(sandbox);
            assert_eq!(world.next_due(), Some(world.now + Seconds(wait)));
        }
    }

    #[test]
    fn timeout_can_be_shortened_but_not_set_while_paused() {
        let mut world = World::new();
        let (running, paused) = (world.create(), world.create_paused());
        world.finish(SandboxCommand::SetTimeout { sandbox: running, ttl: Seconds(0) });
        assert_eq!(world.next_due(), Some(world.now));
        let refusal = world.submit(SandboxCommand::SetTimeout { sandbox: paused, ttl: TTL }).unwrap_err();
        assert_eq!(refusal, Refusal::Paused(paused));
    }
}
