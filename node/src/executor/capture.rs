//! Saving a guest: stop it, save its changed pages, seal its disks, let it go on, make it all durable.
//!
//! Memory and disks must be from one instant, and saving pages may reset the VMM's record of
//! them. So the step keeps a marker in the VM's directory, and settles it *before* the guest runs
//! again. A marker changes by rename, which needs no free space. A node that repeats the step finds:
//!
//! | Marker | The guest | What is done |
//! |---|---|---|
//! | none | has not been touched | everything |
//! | `begun` | has not run since it was stopped | everything, saving all pages; a seal is not repeated |
//! | `saved` | may have run on | only the fsyncs |
//! | `failed` | may have run on | nothing: the failure is reported |
//! | `unsound`, of any capture | has a disk that the host failed to write | nothing: a failure is reported |
//!
//! Linux reports a failed write-back once, and then drops the data. A later fsync would succeed
//! without it, so such a VM is never captured again. Its last checkpoint stays whole.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
};

use aenv_fs::{is_full, unless_missing};
use aenv_statemachine::{Capture, FailureKind, IncidentCause, LayerId, OpId, Part, SandboxCommand};
use aenv_telemetry::Stages;
use aenv_ublkd::{ClientError, DeviceSpec, Frontend, Role};
use aenv_vmm::{self, Descriptors, Lent, SAVED_MEMORY, SAVED_STATE, Save, VmmError, writable};
use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::{Executor, Unfinished, Vm, agent, stamp, vm::disk_device};
use crate::{blocking, engine::now, failpoint};

/// Registers and devices take some tens of KiB for each processor.
const LARGEST_STATE: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum CaptureError {
    #[error("its VM is gone")]
    Gone,
    #[error("it failed just before the node restarted")]
    FailedEarlier,
    #[error("cannot note the capture's progress: {0}")]
    Marker(io::Error),
    #[error(transparent)]
    Agent(#[from] agent::AgentError),
    #[error("cannot finish the guest's writes: {0}")]
    Held(ClientError),
    #[error("cannot stop the guest: {0}")]
    Stop(VmmError),
    #[error("cannot save the guest's memory: {0}")]
    SaveMemory(VmmError),
    #[error("cannot take the guest's memory into a layer: {0}")]
    MemoryDevice(ClientError),
    #[error("cannot move the saved memory into place: {0}")]
    Place(io::Error),
    #[error("the host failed to write the guest's disk: {0}")]
    SyncDisk(io::Error),
    #[error("the host once failed to write its disk, so only its last checkpoint is whole")]
    Unsound,
    #[error("cannot open the guest's disk: {0}")]
    OpenDisk(io::Error),
    #[error("cannot seal the guest's disk: {0}")]
    SealDisk(ClientError),
    #[error("cannot make the new layers durable: {0}")]
    Sync(io::Error),
}

impl CaptureError {
    fn kind(&self) -> FailureKind {
        use CaptureError::*;
        match self {
            Agent(agent::AgentError::Held) => FailureKind::NoRoom,
            Agent(_) => FailureKind::Incompatible,
            Held(_) => FailureKind::DiskFull,
            Marker(it) | Place(it) | SyncDisk(it) | OpenDisk(it) | Sync(it) if is_full(it.kind()) => {
                FailureKind::DiskFull
            }
            Stop(it) | SaveMemory(it) if it.is_disk_full() => FailureKind::DiskFull,
            MemoryDevice(ClientError::DiskFull(_)) | SealDisk(ClientError::DiskFull(_)) => {
                FailureKind::DiskFull
            }
            _ => FailureKind::Internal,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Begun,
    Saved,
    Failed,
    Unsound,
}

struct Marker<'a> {
    dir: &'a Path,
    op: OpId,
}

impl Marker<'_> {
    fn path(&self, stage: Stage) -> PathBuf {
        let op = if stage == Stage::Unsound { "any".into() } else { self.op.to_string() };
        self.dir.join(format!("capture-{op}.{stage:?}").to_lowercase())
    }

    fn stage(&self) -> io::Result<Option<Stage>> {
        for stage in [Stage::Begun, Stage::Saved, Stage::Failed, Stage::Unsound] {
            if self.path(stage).try_exists()? {
                return Ok(Some(stage));
            }
        }
        Ok(None)
    }

    /// Takes over the marker of the last capture, whose outcome is in the journal by now.
    fn set(&self, stage: Stage) -> io::Result<()> {
        match last_marker(self.dir)? {
            Some(last) => fs::rename(last, self.path(stage)),
            None => File::create(self.path(stage)).map(drop),
        }
    }
}

/// Has the next node resume a guest that is loaded stopped, as it does one that a capture has touched.
pub(super) fn mark_stopped(dir: &Path) -> io::Result<()> {
    File::create(dir.join("capture-none")).map(drop)
}

/// Whether a guest has once been stopped, and capture `op`, which would see to it, has not begun.
pub(super) fn may_be_left_stopped(dir: &Path, op: Option<OpId>) -> io::Result<bool> {
    let stage = op.map(|op| Marker { dir, op }.stage()).transpose()?.flatten();
    Ok(stage.is_none() && last_marker(dir)?.is_some())
}

/// There is none until the guest has been stopped.
fn last_marker(dir: &Path) -> io::Result<Option<PathBuf>> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"capture-") {
            return Ok(Some(entry.path()));
        }
    }
    Ok(None)
}

