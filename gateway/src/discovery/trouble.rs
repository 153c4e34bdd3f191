//! The log of something that is retried for ever: each new error once, and the recovery.

use std::fmt::Display;

pub(super) struct Trouble {
    task: &'static str,
    last: Option<String>,
}

impl Trouble {
    /// `task` is what is being tried, such as "watch etcd".
    pub(super) fn new(task: &'static str) -> Self {
        Self { task, last: None }
    }

    pub(super) fn failed(&mut self, error: &impl Display) {
        let error = error.to_string();
        if self.last.as_ref() != Some(&error) {
            tracing::warn!(%error, "cannot {}, and will keep trying", self.task);
            self.last = Some(error);
        }
    }

    pub(super) fn succeeded(&mut self) {
        if self.last.take().is_some() {
            tracing::info!("can {} again", self.task);
        }
    }
}
