//! Stopping a guest, and seeing to it that it runs again.
//!
//! A call to a VMM can fail for a cause of ours, such as a lack of descriptors, or wait on the guest's
//! own I/O. Neither says anything about the guest, so the call is repeated for as long as its VM lives.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use aenv_statemachine::{Incident, IncidentCause, Retry, SandboxCommand, Timestamp};
use aenv_vmm::VmmError;
use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{Vm, agent};
use crate::{
    blocking,
    engine::{Handle, now},
};

/// How long a capture waits for its guest to run. After that, a kill must be able to get through.
const RESUME_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct RunState {
    should_be_stopped: AtomicBool,
    /// Held for a whole call, also for one that nobody waits for any more.
    turn: Mutex<()>,
    frozen: Mutex<Frozen>,
    stopped_at: Mutex<Option<Timestamp>>,
    /// Has a token from each resume until the guest has been told the time.
    clock_behind: TaskTracker,
}

/// Why a VMM is stopped by a signal. It then answers no call.
#[derive(Default)]
struct Frozen {
    for_egress: bool,
    for_memory: bool,
    last_held: Option<Instant>,
}

impl Vm {
    pub(super) fn should_run(&self) -> bool {
        !self.run_state.should_be_stopped.load(SeqCst)
    }

    pub(super) fn freeze_for_egress(&self, is_needed: bool) {
        let mut frozen = self.run_state.frozen.lock();
        frozen.for_egress = is_needed;
        self.process.set_frozen(is_needed || frozen.for_memory);
    }

    /// Holds the guest still for want of memory, or lets it go. One that is to be stopped is never held.
    pub(super) fn hold(&self, is_needed: bool) {
        let mut frozen = self.run_state.frozen.lock();
        let is_needed = is_needed && self.should_run();
        frozen.last_held = is_needed.then(Instant::now).or(frozen.last_held);
        // One that is held is told again, since a front lets its own go when it finds the node.
        if std::mem::replace(&mut frozen.for_memory, is_needed) || is_needed {
            self.process.set_frozen(is_needed || frozen.for_egress);
        }
    }

    pub(crate) fn was_held_within(&self, time: Duration) -> bool {
        self.run_state.frozen.lock().last_held.is_some_and(|at| at.elapsed() <= time)
    }

    pub(super) fn is_held(&self) -> bool {
        self.run_state.frozen.lock().for_memory
    }

    pub(super) async fn set_running(self: &Arc<Self>, running: bool) -> Result<(), VmmError> {
        self.run_state.should_be_stopped.store(!running, SeqCst);
        self.hold(false);
        self.clone().tell_run_state().await?;
        *self.run_state.stopped_at.lock() = (!running).then(now);
        Ok(())
    }

    pub(super) fn stopped_at(&self) -> Option<Timestamp> {
        self.run_state.stopped_at.lock().filter(|_| !self.should_run())
    }

    /// Says what is wanted when its turn comes, so that no late call undoes a newer one.
    async fn tell_run_state(self: Arc<Self>) -> Result<(), VmmError> {
        blocking(move || {
            let _turn = self.run_state.turn.lock();
            let running = !self.run_state.should_be_stopped.load(SeqCst);
            self.manifest.vmm.vmm().set_running(&self.dir, running)
        })
        .await
    }

    /// Has the guest run, unless it is stopped again first. The work goes on if the future is dropped.
    pub(super) fn resume(self: &Arc<Self>, engine: &Handle) -> impl Future<Output = ()> + use<> {
        let (resuming, told) = (self.resume_after(engine, async { true }), self.clone());
        let engine = engine.clone();
        let watching = tokio::spawn(async move {
            if timeout(RESUME_PATIENCE, resuming).await.is_err() && !told.was_held_within(RESUME_PATIENCE) {
                let detail = "the guest stays stopped after a capture, until its VMM can be told to run it";
                told.report(&engine, IncidentCause::VmmUnresponsive, detail);
            }
        });
        async { drop(watching.await) }
    }

    /// The same, but only once `may_run` has said so, and with no report of a delay.
    pub(super) fn resume_after(
        self: &Arc<Self>,
        engine: &Handle,
        may_run: impl Future<Output = bool> + Send + 'static,
    ) -> JoinHandle<()> {
        self.run_state.should_be_stopped.store(false, SeqCst);
        let (vm, is_behind) = (self.clone(), self.run_state.clock_behind.token());
        let resuming = self.clone().insist(engine.clone(), "resume a guest", move || {
            let (vm, is_behind) = (vm.clone(), is_behind.clone());
            async move {
                if vm.should_run() {
                    vm.clone().tell_run_state().await?;
                    // The guest's clock stood still while it was stopped.
                    tokio::spawn(async move {
                        let _is_behind = is_behind;
                        tokio::select! {
                            () = agent::advance_clock(&vm.network) => {}
                            () = vm.process.ended() => {}
                        }
                    });
                }
                Ok::<_, VmmError>(())
            }
        });
        tokio::spawn(async move {
            if may_run.await {
                resuming.await;
            }
        })
    }

    /// Waits a little, if the guest has only just been resumed, until its clock is right.
    pub(crate) async fn await_clock(&self) {
        self.run_state.clock_behind.close();
        let _ = timeout(RESUME_PATIENCE, self.run_state.clock_behind.wait()).await;
    }

    /// Repeats `call` until it succeeds, the VM is gone, or a successor has it.
    pub(super) async fn insist<E: Display, F: Future<Output = Result<(), E>>>(
        self: Arc<Self>,
        engine: Handle,
        what: &'static str,
        call: impl Fn() -> F,
    ) {
        let mut wait = None;
        while !self.process.has_exited() && !engine.has_ended() {
            match call().await {
                Ok(()) => return,
                Err(error) if wait.is_none() => tracing::warn!(vm = %self.id, %error, "cannot {what} yet"),
                Err(_) => {}
            }
            let next = Retry::STEP.wait(wait);
            sleep(Duration::from_millis(wait.insert(next).0)).await;
        }
    }

    pub(super) fn report(&self, engine: &Handle, cause: IncidentCause, detail: impl Display) {
        if let Some(sandbox) = self.manifest.sandbox() {
            let incident = Incident { cause, count: 1, detail: detail.to_string() };
            engine.report(SandboxCommand::Incident { sandbox, vm: self.id, incident });
        }
    }
}
