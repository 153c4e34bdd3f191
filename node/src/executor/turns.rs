//! Starting and saving VMs is bound by the processor, so a burst goes no faster for being let in all at once.
//! Each kind of work has a queue of its own, so that a burst of one cannot starve the others.

use std::time::Duration;

use aenv_telemetry::Stages;
use futures_util::FutureExt;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub(super) struct Turns {
    free: Semaphore,
    count: usize,
    /// After this the next is let in, so that guests which never answer hold up nobody.
    longest: Duration,
    /// The step under which the wait is measured.
    step: &'static str,
}

impl Turns {
    fn new(step: &'static str, count: usize, longest_secs: u64) -> Self {
        Self { free: Semaphore::new(count), count, longest: Duration::from_secs(longest_secs), step }
    }

    pub(super) fn of_launches(cores: usize) -> Self {
        Self::new("launch", 4 * cores, 2)
    }

    /// Those that someone waits for. Part of each is a wait for the disk.
    pub(super) fn of_captures(cores: usize) -> Self {
        Self::new("capture", 2 * cores, 5)
    }

    /// The captures of sandboxes whose time is up, which come by the thousand when a run is abandoned.
    pub(super) fn of_expiries(cores: usize) -> Self {
        Self::new("capture", cores.div_ceil(2), 5)
    }

    pub(super) fn taken(&self) -> usize {
        self.count - self.free.available_permits()
    }

    pub(super) async fn take<T>(&self, work: impl Future<Output = T>) -> T {
        self.with_turn(self.free.acquire(), work).await
    }

    /// Once it is `hurried`, it takes a turn of `quicker` if that comes first.
    pub(super) async fn take_unless<T>(
        &self,
        hurried: &CancellationToken,
        quicker: &Self,
        work: impl Future<Output = T>,
    ) -> T {
        let turn = async {
            tokio::select! {
                turn = self.free.acquire() => turn,
                turn = hurried.cancelled().then(|()| quicker.free.acquire()) => turn,
            }
        };
        self.with_turn(turn, work).await
    }

    async fn with_turn<T>(&self, turn: impl Future, work: impl Future<Output = T>) -> T {
        let (mut stages, mut work) = (Stages::of(self.step), std::pin::pin!(work));
        let turn = turn.await;
        stages.end("queue");
        let in_turn = tokio::time::timeout(self.longest, &mut work).await;
        drop(turn);
        match in_turn {
            Ok(result) => result,
            Err(_) => work.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn burst_goes_in_order_and_work_that_is_stuck_gives_up_its_turn() {
        let (turns, start) = (Turns::of_expiries(4), Instant::now());
        let work = |secs| {
            turns.take(async move {
                let began = start.elapsed().as_secs();
                sleep(Duration::from_secs(secs)).await;
                began
            })
        };
        assert_eq!(join_all([1, 1, 99, 99, 1, 1, 1].map(work)).await, [0, 0, 1, 1, 6, 6, 7]);
    }
}
