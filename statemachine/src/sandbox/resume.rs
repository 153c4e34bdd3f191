//! Resume and connect. A resume that fails leaves the sandbox paused, as it was.

use crate::{
    Answer, Decided, Decision, Failure, Finished, OpId, Outcome, Phase, Refusal, Sandbox, SandboxEvent,
    SandboxId, Seconds, State, Summary, Timestamp,
};

pub(crate) fn decide(state: &State, sandbox: SandboxId, op: OpId, ttl: Seconds, disk_only: bool) -> Decided {
    if state.settled(sandbox)?.phase == Phase::Running {
        return Err(Refusal::Running(sandbox));
    }
    Ok(Decision::begin(op, [SandboxEvent::ResumeRequested { sandbox, op, ttl, disk_only }]))
}

/// This only ever extends a life.
pub(crate) fn decide_refresh(state: &State, sandbox: SandboxId, deadline: Timestamp) -> Decided {
    let current = state.staying(sandbox)?;
    let extended = (deadline > current.deadline).then_some(SandboxEvent::TimeoutSet { sandbox, deadline });
    Ok(Decision { answer: Answer::Now(Outcome::Running(current.summary())), ..Decision::done(extended) })
}

pub(crate) fn requested(
    state: &mut State,
    id: SandboxId,
    op: OpId,
    ttl: Seconds,
    disk_only: bool,
) -> Finished {
    state.amend(id, |sandbox| {
        sandbox.begin_resume(op, Some(ttl));
        sandbox.disk_only = disk_only;
    })
}

pub(crate) fn resumed(state: &mut State, id: SandboxId, op: OpId, deadline: Timestamp) -> Finished {
    let summary = state.update(id, |sandbox| sandbox.run_until(deadline))?;
    Some((op, Outcome::Started(summary)))
}

pub(crate) fn failed(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    failure: &Failure,
) -> Finished {
    state.update(id, |sandbox| {
        // After a rewind it had been running until now.
        if matches!(sandbox.phase, Phase::Resuming { ttl: None, .. }) {
            sandbox.paused_at = Some(at);
        }
        sandbox.lose_vm();
    })?;
    Some((op, Outcome::Failed(failure.clone())))
}

impl Sandbox {
    /// Whether it runs, and no operation under way will change that.
    pub fn stays_running(&self) -> bool {
        matches!(
            self.phase,
            Phase::Running
                | Phase::Snapshotting { .. }
                | Phase::Forking { .. }
                | Phase::Saving { .. }
                | Phase::Sleeping { .. }
                | Phase::Waking { .. }
        )
    }

    pub(crate) fn begin_resume(&mut self, op: OpId, ttl: Option<Seconds>) {
        self.phase = Phase::Resuming { op, ttl };
        (self.vm, self.until_restart, self.asleep, self.idle) = (Some(op.vm()), false, false, None);
        self.incidents.clear();
    }

    pub(crate) fn run_until(&mut self, deadline: Timestamp) -> Summary {
        if std::mem::take(&mut self.disk_only) {
            self.checkpoint.memory = None;
        }
        self.phase = Phase::Running;
        self.set_deadline(deadline);
        self.summary()
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn connect_extends_a_deadline_and_never_shortens_it() {
        let mut world = World::new();
        let sandbox = world.create();
        for (ttl, expected) in [(Seconds(1), TTL), (Seconds(900), Seconds(900))] {
            let op = world.id();
            assert!(matches!(
                world.finish(SandboxCommand::Connect { sandbox, op, ttl, disk_only: false }),
                Outcome::Running(_)
            ));
            assert_eq!(world.sandbox(sandbox).deadline, world.now + expected);
        }
    }

    #[test]
    fn refresh_that_meets_a_pause_does_not_undo_it() {
        let mut world = World::new();
        let sandbox = world.create();
        let refresh = SandboxCommand::Refresh { sandbox, ttl: Seconds(900) };
        world.finish(refresh.clone());
        assert_eq!(world.sandbox(sandbox).deadline, world.now + Seconds(900));
        world.begin_pause(sandbox);
        assert_eq!(world.submit(refresh.clone()).unwrap_err(), Refusal::Busy(sandbox));
        world.settle();
        assert_eq!(world.submit(refresh).unwrap_err(), Refusal::Paused(sandbox));
    }

    #[test]
    fn failed_resume_leaves_the_sandbox_paused() {
        let mut world = World::new();
        let sandbox = world.create_paused();
        let before = world.state.clone();
        let op = world.id();
        world.submit(SandboxCommand::Connect { sandbox, op, ttl: TTL, disk_only: false }).unwrap();
        world.fail(sandbox);
        assert_eq!(world.state, before);
    }
}
