//! The state's values in E2B's shapes.

use aenv_protocol::{
    agent::ENVD_VERSION,
    api::{self, Int, SandboxState, Size},
};
use aenv_statemachine::{
    Afterwards, Image, Machine, Outcome, Phase, Sandbox, SandboxId, SnapshotId, SnapshotName, Summary,
    Timestamp,
};

use super::{ApiError, input::Caller, reference};
use crate::secrets::Secrets;

/// A sandbox as create and connect give it. Without `secrets`, it has no token.
pub(super) fn sandbox(summary: Summary, secrets: Option<&Secrets>) -> api::Sandbox {
    let Summary { id, template, machine, secure } = summary;
    api::Sandbox {
        sandbox_id: id.to_string(),
        template_id: template.as_ref().map(|template| template.id.to_string()).unwrap_or_default(),
        client_id: "aenv".into(),
        envd_version: ENVD_VERSION.into(),
        alias: template.and_then(|template| template.name).map(|name| name.name),
        envd_access_token: secrets.filter(|_| secure).map(|secrets| secrets.access_token(id)),
        cpu_count: machine.vcpus,
        memory_mb: machine.memory_mib,
        domain: None,
        traffic_access_token: None,
    }
}

pub(super) fn is_private(caller: &Caller, id: SandboxId) -> bool {
    caller.view.read(id, |it| it.spec.ingress.private) == Some(true)
}

/// With what a client needs in order to reach its ports. One that may be on another node `was_private` here.
pub(super) fn reachable(caller: &Caller, summary: Summary, was_private: bool) -> api::Sandbox {
    let (id, secrets) = (summary.id, &caller.secrets);
    let traffic_access_token = (was_private || is_private(caller, id)).then(|| secrets.traffic_token(id));
    api::Sandbox { domain: Some(caller.domain()), traffic_access_token, ..sandbox(summary, Some(secrets)) }
}

/// What clients see of a sandbox: its last settled state, between its start and its kill.
pub(super) fn visible_state(sandbox: &Sandbox) -> Option<SandboxState> {
    match sandbox.phase {
        Phase::Creating { .. } | Phase::Killing { .. } => None,
        Phase::Moving { afterwards: Afterwards::Start(_), .. } => None,
        _ if sandbox.is_at_rest() => Some(SandboxState::Paused),
        Phase::Resuming { ttl: Some(_), .. } => Some(SandboxState::Paused),
        _ => Some(SandboxState::Running),
    }
}

pub(super) fn listed(of: &Sandbox, secrets: Option<&Secrets>) -> Option<api::ListedSandbox> {
    Some(api::ListedSandbox {
        state: visible_state(of)?,
        asleep: of.asleep,
        sandbox: sandbox(of.summary(), secrets),
        started_at: time(of.created_at),
        end_at: time(of.deadline),
        disk_size_mb: root_bytes(&of.checkpoint) >> 20,
        metadata: of.spec.metadata.clone(),
        paused_retention_seconds: of.spec.retention.map(|retention| Int(retention.0)),
        expires_at: of.kept_until().map(time),
    })
}

pub(super) fn time(at: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(at.0.try_into().unwrap_or(i64::MAX)).unwrap_or(jiff::Timestamp::MAX)
}

pub(super) fn snapshot(id: SnapshotId, name: Option<&SnapshotName>) -> api::Snapshot {
    let snapshot_id = reference::spell(id, name);
    let names = Vec::from_iter(name.map(|_| snapshot_id.clone()));
    api::Snapshot { snapshot_id, names, ..api::Snapshot::default() }
}

pub(super) fn root_bytes(image: &Image) -> u64 {
    image.disks.first().map_or(0, |root| root.bytes)
}

pub(super) fn size(machine: Machine, image: Option<&Image>) -> Size {
    let disk_size_mb = image.map_or(0, root_bytes) >> 20;
    Size { cpu_count: machine.vcpus, memory_mb: machine.memory_mib, disk_size_mb }
}

pub(super) fn unexpected(outcome: &Outcome) -> ApiError {
    ApiError::internal(format!("the operation had an outcome of another kind: {outcome:?}"))
}
