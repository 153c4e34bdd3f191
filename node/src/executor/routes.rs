//! Keeps the front's routes in step with the VMs that take traffic.

use std::sync::Arc;

use aenv_front::{Access, Route};
use aenv_statemachine::{Capture, Sandbox, SandboxCommand, SandboxId};

use super::{Executor, Unfinished, Vm};
use crate::blocking;

/// Whether a VM may have a route, and for which sandbox.
#[derive(Clone, Copy, Default)]
pub(super) struct Reach {
    sandbox: Option<SandboxId>,
    is_withdrawn: bool,
}

impl Executor {
    pub(crate) fn access(&self, Sandbox { id, spec, .. }: &Sandbox) -> Access {
        Access {
            access_token: spec.secure.then(|| self.secrets.access_token(*id)),
            traffic_token: spec.ingress.private.then(|| self.secrets.traffic_token(*id)),
            resumes: spec.auto_resume.is_some(),
            mask_host: spec.ingress.mask_host.clone(),
            https_ports: spec.ingress.https_ports.clone(),
            hide_loopback: spec.ingress.hide_loopback,
        }
    }

    /// Nothing, unless it is a client's and has a VM.
    pub(crate) fn route(&self, sandbox: &Sandbox) -> Option<Route> {
        let vm = self.vm(sandbox.vm.filter(|_| sandbox.owner.is_client())?)?;
        Some(Route { process: vm.name.clone(), access: self.access(sandbox) })
    }

    /// Keeps a first request from seeing the time at which its guest fell asleep.
    pub(crate) async fn await_wake(&self, sandbox: SandboxId) {
        let vm = self.engine.state().sandbox(sandbox).and_then(|it| self.vm(it.vm?));
        if let Some(vm) = vm.filter(|it| it.is_successor) {
            vm.await_clock().await;
        }
    }

    /// Gives a VM its route as soon as the journal says that it runs, since a launch that a crash cuts short is
    /// done again. Without a route its traffic depends on the node, and that is all.
    pub(super) fn open_route(self: &Arc<Self>, sandbox: SandboxId, vm: Arc<Vm>) {
        *vm.reach.lock() = Reach { sandbox: Some(sandbox), is_withdrawn: false };
        let this = self.clone();
        tokio::spawn(async move {
            let running = this.engine.until(|state| {
                match state.sandbox(sandbox).filter(|it| it.vm == Some(vm.id) && vm.fate.get().is_none()) {
                    Some(it) => it.takes_traffic().then(|| this.route(it)),
                    None => Some(None),
                }
            });
            let Some(Some(route)) = running.await else { return };
            this.await_wake(sandbox).await;
            let (front, reached) = (this.front.clone(), vm.clone());
            let publish = move || {
                let (front, vm, route) = (front.clone(), reached.clone(), route.clone());
                blocking(move || {
                    let reach = vm.reach.lock();
                    if reach.is_withdrawn { Ok(()) } else { front.dir.publish(sandbox, &route) }
                })
            };
            vm.insist(this.engine.clone(), "write a sandbox's route", publish).await;
        });
    }

    pub(super) fn withdraw_route(&self, vm: &Vm) -> Result<(), Unfinished> {
        let mut reach = vm.reach.lock();
        reach.is_withdrawn = true;
        let withdrawn = reach.sandbox.map_or(Ok(()), |sandbox| self.front.dir.withdraw(sandbox));
        withdrawn.map_err(Unfinished::at("remove a sandbox's route"))
    }

    /// Removes the routes of an earlier node that lead to no VM of this one.
    pub(super) fn sweep_routes(&self) -> std::io::Result<()> {
        let has_vm = |id| {
            self.engine.state().sandbox(id).filter(|it| !it.asleep).and_then(|it| self.vm(it.vm?)).is_some()
        };
        self.front.dir.published()?.filter(|id| !has_vm(*id)).try_for_each(|id| self.front.dir.withdraw(id))
    }

    /// Traffic waits for a guest that will run on, and must not be sent to one that will not.
    pub(super) async fn capture_routed(
        self: &Arc<Self>,
        capture: &Capture,
    ) -> Result<SandboxCommand, Unfinished> {
        let Some(vm) = self.vm(capture.vm).filter(|_| !capture.keep_running) else {
            return self.capture(capture).await;
        };
        self.withdraw_route(&vm)?;
        let report = self.capture(capture).await?;
        let SandboxCommand::Captured { sandbox, op, vmm } = report else {
            self.open_route(capture.sandbox, vm);
            return Ok(report);
        };
        let sleeps = self.engine.state().sandbox(sandbox).is_some_and(|it| it.stays_running());
        Ok(match vm.idleness().filter(|_| sleeps) {
            Some(idle) => SandboxCommand::CapturedIdle { sandbox, op, vmm, idle },
            None => SandboxCommand::Captured { sandbox, op, vmm },
        })
    }
}
