//! A sandbox's way out, as clients state it.

use std::sync::Arc;

use aenv_network::check_allowed;
use aenv_protocol::rest::Other;
use aenv_statemachine::{Egress, SandboxCommand};
use axum::{Router, routing::put};
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Api, ApiError,
    input::{Body, Caller, Id, refuse_others},
};
use crate::executor::policy;

pub(super) fn routes() -> Router<Arc<Api>> {
    Router::new().route("/sandboxes/{id}/network", put(replace))
}

async fn replace(
    caller: Caller,
    Id(sandbox): Id,
    Body(mut body): Body<Other>,
) -> Result<StatusCode, ApiError> {
    let offline = field(&mut body, "allow_internet_access", "true or false")? == Some(false);
    let egress = take(&caller.api, &mut body, offline)?;
    refuse_others(&body, |_, _| false)?;
    // A client that hangs up must not leave a policy journalled and not in force.
    let replacing =
        tokio::spawn(async move {
            caller.submit(SandboxCommand::SetEgress { sandbox, egress, offline }).await?;
            caller.api.executor.enforce_egress(sandbox).await.map_err(|error| {
                ApiError::internal(format!("the policy is saved, but is not in force: {error}"))
            })
        });
    replacing.await.map_err(ApiError::internal)?.map(|()| StatusCode::NO_CONTENT)
}

/// Takes the egress fields out of a `network` object, and leaves the others.
pub(super) fn take(api: &Api, network: &mut Other, offline: bool) -> Result<Egress, ApiError> {
    if network.remove("rules").is_some_and(|rules| !rules.is_null() && rules != json!({})) {
        return Err(ApiError::invalid("aenv does not support network rules, which add headers to requests"));
    }
    if network.remove("egressProxy").is_some_and(|proxy| !proxy.is_null()) {
        return Err(ApiError::invalid("aenv does not support egressProxy"));
    }
    let mut list = |name| field(network, name, "a list of strings");
    let mut egress = Egress::default();
    egress.allow = list("allowOut")?.unwrap_or_default();
    egress.deny = list("denyOut")?.unwrap_or_default();
    egress.dns_servers = list("dnsServers")?;
    policy(&egress, offline).map_err(ApiError::invalid)?;
    check_allowed(&egress.allow, &api.settings.network).map_err(ApiError::invalid)?;
    Ok(egress)
}

fn field<T: DeserializeOwned>(object: &mut Other, name: &str, shape: &str) -> Result<Option<T>, ApiError> {
    serde_json::from_value(object.remove(name).unwrap_or(Value::Null))
        .map_err(|_| ApiError::invalid(format!("{name} must be {shape}")))
}
