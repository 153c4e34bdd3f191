//! Reading a request: who sent it, its path, and the limits that depend on this node.

use std::ops::RangeInclusive;

use aenv_front::link::Call;
use aenv_protocol::{
    api::{CPU_RANGE, CpuCount, MemoryMB, bad_parameter, server::own_host},
    cluster::{KEY_HEADER, NO_WAIT_HEADER},
};
use aenv_statemachine::{Actor, Command, Idempotency, Millis, NoRoom, OpId, Outcome, SandboxId, Seconds};
use axum::extract::{FromRequestParts, Path};
use http::{HeaderMap, request::Parts, uri::Authority};
use serde::de::DeserializeOwned;

use super::*;
use crate::engine::Reply;

const LONGEST_IMAGE_NAME: usize = 1024;

/// The name of the key that a request has shown, which the route's guard adds.
#[derive(Clone)]
pub(super) struct KeyName(pub(super) String);

/// Whether a start is refused where it would wait for room. The cluster's own can try another node.
pub(super) fn is_hurried(headers: &HeaderMap) -> bool {
    headers.contains_key(NO_WAIT_HEADER) || headers.contains_key(KEY_HEADER)
}

/// A client that has shown a key, and in whose name commands are submitted.
pub(super) struct Caller {
    engine: Arc<Handle>,
    pub(super) view: View,
    pub(super) secrets: Arc<Secrets>,
    pub(super) limits: Limits,
    pub(super) actor: Actor,
    /// How long its starts may wait for room.
    patience: Option<Millis>,
    /// For the one operation that the call may begin. It is the same if the call comes again.
    pub(super) op: OpId,
    /// Whether an earlier node may have carried the call out, and died before it answered.
    pub(super) is_repeat: bool,
    domains: Arc<Domains>,
    /// The host that the client asked for.
    host: Option<Authority>,
}

impl FromRequestParts<App> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, App(app): &App) -> Result<Self> {
        let key = parts.extensions.remove().map(|KeyName(name)| name);
        let key = key.ok_or_else(|| ApiError::internal("a route that needs no key has no caller"))?;
        let call = parts.extensions.remove().ok_or_else(|| ApiError::internal("a call came by no front"))?;
        let Call { id, peer, is_repeat, waited_millis } = call;
        let wait =
            (u64::from(app.settings.orchestrator.start_wait_secs) * 1000).saturating_sub(waited_millis);
        Ok(Self {
            patience: (wait > 0 && !is_hurried(&parts.headers)).then_some(Millis(wait)),
            engine: app.engine.clone(),
            view: app.view.clone(),
            secrets: app.secrets.clone(),
            limits: app.limits,
            actor: Actor::Client { key, peer },
            op: id.into(),
            is_repeat,
            domains: app.domains.clone(),
            host: own_host(&parts.headers),
        })
    }
}

impl Caller {
    /// The domain of sandboxes' host names, for this client.
    pub(super) fn domain(&self) -> String {
        self.domains.told(self.host.as_ref())
    }

    pub(super) async fn try_submit(&self, command: impl Into<Command>) -> Reply {
        self.engine.submit_patiently(self.actor.clone(), command, self.patience).await
    }

    /// Submits a command and waits for its outcome, of which a failure is an error.
    pub(super) async fn submit(&self, command: impl Into<Command>) -> Result<Outcome> {
        match self.try_submit(command).await? {
            Outcome::Failed(failure) => Err(failed(failure)),
            outcome => Ok(outcome),
        }
    }

    /// Whether the request repeats one that has begun, whose answer it will get.
    pub(super) fn is_repeating(&self, key: &Option<Idempotency>) -> bool {
        let state = self.engine.state();
        state.knows_operation(self.op) || key.as_ref().is_some_and(|key| state.knows_key(&key.key))
    }

