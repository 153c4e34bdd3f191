//! Starting a guest that has no saved memory from a [saved kernel](super::kernels), in place of a boot.
//!
//! The kernel is restored with disks of no size, now or ahead as a standby, and then given the image's. Its agent
//! mounts the root at its first init, as after a boot. Nobody has used the guest by then, so a start can be begun again:
//!
//! | What fails | What follows |
//! |---|---|
//! | Saving the kernel | A boot |
//! | A standby | A restore |
//! | The restore, or the guest afterwards | A boot. If that succeeds, the kernel is given up, unless the network was at fault |
//! | The image's disks do not open, or the agent calls the request bad | Nothing: a boot would fare no better |

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use aenv_fs::sync;
use aenv_statemachine::{FailureKind, Launch, Owner, VmId};
use aenv_telemetry::Stages;
use aenv_vmm::{Lent, SAVED_MEMORY, SAVED_STATE, Save, VmmError};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    Executor, Unfinished, Vm, agent, ending,
    kernels::{Name, SavedKernel, Shape},
    launch::{LaunchError, Spawned, open_and_link},
    modules::{BOOTED_WITH, KERNEL_PAGES},
    pool::Standby,
    vm::{Manifest, twin},
};
use crate::{blocking, failpoint, secrets::new_id};

/// A restore gets one such part of a start's time. By default that leaves time for a boot in the minute that the SDKs wait.
const PARTS_OF_TIMEOUT: u32 = 6;

type Started = Result<Arc<Vm>, LaunchError>;

/// Whose fault it is that a start from a saved kernel has failed.
enum Blame {
    Kernel(LaunchError),
    Image(LaunchError),
}

impl Executor {
    /// Starts the guest from a saved kernel if it would otherwise boot, and falls back on `plain`.
    pub(super) async fn on_saved_kernel_or(
        self: &Arc<Self>,
        launch: &Launch,
        plain: impl Future<Output = Started>,
    ) -> Result<Started, Unfinished> {
        let Some(kernel) = self.kernel_for(launch).await else { return Ok(plain.await) };
        let reservation = self.reserve(kernel.template());
        let standby = self.claim_standby(twin(reservation.sandbox), &kernel.image).await;
        let started = self.try_kernel(launch, &kernel, standby).await;
        // `base` is made once, and is no sign of more to come.
        let is_base =
            self.engine.state().sandbox(launch.sandbox).is_some_and(|it| matches!(it.owner, Owner::Base(_)));
        self.settle(reservation, is_base);
        let is_suspect = match started? {
            Ok(vm) => return Ok(Ok(vm)),
            Err(Blame::Image(error)) => return Ok(Err(error)),
            Err(Blame::Kernel(error)) => !matches!(error, LaunchError::Network(_) | LaunchError::Egress(_)),
        };
        metrics::counter!("aenv_preboot_fallbacks_total").increment(1);
        let booted = plain.await;
        if booted.is_ok() && is_suspect {
            self.kernels.give_up(kernel);
        }
        Ok(booted)
    }

    /// If it blames the kernel, nothing is left of the VM.
    async fn try_kernel(
        self: &Arc<Self>,
        launch: &Launch,
        kernel: &SavedKernel,
        mut standby: Option<Standby>,
    ) -> Result<Result<Arc<Vm>, Blame>, Unfinished> {
        metrics::counter!("aenv_pool_hits_total", "pool" => "sandbox").increment(standby.is_some().into());
        loop {
            let standby = standby.take();
            let is_fresh = standby.is_none();
            let starting = async {
                let standby = match standby {
                    Some(standby) => standby,
                    None => self.restore_kernel(launch.vm, kernel).await.map_err(Blame::Kernel)?,
                };
                self.give_image(launch, standby).await
            };
            match self.launching.take(starting).await {
                Ok(vm) => {
                    self.kernels.has_served(kernel);
                    if is_fresh {
                        self.watch_first_touches(&kernel.image, &vm);
                    }
                    return Ok(Ok(vm));
                }
                Err(blame @ Blame::Image(_)) => return Ok(Err(blame)),
                Err(Blame::Kernel(error)) => {
                    let said = ending::last_words(&self.home.vm(launch.vm));
                    tracing::warn!(sandbox = %launch.sandbox, is_fresh, "cannot start from a saved kernel: {error}{said}");
                    self.release(launch.vm).await?;
                    // An image may be what hangs, and is not waited for three times.
                    if is_fresh || matches!(error, LaunchError::TimedOut(_)) {
                        return Ok(Err(Blame::Kernel(error)));
                    }
                }
            }
        }
    }

    fn restore_patience(&self) -> Duration {
        self.boot.timeout / PARTS_OF_TIMEOUT
    }

