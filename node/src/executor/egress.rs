//! Keeps each VM's firewall in step with the policy that the journal holds for its sandbox.

use std::sync::Arc;

use aenv_network::{EgressError, Entries, Firewall, Gate, Policy, PolicyError, Uplink};
use aenv_statemachine::{Egress, IncidentCause, SandboxId, VmId};
use tokio::sync::Semaphore;

use super::{Executor, Vm};
use crate::{blocking, engine::Handle, failpoint};

pub(crate) fn policy(egress: &Egress, offline: bool) -> Result<Policy, PolicyError> {
    let Egress { allow, deny, dns_servers } = egress;
    Policy::parse(Entries { allow, deny, dns_servers: dns_servers.as_deref(), offline })
}

fn journalled(engine: &Handle, sandbox: SandboxId) -> Result<Option<Policy>, EgressError> {
    Ok(engine.state().sandbox(sandbox).map(|it| policy(&it.spec.egress, it.spec.offline)).transpose()?)
}

impl Executor {
    /// Loads the sandbox's policy, with the gate closed.
    pub(super) async fn prepare_egress(
        &self,
        sandbox: SandboxId,
        vm: &Vm,
        uplink: Option<Uplink>,
    ) -> Result<Option<Gate>, EgressError> {
        let (engine, firewall) = (self.engine.clone(), vm.firewall.clone());
        blocking(move || journalled(&engine, sandbox)?.map_or(Ok(None), |it| firewall.prepare(it, uplink)))
            .await
    }

    /// Returns once the sandbox's journalled policy is in force, or after an error, once nothing passes.
    pub(crate) async fn enforce_egress(&self, sandbox: SandboxId) -> Result<(), EgressError> {
        failpoint::reached("egress-journalled");
        let vm = self.engine.state().sandbox(sandbox).and_then(|sandbox| sandbox.vm);
        // Without one it has since been paused, rewound or put to sleep, and its next launch reads the policy.
        let Some(vm) = vm.and_then(|vm| self.vm(vm)) else { return Ok(()) };
        self.enforce_on(sandbox, vm).await
    }

    /// After an error it goes on trying in the background.
    pub(super) async fn enforce_on(&self, sandbox: SandboxId, vm: Arc<Vm>) -> Result<(), EgressError> {
        let (engine, target) = (self.engine.clone(), vm.clone());
        let attempt = move || enforce(engine.clone(), sandbox, target.clone());
        let result = attempt().await;
        if let Err(error) = &result
            && !matches!(error, EgressError::Stopped)
        {
            vm.report(&self.engine, IncidentCause::EgressLost, error);
            tokio::spawn(vm.insist(self.engine.clone(), "load an egress policy", attempt));
        }
        result
    }
}

async fn enforce(engine: Handle, sandbox: SandboxId, vm: Arc<Vm>) -> Result<(), EgressError> {
    let wanted =
        move || if engine.has_ended() { Err(EgressError::Stopped) } else { journalled(&engine, sandbox) };
    blocking(move || {
        let result = tracing::warn_span!("egress", %sandbox).in_scope(|| vm.firewall.enforce(wanted));
        if !matches!(result, Err(EgressError::Stopped)) {
            // A guest that can be neither given its policy nor cut off must not run. A signal needs no descriptor.
            vm.freeze_for_egress(result.is_err() && !vm.firewall.is_cut_off());
        }
        result
    })
    .await
}

/// Closes the firewall of a VM that is gone, in the background.
pub(super) fn close(vm: VmId, firewall: Arc<Firewall>) {
    /// Each removal takes the kernel's lock on all links, for which launches must not queue long.
    static REMOVING: Semaphore = Semaphore::const_new(4);
    tokio::spawn(async move {
        let _turn = REMOVING.acquire().await;
        if let Err(error) = blocking(move || firewall.close()).await {
            tracing::warn!(%vm, %error, "a link stays until its namespace ends");
        }
    });
}
