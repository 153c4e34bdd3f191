//! Sleeping and waking: the VMM goes and another comes, while the network stays, with every connection in it.
//!
//! A *keeper*, a process that does nothing, holds the network in between, so that it needs no node. If the keeper
//! is lost too, as in a power cut, the guest wakes in a new network, and only its connections are lost.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use aenv_front::Keeping;
use aenv_network::{Doorbell, Firewall, Missed, Network};
use aenv_statemachine::{HostCommand, IncidentCause, Launch, SandboxCommand, SandboxId, VmId};
use aenv_vmm::{Identity, Process, find_keeper, spawn_keeper};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{
    Executor, Unfinished, Vm, capture, egress, ending,
    launch::{LaunchError, Spawned},
    vm::Fate,
};
use crate::{blocking, failpoint};

const KEEP_ATTEMPTS: u32 = 10;
const KEEP_AGAIN: Duration = Duration::from_millis(500);

/// A VM's network, with all that must last as long.
#[derive(Clone)]
pub(super) struct Wiring {
    /// What the front knows it by: its first VMM.
    pub(super) name: Identity,
    pub(super) network: Network,
    pub(super) firewall: Arc<Firewall>,
    pub(super) gone: CancellationToken,
}

/// The network of a guest that has slept, until its VM is removed.
pub(super) struct Kept {
    pub(super) wiring: Wiring,
    keeper: Mutex<Option<Arc<Process>>>,
    /// Has the tap while no VMM does.
    listener: Mutex<Option<JoinHandle<()>>>,
    missed: Arc<Mutex<Missed>>,
}

impl Kept {
    fn new(wiring: Wiring, keeper: Option<Process>) -> Arc<Self> {
        let keeper = Mutex::new(keeper.map(Arc::new));
        Arc::new(Self { wiring, keeper, listener: Mutex::default(), missed: Arc::default() })
    }

    async fn stop_listening(&self) {
        let listener = self.listener.lock().take();
        if let Some(listener) = listener {
            listener.abort();
            let _ = listener.await;
        }
    }
}

impl Executor {
    pub(super) fn kept(&self, id: VmId) -> Option<Arc<Kept>> {
        self.kept.lock().get(&id).cloned()
    }

    /// The one that a VM has kept, or else a new one for the network of its first VMM.
    pub(super) fn wiring(&self, id: VmId, name: &Identity, network: Network) -> Wiring {
        if let Some(kept) = self.kept(id) {
            return kept.wiring.clone();
        }
        let (front, relayed) = (self.front.clone(), name.clone());
        let tell_relay = Box::new(move |policy: &_, is_needed| front.tell_relay(&relayed, policy, is_needed));
        let firewall = Firewall::new(network.clone(), self.host_network.clone(), tell_relay);
        Wiring { name: name.clone(), network, firewall, gone: CancellationToken::new() }
    }

    /// Ends the VMM of a guest that is saved.
    pub(super) async fn put_to_sleep(&self, sandbox: SandboxId, id: VmId) -> Result<(), Unfinished> {
        if let Some(vm) = self.vm(id) {
            if *vm.fate.get_or_init(|| Fate::Sleeps) == Fate::Ends {
                // Its VMM has died, and its streams have been ended.
                return self.release(id).await;
            }
            let kept = self.kept.lock().entry(id).or_insert_with(|| Kept::new(vm.wiring(), None)).clone();
            let mut attempts = 1..KEEP_ATTEMPTS;
            while let Err(error) = self.keep(&kept, &vm).await {
                if attempts.next().is_none() {
                    // Its memory is needed, and a kill must be able to follow.
                    tracing::error!(%sandbox, %error, "cannot keep a sleeping guest's network");
                    return self.release(id).await;
                }
                tokio::time::sleep(KEEP_AGAIN).await;
            }
        }
        failpoint::reached("sleep-kept");
        self.remove_vmm(id).await?;
        self.listen(sandbox, id);
        Ok(())
    }

    /// Sees to it that the network has a keeper, and that the front knows of that and of the VMM.
    async fn keep(&self, kept: &Arc<Kept>, vm: &Arc<Vm>) -> io::Result<()> {
        let (kept, vm, front) = (kept.clone(), vm.clone(), self.front.clone());
        blocking(move || {
            let mut slot = kept.keeper.lock();
            // Waiting for one that has exited leaves no zombie.
            slot.take_if(|it| it.has_exited())
                .into_iter()
                .for_each(|it| drop(tokio::spawn(async move { it.exited().await })));
            let keeper = match &*slot {
                Some(keeper) => keeper,
                None => slot.insert(Arc::new(spawn_keeper(&vm.dir, &vm.network)?)),
            };
            failpoint::reached("sleep-keeper");
            let (name, keeper, vmm) = (vm.name.clone(), keeper.identity.clone(), vm.process.identity.clone());
            front.dir.keep(&Keeping { vm: vm.id, name, keeper, vmm })
        })
        .await
    }

    /// Has a packet wake the guest.
    pub(super) fn listen(&self, sandbox: SandboxId, id: VmId) {
        let Some(kept) = self.kept(id) else { return };
        let (network, missed, engine) =
            (kept.wiring.network.clone(), kept.missed.clone(), self.engine.clone());
        let listening = async move {
            let answer = async {
                let (doorbell, mut has_room, mut is_wanted) = (Doorbell::open(&network).await?, true, false);
                while has_room {
                    let wakes = doorbell.ring(|frame| has_room = missed.lock().push(frame)).await?;
                    if wakes && !std::mem::replace(&mut is_wanted, true) {
                        engine.report(HostCommand::Want { sandbox });
                    }
                }
                io::Result::Ok(())
            };
            tokio::select! {
                // A successor needs the tap.
                () = engine.ended() => {}
                ended = answer => {
                    let _ = ended.inspect_err(|error| tracing::warn!(%sandbox, %error, "cannot hear a sleeping guest's packets"));
                    engine.report(HostCommand::Want { sandbox });
                }
            }
        };
        kept.listener.lock().get_or_insert_with(|| tokio::spawn(listening));
    }

