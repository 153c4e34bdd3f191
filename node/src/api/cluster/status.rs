//! The node as a scheduler sees it. Nothing here looks at each sandbox.

use aenv_protocol::cluster::{Draining, Load, Status, VERSION};
use aenv_statemachine::{HostCommand, State};

use super::*;

/// Guests share their template's pages, and touch little of the rest.
const OVERCOMMIT: u64 = 10;

/// What does not change while the node runs.
pub(super) fn fixed(settings: &Settings) -> Status {
    let (limits, (smallest, host_mib)) = (&settings.orchestrator, memory_range().into_inner());
    let memory_mib = limits.max_memory_mib.map_or(u64::from(host_mib) * OVERCOMMIT, u64::from);
    let sandboxes = limits.max_sandboxes.map_or(memory_mib / u64::from(smallest), u64::from);
    Status { capacity: Load { sandboxes, memory_mib }, ..Status::default() }
}

pub(super) fn of(member: &Member, state: &State) -> Status {
    let occupancy = state.occupancy();
    Status {
        version: VERSION,
        node: member.storage.snapshots.node_id().into(),
        release: env!("CARGO_PKG_VERSION").into(),
        ready: member.ready.borrow().is_ok() && !member.closing.is_cancelled(),
        draining: state.is_draining(),
        load: Load { sandboxes: occupancy.active, memory_mib: occupancy.memory_mib },
        paused: occupancy.paused,
        releasing: state.moves().any(|it| state.departure(it.sandbox).is_some()),
        default_memory_mib: member.default_memory_mib,
        platforms: member.executor.host.platforms(),
        repository: member.storage.snapshots.shared_repository_id().map(String::from),
        peer: member.storage.peers.as_ref().map(|peers| peers.address().to_string()),
        ..member.membership.fixed.clone()
    }
}

pub(in crate::api) async fn get(InCluster(member): InCluster) -> Result<Json<Status>> {
    Ok(Json(of(&member, &member.engine.state())))
}

/// Once this is answered, whatever was admitted before is in the lists.
pub(in crate::api) async fn set_draining(
    caller: Caller,
    Body(Draining { draining }): Body<Draining, false>,
) -> Result<Empty> {
    caller.submit(HostCommand::SetDraining { draining }).await.map(|_| Empty)
}
