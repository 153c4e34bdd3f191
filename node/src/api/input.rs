//! Reading a request: who sent it, and its path, query and body, each within its limits.

use std::{collections::BTreeMap, net::SocketAddr, ops::RangeInclusive, sync::Arc};

use aenv_protocol::rest::Other;
use aenv_statemachine::{Actor, Command, Idempotency, Machine, Outcome, SandboxId, Seconds};
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use http::{StatusCode, request::Parts};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Api, ApiError, unsupported};
use crate::engine::Reply;

pub(super) const CPU_RANGE: RangeInclusive<u32> = 1..=32;
const LARGEST_PAGE: usize = 100;
const LONGEST_IMAGE_NAME: usize = 1024;

/// The client's address, which the server adds to every request.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub(super) SocketAddr);

/// The domain of sandboxes' host names for this client, if the server knows one.
#[derive(Clone)]
pub(super) struct Domain(pub(super) String);

/// A client that has shown an API key.
pub(super) struct Caller {
    pub(super) api: Arc<Api>,
    pub(super) actor: Actor,
    pub(super) domain: Option<String>,
    /// What its idempotency key is bound to.
    pub(super) path: String,
    idempotency_key: Option<Vec<u8>>,
}

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, ApiError> {
        let refuse = |message| Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
        match parts.headers.get("x-api-key").map(|key| api.secrets.keys.name_of(key.as_bytes())) {
            None => refuse("the request has no X-API-Key header"),
            Some(None) => refuse("the API key is wrong"),
            Some(Some(name)) => Ok(Self::admitted(parts, api, &name)),
        }
    }
}

impl Caller {
    /// The sender of a request that has shown the key of this name.
    pub(super) fn admitted(parts: &Parts, api: &Arc<Api>, key_name: &str) -> Self {
        let peer = parts.extensions.get().map(|Peer(address)| address.to_string()).unwrap_or_default();
        Self {
            api: api.clone(),
            actor: Actor::Client { key: key_name.into(), peer },
            domain: parts.extensions.get().map(|Domain(domain)| domain.clone()),
            path: parts.uri.path().into(),
            idempotency_key: parts.headers.get("idempotency-key").map(|key| key.as_bytes().into()),
        }
    }

    pub(super) async fn try_submit(&self, command: impl Into<Command>) -> Reply {
        self.api.engine.submit(self.actor.clone(), command).await
    }

    /// Submits a command and waits for its outcome, of which a failure is an error.
    pub(super) async fn submit(&self, command: impl Into<Command>) -> Result<Outcome, ApiError> {
        match self.try_submit(command).await? {
            Outcome::Failed(failure) => Err(failure.into()),
            outcome => Ok(outcome),
        }
    }

    /// The request's `Idempotency-Key`, bound to its path and to the meaning of its body.
    pub(super) fn idempotency(&self, body: &impl Serialize) -> Result<Option<Idempotency>, ApiError> {
        let Some(key) = &self.idempotency_key else { return Ok(None) };
        if !(1..=255).contains(&key.len()) || !key.iter().all(u8::is_ascii_graphic) {
            return Err(ApiError::invalid("Idempotency-Key must be 1 to 255 printable ASCII characters"));
        }
        let request = serde_json::to_vec(&(&self.path, body)).map_err(ApiError::internal)?;
        let fingerprint = self.api.secrets.fingerprint(&request);
        Ok(Some(Idempotency { key: String::from_utf8_lossy(key).into(), fingerprint }))
    }

    /// The lifetime that E2B's older routes give where none is asked for.
    pub(super) fn short_timeout(&self) -> u32 {
        self.api.settings.orchestrator.default_sandbox_timeout_secs
    }

    /// A lifetime from `least` seconds up to the node's maximum.
    pub(super) fn timeout(&self, given: Option<i64>, default: u32, least: u32) -> Result<Seconds, ApiError> {
        let most = self.api.settings.orchestrator.max_sandbox_timeout_secs;
        within("timeout", given.unwrap_or(default.min(most).into()), least..=most).map(Seconds)
    }
}

pub(super) fn within(name: &str, value: i64, range: RangeInclusive<u32>) -> Result<u32, ApiError> {
    let refusal = || ApiError::invalid(format!("{name} must be from {} to {}", range.start(), range.end()));
    u32::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(refusal)
}

/// In MiB. Processors can be shared without end, but a guest that is larger than its host cannot be mapped.
pub(super) fn memory_range() -> RangeInclusive<u32> {
    let host = rustix::system::sysinfo();
    let mib = host.totalram.saturating_mul(host.mem_unit.into()) >> 20;
    128..=u32::try_from(mib).unwrap_or(u32::MAX).min(1 << 20)
}

/// The size that `cpuCount` and `memoryMB` ask for.
pub(super) fn machine(api: &Api, vcpus: Option<i64>, memory_mib: Option<i64>) -> Result<Machine, ApiError> {
    resized(api.machine, vcpus, memory_mib)
}

