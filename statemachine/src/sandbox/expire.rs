//! Deadlines. The timer only says what time it is; who expires is decided here.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{
    Decision, EndReason, Event, OnTimeout, OpId, PauseCause, Phase, Refusal, Sandbox, SandboxId, Seconds,
    State, Timestamp,
};

const LONGEST_BACKOFF: Seconds = Seconds(64);

/// The wait before an overdue sandbox whose capture failed is paused again.
#[derive(Archive, Serialize, Deserialize, serde::Serialize, Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backoff {
    wait: Seconds,
    until: Timestamp,
}

pub(crate) fn decide_timeout(
    state: &State,
    sandbox: SandboxId,
    deadline: Timestamp,
) -> Result<Decision, Refusal> {
    state.staying(sandbox)?;
    Ok(Decision::done([Event::TimeoutSet { sandbox, deadline }]))
}

pub(crate) fn decide_retention(
    state: &State,
    sandbox: SandboxId,
    retention: Option<Seconds>,
) -> Result<Decision, Refusal> {
    state.settled(sandbox)?;
    Ok(Decision::done([Event::RetentionSet { sandbox, retention }]))
}

pub(crate) fn decide_tick(state: &State, now: Timestamp, seed: OpId, action: OnTimeout) -> Decision {
    let due =
        state.index.due.iter().take_while(|(at, _)| *at <= now).filter_map(|(_, id)| state.sandbox(*id));
    let mut events = Vec::new();
    for (n, due) in due.filter(|due| due.expiry_action() == action).enumerate() {
        let (sandbox, op, reason) = (due.id, seed.nth(n), EndReason::Expired);
        match action {
            OnTimeout::Pause => {
                events.push(Event::PauseRequested { sandbox, op, cause: PauseCause::Expired });
                events.extend(due.spec.expires_to_disk.then_some(Event::MemoryWaived { sandbox, op }));
            }
            OnTimeout::Kill => {
                events.push(Event::KillRequested { sandbox, op, reason, detail: None });
                events.extend(due.vm.is_none().then(|| super::kill::ending(due, op, reason, None)));
            }
        }
    }
    Decision::done(events)
}

impl Sandbox {
    /// When a paused sandbox's retention runs out.
    pub fn kept_until(&self) -> Option<Timestamp> {
        Some(self.paused_at.filter(|_| self.phase == Phase::Paused)? + self.spec.retention?)
    }

    /// Its entry in the index of expiries. An operation under way finishes first.
    pub(crate) fn due(&self) -> Option<(Timestamp, SandboxId)> {
        let at = self.backoff.map_or(self.deadline, |backoff| backoff.until);
        let running = (self.phase == Phase::Running && self.deferred_ttl.is_none()).then_some(at);
        Some((running.or_else(|| self.kept_until())?, self.id))
    }

    fn expiry_action(&self) -> OnTimeout {
        if self.phase == Phase::Paused { OnTimeout::Kill } else { self.spec.on_timeout }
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
            let doubled = self.backoff.map_or(1, |backoff| backoff.wait.0.saturating_mul(2));
            let wait = Seconds(doubled).min(LONGEST_BACKOFF);
            self.backoff = Some(Backoff { wait, until: now + wait });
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
        world.finish(crate::Command::SetRetention { sandbox, retention: Some(Seconds(100)) });
        world.tick(paused_at + Seconds(999));
        assert!(world.state.sandbox(sandbox).is_some());
        world.tick(paused_at + Seconds(1000));
        assert!(matches!(
            world.journal.last().unwrap().event,
            Event::Killed { reason: EndReason::Expired, .. }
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
        assert_eq!(world.state.next_due(), Some(deadline));
        world.tick(deadline);
        world.settle();
        assert_eq!(world.sandbox(pausing).phase, Phase::Paused);
        assert!(world.state.sandbox(killing).is_none());
        assert_eq!(world.state.next_due(), None);
    }

    #[test]
    fn failing_expiry_is_retried_ever_more_slowly() {
        let mut world = World::new();
        let sandbox = world.create();
        for wait in [1, 2, 4, 8, 16, 32, 64, 64] {
            world.tick(world.state.next_due().unwrap());
            world.fail(sandbox);
            assert_eq!(world.state.next_due(), Some(world.now + Seconds(wait)));
        }
    }

    #[test]
    fn timeout_can_be_shortened_but_not_set_while_paused() {
        let mut world = World::new();
        let (running, paused) = (world.create(), world.create_paused());
        world.finish(Command::SetTimeout { sandbox: running, ttl: Seconds(0) });
        assert_eq!(world.state.next_due(), Some(world.now));
        let refusal = world.submit(Command::SetTimeout { sandbox: paused, ttl: TTL }).unwrap_err();
        assert_eq!(refusal, Refusal::Paused(paused));
    }
}
