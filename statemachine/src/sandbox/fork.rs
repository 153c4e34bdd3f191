//! Fork: one checkpoint, then children that start from it independently.

use std::collections::BTreeSet;

use crate::{
    Child, Destination, Event, Finished, MoveEvent, OpId, Outcome, Phase, Refusal, SandboxEvent, SandboxId,
    State, Timestamp, VmmStamp, mobility::spread, sandbox::create,
};

/// What follows the request at once: a parent that is paused or asleep need not be captured.
pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    op: OpId,
    children: &[SandboxId],
    moves: &[(SandboxId, Destination)],
    allow_paused: bool,
) -> Result<Option<SandboxEvent>, Refusal> {
    let parent =
        if allow_paused { state.settled(sandbox)? } else { state.running(sandbox)? }.keeping_time()?;
    let mut new = BTreeSet::new();
    let are_new = children.iter().all(|&child| new.insert(child) && state.sandbox(child).is_none());
    if children.is_empty() || !are_new || !moves.iter().all(|(child, _)| new.remove(child)) {
        return Err(Refusal::BadIds);
    }
    Ok((!parent.has_guest()).then(|| SandboxEvent::Forked {
        sandbox,
        op,
        children: children.into(),
        vmm: None,
    }))
}

pub(crate) fn forked(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    vmm: Option<&VmmStamp>,
) -> Finished {
    let Phase::Forking { children, ttl, .. } = state.sandbox(id)?.phase.clone() else { return None };
    let parent = state.update(id, |parent| {
        parent.phase = if parent.vm.is_some() { Phase::Running } else { Phase::Paused };
        vmm.into_iter().for_each(|vmm| parent.advance_checkpoint(op, vmm));
        parent.clone()
    })?;
    for &child in &children {
        let origin = create::Origin {
            template: parent.template.clone(),
            image: Some(parent.checkpoint.clone()),
            owner: parent.owner,
        };
        create::requested(state, at, child, op, origin, &parent.spec, ttl);
        spread::hold(state, child);
    }
    state.stored.forks.insert(op, children.into_iter().map(Child::Starting).collect());
    None
}

/// Notes one child's result. The last one finishes the fork, and the children's lifetimes begin.
pub(crate) fn child_settled(
    state: &mut State,
    at: Timestamp,
    op: OpId,
    id: SandboxId,
    result: Child,
) -> Finished {
    let children = state.stored.forks.get_mut(&op)?;
    *children.iter_mut().find(|child| child.starting() == Some(id))? = result;
    if children.iter().any(|child| child.starting().is_some()) {
        return None;
    }
    let children = state.stored.forks.remove(&op)?;
    for child in &children {
        let Child::Started(child) = child else { continue };
        state.update(child.id, |child| child.deferred_ttl.map(|ttl| child.set_deadline(at + ttl)));
    }
    Some((op, Outcome::Forked(children)))
}

/// The children whose lifetimes begin if `event` settles the last of their fork's slots.
pub(crate) fn siblings_at_stake(state: &State, event: &Event) -> impl Iterator<Item = SandboxId> {
    let slots = match event {
        Event::Sandbox(SandboxEvent::Started { op, .. } | SandboxEvent::StartFailed { op, .. })
        | Event::Move(MoveEvent::MoveConfirmed { op, .. } | MoveEvent::MoveOverdue { op, .. }) => {
            state.stored.forks.get(op)
        }
        _ => None,
    };
    let last = slots.filter(|slots| slots.iter().filter_map(Child::starting).nth(1).is_none());
    last.into_iter()
        .flatten()
        .filter_map(|slot| if let Child::Started(it) = slot { Some(it.id) } else { None })
}

impl Child {
    pub(crate) fn starting(&self) -> Option<SandboxId> {
        if let Self::Starting(id) = self { Some(*id) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn no_child_expires_before_the_fork_is_answered() {
        let mut world = World::new();
        let parent = world.create_paused();
        let (children, fork) = world.fork_command(parent, true);
        world.submit(fork).unwrap();
        world.succeed(children[0]);
        world.tick(world.now + TTL + TTL);
        world.settle();
        for child in children.into_iter().map(|id| world.sandbox(id)) {
            assert_eq!((&child.phase, child.deadline), (&Phase::Running, world.now + TTL));
        }
    }

    #[test]
    fn one_failed_child_spares_its_sibling_and_its_parent() {
        let mut world = World::new();
        let parent = world.create();
        let deadline = world.sandbox(parent).deadline;
        let (children, fork) = world.fork_command(parent, false);
        world.submit(fork).unwrap();
        world.succeed(parent);
        world.fail(children[0]);
        world.settle();
        let survivor = world.sandbox(children[1]).summary();
        let expected = Outcome::Forked(vec![Child::Failed(failure()), Child::Started(survivor)]);
        assert_eq!(world.outcomes.pop(), Some(expected));
        assert_eq!(
            (&world.sandbox(parent).phase, world.sandbox(parent).deadline),
            (&Phase::Running, deadline)
        );
    }

    #[test]
    fn paused_parent_is_forked_only_on_request_and_stays_paused() {
        let mut world = World::new();
        let parent = world.create_paused();
        let before = world.sandbox(parent).clone();
        let (_, strict) = world.fork_command(parent, false);
        assert_eq!(world.submit(strict).unwrap_err(), Refusal::Paused(parent));
        let (children, fork) = world.fork_command(parent, true);
        world.finish(fork);
        assert_eq!(*world.sandbox(parent), before);
        world.kill(parent);
        assert_eq!(world.sandbox(children[0]).checkpoint, before.checkpoint);
        assert!(before.checkpoint.layers().all(|layer| world.state.needs(layer)));
    }
}
