//! Create, connect, pause, fork, set-timeout and kill.

use std::{collections::BTreeMap, time::Duration};

use aenv_protocol::rest::{self, ForkResult, Lifetime, NewForks, NewSandbox, Other};
use aenv_statemachine::{
    Child, Command, Idempotency, Machine, OnTimeout, Outcome, PauseCause, Refusal, SandboxId, Seconds,
    SnapshotId, Source, Spec,
};
use axum::Json;
use http::StatusCode;
use serde_json::{Value, json};

use super::{
    ApiError,
    input::{Body, Caller, Id, no_sandbox, refuse_others, within},
    reference::{Reference, resolve},
    render,
};
use crate::{base, engine::EngineError, secrets::new_id};

/// E2B's default on its unversioned create and resume, and on fork.
const SHORT_TIMEOUT: u32 = 15;
const USUAL_TIMEOUT: u32 = 300;
const MOST_FORKS: u32 = 100;
const LARGEST_METADATA: usize = 64 << 10;
const LARGEST_ENVIRONMENT: usize = 128 << 10;
/// How long a create waits for the first build of `base`. The SDKs give up after a minute.
const BASE_PATIENCE: Duration = Duration::from_secs(45);

type Answered<T> = Result<(StatusCode, Json<T>), ApiError>;

pub(super) async fn create_v1(caller: Caller, Body(body): Body<NewSandbox>) -> Answered<rest::Sandbox> {
    let ttl = caller.timeout(body.timeout, SHORT_TIMEOUT, 1)?;
    create(&caller, &body, ttl, body.secure.unwrap_or(false)).await
}

pub(super) async fn create_v2(caller: Caller, Body(body): Body<NewSandbox>) -> Answered<rest::Sandbox> {
    if body.secure == Some(false) {
        return Err(ApiError::invalid("a sandbox from /v2/sandboxes is always secure"));
    }
    create(&caller, &body, caller.timeout(body.timeout, USUAL_TIMEOUT, 1)?, true).await
}

async fn create(caller: &Caller, body: &NewSandbox, ttl: Seconds, secure: bool) -> Answered<rest::Sandbox> {
    let api = &caller.api;
    let key = caller.idempotency(body)?;
    let mut spec = Spec::default();
    spec.secure = secure;
    spec.offline = body.other.get("allow_internet_access") == Some(&Value::Bool(false));
    spec.metadata = body.metadata.clone().unwrap_or_default();
    at_most("metadata", &spec.metadata, LARGEST_METADATA)?;
    let auto_pause = body.auto_pause.unwrap_or(api.limits.default_auto_pause);
    spec.on_timeout = if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill };

    if body
        .template_id
        .parse::<Reference>()
        .ok()
        .and_then(|it| it.name())
        .is_some_and(|it| it.name == base::NAME)
    {
        let mut ready = api.ready.clone();
        let _ = tokio::time::timeout(BASE_PATIENCE, ready.wait_for(Result::is_ok)).await;
        api.ready.borrow().clone().map_err(ApiError::not_ready)?;
    }
    loop {
        let source = Source::Snapshot(template(caller, body, key.as_ref(), &mut spec)?);
        let (spec, key) = (spec.clone(), key.clone());
        match caller
            .try_submit(Command::Create { sandbox: new_id(), op: new_id(), source, spec, ttl, key })
            .await
        {
            // The name has just moved to a newer snapshot, or is gone. The state now says which.
            Err(EngineError::Refused(Refusal::NoSnapshot(_))) => {}
            outcome => return running(caller, outcome?),
        }
    }
}

/// Finds the template, checks the options against it, and gives `spec` its environment.
fn template(
    caller: &Caller,
    body: &NewSandbox,
    key: Option<&Idempotency>,
    spec: &mut Spec,
) -> Result<SnapshotId, ApiError> {
    let (state, secrets) = (caller.api.engine.state(), &caller.api.secrets);
    // A repeated request gets its first answer, even if its template has since been deleted.
    if key.is_some_and(|key| state.knows_key(&key.key)) {
        return Ok(SnapshotId::from(0));
    }
    let template = resolve(&state, &body.template_id)?;
    refuse_others(&body.other, |name, value| happens_anyway(name, value, Some(template.image.machine)))?;
    let mut env = secrets.unseal(template.env.as_ref()).map_err(ApiError::internal)?;
    env.extend(body.env_vars.clone().unwrap_or_default());
    check_environment(&env)?;
    spec.env = secrets.seal(&env);
    Ok(template.id)
}

/// Whether an option of E2B's that aenv lacks has the value that asks for nothing.
fn happens_anyway(name: &str, value: &Value, machine: Option<Machine>) -> bool {
    match name {
        "memory" | "autoPauseMemory" => *value == true,
        "requireHealthyGuest" => *value == false,
        "autoResume" => *value == json!({ "enabled": false }),
        "allow_internet_access" => value.is_boolean(),
        "network" => *value == json!({}),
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

fn at_most(what: &str, pairs: &BTreeMap<String, String>, limit: usize) -> Result<(), ApiError> {
    // Each pair costs a little even when it is empty.
    if pairs.iter().map(|(key, value)| key.len() + value.len() + 16).sum::<usize>() > limit {
        return Err(ApiError::invalid(format!("{what} is larger than {} KiB", limit >> 10)));
    }
    Ok(())
}

fn check_environment(env: &BTreeMap<String, String>) -> Result<(), ApiError> {
    at_most("envVars", env, LARGEST_ENVIRONMENT)?;
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => {
            Err(ApiError::invalid(format!("the variable {name:?} has an empty name, an = in it, or a NUL")))
        }
        None => Ok(()),
    }
}

fn running(caller: &Caller, outcome: Outcome) -> Answered<rest::Sandbox> {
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
    let ttl = caller.timeout(Some(asked.min(caller.api.limits.max_sandbox_timeout_secs.into())), 0, 0)?;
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
