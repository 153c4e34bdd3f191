//! Something that is retried for ever. It logs each new error once, and the recovery.

use std::time::Duration;

pub(super) struct Trouble {
    task: &'static str,
    retry: Duration,
    last: Option<String>,
}

impl Trouble {
    /// `task` is what is being tried, such as "watch etcd".
    pub(super) fn new(task: &'static str, retry: Duration) -> Self {
        Self { task, retry, last: None }
    }

    /// Returns when it is time to try again.
    pub(super) async fn failed(&mut self, error: String) {
        if self.last.as_ref() != Some(&error) {
            tracing::warn!(%error, "cannot {}, and will keep trying", self.task);
            self.last = Some(error);
        }
        tokio::time::sleep(self.retry.mul_f64(0.5 + fastrand::f64())).await;
    }

    pub(super) fn succeeded(&mut self) {
        if self.last.take().is_some() {
            tracing::info!("can {} again", self.task);
        }
    }
}