    /// The first start of a shape waits for its kernel, so that it too shares those pages.
    async fn kernel_for(self: &Arc<Self>, launch: &Launch) -> Option<Arc<SavedKernel>> {
        if launch.image.memory.is_some() {
            return None;
        }
        let (shape, (recipe, stamp)) = (Shape::of(&launch.image), self.review_kernels()?);
        let turn = self.kernels.turn_to_make(shape);
        let _turn = timeout(2 * self.restore_patience(), turn.lock()).await.ok()?;
        let found = self.kernels.find(shape);
        if found.is_some() || self.kernels.is_resting(shape) || self.is_short_of_disk() {
            return found;
        }
        let (id, kernel) = (new_id(), self.kernels.describe(Name { recipe, shape, op: new_id() }, &stamp));
        let saved = self.launching.take(self.save_kernel(id, &kernel)).await;
        let said = ending::last_words(&self.home.vm(id));
        let executor = self.clone();
        self.starting.spawn(async move { executor.remove_unused(id).await });
        if let Err(error) = saved {
            tracing::warn!(?shape, "cannot save a booted kernel, so guests boot: {error}{said}");
            metrics::counter!("aenv_preboot_fallbacks_total").increment(1);
            self.kernels.give_up(kernel);
            return None;
        }
        tracing::info!(?shape, "saved a booted kernel");
        self.kernels.add(kernel.clone());
        Some(kernel)
    }

    async fn save_kernel(&self, id: VmId, kernel: &Arc<SavedKernel>) -> Result<(), LaunchError> {
        let (image, layers) = (kernel.name.shape.blank(), self.home.layers());
        let plan = self.plan(id, &image, &layers, false)?;
        let Spawned { vm, plan, .. } =
            self.spawn_planned((twin(id), id), (&image, &layers), plan, self.block.daemon(), false).await?;
        let saving = async {
            vm.load(plan).await?;
            agent::ask(&vm.network, "/sync").await?;
            let memory_bytes = u64::from(image.machine.memory_mib) << 20;
            let descriptors = vm.page_descriptors(memory_bytes).await;
            vm.set_running(false).await?;
            failpoint::reached("kernel-booted");
            let save = Save {
                dir: vm.dir.clone(),
                pid: vm.process.identity.pid,
                memory_bytes,
                below: Vec::new(),
                lazy: self.block.lazy.clone(),
                full: false,
                runs_on: false,
                descriptors,
            };
            Ok(Self::write_memory(&vm, save).await?)
        };
        self.attend(&vm, saving).await?;
        vm.end().await;
        let kernel = kernel.clone();
        blocking(move || store(&vm.dir, &kernel)).await.map_err(LaunchError::Store)
    }

    /// Leaves the guest running, once its agent has answered.
    async fn restore_kernel(&self, id: VmId, kernel: &SavedKernel) -> Result<Standby, LaunchError> {
        // QEMU has to have loaded the guest before its disks are touched.
        let plan = self.plan(id, &kernel.image, &kernel.dir, true)?;
        let Spawned { vm, plan, uplink } = self
            .spawn_planned((twin(id), id), (&kernel.image, &kernel.dir), plan, self.block.daemon(), true)
            .await?;
        let restoring = async {
            let op = kernel.name.op;
            let modules = vm.manifest.stamp.has_modules().then(|| (op.modules_layer(), BOOTED_WITH));
            for (layer, name) in modules.into_iter().chain([(op.kernel_layer(), KERNEL_PAGES)]) {
                fs::hard_link(kernel.file(layer), vm.dir.join(name)).map_err(LaunchError::Directory)?;
            }
            vm.load(plan).await?;
            vm.set_running(true).await?;
            Ok(agent::ask(&vm.network, "/sync").await?)
        };
        let patience = self.restore_patience();
        let silent = Err(LaunchError::SilentKernel(patience));
        self.attend(&vm, async { timeout(patience, restoring).await.unwrap_or(silent) }).await?;
        Ok(Standby { vm, uplink })
    }

    pub(super) async fn warm_up_kernel(
        &self,
        id: VmId,
        kernel: &SavedKernel,
        dismiss: &CancellationToken,
    ) -> Result<Standby, LaunchError> {
        let Standby { vm, uplink } = self.restore_kernel(id, kernel).await?;
        let readying = async {
            let uplink = self.wire(&vm, uplink).await?;
            vm.set_running(false).await?;
            Ok(uplink)
        };
        let readying =
            async { dismiss.run_until_cancelled(readying).await.unwrap_or(Err(LaunchError::Dismissed)) };
        let uplink = self.attend(&vm, readying).await?;
        Ok(Standby { vm, uplink })
    }

