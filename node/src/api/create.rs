//! Creating a sandbox from a template or an image, and the options that every create has.

use std::collections::BTreeMap;

use aenv_protocol::api::{Created, NewSandbox, SandboxOptions, reference::is_image};
use aenv_statemachine::{
    NetworkPolicy, OnTimeout, Outcome, Refusal, SandboxCommand, Seconds, Snapshot, SnapshotId, Source, Spec,
};
use http::HeaderMap;

use super::{
    lifecycle::{USUAL_TIMEOUT, running},
    nodes::Instance,
    on_demand::OnDemand,
    *,
};
use crate::{build::Basis, variables::Variables};

const LARGEST_METADATA: usize = 64 << 10;
const LARGEST_ENVIRONMENT: usize = 128 << 10;

pub(super) struct Creator {
    settings: Arc<Settings>,
    executor: Arc<Executor>,
    templates: Arc<OnDemand>,
    instance: Arc<Instance>,
}

pub(super) async fn v1(
    caller: Caller,
    creator: Part<Creator>,
    headers: HeaderMap,
    request: Keyed<NewSandbox>,
) -> Result<Created> {
    let options = &request.unchecked().options;
    // The releases of E2B's SDKs that use this route send `true` when their caller has said nothing.
    let is_sdk = headers.get("publisher").is_some_and(|it| it == "e2b");
    let internet = options.allow_internet_access.filter(|allowed| !(*allowed && is_sdk));
    creator.create(&caller, &request, caller.limits.short_timeout, internet).await
}

pub(super) async fn v2(
    caller: Caller,
    creator: Part<Creator>,
    request: Keyed<NewSandbox>,
) -> Result<Created> {
    let options = &request.unchecked().options;
    if options.secure == Some(false) {
        return Err(ApiError::invalid("a sandbox from /v2/sandboxes is always secure"));
    }
    creator.create(&caller, &request, USUAL_TIMEOUT, options.allow_internet_access).await
}

/// What the route, and the template or image, have settled.
pub(super) struct Given {
    pub(super) ttl: Seconds,
    /// Whether the client allows the internet, if it says.
    pub(super) internet: Option<bool>,
    pub(super) inherited: Inherited,
}

/// What the body's options are laid over.
#[derive(Default)]
pub(super) struct Inherited {
    pub(super) env: Variables,
    pub(super) network: NetworkPolicy,
}

impl Creator {
    pub(super) fn new(parts: &Parts, templates: Arc<OnDemand>, instance: Arc<Instance>) -> Self {
        Self { settings: parts.settings.clone(), executor: parts.executor.clone(), templates, instance }
    }

    async fn create(
        &self,
        caller: &Caller,
        request: &Keyed<NewSandbox>,
        usual_timeout: u32,
        internet: Option<bool>,
    ) -> Result<Created> {
        let (body, key) = (request.unchecked(), caller.idempotency(request));
        let ttl = caller.limits.timeout(body.options.timeout.map(|it| it.0), usual_timeout, 1)?;
        let spec =
            |inherited| self.spec(caller, &request.body()?.options, Given { ttl, internet, inherited });
        loop {
            // A repeated request gets its first answer, even if its template has since been deleted.
            let (template, spec) = if caller.is_repeating(&key) {
                (SnapshotId::from(0), Spec::default())
            } else {
                let template = self.template(caller, body, || spec(Inherited::default()).map(drop)).await?;
                let env = caller.secrets.variables_of(&template).map_err(ApiError::internal)?;
                (template.id, spec(Inherited { env, network: template.network })?)
            };
            let (reservation, source) = (self.executor.reserve(template), Source::Snapshot(template));
            let (sandbox, owner, key) = (reservation.sandbox, caller.view.owner(), key.clone());
            let create = SandboxCommand::Create { sandbox, op: caller.op, owner, source, spec, ttl, key };
            let outcome = caller.try_submit(create).await;
            // A repeated key may have been answered with the first request's sandbox.
            let is_unused = outcome.is_err() || caller.view.read(sandbox, |_| ()).is_none();
            self.executor.settle(reservation, is_unused);
            match outcome {
                // The name has just moved to a newer snapshot, or is gone. The state now says which.
                Err(EngineError::Refused(Refusal::NoSnapshot(_))) => {}
                outcome => return self.created(caller, outcome?),
            }
        }
    }

