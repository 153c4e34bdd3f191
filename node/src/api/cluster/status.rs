//! The node as a scheduler sees it. Nothing here looks at each sandbox.

use aenv_protocol::cluster::{Draining, Load, Platform, Status, VERSION};
use aenv_statemachine::{HostCommand, State};
use aenv_vmm::Host;
use axum::Json;
use http::StatusCode;

use super::{Insider, Membership};
use crate::{
    api::{
        Api, ApiError,
        input::{Body, memory_range},
    },
    config::Settings,
};

/// Guests share their template's pages, and touch little of the rest.
const OVERCOMMIT: u64 = 10;

/// What does not change while the node runs.
pub(super) struct Fixed {
    capacity: Load,
    platforms: Vec<Platform>,
}

impl Fixed {
    pub(super) fn new(settings: &Settings, host: &Host) -> Self {
        let (limits, (smallest, host_mib)) = (&settings.orchestrator, memory_range().into_inner());
        let memory_mib = limits.max_memory_mib.map_or(u64::from(host_mib) * OVERCOMMIT, u64::from);
        let sandboxes = limits.max_sandboxes.map_or(memory_mib / u64::from(smallest), u64::from);
        Self { capacity: Load { sandboxes, memory_mib }, platforms: host.platforms() }
    }
}

pub(super) fn of(api: &Api, membership: &Membership, state: &State) -> Status {
    let occupancy = state.occupancy();
    Status {
        version: VERSION,
        node: api.storage.node_id().into(),
        release: env!("CARGO_PKG_VERSION").into(),
        ready: api.ready.borrow().is_ok() && !api.closing.is_cancelled(),
        draining: state.is_draining(),
        capacity: membership.fixed.capacity,
        load: Load { sandboxes: occupancy.active, memory_mib: occupancy.memory_mib },
        paused: occupancy.paused,
        releasing: state.moves().any(|it| state.departure(it.sandbox).is_some()),
        default_memory_mib: api.machine.memory_mib.into(),
        platforms: membership.fixed.platforms.clone(),
        repository: api.storage.shared_repository_id().map(String::from),
        peer: api.storage.peers().map(|peers| peers.address().to_string()),
    }
}

pub(super) async fn get(Insider { caller, membership }: Insider) -> Json<Status> {
    Json(of(&caller.api, &membership, &caller.api.engine.state()))
}

/// Once this is answered, whatever was admitted before is in the lists.
pub(super) async fn set_draining(
    Insider { caller, .. }: Insider,
    Body(Draining { draining }): Body<Draining>,
) -> Result<StatusCode, ApiError> {
    caller.submit(HostCommand::SetDraining { draining }).await.map(|_| StatusCode::NO_CONTENT)
}
