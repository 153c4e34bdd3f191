//! A fork over several nodes: the children that go elsewhere are born held, and then moved.
//!
//! Such a child's slot is settled by its new owner's confirmation, or by the failure of its move.

use super::{Afterwards, Destination};
use crate::{
    Child, Decision, Event, OpId, Phase, Refusal, SandboxId, State, Timestamp, reducer::Finished,
    sandbox::fork,
};

/// Adds the moves to the decision that begins a fork, right after its request.
pub(crate) fn decide(mut fork: Decision, moves: Vec<(SandboxId, Destination)>) -> Result<Decision, Refusal> {
    let Some(&Event::ForkRequested { sandbox, op, ref children, .. }) = fork.events.first() else {
        return Err(Refusal::BadIds);
    };
    if !moves.iter().all(|(child, _)| children.contains(child)) {
        return Err(Refusal::BadIds);
    }
    if !moves.is_empty() {
        fork.events.insert(1, Event::SpreadRequested { sandbox, op, moves });
    }
    Ok(fork)
}

/// Keeps a new child from starting here, if it is to start elsewhere.
pub(crate) fn hold(state: &mut State, child: SandboxId) {
    if state.move_of(child).is_some() {
        state.update(child, |child| {
            if let Phase::Creating { op, ttl } = child.phase {
                (child.phase, child.vm) = (Phase::Moving { op, afterwards: Afterwards::Start(ttl) }, None);
            }
        });
    }
}

/// Whether the sandbox is on its way to another node, and its fork waits to hear of it.
pub(crate) fn is_child(state: &State, id: SandboxId) -> bool {
    let slots = state.move_of(id).and_then(|it| state.stored.forks.get(&it.op));
    slots.is_some_and(|slots| slots.contains(&Child::Starting(id)))
}

pub(crate) fn decide_overdue(state: &State, sandbox: SandboxId) -> Option<Event> {
    let op = state.move_of(sandbox).filter(|it| it.departure.is_some() && is_child(state, sandbox))?.op;
    Some(Event::MoveOverdue { sandbox, op })
}

/// A released child exists, and will start when its node hears of it. So its slot names it.
pub(crate) fn overdue(state: &mut State, at: Timestamp, id: SandboxId, op: OpId) -> Finished {
    let summary = state.departure(id)?.1.summary();
    fork::child_settled(state, at, op, id, Child::Started(summary))
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn each_slot_is_a_sandbox_or_an_error_and_a_repeat_gets_the_same() {
        let mut world = World::new();
        let sandbox = world.create();
        let key = Some(Idempotency { key: "k".into(), fingerprint: [1; 32] });
        let (op, away, spread) = world.spread_command(sandbox, &["b"; 4], key.clone());
        world.submit(spread).unwrap();
        world.settle();
        assert!(away.iter().all(|child| world.sandbox(*child).vm.is_none()));
        world.finish(Command::Abandon { sandbox: away[0], op, failure: failure() });
        for &sandbox in &away[1..] {
            world.finish(Command::Release { sandbox, op });
        }
        world.finish(Command::Confirmed { sandbox: away[1], op, failure: None });
        world.finish(Command::Confirmed { sandbox: away[2], op, failure: Some(failure()) });
        world.finish(Command::Overdue { sandbox: away[3] });

        let answer = world.outcomes.pop().unwrap();
        let Outcome::Forked(slots) = &answer else { panic!("{answer:?}") };
        let started: Vec<_> = slots.iter().map(|slot| matches!(slot, Child::Started(_))).collect();
        assert_eq!(started, [true, false, true, false, true]);
        assert_eq!((world.state.sandboxes().count(), world.state.moves().count()), (2, 1));
        let again = world.spread_command(sandbox, &["c"], key).2;
        assert_eq!(world.finish(again), answer);
    }

    #[test]
    fn failed_capture_leaves_no_move() {
        let mut world = World::new();
        let sandbox = world.create();
        let (op, _, spread) = world.spread_command(sandbox, &["b"], None);
        world.submit(spread).unwrap();
        world.fail(sandbox);
        assert_eq!(world.outcomes.pop(), Some(Outcome::Failed(failure())));
        world.finish(Command::Cleared { op });
    }
}