    /// The template that the body names, or one that is made: of its image, to its size, or for this node's VMM.
    /// `check` can refuse the request before anything is made.
    async fn template(
        &self,
        caller: &Caller,
        NewSandbox { template_id, options }: &NewSandbox,
        check: impl Fn() -> Result<()>,
    ) -> Result<Snapshot> {
        let size = |usual: Machine| resized(usual, options.cpu_count, options.memory_mb);
        let (basis, machine) = if is_image(template_id) {
            check_image_name(template_id)?;
            (Basis::Image(template_id.clone()), size(caller.limits.machine)?)
        } else {
            let template = self.templates.named(template_id).await?;
            let machine = size(template.image.machine)?;
            if machine == template.image.machine && self.templates.starts_as_it_is(&template).await? {
                return Ok(template);
            }
            (Basis::Template(Box::new(template)), machine)
        };
        check()?;
        self.templates.made(caller, basis, machine).await
    }

    /// The answer to any kind of create.
    pub(super) fn created(&self, caller: &Caller, outcome: Outcome) -> Result<Created> {
        let answer = running(caller, outcome);
        self.instance.count_create(answer.is_ok());
        Ok(Created(answer?.sandbox))
    }

    /// Checks every option but `timeout` and the size. `mcp` is the SDK's to act on.
    pub(super) fn spec(&self, caller: &Caller, options: &SandboxOptions, given: Given) -> Result<Spec> {
        let Given { ttl, internet, inherited: Inherited { mut env, network } } = given;
        let secure = options.secure != Some(false);
        let network =
            network::read(options.network.clone().unwrap_or_default(), internet, network, &self.settings)?;
        if network.ingress.private && !secure {
            return Err(ApiError::invalid(
                "allowPublicTraffic: false, given or inherited, cannot go with secure: false, which leaves the agent open",
            ));
        }

        let settings = &self.settings.orchestrator;
        let auto_pause = options.auto_pause.unwrap_or(settings.default_auto_pause);
        let auto_resume = options.auto_resume.as_ref().is_some_and(|it| it.enabled);
        let expires_to_disk = options.auto_pause_memory == Some(false);
        if expires_to_disk && !auto_pause {
            return Err(ApiError::invalid("autoPauseMemory: false needs autoPause: true"));
        }
        if expires_to_disk && auto_resume {
            let reason = "traffic never resumes a sandbox that was paused without its memory";
            return Err(ApiError::invalid(format!(
                "autoPauseMemory: false cannot go with autoResume: {reason}"
            )));
        }
        let resumed_for =
            ttl.0.max(settings.auto_resume_min_sandbox_timeout_secs).min(settings.max_sandbox_timeout_secs);

        let metadata = options.metadata.clone().unwrap_or_default();
        at_most("metadata", &metadata, LARGEST_METADATA)?;
        env.all.extend(options.env_vars.clone().unwrap_or_default());
        check_environment(&env.all)?;
        Ok(Spec {
            secure,
            expires_to_disk,
            metadata,
            on_timeout: if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill },
            auto_resume: auto_resume.then_some(Seconds(resumed_for)),
            retention: options
                .paused_retention_seconds
                .map(|it| it.0)
                .or(settings.default_paused_retention_secs)
                .map(Seconds),
            env: caller.secrets.seal(env, None),
            ..network.into()
        })
    }
}

fn at_most(what: &str, pairs: &BTreeMap<String, String>, limit: usize) -> Result<()> {
    // Each pair costs a little even when it is empty.
    if pairs.iter().map(|(key, value)| key.len() + value.len() + 16).sum::<usize>() > limit {
        return Err(ApiError::invalid(format!("{what} is larger than {} KiB", limit >> 10)));
    }
    Ok(())
}

fn check_environment(env: &BTreeMap<String, String>) -> Result<()> {
    at_most("envVars", env, LARGEST_ENVIRONMENT)?;
    let is_bad =
        |name: &str, value: &str| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0');
    let Some((name, _)) = env.iter().find(|(name, value)| is_bad(name, value)) else { return Ok(()) };
    Err(ApiError::invalid(format!("the variable {name:?} has an empty name, an = in it, or a NUL")))
}
