//! The state's values in E2B's shapes.

use std::fmt::Display;

use aenv_protocol::{
    agent::ENVD_VERSION,
    rest::{self, SandboxState},
};
use aenv_statemachine::{
    Afterwards, Outcome, Phase, Sandbox, SandboxId, SnapshotId, SnapshotName, Summary, Timestamp,
};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;

use super::{ApiError, input::Caller, reference};
use crate::secrets::Secrets;

/// A sandbox as create and connect give it. Without `secrets`, it has no token.
pub(super) fn sandbox(summary: Summary, secrets: Option<&Secrets>) -> rest::Sandbox {
    let Summary { id, template, machine, secure } = summary;
    rest::Sandbox {
        sandbox_id: id.to_string(),
        template_id: template.as_ref().map(|template| template.id.to_string()).unwrap_or_default(),
        client_id: "aenv".into(),
        envd_version: ENVD_VERSION.into(),
        alias: template.and_then(|template| template.name).map(|name| name.name),
        envd_access_token: secrets.filter(|_| secure).map(|secrets| secrets.access_token(id)),
        cpu_count: machine.vcpus,
        memory_mb: machine.memory_mib,
    }
}

/// A reply about a sandbox, with what a client needs in order to reach its ports.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Reachable {
    #[serde(flatten)]
    pub(super) sandbox: rest::Sandbox,
    #[serde(skip_serializing_if = "Option::is_none")]
    domain: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic_access_token: Option<String>,
}

pub(super) fn reachable(caller: &Caller, summary: Summary) -> Reachable {
    let is_private = is_private(caller, summary.id);
    reachable_anywhere(caller, summary, is_private)
}

pub(super) fn is_private(caller: &Caller, id: SandboxId) -> bool {
    caller.api.engine.state().sandbox(id).is_some_and(|it| it.spec.ingress.private)
}

/// For a sandbox that may be on another node.
pub(super) fn reachable_anywhere(caller: &Caller, summary: Summary, is_private: bool) -> Reachable {
    let (id, secrets) = (summary.id, &caller.api.secrets);
    let traffic_access_token = is_private.then(|| secrets.traffic_token(id));
    let sandbox = sandbox(summary, Some(secrets));
    Reachable { sandbox, domain: caller.domain.clone(), traffic_access_token }
}

/// What clients see of a sandbox: its last settled state, between its start and its kill.
pub(super) fn visible_state(sandbox: &Sandbox) -> Option<SandboxState> {
    match sandbox.phase {
        _ if !sandbox.owner.is_client() => None,
        Phase::Creating { .. } | Phase::Killing { .. } => None,
        Phase::Moving { afterwards: Afterwards::Start(_), .. } => None,
        _ if sandbox.is_at_rest() => Some(SandboxState::Paused),
        Phase::Resuming { ttl: Some(_), .. } => Some(SandboxState::Paused),
        _ => Some(SandboxState::Running),
    }
}

pub(super) fn listed(of: &Sandbox, secrets: Option<&Secrets>) -> Option<rest::ListedSandbox> {
    Some(rest::ListedSandbox {
        state: visible_state(of)?,
        sandbox: sandbox(of.summary(), secrets),
        started_at: time(of.created_at),
        end_at: time(of.deadline),
        disk_size_mb: of.checkpoint.disks.first().map_or(0, |root| root.bytes >> 20),
        metadata: of.spec.metadata.clone(),
        paused_retention_seconds: of.spec.retention.map(|retention| retention.0.into()),
        expires_at: of.kept_until().map(time),
    })
}

pub(super) fn time(at: Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(at.0.cast_signed()).unwrap_or(jiff::Timestamp::MAX)
}

pub(super) fn snapshot(id: SnapshotId, name: Option<&SnapshotName>) -> rest::Snapshot {
    let snapshot_id = reference::spell(id, name);
    rest::Snapshot { names: Vec::from_iter(name.map(|_| snapshot_id.clone())), snapshot_id }
}

pub(super) fn unexpected(outcome: &Outcome) -> ApiError {
    ApiError::internal(format!("the operation had an outcome of another kind: {outcome:?}"))
}

/// The first `limit` rows, and the cursor of the last if more follow. A cursor is a creation time
/// and an ID, so it stays valid whatever is added or deleted.
pub(super) fn page<Id: Display, Row: Serialize>(
    mut rows: impl Iterator<Item = ((Timestamp, Id), Row)>,
    limit: usize,
) -> Response {
    let (cursors, page): (Vec<_>, Vec<_>) = rows.by_ref().take(limit).unzip();
    let next = rows.next().and(cursors.last()).map(|(at, id)| [("x-next-token", format!("{}-{id}", at.0))]);
    (next, Json(page)).into_response()
}

pub(super) fn parse_cursor<Id: std::str::FromStr>(text: &str) -> Option<(Timestamp, Id)> {
    let (at, id) = text.split_once('-')?;
    Some((Timestamp(at.parse().ok()?), id.parse().ok()?))
}
