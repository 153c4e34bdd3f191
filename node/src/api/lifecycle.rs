//! Connect, pause, fork, deadlines, retention and kill.

use std::time::Duration;

use aenv_protocol::api::{
    Connected, ForkResult, NewForks, NewRetention, NewTimeout, PauseOptions, Refresh, ResumeOptions, Sandbox,
    UNRESPONSIVE, unsupported,
};
use aenv_statemachine::{
    Child, Destination, Idempotency, Outcome, PauseCause, Refusal, SandboxCommand, SandboxId, Seconds,
};

use super::*;

/// E2B's default on its versioned create, and on connect.
pub(super) const USUAL_TIMEOUT: u32 = 300;

const HEALTH_PATIENCE: Duration = Duration::from_secs(5);

pub(super) type Forked = Json<Vec<ForkResult>, 201>;
/// The children that start on other nodes.
type Moves = Vec<(SandboxId, Destination)>;

pub(super) fn running(caller: &Caller, outcome: Outcome) -> Result<Connected> {
    let (resumed, summary) = match outcome {
        Outcome::Failed(failure) => return Err(failed(failure)),
        Outcome::Started(summary) => (true, summary),
        Outcome::Running(summary) => (false, summary),
        other => return Err(render::unexpected(&other)),
    };
    Ok(Connected { resumed, sandbox: render::reachable(caller, summary, false) })
}

/// The new lifetime. The size can only be the one that the sandbox has.
fn resumed_ttl(caller: &Caller, id: SandboxId, body: &ResumeOptions, default: u32) -> Result<Seconds> {
    let machine = caller.view.read(id, |it| it.checkpoint.machine).ok_or_else(|| ApiError::no_sandbox(id))?;
    if body.cpu_count.is_some_and(|it| it.0 != i64::from(machine.vcpus)) {
        return Err(unsupported("cpuCount"));
    } else if body.memory_mb.is_some_and(|it| it.0 != i64::from(machine.memory_mib)) {
        return Err(unsupported("memoryMB"));
    }
    caller.limits.timeout(body.timeout.map(|it| it.0), default, 0)
}

pub(super) async fn connect(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<ResumeOptions>,
) -> Result<Connected> {
    let ttl = resumed_ttl(&caller, sandbox, &body, USUAL_TIMEOUT)?;
    let (op, disk_only) = (caller.op, body.memory == Some(false));
    match caller.try_submit(SandboxCommand::Connect { sandbox, op, ttl, disk_only }).await {
        Err(EngineError::Refused(ending @ Refusal::Killing(_))) => Err(ApiError::conflict(ending)),
        outcome => running(&caller, outcome?),
    }
}

pub(super) async fn resume(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<ResumeOptions>,
) -> Result<Json<Sandbox, 201>> {
    let ttl = resumed_ttl(&caller, sandbox, &body, caller.limits.short_timeout)?;
    let (op, disk_only) = (caller.op, body.memory == Some(false));
    let outcome = caller.submit(SandboxCommand::Resume { sandbox, op, ttl, disk_only }).await?;
    Ok(Json(running(&caller, outcome)?.sandbox))
}

pub(super) async fn pause(
    caller: Caller,
    executor: Part<Executor>,
    Id(sandbox): Id,
    Body(body): Body<PauseOptions>,
) -> Result<Empty> {
    if body.require_healthy_guest == Some(true) && is_silent(&caller.view, &executor, sandbox).await {
        return Err(ApiError::unavailable(format!(
            "the agent of sandbox {sandbox} did not answer within {HEALTH_PATIENCE:?}, so it was not paused: \
             pause it without requireHealthyGuest, and connect with memory: false"
        ))
        .coded(UNRESPONSIVE));
    }
    let (op, cause, disk_only) = (caller.op, PauseCause::Requested, body.memory == Some(false));
    caller.submit(SandboxCommand::Pause { sandbox, op, cause, disk_only }).await.map(|_| Empty)
}

/// Whether the sandbox runs, and its agent does not answer.
async fn is_silent(view: &View, executor: &Executor, id: SandboxId) -> bool {
    view.until(id, |it, _| it.phase.op().is_none()).await;
    let Some(vm) = view.running_vm(executor, id) else { return false };
    // If we have stopped the guest meanwhile, the agent is not to blame.
    !vm.is_healthy(HEALTH_PATIENCE).await
        && view.running_vm(executor, id).is_some_and(|it| !it.was_held_within(HEALTH_PATIENCE))
}

