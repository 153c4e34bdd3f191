//! Connect, pause, fork, deadlines, retention and kill.

use std::{ops::RangeInclusive, time::Duration};

use aenv_protocol::rest::{ErrorBody, Lifetime, NewForks, Other};
use aenv_statemachine::{
    Child, Idempotency, Machine, Outcome, PauseCause, Refusal, SandboxCommand, SandboxId, Seconds,
};
use axum::Json;
use http::StatusCode;
use serde::Serialize;
use serde_json::Value;

use super::{
    ApiError,
    input::{Body, Caller, Id, no_sandbox, refuse_others, take, within},
    render::{self, Reachable},
};
use crate::{engine::EngineError, secrets::new_id};

/// E2B's default on its unversioned create and resume, and on fork.
pub(super) const USUAL_TIMEOUT: u32 = 300;
const MOST_FORKS: u32 = 100;
const LONGEST_REFRESH: u32 = 3600;
const RETENTION_KEY: &str = "pausedRetentionSeconds";
/// From an hour to a hundred years.
const RETENTION: RangeInclusive<u32> = 3600..=36_525 * 24 * 3600;
const HEALTH_PATIENCE: Duration = Duration::from_secs(5);

pub(super) type Answered<T> = Result<(StatusCode, Json<T>), ApiError>;

/// Whether an option of E2B's that aenv lacks has the value that asks for nothing.
pub(super) fn happens_anyway(name: &str, value: &Value, machine: Option<Machine>) -> bool {
    match name {
        "memory" => *value == true,
        "allow_internet_access" => value.is_boolean(),
        "cpuCount" => machine.is_some_and(|machine| *value == machine.vcpus),
        "memoryMB" => machine.is_some_and(|machine| *value == machine.memory_mib),
        _ => false,
    }
}

/// Refuses all options but those in `known`, and those too unless they ask for nothing.
pub(super) fn only(known: &[&str], other: &Other, machine: Option<Machine>) -> Result<(), ApiError> {
    refuse_others(other, |name, value| known.contains(&name) && happens_anyway(name, value, machine))
}

pub(super) fn running(caller: &Caller, outcome: Outcome) -> Answered<Reachable> {
    let (status, summary) = match outcome {
        Outcome::Failed(failure) => return Err(failure.into()),
        Outcome::Started(summary) => (StatusCode::CREATED, summary),
        Outcome::Running(summary) => (StatusCode::OK, summary),
        other => return Err(render::unexpected(&other)),
    };
    Ok((status, Json(render::reachable(caller, summary))))
}

/// The new lifetime, and whether saved memory is to be restored.
fn revival(
    caller: &Caller,
    id: SandboxId,
    mut body: Lifetime,
    default: u32,
) -> Result<(Seconds, bool), ApiError> {
    let machine = caller.api.engine.state().sandbox(id).ok_or_else(|| no_sandbox(id))?.checkpoint.machine;
    let memory = take(&mut body.other, "memory")?.unwrap_or(true);
    only(&["cpuCount", "memoryMB"], &body.other, Some(machine))?;
    Ok((caller.timeout(body.timeout, default, 0)?, memory))
}

pub(super) async fn connect(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<Lifetime>,
) -> Answered<Reachable> {
    let ((ttl, memory), op) = (revival(&caller, sandbox, body, USUAL_TIMEOUT)?, new_id());
    match caller.try_submit(SandboxCommand::Connect { sandbox, op, ttl, disk_only: !memory }).await {
        Err(EngineError::Refused(ending @ Refusal::Killing(_))) => {
            Err(ApiError::new(StatusCode::CONFLICT, ending))
        }
        outcome => running(&caller, outcome?),
    }
}

pub(super) async fn resume(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<Lifetime>,
) -> Answered<Reachable> {
    let ((ttl, memory), op) = (revival(&caller, sandbox, body, caller.short_timeout())?, new_id());
    running(&caller, caller.submit(SandboxCommand::Resume { sandbox, op, ttl, disk_only: !memory }).await?)
}