impl Executor {
    pub(super) async fn capture_in_turn(
        self: &Arc<Self>,
        capture: &Capture,
        awaited: &CancellationToken,
    ) -> Result<SandboxCommand, Unfinished> {
        let work = self.capture_routed(capture);
        let deadline = self.engine.state().sandbox(capture.sandbox).map(|it| it.deadline);
        // One that is repeated has had its turn, and its guest may be standing still.
        if matches!(Marker { dir: &self.home.vm(capture.vm), op: capture.op }.stage(), Ok(Some(_))) {
            work.await
        } else if !capture.keep_running && deadline.is_some_and(|it| it <= now()) {
            self.expiring.take_unless(awaited, &self.capturing, work).await
        } else {
            self.capturing.take(work).await
        }
    }

    pub(super) async fn capture(&self, capture: &Capture) -> Result<SandboxCommand, Unfinished> {
        let Capture { sandbox, op, .. } = *capture;
        let result = match self.vm(capture.vm) {
            Some(vm) => {
                self.capture_vm(&vm, capture).await?.map(|()| stamp::journalled(vm.manifest.stamp.clone()))
            }
            None => Err(CaptureError::Gone),
        };
        failpoint::reached("capture-synced");
        let error = match result {
            Ok(vmm) => return Ok(SandboxCommand::Captured { sandbox, op, vmm }),
            Err(error) => error,
        };
        let failure = self.failure(error.kind(), format!("cannot save the sandbox: {error}"));
        tracing::warn!(%sandbox, "{}", failure.message);
        let mut sealed = Vec::new();
        for layer in disk_layers(capture) {
            let exists =
                self.home.layer(layer).try_exists().map_err(Unfinished::at("look for a sealed layer"))?;
            sealed.extend(exists.then_some(layer));
        }
        Ok(SandboxCommand::CaptureFailed { sandbox, op, failure, sealed })
    }

    async fn capture_vm(
        &self,
        vm: &Arc<Vm>,
        capture: &Capture,
    ) -> Result<Result<(), CaptureError>, Unfinished> {
        let marker = Marker { dir: &vm.dir, op: capture.op };
        let unmarked = Unfinished::at("note a capture's progress");
        let stage = marker.stage().map_err(&unmarked)?;
        let mut result = match stage {
            Some(Stage::Saved) => Ok(()),
            Some(Stage::Failed) => Err(CaptureError::FailedEarlier),
            Some(Stage::Unsound) => Err(CaptureError::Unsound),
            Some(Stage::Begun) => self.save(vm, capture, true, None).await,
            None => {
                let begin = |it| marker.set(Stage::Begun).map(|()| it).map_err(CaptureError::Marker);
                match self.prepare(vm, capture).await.and_then(begin) {
                    Ok(descriptors) => self.save(vm, capture, capture.full, descriptors).await,
                    Err(error) => return Ok(Err(error)),
                }
            }
        };
        // The daemon may yet carry out this seal, so the guest stays stopped until it has answered.
        if let Err(CaptureError::SealDisk(unknown @ (ClientError::TimedOut(_) | ClientError::Protocol(_)))) =
            result
        {
            return Err(unknown.into());
        }

        if result.is_ok() {
            marker.set(Stage::Saved).map_err(&unmarked)?;
            failpoint::reached("capture-marked");
            if capture.keep_running {
                vm.resume(&self.engine).await;
            }
            failpoint::reached("capture-resumed");
            let mut stages = Stages::of("capture");
            result = self.make_durable(capture).await;
            stages.end("sync");
        }
        if let Err(error) = &result {
            let is_unsound = matches!(error, CaptureError::SyncDisk(_) | CaptureError::Unsound);
            if is_unsound {
                vm.report(&self.engine, IncidentCause::IoError, error);
            }
            marker.set(if is_unsound { Stage::Unsound } else { Stage::Failed }).map_err(&unmarked)?;
            vm.resume(&self.engine).await;
            // This only gives the space back early: the next capture or the release would too.
            let _ = discard_partial(vm).await;
        }
        Ok(result)
    }