/// Keeps a running sandbox alive for at least `duration`.
pub(super) async fn refresh(caller: Caller, Id(sandbox): Id, Body(body): Body<Refresh>) -> Result<Empty> {
    let duration = body.duration.unwrap_or_default().0;
    let ttl = caller.limits.timeout(None, duration.max(caller.limits.short_timeout), 0)?;
    while_running(&caller, SandboxCommand::Refresh { sandbox, ttl }).await
}

pub(super) async fn set_retention(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<NewRetention>,
) -> Result<Empty> {
    let retention = body.paused_retention_seconds.map(|it| Seconds(it.0));
    caller.submit(SandboxCommand::SetRetention { sandbox, retention }).await.map(|_| Empty)
}

pub(super) async fn set_timeout(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<NewTimeout>,
) -> Result<Empty> {
    // Here alone, E2B shortens a lifetime that is too long instead of refusing it.
    let ttl = caller.limits.timeout(Some(body.timeout.min(caller.limits.longest_timeout.into())), 0, 0)?;
    while_running(&caller, SandboxCommand::SetTimeout { sandbox, ttl }).await
}

/// To these routes, a paused sandbox is not there.
async fn while_running(caller: &Caller, command: SandboxCommand) -> Result<Empty> {
    match caller.try_submit(command).await {
        Err(EngineError::Refused(gone @ Refusal::Paused(_))) => Err(ApiError::not_found(gone)),
        result => result.map(|_| Empty).map_err(ApiError::from),
    }
}

pub(super) async fn kill(caller: Caller, Id(sandbox): Id) -> Result<Empty> {
    caller.submit(SandboxCommand::Kill { sandbox, op: caller.op }).await.map(|_| Empty)
}

/// A client's fork, checked.
pub(super) struct Fork {
    sandbox: SandboxId,
    pub(super) children: Vec<SandboxId>,
    pub(super) ttl: Seconds,
    key: Option<Idempotency>,
    /// Whether the parent's ports, and so its children's, need a token.
    is_private: bool,
}

impl Fork {
    pub(super) fn of(caller: &Caller, sandbox: SandboxId, request: &Keyed<NewForks>) -> Result<Self> {
        let NewForks { count, timeout } = request.body()?;
        Ok(Self {
            sandbox,
            children: (0..count.map_or(1, |it| it.0)).map(|_| new_id()).collect(),
            ttl: caller.limits.timeout(timeout.map(|it| it.0), caller.limits.short_timeout, 1)?,
            key: caller.idempotency(request),
            is_private: render::is_private(caller, sandbox),
        })
    }

    pub(super) async fn submit(
        &self,
        caller: &Caller,
        moves: Moves,
        allow_paused: bool,
    ) -> Result<Vec<Child>> {
        let (sandbox, children, ttl, key) = (self.sandbox, self.children.clone(), self.ttl, self.key.clone());
        let command =
            SandboxCommand::Fork { sandbox, op: caller.op, children, moves, ttl, allow_paused, key };
        match caller.submit(command).await? {
            Outcome::Forked(slots) => Ok(slots),
            other => Err(render::unexpected(&other)),
        }
    }

    pub(super) fn results(&self, caller: &Caller, slots: Vec<Child>) -> Forked {
        let error = |error: ApiError| ForkResult::Error(error.into());
        let result = |slot| match slot {
            Child::Started(it) => ForkResult::Sandbox(render::reachable(caller, it, self.is_private).into()),
            Child::Failed(failure) => error(failed(failure)),
            Child::Starting(id) => error(ApiError::internal(format!("sandbox {id} is still starting"))),
        };
        Json(slots.into_iter().map(result).collect())
    }
}

pub(super) async fn fork<const ALLOW_PAUSED: bool>(
    caller: Caller,
    Id(sandbox): Id,
    request: Keyed<NewForks>,
) -> Result<Forked> {
    let fork = Fork::of(&caller, sandbox, &request)?;
    Ok(fork.results(&caller, fork.submit(&caller, Vec::new(), ALLOW_PAUSED).await?))
}
