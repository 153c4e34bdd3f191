//! How often a chore looks at the state.

use std::time::{Duration, Instant};

use aenv_journal::Lsn;
use aenv_statemachine::{Millis, Retry};
use tokio::{sync::watch, time::sleep};

use crate::engine::Handle;

/// A look that takes long is followed by a rest this many times as long.
const REST: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(5);

pub(super) struct Pace {
    committed: watch::Receiver<Lsn>,
    /// Changes within this time are seen in one look.
    settle: Duration,
    /// A look is due after this time, whether or not anything changed.
    idle: Duration,
    began: Instant,
    retry: Option<Millis>,
}

impl Pace {
    pub(super) fn new(engine: &Handle, settle: Duration, idle: Duration) -> Self {
        Self { committed: engine.committed(), settle, idle, began: Instant::now(), retry: None }
    }

    /// Waits for the journal to move on, or for `woken`.
    pub(super) async fn next(&mut self, woken: impl Future<Output = ()>) {
        let rest = (self.began.elapsed() * REST).min(LONGEST_REST).max(self.settle);
        let changed = async {
            // Once the engine has ended, nothing changes any more.
            let _ = self.committed.changed().await;
            sleep(rest).await;
        };
        tokio::select! {
            () = changed => {}
            () = woken => {}
            () = sleep(self.idle) => {}
        }
        self.committed.mark_unchanged();
        (self.began, self.retry) = (Instant::now(), None);
    }

    /// Waits after a failure, longer each time.
    pub(super) async fn back_off(&mut self) {
        sleep((*self.retry.insert(Retry::COSTLY.wait(self.retry))).into()).await;
        self.began = Instant::now();
    }
}