    /// A failure here leaves the guest running.
    async fn prepare(&self, vm: &Vm, capture: &Capture) -> Result<Option<Descriptors>, CaptureError> {
        let disks = capture.base.disks.len();
        if self.is_short_of_disk() {
            vm.drain(disks).await.map_err(CaptureError::Held)?;
        }
        if capture.disk_only {
            vm.draining(disks, agent::flush(vm)).await.map_err(CaptureError::Held)??;
        }
        Ok(if capture.disk_only { None } else { vm.page_descriptors(memory_bytes(capture)).await })
    }

    async fn save(
        &self,
        vm: &Arc<Vm>,
        capture: &Capture,
        full: bool,
        descriptors: Option<Descriptors>,
    ) -> Result<(), CaptureError> {
        failpoint::reached("capture-begun");
        let (mut stages, disks) = (Stages::of("capture"), capture.base.disks.len());
        vm.draining(disks, vm.set_running(false))
            .await
            .map_err(CaptureError::Held)?
            .map_err(CaptureError::Stop)?;
        failpoint::reached("capture-stopped");
        stages.end("stop");
        // Firecracker flushes its drives as it saves, and only logs a failure. A descriptor that
        // was open by then hears of it too.
        let buffered = (0..disks).filter(|_| vm.manifest.vmm.buffers_disks());
        let buffered: Vec<_> = buffered.map(|index| vm.dir.join(aenv_vmm::disk(index))).collect();
        let open = move || buffered.iter().map(File::open).collect::<io::Result<Arc<[_]>>>();
        let buffered = blocking(open).await.map_err(CaptureError::OpenDisk)?;
        let flush = async || {
            let buffered = buffered.clone();
            blocking(move || buffered.iter().try_for_each(File::sync_data))
                .await
                .map_err(CaptureError::SyncDisk)
        };
        // A flush of our own can be given up, and the one in a save cannot.
        if self.is_short_of_disk() {
            vm.draining(buffered.len(), flush()).await.map_err(CaptureError::Held)??;
        }
        let mut saving = std::pin::pin!(async {
            let saved = if capture.disk_only {
                Ok(())
            } else {
                self.save_memory(vm, capture, full, descriptors).await
            };
            flush().await.and(saved)
        });
        loop {
            if let Ok(saved) = vm.draining(buffered.len(), &mut saving).await {
                break saved?;
            }
        }
        failpoint::reached("capture-placed");
        stages.end("memory");
        for (index, layer) in disk_layers(capture).enumerate() {
            let name = disk_device(vm.id, index);
            vm.daemon.client.seal(&name, &self.home.layer(layer)).await.map_err(CaptureError::SealDisk)?;
        }
        failpoint::reached("capture-sealed");
        stages.end("disks");
        Ok(())
    }

    async fn save_memory(
        &self,
        vm: &Arc<Vm>,
        capture: &Capture,
        full: bool,
        descriptors: Option<Descriptors>,
    ) -> Result<(), CaptureError> {
        let save = Save {
            dir: vm.dir.clone(),
            pid: vm.process.identity.pid,
            memory_bytes: memory_bytes(capture),
            below: self.pages_below(vm, capture),
            lazy: self.block.lazy.clone(),
            full,
            runs_on: capture.keep_running,
            descriptors,
        };
        Self::write_memory(vm, save).await?;
        self.place_modules(vm, capture).await.map_err(CaptureError::Place)?;
        let place = |from, part| fs::rename(vm.dir.join(from), self.home.layer(capture.op.layer(part)));
        place(SAVED_MEMORY, Part::Memory)
            .and_then(|()| place(SAVED_STATE, Part::VmState))
            .map_err(CaptureError::Place)
    }