    /// Spares a node the work that comes before a start which it would refuse. The engine has the last word.
    pub(super) fn check_room(&self, machine: Machine) -> Result<()> {
        match self.engine.state().has_room(1, machine.memory_mib) {
            // That work would take what is left of a disk.
            Err(why) if self.patience.is_none() || !why.may_pass() || matches!(why, NoRoom::Disk { .. }) => {
                Err(EngineError::Refused(why.into()).into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn idempotency<T>(&self, request: &Keyed<T>) -> Option<Idempotency> {
        let key = request.key.as_ref()?;
        let fingerprint = self.secrets.fingerprint(key.request.as_bytes());
        Some(Idempotency { key: key.key.clone(), fingerprint })
    }
}

/// What a request gets if it does not say, and the most that it may ask for.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) machine: Machine,
    /// The lifetime that E2B's older routes give.
    pub(super) short_timeout: u32,
    pub(super) longest_timeout: u32,
}

impl Limits {
    /// A lifetime from `least` seconds up to the node's maximum.
    pub(super) fn timeout(self, given: Option<i64>, default: u32, least: u32) -> Result<Seconds> {
        let most = self.longest_timeout;
        within("timeout", given.unwrap_or(default.min(most).into()), least..=most).map(Seconds)
    }
}

pub(super) fn within(name: &str, value: i64, range: RangeInclusive<u32>) -> Result<u32> {
    let refusal = || ApiError::invalid(format!("{name} must be from {} to {}", range.start(), range.end()));
    u32::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(refusal)
}

/// In MiB. Processors can be shared without end, but a guest that is larger than its host cannot be mapped.
pub(super) fn memory_range() -> RangeInclusive<u32> {
    let host = rustix::system::sysinfo();
    let mib = host.totalram.saturating_mul(host.mem_unit.into()) >> 20;
    128..=u32::try_from(mib).unwrap_or(u32::MAX).min(1 << 20)
}

/// The size that `cpuCount` and `memoryMB` ask for, with `usual` for what is not given.
pub(super) fn resized(usual: Machine, vcpus: Option<CpuCount>, memory: Option<MemoryMB>) -> Result<Machine> {
    Ok(Machine {
        vcpus: vcpus.map_or(Ok(usual.vcpus), |it| within("cpuCount", it.0, CPU_RANGE))?,
        memory_mib: memory
            .map_or(Ok(usual.memory_mib), |it| within("on this host, memoryMB", it.0, memory_range()))?,
    })
}

/// Only its length: the rest depends on the node's registries, and is checked by the pull or push.
pub(super) fn check_image_name(name: &str) -> Result<()> {
    if !(1..=LONGEST_IMAGE_NAME).contains(&name.len()) {
        return Err(ApiError::invalid(format!("an image's name is 1 to {LONGEST_IMAGE_NAME} bytes")));
    }
    Ok(())
}

/// Fails if a parameter has more than `most` characters.
pub(super) fn check_length(name: &str, text: &Option<String>, most: usize) -> Result<()> {
    let long = text.as_ref().filter(|text| text.chars().count() > most);
    long.map_or(Ok(()), |text| Err(bad_parameter(name, text)))
}

/// The variable segment of the path, or a tuple of them, decoded.
pub(super) struct Segment<T = String>(pub(super) T);

impl<T: DeserializeOwned + Send> FromRequestParts<App> for Segment<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        Path::from_request_parts(parts, app).await.map(|Path(text)| Self(text)).map_err(ApiError::invalid)
    }
}

/// The sandbox in the path. Text that is no ID names one that does not exist, as does the ID of
/// one that the node runs for itself.
pub(super) struct Id(pub(super) SandboxId);

impl FromRequestParts<App> for Id {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let Segment::<String>(text) = Segment::from_request_parts(parts, app).await?;
        let id = text.parse().map_err(|_| ApiError::no_sandbox(&text))?;
        app.0.mobility.await_imminent(id).await;
        if app.0.view.hides(id) { Err(ApiError::no_sandbox(text)) } else { Ok(Self(id)) }
    }
}

/// A request without an `Idempotency-Key`, on a route where E2B takes one.
pub(super) struct Unkeyed;

impl FromRequestParts<App> for Unkeyed {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self> {
        let refusal = |_| Err(ApiError::invalid("aenv does not support Idempotency-Key on this route"));
        parts.headers.get("idempotency-key").map_or(Ok(Self), refusal)
    }
}