pub(super) async fn pause(
    caller: Caller,
    Id(sandbox): Id,
    Body(mut body): Body<Other>,
) -> Result<StatusCode, ApiError> {
    let memory = take(&mut body, "memory")?.unwrap_or(true);
    let must_be_healthy = take(&mut body, "requireHealthyGuest")?.unwrap_or(false);
    only(&[], &body, None)?;
    if must_be_healthy && is_silent(&caller, sandbox).await {
        return Err(ApiError::unresponsive(format!(
            "the agent of sandbox {sandbox} did not answer within {HEALTH_PATIENCE:?}, so it was not paused: \
             pause it without requireHealthyGuest, and connect with memory: false"
        )));
    }
    let (op, cause) = (new_id(), PauseCause::Requested);
    caller.submit(SandboxCommand::Pause { sandbox, op, cause, disk_only: !memory }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Whether the sandbox runs, and its agent does not answer.
async fn is_silent(caller: &Caller, id: SandboxId) -> bool {
    caller
        .api
        .engine
        .until(|state| state.sandbox(id).is_none_or(|it| it.phase.op().is_none()).then_some(()))
        .await;
    let Some(vm) = caller.api.running_vm(id) else { return false };
    // If another operation has stopped the guest meanwhile, the agent is not to blame.
    !vm.is_healthy(HEALTH_PATIENCE).await && caller.api.running_vm(id).is_some()
}

/// Keeps a running sandbox alive for at least `duration`.
pub(super) async fn refresh(
    caller: Caller,
    Id(sandbox): Id,
    Body(mut body): Body<Other>,
) -> Result<StatusCode, ApiError> {
    let duration = within("duration", take(&mut body, "duration")?.unwrap_or(0), 0..=LONGEST_REFRESH)?;
    only(&[], &body, None)?;
    let ttl = caller.timeout(None, duration.max(caller.short_timeout()), 0)?;
    while_running(&caller, SandboxCommand::Refresh { sandbox, ttl }).await
}

pub(super) fn take_retention(other: &mut Other) -> Result<Option<Seconds>, ApiError> {
    take(other, RETENTION_KEY)?
        .map(|seconds| within(RETENTION_KEY, seconds, RETENTION).map(Seconds))
        .transpose()
}

pub(super) async fn set_retention(
    caller: Caller,
    Id(sandbox): Id,
    Body(mut body): Body<Other>,
) -> Result<StatusCode, ApiError> {
    if !body.contains_key(RETENTION_KEY) {
        return Err(ApiError::invalid(format!("the body has no {RETENTION_KEY}: null keeps it for ever")));
    }
    let retention = take_retention(&mut body)?;
    only(&[], &body, None)?;
    caller.submit(SandboxCommand::SetRetention { sandbox, retention }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn set_timeout(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<Lifetime>,
) -> Result<StatusCode, ApiError> {
    only(&[], &body.other, None)?;
    let asked = body.timeout.ok_or_else(|| ApiError::invalid("the body has no timeout"))?;
    // Here alone, E2B shortens a lifetime that is too long instead of refusing it.
    let ttl = caller.timeout(
        Some(asked.min(caller.api.settings.orchestrator.max_sandbox_timeout_secs.into())),
        0,
        0,
    )?;
    while_running(&caller, SandboxCommand::SetTimeout { sandbox, ttl }).await
}

/// To these routes, a paused sandbox is not there.
async fn while_running(caller: &Caller, command: SandboxCommand) -> Result<StatusCode, ApiError> {
    match caller.try_submit(command).await {
        Err(EngineError::Refused(gone @ Refusal::Paused(_))) => Err(ApiError::not_found(gone)),
        result => result.map(|_| StatusCode::NO_CONTENT).map_err(ApiError::from),
    }
}

pub(super) async fn kill(caller: Caller, Id(sandbox): Id) -> Result<StatusCode, ApiError> {
    caller.submit(SandboxCommand::Kill { sandbox, op: new_id() }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// One slot of the answer to a fork.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum ForkResult {
    Sandbox(Reachable),
    Error(ErrorBody),
}

pub(super) async fn fork_running(
    caller: Caller,
    Id(id): Id,
    Body(body): Body<NewForks>,
) -> Answered<Vec<ForkResult>> {
    fork(&caller, id, &body, false).await
}

pub(super) async fn fork_any(
    caller: Caller,
    Id(id): Id,
    Body(body): Body<NewForks>,
) -> Answered<Vec<ForkResult>> {
    fork(&caller, id, &body, true).await
}

/// A client's fork, checked.
pub(super) struct Fork {
    pub(super) children: Vec<SandboxId>,
    pub(super) ttl: Seconds,
    pub(super) key: Option<Idempotency>,
    /// Whether the parent's ports, and so its children's, need a token.
    pub(super) is_private: bool,
}

impl Fork {
    pub(super) fn of(caller: &Caller, parent: SandboxId, body: &NewForks) -> Result<Self, ApiError> {
        only(&[], &body.other, None)?;
        Ok(Self {
            children: (0..within("count", body.count.unwrap_or(1), 1..=MOST_FORKS)?)
                .map(|_| new_id())
                .collect(),
            ttl: caller.timeout(body.timeout, caller.short_timeout(), 1)?,
            key: caller.idempotency(body)?,
            is_private: render::is_private(caller, parent),
        })
    }
}

async fn fork(
    caller: &Caller,
    sandbox: SandboxId,
    body: &NewForks,
    allow_paused: bool,
) -> Answered<Vec<ForkResult>> {
    let Fork { children, ttl, key, is_private } = Fork::of(caller, sandbox, body)?;
    match caller
        .submit(SandboxCommand::Fork {
            sandbox,
            op: new_id(),
            children,
            moves: Vec::new(),
            ttl,
            allow_paused,
            key,
        })
        .await?
    {
        Outcome::Forked(children) => Ok(fork_results(caller, children, is_private)),
        other => Err(render::unexpected(&other)),
    }
}

pub(super) fn fork_results(
    caller: &Caller,
    children: Vec<Child>,
    is_private: bool,
) -> (StatusCode, Json<Vec<ForkResult>>) {
    let results = children.into_iter().map(|child| match child {
        Child::Started(summary) => {
            // A repeated request may come after the parent's end.
            let is_private = is_private || render::is_private(caller, summary.id);
            ForkResult::Sandbox(render::reachable_anywhere(caller, summary, is_private))
        }
        Child::Failed(failure) => ForkResult::Error(ApiError::from(failure).body()),
        Child::Starting(id) => {
            ForkResult::Error(ApiError::internal(format!("sandbox {id} is still starting")).body())
        }
    });
    (StatusCode::CREATED, Json(results.collect()))
}