/// As [`machine`], with `usual` for what is not given.
pub(super) fn resized(
    usual: Machine,
    vcpus: Option<i64>,
    memory_mib: Option<i64>,
) -> Result<Machine, ApiError> {
    let vcpus = vcpus.map(|given| within("cpuCount", given, CPU_RANGE));
    let memory_mib = memory_mib.map(|given| within("on this host, memoryMB", given, memory_range()));
    Ok(Machine {
        vcpus: vcpus.unwrap_or(Ok(usual.vcpus))?,
        memory_mib: memory_mib.unwrap_or(Ok(usual.memory_mib))?,
    })
}

/// Only its length: the rest depends on the node's registries, and is checked by the pull or push.
pub(super) fn check_image_name(name: &str) -> Result<(), ApiError> {
    if !(1..=LONGEST_IMAGE_NAME).contains(&name.len()) {
        return Err(ApiError::invalid(format!("an image's name is 1 to {LONGEST_IMAGE_NAME} bytes")));
    }
    Ok(())
}

/// The one variable segment of the path, decoded.
pub(super) struct Segment(pub(super) String);

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        Path::from_request_parts(parts, state).await.map(|Path(text)| Self(text)).map_err(ApiError::invalid)
    }
}

/// The sandbox in the path. Text that is no ID names one that does not exist, as does the ID of
/// one that the node runs for itself.
pub(super) struct Id(pub(super) SandboxId);

impl FromRequestParts<Arc<Api>> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, ApiError> {
        let Segment(text) = Segment::from_request_parts(parts, api).await?;
        if let Ok(id) = text.parse() {
            api.mobility.await_imminent(id).await;
        }
        let is_hidden = |id| api.engine.state().sandbox(id).is_some_and(|it| !it.owner.is_client());
        text.parse().ok().filter(|id| !is_hidden(*id)).map(Self).ok_or_else(|| no_sandbox(text))
    }
}

pub(super) fn no_sandbox(id: impl std::fmt::Display) -> ApiError {
    ApiError::not_found(format!("sandbox {id} was not found"))
}

/// A JSON object. An empty body is an empty object.
pub(super) struct Body<T>(pub(super) T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = aenv_proxy::read_body(request.into_body()).await;
        let bytes = bytes.map_err(|(status, message)| ApiError::new(status, message))?;
        let json: Value = serde_json::from_slice(aenv_proxy::json_of(&bytes))
            .map_err(|error| ApiError::invalid(format!("the body is not valid JSON: {error}")))?;
        let fields = serde_path_to_error::deserialize(json);
        fields.map(Self).map_err(|error| ApiError::invalid(format!("the body is invalid: {error}")))
    }
}

/// Takes an option out of `other`. A null counts as absent.
pub(super) fn take<T: DeserializeOwned>(other: &mut Other, name: &str) -> Result<Option<T>, ApiError> {
    serde_json::from_value(other.remove(name).unwrap_or_default())
        .map_err(|error| ApiError::invalid(format!("the body is invalid: {name}: {error}")))
}

/// Refuses every option in `other`, unless it is null or `harmless` says that it asks for what happens anyway.
pub(super) fn refuse_others(other: &Other, harmless: impl Fn(&str, &Value) -> bool) -> Result<(), ApiError> {
    unsupported::refuse_features(other)?;
    let is_refused = |name: &str, value: &Value| {
        !value.is_null() && !unsupported::is_feature(name) && !harmless(name, value)
    };
    match other.iter().find(|(name, value)| is_refused(name, value)) {
        Some((name, _)) => {
            Err(ApiError::invalid(format!("aenv does not support the option {name:?}, or this value of it")))
        }
        None => Ok(()),
    }
}

/// A query's parameters. Those that are repeated are joined with commas.
pub(super) struct Query(BTreeMap<String, String>);

impl<S: Send + Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let mut parameters = BTreeMap::<String, String>::new();
        for (name, value) in form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()) {
            parameters
                .entry(name.into())
                .and_modify(|list| *list += &format!(",{value}"))
                .or_insert(value.into());
        }
        Ok(Self(parameters))
    }
}

impl Query {
    /// Takes a parameter. An empty one counts as absent.
    pub(super) fn take<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        let Some(text) = self.0.remove(name).filter(|text| !text.is_empty()) else { return Ok(None) };
        parse(&text)
            .map(Some)
            .ok_or_else(|| ApiError::invalid(format!("the parameter {name} cannot be {text:?}")))
    }

    pub(super) fn take_limit(&mut self) -> Result<usize, ApiError> {
        let limit =
            self.take("limit", |text| text.parse().ok().filter(|limit| (1..=LARGEST_PAGE).contains(limit)));
        Ok(limit.map_err(|_| ApiError::invalid("limit must be from 1 to 100"))?.unwrap_or(LARGEST_PAGE))
    }

    /// Refuses whatever has not been taken.
    pub(super) fn finish(self) -> Result<(), ApiError> {
        let unknown = self.0.into_keys().next();
        unknown.map_or(Ok(()), |name| {
            Err(ApiError::invalid(format!("aenv does not support the parameter {name:?}")))
        })
    }
}
