//! Creating a sandbox from a template or an image, and the options that every create has.

use std::{collections::BTreeMap, time::Duration};

use aenv_protocol::rest::{NewSandbox, Other};
use aenv_statemachine::{
    Machine, OnTimeout, Outcome, Owner, Refusal, SandboxCommand, Seconds, Snapshot, SnapshotId, Source, Spec,
    is_inspects,
};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Api, ApiError, egress, ingress,
    input::{Body, Caller, check_image_name, refuse_others, resized, take},
    lifecycle::{USUAL_TIMEOUT, happens_anyway, running, take_retention},
    on_demand,
    reference::{Reference, is_image, resolve},
    storage::locate,
    templates::inspect,
    unsupported::refuse_features,
};
use crate::{
    base,
    build::Basis,
    engine::EngineError,
    secrets::{Environment, new_id},
};

const LARGEST_METADATA: usize = 64 << 10;
const LARGEST_ENVIRONMENT: usize = 128 << 10;
/// How long a create waits for the first build of `base`. The SDKs give up after a minute.
const BASE_PATIENCE: Duration = Duration::from_secs(45);

pub(super) async fn v1(caller: Caller, Body(body): Body<NewSandbox>) -> Result<Response, ApiError> {
    let ttl = caller.timeout(body.timeout, caller.short_timeout(), 1)?;
    create(&caller, &body, ttl, body.secure.unwrap_or(false)).await
}

pub(super) async fn v2(caller: Caller, Body(body): Body<NewSandbox>) -> Result<Response, ApiError> {
    if body.secure == Some(false) {
        return Err(ApiError::invalid("a sandbox from /v2/sandboxes is always secure"));
    }
    create(&caller, &body, caller.timeout(body.timeout, USUAL_TIMEOUT, 1)?, true).await
}

async fn create(
    caller: &Caller,
    body: &NewSandbox,
    ttl: Seconds,
    secure: bool,
) -> Result<Response, ApiError> {
    let api = &caller.api;
    refuse_features(&body.other)?;
    let key = caller.idempotency(body)?;
    let spec = |machine, env| spec(caller, body, Given { ttl, secure, machine, env });
    loop {
        // A repeated request gets its first answer, even if its template has since been deleted.
        let (template, spec) = if key.as_ref().is_some_and(|key| api.engine.state().knows_key(&key.key)) {
            (SnapshotId::from(0), Spec::default())
        } else {
            let template =
                template(caller, body, |machine| spec(machine, Environment::new()).map(drop)).await?;
            let env = api.secrets.unseal(template.env.as_ref()).map_err(ApiError::internal)?;
            (template.id, spec(template.image.machine, env)?)
        };
        let (source, key) = (Source::Snapshot(template), key.clone());
        let reservation = api.executor.reserve(template);
        let create = SandboxCommand::Create {
            sandbox: reservation.sandbox,
            op: new_id(),
            owner: Owner::Client,
            source,
            spec,
            ttl,
            key,
        };
        let outcome = caller.try_submit(create).await;
        // A repeated key may have been answered with the first request's sandbox.
        let is_unused = outcome.is_err() || api.engine.state().sandbox(reservation.sandbox).is_none();
        api.executor.settle(reservation, is_unused);
        match outcome {
            // The name has just moved to a newer snapshot, or is gone. The state now says which.
            Err(EngineError::Refused(Refusal::NoSnapshot(_))) => {}
            outcome => return created(caller, outcome?),
        }
    }
}

/// The template that the body names, or one that is made of the image or to the size that it names.
/// `check` can refuse the request before anything is made.
async fn template(
    caller: &Caller,
    body: &NewSandbox,
    check: impl Fn(Machine) -> Result<(), ApiError>,
) -> Result<Snapshot, ApiError> {
    let (api, text) = (&caller.api, &body.template_id);
    let mut other = body.other.clone();
    let (vcpus, memory_mib) = (take(&mut other, "cpuCount")?, take(&mut other, "memoryMB")?);
    let (basis, machine) = if is_image(text) {
        check_image_name(text)?;
        (Basis::Image(text.clone()), resized(api.machine, vcpus, memory_mib)?)
    } else {
        let template = named(api, text).await?;
        let machine = resized(template.image.machine, vcpus, memory_mib)?;
        if machine == template.image.machine {
            return Ok(template);
        }
        (Basis::Template(Box::new(template)), machine)
    };
    check(machine)?;
    await_base(api).await?;
    named(api, &on_demand::template(caller, basis, machine).await?.to_string()).await
}

