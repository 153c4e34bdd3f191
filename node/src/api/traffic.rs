//! Requests for a guest: finding its VM, and keeping the platform's credentials from it.

use std::{sync::Arc, time::Duration};

use aenv_protocol::agent::{CONTROL_PORT, ENVD_PORT};
use aenv_proxy::{Refusal, Target};
use aenv_statemachine::{Phase, SandboxId, State, VmId};
use http::{Request, Response};
use hyper::body::Incoming;

use super::Api;
use crate::executor::Vm;

/// How long a request waits for a sandbox that is starting or pausing.
const SETTLE: Duration = Duration::from_secs(30);

pub(super) async fn forward(
    api: &Api,
    target: &Target,
    mut request: Request<Incoming>,
) -> Result<Response<Incoming>, Refusal> {
    if target.port == CONTROL_PORT {
        return Err(Refusal::PrivatePort);
    }
    let vm = vm_of(api, target.sandbox.parse().map_err(|_| Refusal::NotFound)?).await?;
    let headers = request.headers_mut();
    if headers.get_all("x-api-key").iter().any(|key| api.secrets.is_api_key(key.as_bytes())) {
        headers.remove("x-api-key");
    }
    if target.port != ENVD_PORT {
        headers.remove("x-access-token");
    }
    vm.upstream.forward(target.port, request).await
}

async fn vm_of(api: &Api, sandbox: SandboxId) -> Result<Arc<Vm>, Refusal> {
    let settled = tokio::time::timeout(SETTLE, api.engine.until(|state| settled_vm(state, sandbox))).await;
    let vm = settled.ok().flatten().ok_or(Refusal::Changing)?;
    vm.and_then(|vm| api.executor.vm(vm)).ok_or(Refusal::NotFound)
}

/// Once it is known whether the sandbox takes traffic, the VM that does.
fn settled_vm(state: &State, id: SandboxId) -> Option<Option<VmId>> {
    let Some(sandbox) = state.sandbox(id) else { return Some(None) };
    match sandbox.phase {
        _ if sandbox.stays_running() => Some(sandbox.vm),
        Phase::Paused | Phase::Pausing { captured: true, .. } | Phase::Killing { .. } => Some(None),
        _ => None,
    }
}
