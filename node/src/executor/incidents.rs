//! Finding what has harmed a guest, in its console and at the block daemon. Both keep the evidence
//! while no node runs, and neither needs the guest to answer.

use std::{path::Path, sync::Arc, time::Duration};

use aenv_statemachine::{Actor, Incident, IncidentCause, Phase, Sandbox, SandboxCommand, SandboxId, VmId};
use aenv_ublkd::{Fault, FaultKind, Role};
use aenv_vmm::CONSOLE;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Executor, ending, vm::Manifest};
use crate::blocking;

const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A kill must not wait long for a daemon that does not answer.
const DAEMON_PATIENCE: Duration = Duration::from_secs(2);
/// How long a reader of events waits for an ending that has begun.
const ENDING_PATIENCE: Duration = Duration::from_secs(10);
const SEARCHED_BYTES: u64 = 64 << 10;
/// The first is the guest kernel's, and the second that of the agent's supervisor.
const SIGNS: [(&str, IncidentCause); 2] = [
    ("ut of memory: Killed process ", IncidentCause::GuestOutOfMemory),
    ("aenv-guest: the server ended", IncidentCause::AgentRestarted),
];

/// A VM to look at.
pub(super) struct Suspect {
    pub(super) sandbox: SandboxId,
    pub(super) vm: VmId,
    pub(super) manifest: Manifest,
    pub(super) has_died: bool,
}

impl Executor {
    pub(crate) async fn watch_incidents(self: Arc<Self>) {
        loop {
            sleep(LOOK_EVERY).await;
            let watched = Vec::from_iter(self.vms.lock().values().filter_map(|vm| vm.manifest.sandbox()));
            self.journal_incidents(watched).await;
        }
    }

    /// Returns once the journal has what has happened to a sandbox so far, with its end if its VM is gone.
    pub(crate) async fn bring_events_up_to_date(&self, sandbox: SandboxId) {
        self.journal_incidents(vec![sandbox]).await;
        self.await_ending(sandbox).await;
    }

    /// Waits, if a sandbox is about to end, until it has.
    pub(crate) async fn await_ending(&self, sandbox: SandboxId) {
        let is_ending = |it: &Sandbox| match it.phase {
            Phase::Killing { .. } => true,
            _ => it.has_guest() && it.vm.and_then(|vm| self.vm(vm)).is_some_and(|vm| vm.gone.is_cancelled()),
        };
        let ended =
            self.engine.until(|state| state.sandbox(sandbox).is_none_or(|it| !is_ending(it)).then_some(()));
        let _ = timeout(ENDING_PATIENCE, ended).await;
    }

    /// What a full journal refuses is found again at the next look.
    async fn journal_incidents(&self, sandboxes: Vec<SandboxId>) {
        let suspects = Vec::from_iter(sandboxes.into_iter().filter_map(|sandbox| self.suspect(sandbox)));
        let found = self.find_incidents(suspects).await;
        join_all(found.into_iter().map(|command| self.engine.submit(Actor::Node, command))).await;
    }

    /// For a VM whose evidence is about to go. The reports come before any that follows.
    pub(super) async fn report_incidents(&self, suspect: Option<Suspect>) {
        let found = self.find_incidents(Vec::from_iter(suspect)).await;
        found.into_iter().for_each(|command| self.engine.report(command));
    }

    pub(super) fn suspect(&self, sandbox: SandboxId) -> Option<Suspect> {
        let vm = self.engine.state().sandbox(sandbox)?.vm?;
        let watched = self.vm(vm)?;
        Some(Suspect {
            sandbox,
            vm,
            manifest: watched.manifest.clone(),
            has_died: watched.gone.is_cancelled(),
        })
    }

    async fn find_incidents(&self, suspects: Vec<Suspect>) -> Vec<SandboxCommand> {
        if suspects.is_empty() {
            return Vec::new();
        }
        let mut devices = Vec::from_iter(suspects.iter().flat_map(|it| it.manifest.devices.iter().cloned()));
        devices.sort_unstable();
        devices.dedup();
        let faults = timeout(DAEMON_PATIENCE, self.block.daemon().client.faults(devices)).await;
        let faults = faults.ok().and_then(Result::ok).unwrap_or_default();
        let (home, engine) = (self.home.clone(), self.engine.clone());
        blocking(move || {
            let mut commands = Vec::new();
            for suspect @ &Suspect { sandbox, vm, .. } in &suspects {
                let mut found = in_console(&home.vm(vm));
                found.extend(faults.iter().filter_map(|fault| suspect.suffered(fault)));
                found.retain(|incident| {
                    engine.state().sandbox(sandbox).is_some_and(|it| it.is_news(incident))
                });
                commands.extend(found.into_iter().map(|incident| SandboxCommand::Incident {
                    sandbox,
                    vm,
                    incident,
                }));
            }
            commands
        })
        .await
    }
}

impl Suspect {
    /// VMs from one snapshot share its memory device, which may be older than this one.
    fn suffered(&self, fault: &Fault) -> Option<Incident> {
        let (cause, is_failure) = match fault.kind {
            FaultKind::DiskFull => (IncidentCause::DiskFull, false),
            FaultKind::OriginUnreachable => (IncidentCause::OriginUnreachable, false),
            FaultKind::Damaged => (IncidentCause::LayerDamaged, true),
            FaultKind::Io => (IncidentCause::IoError, true),
        };
        let has_met_it = self.manifest.devices.contains(&fault.device)
            && fault.age <= self.manifest.process.age()
            // No VMM outlives a failed read of a page that it needs.
            && (self.has_died || !is_failure || fault.role != Role::Memory);
        has_met_it.then(|| Incident { cause, count: fault.count, detail: fault.detail.clone() })
    }
}

fn in_console(dir: &Path) -> Vec<Incident> {
    let tail = ending::tail(&dir.join(CONSOLE), SEARCHED_BYTES).unwrap_or_default();
    let incident = |(sign, cause): (&str, _)| {
        let lines = Vec::from_iter(tail.lines().filter(|line| line.contains(sign)));
        Some(Incident { cause, count: lines.len() as u64, detail: ending::printable(lines.last()?) })
    };
    SIGNS.into_iter().filter_map(incident).collect()
}
