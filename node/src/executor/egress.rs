//! Keeps each VM's firewall in step with the policy that the journal holds for its sandbox.

use std::sync::Arc;

use aenv_network::{EgressError, Entries, Firewall, Gate, Policy, PolicyError, Uplink};
use aenv_statemachine::{Egress, SandboxId, VmId};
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
        // Without one it has since been paused or rewound, and its next launch reads the policy.
        let Some(vm) = vm.and_then(|vm| self.vm(vm)) else { return Ok(()) };
        self.enforce_on(sandbox, vm).await
    }

    pub(super) async fn enforce_on(&self, sandbox: SandboxId, vm: Arc<Vm>) -> Result<(), EgressError> {
        let engine = self.engine.clone();
        let wanted =
            move || if engine.has_ended() { Err(EgressError::Stopped) } else { journalled(&engine, sandbox) };
        blocking(move || {
            let result = tracing::warn_span!("egress", %sandbox).in_scope(|| vm.firewall.enforce(wanted));
            if !matches!(result, Ok(()) | Err(EgressError::Stopped)) && !vm.firewall.is_cut_off() {
                tracing::error!(vm = %vm.id, "ending a VM that can be neither given its policy nor cut off");
                vm.process.kill();
            }
            result
        })
        .await
    }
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