    /// Leaves a stopped guest's [`SAVED_MEMORY`], as a layer, and its [`SAVED_STATE`] in its directory.
    pub(super) async fn write_memory(vm: &Arc<Vm>, save: Save) -> Result<(), CaptureError> {
        let is_raw = vm.saves_raw_memory();
        let (pages, device) = (vm.dir.join(SAVED_MEMORY), capture_device(vm));
        discard_partial(vm).await?;
        if is_raw {
            let spec = DeviceSpec {
                name: device.clone(),
                size: save.memory_bytes,
                lowers: Vec::new(),
                upper: Some(vm.dir.join("memory.upper")),
                frontend: Frontend::Fuse,
                role: Role::Capture,
            };
            let file = vm.daemon.open(vm.id, spec).await.map_err(CaptureError::MemoryDevice)?;
            symlink(file, &pages).map_err(CaptureError::Place)?;
        }
        let saving = vm.clone();
        let save = move || {
            writable(&saving.dir, SAVED_STATE)?;
            if is_raw {
                saving.manifest.cell.lend(&saving.process, &saving.dir, &[Lent::to_write(SAVED_MEMORY)])?;
            }
            saving.manifest.vmm.vmm().save(&save)?;
            Ok(take_back(&saving.dir.join(SAVED_STATE))?)
        };
        blocking(save).await.map_err(CaptureError::SaveMemory)?;
        failpoint::reached("capture-memory");
        if is_raw {
            fs::remove_file(&pages).map_err(CaptureError::Place)?;
            vm.daemon.client.seal(&device, &pages).await.map_err(CaptureError::MemoryDevice)?;
            vm.daemon.let_go(vm.id, &device).await.map_err(CaptureError::MemoryDevice)?;
        }
        Ok(())
    }

    async fn make_durable(&self, capture: &Capture) -> Result<(), CaptureError> {
        // Side by side, they share one commit of the filesystem's own journal.
        let sync_all = async |paths: Vec<PathBuf>, failed: fn(io::Error) -> CaptureError| {
            // A file that cannot be opened has lost nothing.
            let sync = move |path| File::open(path).map_err(CaptureError::Sync)?.sync_all().map_err(failed);
            let syncs = paths.into_iter().map(|path| blocking(move || sync(path)));
            let errors = join_all(syncs).await.into_iter().filter_map(Result::err);
            errors.max_by_key(|it| matches!(it, CaptureError::SyncDisk(_))).map_or(Ok(()), Err)
        };
        let disks: Vec<_> = disk_layers(capture).chain(capture.loose.iter().copied()).collect();
        let memory = [Part::Memory, Part::VmState].into_iter().filter(|_| !capture.disk_only);
        let mut rest: Vec<_> = memory.map(|part| self.home.layer(capture.op.layer(part))).collect();
        rest.push(self.home.layers());
        let disks = sync_all(self.home.chain(&disks), CaptureError::SyncDisk);
        let (disks, rest) = tokio::join!(disks, sync_all(rest, CaptureError::Sync));
        disks.and(rest)
    }
}

impl Vm {
    pub(super) fn saves_raw_memory(&self) -> bool {
        self.manifest.vmm.saves_raw_memory(&self.dir)
    }
}

fn memory_bytes(capture: &Capture) -> u64 {
    u64::from(capture.base.machine.memory_mib) << 20
}

fn disk_layers(capture: &Capture) -> impl Iterator<Item = LayerId> {
    capture.base.capture_layers(capture.op).filter(|layer| matches!(layer.part, Part::Disk(_)))
}

/// Replaces a file that the VMM has written by a copy, which it cannot change once that is a layer.
fn take_back(path: &Path) -> io::Result<()> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(LARGEST_STATE + 1).read_to_end(&mut bytes)? as u64 > LARGEST_STATE {
        return Err(io::Error::other("the state that it saved is larger than 16 MiB"));
    }
    fs::remove_file(path).and_then(|()| fs::write(path, bytes))
}

fn capture_device(vm: &Vm) -> String {
    format!("{}.capture", vm.id)
}

/// Removes what an unfinished save of memory left in the VM's directory.
async fn discard_partial(vm: &Vm) -> Result<(), CaptureError> {
    if vm.saves_raw_memory() {
        vm.daemon.let_go(vm.id, &capture_device(vm)).await.map_err(CaptureError::MemoryDevice)?;
    }
    let remove = |name| unless_missing(fs::remove_file(vm.dir.join(name)));
    remove(SAVED_MEMORY).and_then(|()| remove(SAVED_STATE)).map_err(CaptureError::Place)
}
