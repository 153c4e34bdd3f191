//! Reconciling the replayed state with what is found running, before any step is performed.
//!
//! | The journal says | Found | What is done |
//! |---|---|---|
//! | Running, or being captured | its VMM, on the same block daemon | adopted, and given the journal's network policy |
//! | Running, or being captured | a manifest from another boot, or none | lost: `HostRestarted` |
//! | Running, or being captured | its VMM or its daemon is gone | lost, with the reason from `ending` |
//! | Falling asleep, and saved | its VMM, or not | adopted if it is there, so that its network can still be kept |
//! | Asleep, or waking | anything | removed, but for the network that it has kept |
//! | Starting, or being removed | anything | removed; the owed step then starts afresh |
//! | Nothing about this VM | a process, device or directory | removed |

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    sync::Arc,
    time::Duration,
};

use aenv_statemachine::{EndReason, Phase, Sandbox, SandboxCommand, SandboxEffect, SandboxId, VmId};
use aenv_vmm::Process;
use futures_util::{StreamExt, stream};

use super::{Executor, Unfinished, Vm, capture, ending, incidents::Suspect, vm::Manifest};
use crate::secrets::new_id;

/// How many VMs are given their policies at a time.
const AT_ONCE: usize = 16;
const STRAY_PATIENCE: Duration = Duration::from_secs(5);

type Loss = (EndReason, Option<String>);

impl Executor {
    /// Returns how many VMs were adopted.
    pub(crate) async fn adopt(self: &Arc<Self>) -> Result<usize, Unfinished> {
        let of = |is_wanted: fn(&Sandbox) -> bool| -> BTreeMap<VmId, SandboxId> {
            self.engine
                .state()
                .sandboxes()
                .filter(|it| is_wanted(it))
                .filter_map(|it| Some((it.vm?, it.id)))
                .collect()
        };
        let (live, asleep) = (of(Sandbox::has_guest), of(|it| it.asleep && it.stays_running()));
        let falling_asleep = of(|it| matches!(it.phase, Phase::Sleeping { captured: true, .. }));
        #[cfg(feature = "simulated")]
        if self.host.is_simulated() {
            return Ok(live.len());
        }
        let kept = self.adopt_networks().map_err(Unfinished::at("adopt a network"))?;
        for (&vm, &sandbox) in &falling_asleep {
            self.end_stray_keeper(vm).map_err(Unfinished::at("look for a keeper"))?;
            if let Ok(found) = self.find(vm).map_err(Unfinished::at("adopt a VM"))? {
                self.watch(sandbox, found);
            }
        }
        let mut adopted = Vec::new();
        for (&vm, &sandbox) in &live {
            match self.find(vm).map_err(Unfinished::at("adopt a VM"))? {
                Ok(found) => {
                    self.watch(sandbox, found.clone());
                    // The last node may have died while it was still trying to resume the guest.
                    let owed = self.engine.state().sandbox(sandbox).and_then(Sandbox::owed);
                    let op = if let Some(SandboxEffect::Capture(it)) = owed { Some(it.op) } else { None };
                    if capture::may_be_left_stopped(&found.dir, op).map_err(Unfinished::at("adopt a VM"))? {
                        drop(found.resume(&self.engine));
                    }
                    adopted.push((sandbox, found));
                }
                Err((reason, detail)) => {
                    tracing::warn!(%sandbox, ?reason, detail, "a VM was lost while no node ran");
                    let manifest = Manifest::read(&self.home.vm(vm)).ok().flatten();
                    let suspect = manifest.map(|manifest| Suspect { sandbox, vm, manifest, has_died: true });
                    self.report_incidents(suspect).await;
                    self.engine.report(SandboxCommand::VmLost { sandbox, vm, op: new_id(), reason, detail });
                }
            }
        }

        self.sweep_routes().map_err(Unfinished::at("remove stale routes"))?;

        // The last node may have died between journalling a policy and loading it.
        let enforcing = stream::iter(adopted.clone()).for_each_concurrent(AT_ONCE, async |(sandbox, vm)| {
            if let Err(error) = self.enforce_on(sandbox, vm).await {
                tracing::warn!(%sandbox, %error, "a sandbox has no egress until its policy can be loaded");
            }
        });
        enforcing.await;

        let unreadable = Unfinished::at("list the VMs");
        let mut strays = BTreeSet::from_iter(kept);
        for entry in fs::read_dir(self.home.vms()).map_err(&unreadable)? {
            let id: Option<VmId> =
                entry.map_err(&unreadable)?.file_name().to_str().and_then(|name| name.parse().ok());
            strays.extend(id);
        }
        // A lost VM keeps its directory, the evidence of why, until its ending is journalled.
        strays.retain(|id| !live.contains_key(id) && !falling_asleep.contains_key(id));
        let remove = async |id| match asleep.get(&id) {
            Some(&sandbox) => self.remove_vmm(id).await.map(|()| self.listen(sandbox, id)),
            None => self.remove_stray(id).await,
        };
        futures_util::future::try_join_all(strays.into_iter().map(remove)).await?;
        self.block.daemon().close_unheld().await?;
        self.confinement.sweep();
        Ok(adopted.len() + asleep.len())
    }

    /// A VMM that waits for an origin cannot exit, and its kill must not keep the node from serving.
    async fn remove_stray(self: &Arc<Self>, id: VmId) -> Result<(), Unfinished> {
        let is_its_kill = |it: &Sandbox| it.vm == Some(id) && matches!(it.phase, Phase::Killing { .. });
        let mut release = std::pin::pin!(self.release(id));
        match tokio::time::timeout(STRAY_PATIENCE, &mut release).await {
            Ok(released) => released,
            // The kill's own step does the rest.
            Err(_) if self.engine.state().sandboxes().any(is_its_kill) => Ok(()),
            Err(_) => release.await,
        }
    }

    fn find(&self, id: VmId) -> io::Result<Result<Arc<Vm>, Loss>> {
        let (dir, daemon) = (self.home.vm(id), self.block.daemon());
        let manifest = match Manifest::read(&dir)? {
            Some(manifest) if manifest.process.is_of_this_boot()? => manifest,
            _ => return Ok(Err((EndReason::HostRestarted, None))),
        };
        let daemon_lost = manifest.daemon != daemon.client.generation();
        let loss = || Ok(Err(ending::explain(&dir, &manifest.process, daemon_lost, None)));
        let Some(process) = Process::find(&manifest.process)?.filter(|_| !daemon_lost) else { return loss() };
        let Some(network) = process.network()? else { return loss() };
        manifest.devices.iter().for_each(|name| daemon.hold(id, name));
        Ok(Ok(Vm::new(self, id, manifest, process, network, daemon)))
    }
}
