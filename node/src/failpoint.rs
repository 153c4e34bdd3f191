//! Crashes on request, so that tests can stop a node between any two steps.

use std::sync::LazyLock;

use rustix::process::{Signal, getpid, kill_process};

static ARMED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("AENV_FAILPOINT").ok());

/// Dies as by `kill -9` if `AENV_FAILPOINT` is `name`.
pub(crate) fn reached(name: &str) {
    if ARMED.as_deref() == Some(name) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