    pub(super) async fn wake(self: &Arc<Self>, launch: &Launch) -> Result<SandboxCommand, Unfinished> {
        let (sandbox, id, _counted) = (launch.sandbox, launch.vm, self.starting.token());
        // An attempt that was left unfinished may have left something.
        self.remove_vmm(id).await?;
        if self.kept(id).is_some_and(|it| it.keeper.lock().as_ref().is_none_or(|it| it.has_exited())) {
            self.drop_network(id).await?;
        }
        let vm = match self.launching.take(self.load_stopped(launch)).await {
            Ok(vm) => vm,
            Err(error) => {
                let refuses_clock = aenv_vmm::is_about_the_clock(&error.to_string());
                self.idling.clocks_stand_still.fetch_or(refuses_clock, Ordering::Relaxed);
                let error =
                    if refuses_clock { error } else { self.blame_platform(&launch.image, error, false) };
                let message =
                    format!("cannot wake the sandbox: {error}{}", ending::last_words(&self.home.vm(id)));
                tracing::warn!(%sandbox, "{message}");
                self.remove_vmm(id).await?;
                self.listen(sandbox, id);
                return Ok(SandboxCommand::LaunchFailed {
                    sandbox,
                    vm: id,
                    failure: self.failure(error.kind(), message),
                });
            }
        };
        if !vm.is_successor {
            vm.report(&self.engine, IncidentCause::ConnectionsLost, "its network ended while it slept");
        }
        self.watch(sandbox, vm.clone());
        // The policy may have changed during the sleep. A failure cuts the guest off, and is repeated.
        let _ = self.enforce_on(sandbox, vm.clone()).await;
        if let Some(kept) = self.kept(id) {
            let missed = std::mem::take(&mut *kept.missed.lock());
            tokio::task::spawn_blocking(move || {
                let handed = missed.hand_over(&kept.wiring.network);
                handed.inspect_err(
                    |error| tracing::warn!(%sandbox, %error, "a guest has missed packets in its sleep"),
                )
            });
        }
        self.report_lateness(sandbox, &vm);
        failpoint::reached("wake-loaded");
        let engine = self.engine.clone();
        vm.resume_after(&self.engine, async move {
            let woke =
                engine.until(|state| state.sandbox(sandbox).is_none_or(|it| !it.asleep).then_some(())).await;
            failpoint::reached("wake-journalled");
            woke.is_some()
        });
        Ok(SandboxCommand::Launched { sandbox, vm: id })
    }

    async fn load_stopped(&self, launch: &Launch) -> Result<Arc<Vm>, LaunchError> {
        let kept = self.kept(launch.vm);
        if let Some(kept) = &kept {
            kept.stop_listening().await;
        }
        let Spawned { vm, plan, .. } =
            self.spawn_vm(launch.sandbox, launch.vm, &launch.image, self.block.daemon(), true).await?;
        let loading = async {
            capture::mark_stopped(&vm.dir).map_err(LaunchError::Directory)?;
            if let Some(kept) = &kept
                && let Err(error) = self.keep(kept, &vm).await
            {
                tracing::warn!(%error, "the front cannot hold a guest that has woken");
            }
            Ok(vm.load(plan).await?)
        };
        self.attend(&vm, loading).await.map(|()| vm.clone())
    }

    /// Ends the network that a VM has kept, and with it the streams in it.
    pub(super) async fn drop_network(&self, id: VmId) -> Result<(), Unfinished> {
        let Some(kept) = self.kept(id) else { return Ok(()) };
        kept.stop_listening().await;
        let keeper = kept.keeper.lock().clone();
        if let Some(keeper) = keeper {
            keeper.kill();
            keeper.exited().await;
        }
        kept.wiring.gone.cancel();
        egress::close(id, kept.wiring.firewall.clone());
        self.front.dir.forget(&kept.wiring.name).map_err(Unfinished::at("forget a network's keeper"))?;
        self.kept.lock().remove(&id);
        Ok(())
    }

    /// Takes over the networks that an earlier node kept, and returns their VMs.
    pub(super) fn adopt_networks(&self) -> io::Result<Vec<VmId>> {
        for keeping in self.front.dir.keepings()? {
            match keeping.holder()? {
                Some((_, network)) => {
                    let kept = Kept::new(
                        self.wiring(keeping.vm, &keeping.name, network),
                        Process::find(&keeping.keeper)?,
                    );
                    self.kept.lock().insert(keeping.vm, kept);
                }
                None => self.front.dir.forget(&keeping.name)?,
            }
        }
        Ok(self.kept.lock().keys().copied().collect())
    }

    /// Ends a keeper that the last node started just before it died, and did not write down.
    pub(super) fn end_stray_keeper(&self, id: VmId) -> io::Result<()> {
        let known = self.kept(id).and_then(|it| Some(it.keeper.lock().as_ref()?.identity.clone()));
        let stray = find_keeper(&self.home.vm(id))?.filter(|it| Some(&it.identity) != known.as_ref());
        stray.iter().for_each(Process::kill);
        Ok(())
    }
}
