//! Connect, pause, fork, set-timeout and kill.

use aenv_protocol::rest::{self, ForkResult, Lifetime, NewForks, Other};
use aenv_statemachine::{Child, Command, Machine, Outcome, PauseCause, Refusal, SandboxId, Seconds};
use axum::Json;
use http::StatusCode;
use serde_json::{Value, json};

use super::{
    ApiError,
    input::{Body, Caller, Id, no_sandbox, refuse_others, within},
    render,
};
use crate::{engine::EngineError, secrets::new_id};

/// E2B's default on its unversioned create and resume, and on fork.
pub(super) const SHORT_TIMEOUT: u32 = 15;
pub(super) const USUAL_TIMEOUT: u32 = 300;
const MOST_FORKS: u32 = 100;

pub(super) type Answered<T> = Result<(StatusCode, Json<T>), ApiError>;

/// Whether an option of E2B's that aenv lacks has the value that asks for nothing.
pub(super) fn happens_anyway(name: &str, value: &Value, machine: Option<Machine>) -> bool {
    match name {
        "memory" | "autoPauseMemory" => *value == true,
        "requireHealthyGuest" => *value == false,
        "autoResume" => *value == json!({ "enabled": false }),
        "allow_internet_access" => value.is_boolean(),
        "volumeMounts" => *value == json!([]),
        "cpuCount" => machine.is_some_and(|machine| *value == machine.vcpus),
        "memoryMB" => machine.is_some_and(|machine| *value == machine.memory_mib),
        _ => false,
    }
}

/// Refuses all options but those in `known`, and those too unless they ask for nothing.
pub(super) fn only(known: &[&str], other: &Other, machine: Option<Machine>) -> Result<(), ApiError> {
    refuse_others(other, |name, value| known.contains(&name) && happens_anyway(name, value, machine))
}

pub(super) fn running(caller: &Caller, outcome: Outcome) -> Answered<rest::Sandbox> {
    let (status, summary) = match outcome {
        Outcome::Failed(failure) => return Err(failure.into()),
        Outcome::Started(summary) => (StatusCode::CREATED, summary),
        Outcome::Running(summary) => (StatusCode::OK, summary),
        other => return Err(render::unexpected(&other)),
    };
    Ok((status, Json(render::sandbox(summary, Some(&caller.api.secrets)))))
}

fn lifetime(caller: &Caller, sandbox: SandboxId, body: &Lifetime, default: u32) -> Result<Seconds, ApiError> {
    let machine =
        caller.api.engine.state().sandbox(sandbox).ok_or_else(|| no_sandbox(sandbox))?.checkpoint.machine;
    only(&["memory", "cpuCount", "memoryMB"], &body.other, Some(machine))?;
    caller.timeout(body.timeout, default, 0)
}

pub(super) async fn connect(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<Lifetime>,
) -> Answered<rest::Sandbox> {
    let ttl = lifetime(&caller, sandbox, &body, USUAL_TIMEOUT)?;
    match caller.try_submit(Command::Connect { sandbox, op: new_id(), ttl }).await {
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
) -> Answered<rest::Sandbox> {
    let ttl = lifetime(&caller, sandbox, &body, SHORT_TIMEOUT)?;
    running(&caller, caller.submit(Command::Resume { sandbox, op: new_id(), ttl }).await?)
}

pub(super) async fn pause(
    caller: Caller,
    Id(sandbox): Id,
    Body(body): Body<Other>,
) -> Result<StatusCode, ApiError> {
    only(&["memory", "requireHealthyGuest"], &body, None)?;
    caller.submit(Command::Pause { sandbox, op: new_id(), cause: PauseCause::Requested }).await?;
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
    match caller.try_submit(Command::SetTimeout { sandbox, ttl }).await {
        Err(EngineError::Refused(gone @ Refusal::Paused(_))) => Err(ApiError::not_found(gone)),
        result => result.map(|_| StatusCode::NO_CONTENT).map_err(ApiError::from),
    }
}

pub(super) async fn kill(caller: Caller, Id(sandbox): Id) -> Result<StatusCode, ApiError> {
    caller.submit(Command::Kill { sandbox, op: new_id() }).await?;
    Ok(StatusCode::NO_CONTENT)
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

async fn fork(
    caller: &Caller,
    sandbox: SandboxId,
    body: &NewForks,
    allow_paused: bool,
) -> Answered<Vec<ForkResult>> {
    only(&[], &body.other, None)?;
    let children = (0..within("count", body.count.unwrap_or(1), 1..=MOST_FORKS)?).map(|_| new_id()).collect();
    let (ttl, key) = (caller.timeout(body.timeout, SHORT_TIMEOUT, 1)?, caller.idempotency(body)?);
    let children =
        match caller.submit(Command::Fork { sandbox, op: new_id(), children, ttl, allow_paused, key }).await?
        {
            Outcome::Forked(children) => children,
            other => return Err(render::unexpected(&other)),
        };
    let results = children.into_iter().map(|child| match child {
        Child::Started(summary) => ForkResult::Sandbox(render::sandbox(summary, Some(&caller.api.secrets))),
        Child::Failed(failure) => ForkResult::Error(ApiError::from(failure).body()),
        Child::Starting(id) => {
            ForkResult::Error(ApiError::internal(format!("sandbox {id} is still starting")).body())
        }
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}