    /// Makes a restored kernel the launch's VM.
    async fn give_image(&self, launch: &Launch, Standby { vm, uplink }: Standby) -> Result<Arc<Vm>, Blame> {
        let (id, mut stages) = (launch.vm, Stages::of("launch"));
        let (dir, links) =
            (self.home.vm(id), Vec::from_iter((0..launch.image.disks.len()).map(aenv_vmm::disk)));
        let bare = self.rename(vm, id).await.map_err(Blame::Kernel)?;
        let opening = async {
            // That also takes them from the VMM's view.
            links
                .iter()
                .try_for_each(|link| fs::remove_file(dir.join(link)))
                .map_err(LaunchError::Directory)?;
            open_and_link(&bare.daemon, id, &dir, self.disk_devices(id, &launch.image).collect()).await
        };
        let opened = opening.await;
        let Vm { manifest: Manifest { stamp, cell, .. }, process, network, daemon, .. } = bare;
        let spawned = (process, cell);
        let mut manifest = Manifest::new(launch.sandbox, &spawned, &self.host.preferred, &daemon, id);
        manifest.stamp = stamp;
        let vm = Vm::new(self, id, manifest, spawned.0, network, daemon);
        if let Err(error) = opened.and_then(|()| vm.manifest.write(&dir).map_err(LaunchError::Directory)) {
            vm.end().await;
            return Err(if vm.devices_lost.is_cancelled() {
                Blame::Kernel(error)
            } else {
                Blame::Image(error)
            });
        }
        failpoint::reached("kernel-disks");
        stages.end("disks");

        let (given, sizes) = (vm.clone(), Vec::from_iter(launch.image.disks.iter().map(|disk| disk.bytes)));
        let replace = move || -> Result<(), VmmError> {
            given.manifest.cell.lend(
                &given.process,
                &dir,
                &Vec::from_iter(links.iter().map(Lent::to_write)),
            )?;
            given.manifest.vmm.vmm().replace_disks(&dir, &sizes)
        };
        let running = async {
            vm.set_running(true).await?;
            blocking(replace).await
        };
        let stuck = |_| Err(io::Error::from(io::ErrorKind::TimedOut).into());
        let running = async { timeout(self.restore_patience(), running).await.unwrap_or_else(stuck) };
        let Err(error) = self.admit(launch, &vm, uplink, running).await else { return Ok(vm) };
        // On a full disk a boot's writes would wait as well.
        let is_held = matches!(error, LaunchError::TimedOut(_)) && self.is_short_of_disk();
        Err(if is_held || error.kind() == FailureKind::Invalid {
            Blame::Image(error)
        } else {
            Blame::Kernel(error)
        })
    }

    /// Gives a standby's directory and devices to VM `id`. Its process and cgroup keep their names, as a slot's do.
    async fn rename(&self, vm: Arc<Vm>, id: VmId) -> Result<Vm, LaunchError> {
        let (old, dir) = (vm.id, self.home.vm(id));
        let renamed = Arc::try_unwrap(vm).map_err(|vm| (vm, io::Error::other("its VM is in use")));
        let renamed = renamed.and_then(|vm| match fs::rename(&vm.dir, dir) {
            Ok(()) => Ok(vm),
            Err(error) => Err((Arc::new(vm), error)),
        });
        match renamed {
            Ok(vm) => {
                for name in vm.daemon.held_by(old).into_iter().filter(|_| old != id) {
                    vm.daemon.hold(id, &name);
                    // It has another user now, so the daemon is not asked.
                    let _ = vm.daemon.let_go(old, &name).await;
                }
                Ok(vm)
            }
            Err((vm, error)) => {
                vm.end().await;
                self.remove_unused(old).await;
                Err(LaunchError::Directory(error))
            }
        }
    }
}

/// Moves what was saved out of its VM's directory. Layers will be links to these files, so they are made durable.
fn store(from: &Path, kernel: &SavedKernel) -> io::Result<()> {
    let op = kernel.name.op;
    DirBuilder::new().recursive(true).mode(0o700).create(&kernel.dir)?;
    [SAVED_MEMORY, SAVED_STATE].into_iter().try_for_each(|name| sync(&from.join(name)))?;
    fs::rename(from.join(SAVED_MEMORY), kernel.file(op.kernel_layer()))?;
    if from.join(BOOTED_WITH).try_exists()? {
        fs::rename(from.join(BOOTED_WITH), kernel.file(op.modules_layer()))?;
    }
    sync(&kernel.dir)?;
    failpoint::reached("kernel-placed");
    fs::rename(from.join(SAVED_STATE), kernel.vm_state())
}
