//! Readying a standby: a launch that stops short of opening the gate.

use std::{sync::Arc, time::Duration};

use aenv_network::Uplink;
use aenv_protocol::agent::REHEARSAL_TAG;
use aenv_statemachine::{Snapshot, VmId};
use tokio_util::sync::CancellationToken;

use super::{
    Executor, Vm, agent,
    envd::{Envd, Program, ProgramEvent},
    launch::{LaunchError, Spawned},
    pool::Standby,
    vm::twin,
};
use crate::blocking;

const LONGEST_REHEARSAL: Duration = Duration::from_secs(10);

impl Executor {
    pub(super) async fn warm_up(
        &self,
        id: VmId,
        template: &Snapshot,
        dismiss: &CancellationToken,
    ) -> Result<Standby, LaunchError> {
        let sandbox = twin(id);
        let Spawned { vm, plan, uplink } =
            self.spawn_vm(sandbox, id, &template.image, self.block.daemon(), false).await?;
        let token = self.secrets.access_token(sandbox);
        let init = || agent::identity(sandbox, Some(template.id), Some(token.clone()), Default::default());
        let run = async {
            let uplink = self.wire(&vm, uplink).await?;
            vm.load(plan).await?;
            agent::initialise(&vm.network, init, agent::setup(template.context.as_deref())).await?;
            rehearse(&vm, token.clone()).await?;
            vm.set_running(false).await?;
            Ok(uplink)
        };
        let run = async { dismiss.run_until_cancelled(run).await.unwrap_or(Err(LaunchError::Dismissed)) };
        let uplink = self.attend(&vm, run).await?;
        Ok(Standby { vm, uplink })
    }

    /// Gives a standby its link to the host, unless its slot had one.
    pub(super) async fn wire(&self, vm: &Vm, uplink: Option<Uplink>) -> Result<Option<Uplink>, LaunchError> {
        let (host_network, network) =
            (self.host_network.clone().filter(|_| uplink.is_none()), vm.network.clone());
        let wired = blocking(move || host_network.map(|it| Uplink::usual(&it, &network)).transpose()).await?;
        Ok(uplink.or(wired))
    }
}

/// Runs `/bin/true`, so that a first command finds its pages mapped, and its code translated if the
/// guest is emulated. A shell's start-up files are the user's, and may change things, so none runs.
async fn rehearse(vm: &Arc<Vm>, token: String) -> Result<(), LaunchError> {
    let program =
        Program { args: vec!["/bin/true".into()], tag: Some(REHEARSAL_TAG.into()), ..Program::default() };
    let run = async {
        // An image without the program is a valid template.
        let Ok(mut running) = Envd::new(vm.clone(), token).start(program).await else { return };
        while !matches!(running.next().await, Ok(ProgramEvent::Ended(_)) | Err(_)) {}
    };
    tokio::time::timeout(LONGEST_REHEARSAL, run)
        .await
        .map_err(|_| LaunchError::SlowRehearsal(LONGEST_REHEARSAL))?;
    Ok(agent::ask(&vm.network, "/forget-rehearsal").await?)
}
