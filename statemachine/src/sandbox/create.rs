//! Create: `Creating`, then `Running` or ended.

use crate::{
    Child, EndReason, Failure, Finished, Image, OpId, Outcome, Owner, Phase, Refusal, Sandbox, SandboxEvent,
    SandboxId, Seconds, Source, Spec, State, Template, Timestamp, sandbox::fork,
};

/// The template of a sandbox that may be created, or else its image.
pub(crate) fn decide(
    state: &State,
    sandbox: SandboxId,
    source: Source,
) -> Result<(Option<Template>, Option<Box<Image>>), Refusal> {
    if state.sandbox(sandbox).is_some() {
        return Err(Refusal::BadIds);
    }
    Ok(match source {
        Source::Snapshot(id) => {
            let snapshot = state.snapshot(id).ok_or(Refusal::NoSnapshot(id))?;
            (Some(Template { id, name: snapshot.name.clone() }), None)
        }
        Source::Image(image) if image.layers().any(|layer| state.stored.garbage.contains(&layer)) => {
            return Err(Refusal::BadIds);
        }
        Source::Image(image) => (None, Some(Box::new(image))),
    })
}

pub(crate) fn failed(sandbox: SandboxId, op: OpId, failure: Failure) -> SandboxEvent {
    SandboxEvent::StartFailed { sandbox, op, reason: EndReason::StartFailed, failure }
}

/// Where a new sandbox comes from. Without an image, it is the template's.
pub(crate) struct Origin {
    pub(crate) template: Option<Template>,
    pub(crate) image: Option<Image>,
    pub(crate) owner: Owner,
}

pub(crate) fn requested(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    origin: Origin,
    spec: &Spec,
    ttl: Seconds,
) -> Finished {
    let Origin { template, image, owner } = origin;
    // A fork's child has a template, but starts from an image that the template does not hold.
    let saved = template.is_some() && image.is_some();
    let checkpoint = image.or_else(|| Some(state.snapshot(template.as_ref()?.id)?.image.clone()))?;
    let mut spec = spec.clone();
    if spec.context.is_none() && !saved {
        spec.context = template.as_ref().and_then(|template| state.snapshot(template.id)?.context.clone());
    }
    state.insert_sandbox(Sandbox {
        phase: Phase::Creating { op, ttl },
        deadline: at + ttl,
        vm: Some(id.first_vm()),
        saved,
        owner,
        ..without_vm(id, at, template, spec, checkpoint)
    });
    None
}

pub(crate) fn without_vm(
    id: SandboxId,
    created_at: Timestamp,
    template: Option<Template>,
    spec: Spec,
    checkpoint: Image,
) -> Sandbox {
    Sandbox {
        id,
        owner: Owner::Client,
        phase: Phase::Paused,
        template,
        spec,
        created_at,
        deadline: created_at,
        vm: None,
        checkpoint,
        saved: false,
        loose: Vec::new(),
        capture_full: false,
        deferred_ttl: None,
        backoff: None,
        paused_at: None,
        pinned: Vec::new(),
        disk_only: false,
        incidents: Default::default(),
        until_restart: false,
        asleep: false,
        idle: None,
        last_sleep: None,
    }
}

pub(crate) fn started(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    deadline: Timestamp,
) -> Finished {
    let Phase::Creating { ttl, .. } = state.sandbox(id)?.phase else { return None };
    let summary = state.update(id, |sandbox| sandbox.run_until(deadline))?;
    if state.stored.forks.contains_key(&op) {
        state.update(id, |child| child.deferred_ttl = Some(ttl));
        return fork::child_settled(state, at, op, id, Child::Started(summary));
    }
    Some((op, Outcome::Started(summary)))
}

pub(crate) fn start_failed(
    state: &mut State,
    at: Timestamp,
    id: SandboxId,
    op: OpId,
    failure: &Failure,
) -> Finished {
    state.remove_sandbox(id)?;
    if state.stored.forks.contains_key(&op) {
        return fork::child_settled(state, at, op, id, Child::Failed(failure.clone()));
    }
    Some((op, Outcome::Failed(failure.clone())))
}

#[cfg(test)]
mod tests {
    use crate::{testing::*, *};

    #[test]
    fn lifetime_counts_from_the_start_and_not_from_the_request() {
        let mut world = World::new();
        let (sandbox, create) = world.create_command(None);
        world.submit(create).unwrap();
        world.now = world.now + Seconds(7);
        world.settle();
        assert_eq!(world.sandbox(sandbox).deadline, world.now + TTL);
    }

    #[test]
    fn failed_start_ends_the_sandbox_and_leaves_the_template() {
        let mut world = World::new();
        let before = world.state.clone();
        let (sandbox, create) = world.create_command(None);
        world.submit(create).unwrap();
        world.fail(sandbox);
        assert_eq!(world.state, before);
        assert_eq!(world.outcomes.pop(), Some(Outcome::Failed(failure())));
    }
}