async fn named(api: &Api, text: &str) -> Result<Snapshot, ApiError> {
    match text.parse::<Reference>().ok().and_then(|it| it.name()) {
        Some(called) if called.name == base::NAME => await_base(api).await?,
        Some(called) if is_inspects(&called.name) => inspect::await_build(api, &called.name, text).await?,
        _ => {}
    }
    let located = locate(api, text).await?;
    let state = api.engine.state();
    // A rebuild may have replaced the one that was located.
    let found = resolve(&state, &located).or_else(|_| resolve(&state, text));
    found.cloned().map_err(|error| {
        ApiError::not_found(format!(
            "{}. A name without a registry is a template's: name an image in full, as in docker.io/library/python:3",
            error.body().message
        ))
    })
}

async fn await_base(api: &Api) -> Result<(), ApiError> {
    let _ = tokio::time::timeout(BASE_PATIENCE, api.ready.clone().wait_for(Result::is_ok)).await;
    api.ready.borrow().clone().map_err(ApiError::not_ready)
}

/// The answer to any kind of create.
pub(super) fn created(caller: &Caller, outcome: Outcome) -> Result<Response, ApiError> {
    let answer = running(caller, outcome);
    caller.api.instance.count_create(answer.is_ok());
    let (status, reply) = answer?;
    Ok((status, [("x-agentenv-sandbox-id", reply.sandbox.sandbox_id.clone())], reply).into_response())
}

/// What the route, and the template or image, have settled.
pub(super) struct Given {
    pub(super) ttl: Seconds,
    pub(super) secure: bool,
    pub(super) machine: Machine,
    /// The variables that the body's are laid over.
    pub(super) env: Environment,
}

/// Checks every option in the body but `templateID`, `timeout` and `secure`.
pub(super) fn spec(caller: &Caller, body: &NewSandbox, given: Given) -> Result<Spec, ApiError> {
    let Given { ttl, secure, machine, mut env } = given;
    let mut other = body.other.clone();
    let mut spec = Spec::default();
    spec.secure = secure;
    spec.offline = other.get("allow_internet_access") == Some(&Value::Bool(false));
    let mut network = match other.remove("network") {
        None | Some(Value::Null) => Other::new(),
        Some(Value::Object(fields)) => fields.into_iter().collect(),
        Some(_) => return Err(ApiError::invalid("network must be an object")),
    };
    refuse_features(&network)?;
    spec.egress = egress::take(&caller.api, &mut network, spec.offline)?;
    spec.ingress = ingress::take(&mut network)?;
    if spec.ingress.private && !secure {
        return Err(ApiError::invalid(
            "allowPublicTraffic: false needs secure: true, or the agent would be open",
        ));
    }
    refuse_others(&network, |_, _| false)?;
    // The rest is the SDK's: it runs the template's MCP gateway with these servers.
    take::<Other>(&mut other, "mcp")?;
    take_lifecycle(caller, &mut spec, &mut other, body.auto_pause, ttl)?;
    refuse_others(&other, |name, value| happens_anyway(name, value, Some(machine)))?;

    spec.metadata = body.metadata.clone().unwrap_or_default();
    at_most("metadata", &spec.metadata, LARGEST_METADATA)?;
    env.extend(body.env_vars.clone().unwrap_or_default());
    check_environment(&env)?;
    spec.env = caller.api.secrets.seal(&env);
    Ok(spec)
}

/// Settles what happens at the sandbox's deadline, and after a pause.
fn take_lifecycle(
    caller: &Caller,
    spec: &mut Spec,
    other: &mut Other,
    auto_pause: Option<bool>,
    ttl: Seconds,
) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct AutoResume {
        enabled: bool,
    }
    let settings = &caller.api.settings.orchestrator;
    let auto_pause = auto_pause.unwrap_or(settings.default_auto_pause);
    let auto_resume = take(other, "autoResume")?.is_some_and(|AutoResume { enabled }| enabled);
    spec.on_timeout = if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill };
    spec.expires_to_disk = take(other, "autoPauseMemory")? == Some(false);
    if spec.expires_to_disk && !auto_pause {
        return Err(ApiError::invalid("autoPauseMemory: false needs autoPause: true"));
    }
    if spec.expires_to_disk && auto_resume {
        let reason = "traffic never resumes a sandbox that was paused without its memory";
        return Err(ApiError::invalid(format!("autoPauseMemory: false cannot go with autoResume: {reason}")));
    }
    spec.auto_resume = auto_resume.then(|| {
        Seconds(
            ttl.0.max(settings.auto_resume_min_sandbox_timeout_secs).min(settings.max_sandbox_timeout_secs),
        )
    });
    spec.retention = take_retention(other)?;
    Ok(())
}

fn at_most(what: &str, pairs: &BTreeMap<String, String>, limit: usize) -> Result<(), ApiError> {
    // Each pair costs a little even when it is empty.
    if pairs.iter().map(|(key, value)| key.len() + value.len() + 16).sum::<usize>() > limit {
        return Err(ApiError::invalid(format!("{what} is larger than {} KiB", limit >> 10)));
    }
    Ok(())
}

pub(super) fn check_environment(env: &BTreeMap<String, String>) -> Result<(), ApiError> {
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
