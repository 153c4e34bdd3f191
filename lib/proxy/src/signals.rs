//! The signals that stop a server: SIGINT and SIGTERM.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals(Signal, Signal);

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
